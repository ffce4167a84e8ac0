"""What a runtime has been doing lately: rates, latencies and the hottest layers, from a bounded number of spans."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from layerscope_server.live.follower import Columns
from layerscope_server.query.averages import MeanNetwork
from layerscope_server.query.definitions import Definitions
from layerscope_server.query.grouping import NO_GROUP, Grouping
from layerscope_server.query.inferences import percentile
from layerscope_server.query.recording import self_times
from layerscope_server.query.tree import Tree
from layerscope_server.timeline.codes import SpanKind

WINDOW_NS = 10 * 10**9
"""Rates, percentiles and layers cover this long, or else as much as is kept."""
HISTORY_NS = 60 * 10**9
MAX_SPANS = 200_000
"""Kept of each network: its inferences, and as many other spans."""
_MAX_NETWORKS = 32
NO_NETWORK = -1


class Pace(NamedTuple):
    """Of a network's inferences. The percentiles are None if there was none in the window."""

    per_second: float
    p50_ns: int | None
    p99_ns: int | None
    history: list[float | None]
    """The median of each equal stretch of `history_ns`, or None if no inference ended in it."""
    history_ns: int


class Hot(NamedTuple):
    """A row of the hottest: a layer, a group of layers, or a named span."""

    name: str
    op: str | None
    backend: str | None
    device_time: bool
    runs: int
    self_ns: int
    share: float | None
    """Of the self time on the host of all that is listed."""
    layer: int | None = None


@dataclass(slots=True)
class Heat:
    """Where a network's time went lately."""

    layers: list[Hot] = field(default_factory=list)
    covers_ns: int = 0
    until_ns: int = 0
    tree: Tree | None = None
    """Of the layers that ran on the host, unless they are grouped, or neither nest nor repeat."""


class Activity:
    """The latest spans of one runtime."""

    def __init__(self) -> None:
        self.latest_ns = 0
        # By the network that the spans name. Layers that were sent after their inference name none.
        self._inferences: dict[int, Columns] = {}
        self._others: dict[int, Columns] = {}

    def add(self, spans: Columns) -> None:
        ends, is_inference = spans["start_ns"] + spans["duration_ns"], spans["kind"] == SpanKind.INFERENCE
        self.latest_ns = int(ends.max(initial=self.latest_ns, where=spans["device_time"] == 0))
        times = {"end": ends, "duration": spans["duration_ns"]}
        _keep(self._inferences, spans["network"], is_inference, times)
        work = times | {
            name: spans[name] for name in ("layer", "kind", "device_time", "children_ns", "id", "parent", "network")
        }
        _keep(self._others, spans["network"], ~is_inference & (spans["kind"] != SpanKind.LOAD), work)

    def networks(self) -> list[int]:
        named = NO_NETWORK in self._others and (self._others[NO_NETWORK]["kind"] == SpanKind.NAMED).any()
        ids = sorted((self._inferences.keys() | self._others.keys()) - {NO_NETWORK})
        return [*ids, NO_NETWORK] if named or NO_NETWORK in self._inferences else ids

    def pace(self, network: int, now_ns: int | None, points: int) -> Pace | None:
        """With no `now_ns`, as things stood when the network's last inference ended."""
        if not (kept := self._inferences.get(network)):
            return None
        ends, durations = kept["end"], kept["duration"]
        now = max(now_ns or 0, int(ends.max()))
        ages, known = now - ends, max(1, now - int((ends - durations).min()))
        recent = durations[ages < WINDOW_NS]
        p50, p99 = (percentile(recent, percent) if len(recent) else None for percent in (50, 99))
        history_ns = min(known, HISTORY_NS)
        history = _medians(ages, durations, history_ns, points)
        return Pace(len(recent) * 1e9 / min(known, WINDOW_NS), p50, p99, history, history_ns)

    def heat(self, network: int, definitions: Definitions, grouping: Grouping) -> Heat:
        """Of the last window in which the network had layer times, the hottest first."""
        labels = _labels(definitions, grouping)
        pieces = [self._others[network]] if network != NO_NETWORK and network in self._others else []
        if late := self._others.get(NO_NETWORK):
            own = {layer.id for layer in definitions.layers_of(None if network == NO_NETWORK else network)}
            own |= {workload for workload, layer in definitions.adoptions.items() if layer in own}
            pieces.append(_rows(late, np.isin(late["layer"], list(own))))
        if not sum(len(piece["end"]) for piece in pieces):
            return Heat()
        spans = _joined(pieces)
        until = int(spans["end"].max())
        spans = _rows(spans, until - spans["end"] < WINDOW_NS)
        rows, layers = _ranked(spans, labels), definitions.layers_of(network)
        tree = grouping.tree(layers, {row.layer for row in rows if row.layer is not None and not row.device_time})
        is_folded = grouping.by == "layer" and not tree.is_flat
        return Heat(rows, until - int((spans["end"] - spans["duration"]).min()), until, tree if is_folded else None)


def heat_of_means(means: MeanNetwork, grouping: Grouping) -> Heat:
    """Of the average inference, which counts as one run."""
    declared = [layer.declared for layer in means.layers]
    chosen, groups, sums = (
        grouping.chosen(declared),
        {} if grouping.by == "layer" else grouping.groups(declared),
        Counter[tuple[Any, ...]](),
    )
    for layer, _, self_ns in (each for each in means.layers if each.declared.id in chosen):
        own = layer.name, layer.op, layer.backend, layer.id
        sums[own if grouping.by == "layer" else (groups[layer.id] or NO_GROUP, None, None, None)] += self_ns
    whole = sums.total() or 1
    return Heat(
        [Hot(name, op, on, False, 1, time, time / whole, id_) for (name, op, on, id_), time in sums.most_common()]
    )


def _keep(kept: dict[int, Columns], networks: Any, wanted: Any, spans: Columns) -> None:
    for network in np.unique(networks[wanted])[-_MAX_NETWORKS:].tolist():
        new = _rows(spans, np.flatnonzero(wanted & (networks == network))[-MAX_SPANS:])
        old = kept.pop(network, None)
        kept[network] = _rows(_joined([old, new]), slice(-MAX_SPANS, None)) if old else new
    for network in list(kept)[:-_MAX_NETWORKS]:
        del kept[network]


def _rows(spans: Columns, which: Any) -> Columns:
    return {name: column[which] for name, column in spans.items()}


def _joined(pieces: list[Columns]) -> Columns:
    return {name: np.concatenate([piece[name] for piece in pieces]) for name in pieces[0]}


def _medians(ages: Any, durations: Any, history_ns: int, points: int) -> list[float | None]:
    order = np.argsort(-ages, kind="stable")
    edges = np.searchsorted(-ages[order], np.linspace(-history_ns, 0, points + 1), side="right")
    return [float(np.median(part)) if len(part) else None for part in np.split(durations[order], edges)[1:-1]]


class _Label(NamedTuple):
    """What tells one row from another."""

    name: str
    op: str | None = None
    backend: str | None = None
    layer: int | None = None


def _labels(definitions: Definitions, grouping: Grouping) -> dict[int, _Label]:
    """By the id that a span has for its layer."""
    labels = {id_: _Label(layer.name, layer.op, layer.backend, id_) for id_, layer in definitions.layers.items()}
    layers = [layer for layer in definitions.layers.values() if layer.network is not None]
    if grouping.by != "layer":
        labels |= {id_: _Label(name or NO_GROUP) for id_, name in grouping.groups(layers).items()}
    chosen = grouping.chosen(layers)
    labels |= {layer.id: _Label("(other layers)") for layer in layers if layer.id not in chosen}
    return labels | {workload: labels[layer] for workload, layer in definitions.adoptions.items() if layer in labels}


def _ranked(spans: Columns, labels: dict[int, _Label]) -> list[Hot]:
    stored = {"start_ns": spans["end"] - spans["duration"], "duration_ns": spans["duration"]}
    own_ns = self_times(spans | stored)
    runs, self_ns = Counter[tuple[_Label, bool]](), Counter[tuple[_Label, bool]]()
    for device in False, True:
        on_this_clock = spans["device_time"] == device
        ids, positions, counts = np.unique(spans["layer"][on_this_clock], return_inverse=True, return_counts=True)
        sums = np.bincount(positions, own_ns[on_this_clock], len(ids))
        for id_, count, total in zip(ids.tolist(), counts.tolist(), sums.tolist(), strict=True):
            key = labels.get(id_, _Label("(unknown layers)")), device
            runs[key] += count
            self_ns[key] += round(total)
    whole = sum(time for (_, device), time in self_ns.items() if not device) or 1
    return [
        Hot(
            label.name,
            label.op,
            label.backend,
            device,
            runs[label, device],
            time,
            None if device else time / whole,
            label.layer,
        )
        for (label, device), time in self_ns.most_common()
    ]
