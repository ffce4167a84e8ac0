"""A recording, reduced to the few numbers for each layer that a comparison needs."""

import zlib
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from layerscope_server.diff.matching import Graph, Node
from layerscope_server.estimates import FEWEST, Estimate, estimate, slowness
from layerscope_server.query.database import Database, open_database
from layerscope_server.query.inferences import Array, Series, caveats, groups, read_series, span_names
from layerscope_server.report.model import Loss
from layerscope_server.store.snapshot import Snapshot
from layerscope_server.text import plural
from layerscope_server.timeline.codes import SpanKind

NAMED_SPAN = "(named span)"
"""Stands as the operator of a named span inside an inference, which is compared like a layer."""

_LONGEST_WARMUP = 100
# Of a longer recording, a sample is read. By then drift limits the precision, and the count does not.
_MOST_SPANS, _SMALLEST_SAMPLE = 500_000, 200

_TIMES = f"""
    SELECT place, layer, device_time, sum(self_ns)::DOUBLE AS self_ns FROM spans JOIN sample USING (inference)
    WHERE kind IN ({SpanKind.EXECUTION}, {SpanKind.NAMED}) GROUP BY ALL
"""


class Measure(NamedTuple):
    inferences: int
    """In which it ran."""
    estimate: Estimate | None
    share: float
    """Of the inferences' time."""
    steadied: Estimate | None = None
    """With the machine's changes of speed, from one inference to the next, divided out."""


@dataclass(frozen=True, slots=True)
class NetworkRun:
    graph: Graph
    backends: list[str | None]
    inference: Measure
    no_layer: Measure | None = None
    layers: dict[tuple[int, bool], Measure] = field(default_factory=dict)
    """By the node's index, and whether it is device time."""


@dataclass(frozen=True, slots=True)
class Run:
    id: str
    process: str
    networks: list[NetworkRun]
    loss: Loss
    notes: list[str]
    fingerprint: tuple[int, ...] = ()
    """The same for two copies of one recording, whatever their names."""


def summarise(snapshot: Snapshot, *, warmup: int | None = None) -> Run:
    """`warmup` leaves out that many of each network's first inferences. By default: a tenth, from 1 to 100."""
    with open_database(snapshot) as database:
        loss, notes = caveats(snapshot, database)
        everything = read_series(database)
        usable = [usable_inferences(series, warmup, notes) for series in everything]
        layered = [indexes[series.layered[indexes]] for series, indexes in zip(everything, usable, strict=True)]
        rate = _MOST_SPANS / max(snapshot.summary.spans - snapshot.pruned.spans, 1)
        samples = [_sample(indexes, rate) for indexes in layered]
        times, names = _read_times(database, everything, samples), span_names(database)
    networks = []
    for series, counted, whole, sample, found in zip(everything, usable, layered, samples, times, strict=True):
        if len(sample) < len(whole):
            notes.append(f"{series.network.name}: layer times are of {len(sample):,} inferences, drawn at random.")
        networks.append(network_run(series, counted, sample, found, names))
    fingerprint = tuple(zlib.crc32(series.starts.tobytes() + series.durations.tobytes()) for series in everything)
    return Run(snapshot.id, snapshot.manifest.process, networks, loss, notes, fingerprint)


def usable_inferences(series: Series, warmup: int | None, notes: list[str]) -> Array:
    """Timing layers slows an inference, so those with layer times are not mixed with those without."""
    count, with_layers = len(series.ids), int(series.layered.sum())
    wanted = ~series.failed
    if failed := count - int(wanted.sum()):
        notes.append(f"{series.network.name}: left out {plural(failed, 'inference')} that failed.")
    windowed = with_layers - _warmup(with_layers, warmup) >= FEWEST
    wanted[: _warmup(with_layers if windowed else count, warmup)] = False
    if (bare := int((wanted & ~series.layered).sum())) and (wanted & series.layered).sum() >= FEWEST:
        wanted &= series.layered
        notes.append(f"{series.network.name}: left out {plural(bare, 'inference')} with no layer times.")
    return np.flatnonzero(wanted)


def _warmup(count: int, given: int | None) -> int:
    return min(max(count // 10, 1), _LONGEST_WARMUP) if given is None else given


def _sample(indexes: Array, rate: float) -> Array:
    """At random, as every Nth could fall in step with the inputs."""
    size = max(round(rate * len(indexes)), _SMALLEST_SAMPLE)
    return indexes if size >= len(indexes) else np.sort(np.random.default_rng(0).choice(indexes, size, replace=False))


_Times = dict[tuple[int, bool], tuple[Array, Array]]
"""By layer and whether it is device time: places in the sample, and the self time in each."""


def _read_times(database: Database, everything: list[Series], samples: list[Array]) -> list[_Times]:
    times: list[_Times] = [{} for _ in everything]
    offsets = np.cumsum([0, *map(len, samples)])
    if not offsets[-1]:
        return times
    ids = np.concatenate([series.ids[sample] for series, sample in zip(everything, samples, strict=True)])
    database.attach("sample", inference=ids, place=np.arange(len(ids)))
    found = database.columns(_TIMES)
    order = np.lexsort((found["place"], found["layer"], found["device_time"]))
    place, layer, device, self_ns = (found[name][order] for name in ("place", "layer", "device_time", "self_ns"))
    network = np.searchsorted(offsets, place, "right") - 1
    changes = np.any([np.diff(column, prepend=column[:1]) != 0 for column in (network, layer, device)], axis=0)
    for _, rows in groups(changes.cumsum()):
        first, number = rows.start, network[rows.start]
        times[number][int(layer[first]), bool(device[first])] = place[rows] - offsets[number], self_ns[rows]
    return times


def network_run(series: Series, counted: Array, sample: Array, times: _Times, names: dict[int, str]) -> NetworkRun:
    """`counted` and `sample` are indexes in the series, and `names` those of the named spans."""
    inference, durations = Measure(len(counted), estimate(series.durations[counted]), 1.0), series.durations[sample]
    # Kernels' names are generated, and change with the build, so their time goes to the layer that launched them.
    kernels = {
        layer.id: layer.parent
        for layer in series.network.layers
        if layer.parent is not None and (layer.parent, False) in times
        if (layer.id, True) in times and (layer.id, False) not in times
    }
    layers = [layer for layer in series.network.layers if layer.id not in kernels]
    index = {layer.id: number for number, layer in enumerate(layers)}
    nodes = [
        Node(
            layer.name,
            layer.op,
            None if layer.parent is None else index.get(layer.parent),
            tuple(index[source] for source in layer.inputs if source in index),
        )
        for layer in layers
    ]
    spans = sorted({names[id_] for id_, _ in times if id_ in names})
    by_name = {name: number for number, name in enumerate(spans, len(nodes))}
    index |= {id_: by_name[names[id_]] for id_, _ in times if id_ in names}
    index |= {kernel: index[parent] for kernel, parent in kernels.items()}
    nodes += [Node(name, NAMED_SPAN) for name in spans]

    pieces: dict[tuple[int, bool], list[tuple[Array, Array]]] = {}
    outside = durations.astype(float)
    for (id_, device), (places, self_ns) in times.items():
        if id_ in index:
            pieces.setdefault((index[id_], device), []).append((places, self_ns))
            outside[places] -= 0 if device else self_ns
    whole, rows = inference.estimate, {key: _added(parts) for key, parts in pieces.items()}
    on_host = [row for (_, device), row in rows.items() if not device]
    slow = slowness(on_host, len(durations)) if on_host else np.ones(len(durations))

    def measure(places: Array, values: Array, *, device: bool = False) -> Measure:
        found = estimate(values)
        if found and whole:
            share = np.exp(found.log - whole.log) * len(values) / len(durations)
        else:
            share = values.sum() / max(durations.sum(dtype=float), 1)
        return Measure(len(values), found, float(share), found if device else estimate(values / slow[places]))

    return NetworkRun(
        Graph(series.network.name, tuple(nodes)),
        [layer.backend for layer in layers] + [None] * len(spans),
        inference,
        measure(np.arange(len(outside)), outside.clip(0)) if pieces else None,
        {key: measure(*row, device=key[1]) for key, row in rows.items()},
    )


def _added(parts: list[tuple[Array, Array]]) -> tuple[Array, Array]:
    if len(parts) == 1:
        return parts[0]
    places, values = map(np.concatenate, zip(*parts, strict=True))
    distinct, inverse = np.unique(places, return_inverse=True)
    return distinct, np.bincount(inverse, values)
