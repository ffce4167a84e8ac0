"""Reads from a recording the times that a comparison needs."""

import zlib
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from layerscope_protocol.attributes import Key, Usage
from layerscope_protocol.labels import WITH_OPERATORS
from layerscope_server.diff.matching import Graph, Node
from layerscope_server.diff.sample import Clocked, Inputs, Means, NetworkRun, Round, Row, Run, added
from layerscope_server.query.averages import MeanNetwork, selected_averages
from layerscope_server.query.caveats import Loss, about_the_stream
from layerscope_server.query.conditions import Piece
from layerscope_server.query.database import Database
from layerscope_server.query.durations import Array
from layerscope_server.query.estimates import FEWEST
from layerscope_server.query.grouping import NO_GROUP, Grouping
from layerscope_server.query.inferences import InferenceSeries, counted_indexes, groups, read_series, selected_indexes
from layerscope_server.query.machine import Setting, environments
from layerscope_server.query.recording import OpenRecording, open_recording
from layerscope_server.query.requests import DECODE, pauses_before, read_requests
from layerscope_server.query.selection import Selection
from layerscope_server.query.views import EXECUTION, NAMED, guests_in
from layerscope_server.query.work import SIZES, read_work
from layerscope_server.sources.terms import date_of_part
from layerscope_server.store.snapshot import Snapshot
from layerscope_server.text import inner_title, plural

CHECK, SIDE, ROUND, WARMUP, CLOCK = (f"paired.{name}" for name in ("check", "side", "round", "warmup", "clock"))
"""The tags of a paired run's recordings."""
ON_CPU = "cpu"
NAMED_SPAN, INNER_NETWORK = "(named span)", "(network)"
"""These stand as the operators of what else is inside an inference, which is compared like a layer."""

_LONGEST_WARMUP = 100
_MINOR_SHARE = 0.01
_CONTEXT_WEIGHT = 1 / 256  # A token in the cache costs a step far less than a new one.
# Of a longer recording, a sample is read. By then drift limits the precision, and the count does not.
_MOST_SPANS, _MOST_OF_A_SIDE, _SMALLEST_SAMPLE = 500_000, 5_000_000, 200

# Another network's inference or layer has that network in place of a layer.
_TIMES = f"""
    SELECT place, what AS layer, device_time, sum(self_ns)::DOUBLE AS self_ns FROM (
        SELECT place, if(l.network != host, l.network, layer) AS what, device_time, self_ns
        FROM spans JOIN sample USING (inference) LEFT JOIN layers l ON l.id = layer
        WHERE kind IN ({EXECUTION}, {NAMED})
        UNION ALL
        SELECT place, network, 0, inside_ns FROM ({guests_in("spans")}) JOIN sample USING (inference)
        WHERE network != host
    ) GROUP BY ALL
"""


def read_run(selection: Selection, grouping: Grouping, pieces: Sequence[Piece] = (), *, among: int = 1) -> Run:
    """Of one source, with all its networks, and each piece of a network as a network of its own.

    If no warm-up is given, it is a tenth of the requests, or else of the inferences, from 1 to 100. `among` is how many
    runs its side has.
    """
    [snapshot] = selection.sources
    notes, tags = list(about_the_stream(snapshot)), snapshot.manifest.tags
    round_ = Round(tags[CHECK], tags[ROUND]) if CHECK in tags and ROUND in tags else None
    if selection.warmup is None and tags.get(WARMUP, "").isdecimal():
        selection = replace(selection, warmup=int(tags[WARMUP]))
    most_spans = min(_MOST_SPANS, _MOST_OF_A_SIDE / among)
    with open_recording(snapshot) as recording:
        loss, whole_networks = Loss.of([snapshot], recording.unknown_executions()), read_series(recording)
        means = selected_averages(selection, recording.definitions)
        whole_networks += _without_inferences(recording, means.keys() - {each.network for each in whole_networks})
        own_warmup = selection.warmup is None and snapshot.has_its_start
        is_sampled = snapshot.has_key(Key.TIMED_NODES)
        mixed = bool(round_) or is_sampled
        everything, usable, of_piece = [], [], []
        for series in whole_networks:
            # A window of operators opens only after its model's first inference, and has none to spare.
            warms_up = own_warmup and not series.name.endswith(WITH_OPERATORS)
            notes += [f"{series.name}: no warm-up is left out of a window."] * (own_warmup and not warms_up)
            requests = _requests_of(snapshot, series) if warms_up and snapshot.has_requests else None
            selected = selected_indexes(selection, recording, series)
            counted = usable_inferences(series, selected, warms_up, notes, requests, mixed=mixed)
            for piece, indexes in _divided(selection, series, counted, pieces):
                everything.append(series)
                usable.append(indexes)
                of_piece.append(piece)
        layered = [indexes[series.layered[indexes]] for series, indexes in zip(everything, usable, strict=True)]
        samples = [_sample(indexes, most_spans / max(snapshot.spans, 1)) for indexes in layered]
        times = _read_times(recording.database, everything, samples)
    names = recording.definitions.network_names(series.network for series in whole_networks)
    others, networks = _other_nodes(recording, names), []
    for at, (series, counted, sample) in enumerate(zip(everything, usable, samples, strict=True)):
        if len(sample) < len(layered[at]):
            notes.append(f"{series.name}: layer times are of {len(sample):,} inferences, drawn at random.")
        elif is_sampled and 0 < len(sample) < len(counted):
            notes.append(f"{series.name}: layer times cover {len(sample):,} of {len(counted):,} inferences.")
        own_means = None if of_piece[at] else means.get(series.network)
        run = network_run(series, counted, sample, times[at], others, grouping, own_means)
        run = _with_its_work(run, snapshot, series)
        is_brief = series.durations[counted].sum() < _MINOR_SHARE * series.durations.sum()
        is_minor = bool(of_piece[at] and not grouping.split and len(counted) < FEWEST and is_brief)
        networks.append(replace(run, piece=of_piece[at], is_minor=is_minor))
    fingerprint = tuple(
        zlib.crc32(series.starts[used].tobytes() + series.durations[used].tobytes() + repr(run.means).encode())
        for series, used, run in zip(everything, usable, networks, strict=True)
    )
    layers = [layer for series in whole_networks for layer in series.layers]
    process = snapshot.manifest.process
    read = Run(_title(snapshot), process, networks, loss, notes, names, fingerprint, layers, round_, selection.warmup)
    ran = {series.network for series, used in zip(everything, usable, strict=True) if len(used)} | means.keys()
    told = environments(snapshot.manifest, recording.definitions)
    return replace(read, settings={id_: Setting.of(each) for id_, each in told.items() if id_ in ran})


def _without_inferences(recording: OpenRecording, networks: set[int]) -> list[InferenceSeries]:
    definitions, columns = recording.definitions, [np.zeros(0, np.int64)] * 3 + [np.zeros(0, bool)] * 2
    names = definitions.network_names()
    return [InferenceSeries(id_, names[id_], definitions.layers_of(id_), *columns) for id_ in sorted(networks)]


def _with_its_work(run: NetworkRun, snapshot: Snapshot, series: InferenceSeries) -> NetworkRun:
    on_cpu = snapshot.manifest.tags.get(CLOCK) == ON_CPU
    if not (snapshot.has_attributes or on_cpu):
        return run
    [work] = read_work([snapshot], [*SIZES, Key.CONTEXT], usage=on_cpu)
    places = work.places(series.ids[run.numbers])
    if work.keys.keys() & set(SIZES) and len(places):
        shapes, sizes = work.column(Key.SHAPE), work.sizes()[places]
        sizes += np.nan_to_num(work.column(Key.CONTEXT).numbers()[places]) * _CONTEXT_WEIGHT
        # A runtime may give only tokens or a batch, and a decode step's shapes need not tell its context.
        exact = shapes.map(lambda value: _code(value.text))[places] ^ sizes.view(np.int64)
        firsts = shapes.map(lambda value: _code(value.text.partition(",")[0]))[places]
        example = shapes.values[shapes.codes[places[0]]].text.partition(",")[0] or f"size {sizes[0]:g}"
        run = replace(run, inputs=Inputs(exact, np.where(firsts, firsts, exact), sizes), first_input=example)
    if snapshot.has_key(Key.PHASE) and len(places):
        [requests] = read_requests([snapshot])
        if (requests.phases[places] == DECODE).all():
            run = replace(run, pauses=pauses_before(requests)[places])
    if on_cpu and work.usage:
        held_up = np.where(work.usage[Usage.WAITS][places] > 0, np.nan, work.usage[Usage.OFF_CPU][places])
        run = replace(run, held_up=held_up)
    return run


def _code(text: str) -> int:
    """0 for no text."""
    return zlib.crc32(text.encode(errors="replace"))


def _divided(
    selection: Selection, series: InferenceSeries, counted: Array, pieces: Sequence[Piece]
) -> list[tuple[Piece | None, Array]]:
    """A network stays whole if none of its inferences has the attribute."""
    [snapshot] = selection.sources
    members = [(piece, counted_indexes(selection.within(piece), snapshot, series)) for piece in pieces]
    if not any(piece.value is not None and len(indexes) for piece, indexes in members):
        return [(None, counted)]
    return [(piece, np.intersect1d(counted, indexes)) for piece, indexes in members if len(indexes)]


def _title(snapshot: Snapshot) -> str:
    """Some days of a long recording may be compared with other days of it."""
    if not snapshot.cut_by_date:
        return snapshot.id
    return f"{snapshot.id} ({date_of_part(snapshot, 0)}..{date_of_part(snapshot, -1)})"


def _other_nodes(recording: OpenRecording, networks: Mapping[int, str]) -> dict[int, Node]:
    spans = {id_: Node(name, NAMED_SPAN, is_layer=False) for id_, name in recording.definitions.span_names.items()}
    return spans | {id_: Node(inner_title(name), INNER_NETWORK, is_layer=False) for id_, name in networks.items()}


def _requests_of(snapshot: Snapshot, series: InferenceSeries) -> Array:
    """Each inference's request, counted from 0 in order of start. One that is in none is a request by itself."""
    [requests] = read_requests([snapshot])
    places = requests.work.places(series.ids)
    around = requests.outermost[places]
    _, firsts, own = np.unique(np.where(around == -1, places, around), return_index=True, return_inverse=True)
    return np.argsort(np.argsort(firsts))[own]


def usable_inferences(
    series: InferenceSeries,
    selected: Array,
    own_warmup: bool,
    notes: list[str],
    requests: Array | None = None,
    *,
    mixed: bool = False,
) -> Array:
    """Timing layers slows an inference, so those with no layer times are left out, unless they may be `mixed`."""
    wanted = np.zeros(len(series.ids), bool)
    wanted[selected] = True
    if failed := int((wanted & series.failed).sum()):
        notes.append(f"{series.name}: left out {plural(failed, 'inference')} that failed.")
    wanted &= ~series.failed
    if own_warmup:
        wanted &= _after_warmup(series.layered, requests)
    if not mixed and (bare := int((wanted & ~series.layered).sum())) and (wanted & series.layered).sum() >= FEWEST:
        wanted &= series.layered
        notes.append(f"{series.name}: left out {plural(bare, 'inference')} with no layer times.")
    return np.flatnonzero(wanted)


def _after_warmup(layered: Array, requests: Array | None) -> Array:
    """It is of whole requests, unless they are so long that too little would be left to compare."""
    with_layers = int(layered.sum())
    windowed = with_layers - _warmup(with_layers) >= FEWEST
    compared = layered if windowed else np.ones(len(layered), bool)
    if requests is not None:
        after = requests >= _warmup(len(np.unique(requests[compared])))
        if (after & compared).sum() >= FEWEST:
            return after
    return np.arange(len(layered)) >= _warmup(int(compared.sum()))


def _warmup(count: int) -> int:
    return min(max(count // 10, 1), _LONGEST_WARMUP)


def _sample(indexes: Array, rate: float) -> Array:
    """At random, as every Nth could fall in step with the inputs."""
    size = max(round(rate * len(indexes)), _SMALLEST_SAMPLE)
    return indexes if size >= len(indexes) else np.sort(np.random.default_rng(0).choice(indexes, size, replace=False))


_Times = dict[tuple[int, bool], tuple[Array, Array]]
"""By layer and whether it is device time: places in the sample, and the self time in each."""


def _read_times(database: Database, everything: list[InferenceSeries], samples: list[Array]) -> list[_Times]:
    times: list[_Times] = [{} for _ in everything]
    offsets = np.cumsum([0, *map(len, samples)])
    if not offsets[-1]:
        return times
    ids = np.concatenate([series.ids[sample] for series, sample in zip(everything, samples, strict=True)])
    hosts = np.repeat([series.network for series in everything], list(map(len, samples)))
    database.attach("sample", inference=ids, place=np.arange(len(ids)), host=hosts)
    found = database.columns(_TIMES)
    order = np.lexsort((found["place"], found["layer"], found["device_time"]))
    place, layer, device, self_ns = (found[name][order] for name in ("place", "layer", "device_time", "self_ns"))
    network = np.searchsorted(offsets, place, "right") - 1
    changes = np.any([np.diff(column, prepend=column[:1]) != 0 for column in (network, layer, device)], axis=0)
    for _, rows in groups(changes.cumsum()):
        first, number = rows.start, network[rows.start]
        times[number][int(layer[first]), bool(device[first])] = place[rows] - offsets[number], self_ns[rows]
    return times


class _Nodes(NamedTuple):
    """What is compared of a network."""

    nodes: list[Node]
    backends: list[str | None]
    node_of: dict[int, int]
    """The node that the time of each id goes to."""


def _layer_nodes(series: InferenceSeries, times: _Times, chosen: set[int]) -> _Nodes:
    # Kernels' names are generated, and change with the build, so their time goes to the layer that launched them.
    kernels = {
        layer.id: layer.parent
        for layer in series.layers
        if layer.parent is not None and (layer.parent, False) in times
        if (layer.id, True) in times and (layer.id, False) not in times
    }
    layers = [layer for layer in series.layers if layer.id not in kernels and layer.id in chosen]
    index = {layer.id: number for number, layer in enumerate(layers)}
    nodes = [
        Node(
            layer.name,
            layer.op,
            None if layer.parent is None else index.get(layer.parent),
            tuple(index[source] for source in layer.inputs if source in index),
            layer.shapes,
            layer.path,
        )
        for layer in layers
    ]
    index |= {kernel: index[parent] for kernel, parent in kernels.items() if parent in index}
    return _Nodes(nodes, [layer.backend for layer in layers], index)


def _group_nodes(series: InferenceSeries, grouping: Grouping, chosen: set[int]) -> _Nodes:
    """Each group is its own operator, so that one which is gone is not taken for another that was renamed."""
    names = {id_: name or NO_GROUP for id_, name in grouping.groups(series.layers).items() if id_ in chosen}
    numbers = {name: number for number, name in enumerate(sorted(set(names.values())))}
    index = {id_: numbers[name] for id_, name in names.items()}
    return _Nodes([Node(name, name) for name in numbers], [None] * len(numbers), index)


def network_run(
    series: InferenceSeries,
    counted: Array,
    sample: Array,
    times: _Times,
    others: Mapping[int, Node],
    grouping: Grouping,
    means: MeanNetwork | None = None,
) -> NetworkRun:
    """`counted` and `sample` are indexes in the series. `others` stand for named spans and networks, by id."""
    chosen, by_layer = grouping.chosen(series.layers), grouping.by == "layer"
    nodes, backends, index = _layer_nodes(series, times, chosen) if by_layer else _group_nodes(series, grouping, chosen)
    met = {id_: others[id_] for id_, _ in times if id_ in others and not grouping.layers}
    numbers = {node: number for number, node in enumerate(sorted(set(met.values())), len(nodes))}
    index |= {id_: numbers[node] for id_, node in met.items()}
    nodes += numbers
    backends += [None] * len(numbers)

    pieces: dict[Clocked, list[Row]] = {}
    among_counted = np.searchsorted(counted, sample).astype(np.int32)
    for (id_, device), (places, self_ns) in times.items():
        if id_ in index:
            pieces.setdefault((index[id_], device), []).append((among_counted[places], self_ns))
    return NetworkRun(
        series.network,
        Graph(series.name, tuple(nodes)),
        backends,
        numbers=counted,
        durations=series.durations[counted],
        timed=np.isin(counted, sample),
        layers={key: added(parts) for key, parts in pieces.items()},
        has_all_layers=not grouping.layers,
        means=_by_node(means, index) if means else None,
    )


def _by_node(means: MeanNetwork, index: Mapping[int, int]) -> Means:
    """Device time counts as the host's here, since it is all that the inference is known to consist of."""
    layers = Counter[int]()
    for layer in (each for each in means.layers if each.declared.id in index):
        layers[index[layer.declared.id]] += layer.self_ns
    return Means(means.weight, means.mean_ns, layers, means.over.partial)
