"""A report as plain values. Its JSON is these fields, which `docs/commands.md` describes."""

from collections import Counter as Tally
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple


@dataclass(slots=True, kw_only=True)
class Times:
    """Of a set of spans. Percentiles are exact, by nearest rank. All are 0 if there are no spans."""

    count: int = 0
    total_ns: int = 0
    self_ns: int = 0
    min_ns: int = 0
    mean_ns: int = 0
    p50_ns: int = 0
    p95_ns: int = 0
    p99_ns: int = 0
    max_ns: int = 0
    failed: int = 0


@dataclass(slots=True, kw_only=True)
class Inferences(Times):
    first_ns: int = 0
    rest: Times = field(default_factory=Times)
    with_layers: int = 0
    """How many of them the layers' times cover."""


@dataclass(slots=True, kw_only=True)
class NamedSpan(Times):
    name: str


@dataclass(slots=True, kw_only=True)
class Layer(Times):
    id: int
    name: str
    backend: str | None
    op: str | None
    shapes: str | None
    parent: int | None
    inputs: list[int]
    first_ns: int = 0
    device_ns: int = 0
    device_time: bool = False
    """It has only device spans, so those are what its times describe."""
    kernel: bool = False
    """It is device work of a parent that was timed on the host. It is in that one's `device_ns`, and has no share."""


@dataclass(slots=True, kw_only=True)
class Other:
    """Self time inside a network's inferences that is in none of its layers."""

    named_spans_ns: int = 0
    unknown_layers_ns: int = 0
    unattributed_ns: int = 0
    without_layers_ns: int = 0
    """Inferences that have no layer times, while others have. They are in no share."""


@dataclass(slots=True, kw_only=True)
class Group:
    """The layers of one operator or backend."""

    name: str | None
    layers: int = 0
    count: int = 0
    self_ns: int = 0
    device_ns: int = 0


@dataclass(slots=True, kw_only=True)
class Finding:
    kind: str
    text: str
    time_ns: int
    layers: list[int]


@dataclass(slots=True, kw_only=True)
class Network:
    id: int
    name: str
    load_ns: int = 0
    inferences: Inferences = field(default_factory=Inferences)
    other: Other = field(default_factory=Other)
    layers: list[Layer] = field(default_factory=list)
    groups: list[Group] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)

    def titles(self) -> dict[int, str]:
        """Each layer's name, numbered in order if it is not the only one. Kernels stand under their layer."""
        names = Tally(layer.name for layer in self.layers if not layer.kernel)
        seen: Tally[str] = Tally()
        titles = {}
        for layer in self.layers:
            repeats = names[layer.name] > 1 and not layer.kernel
            seen[layer.name] += repeats
            titles[layer.id] = f"{layer.name} #{seen[layer.name]}" if repeats else layer.name
        return titles


@dataclass(slots=True, kw_only=True)
class Undescribed:
    """What ran without its network or layer being described."""

    inferences: Times = field(default_factory=Times)
    executions: Times = field(default_factory=Times)


@dataclass(slots=True, kw_only=True)
class Counter:
    """Values are as sent: `multiplier` turns them into `unit`."""

    id: int
    name: str
    unit: str | None
    category: str | None
    device: str | None
    core: int | None
    kind: str
    multiplier: float
    samples: int
    total: int
    min: int
    mean: float
    max: int
    last: int
    job_samples: int


@dataclass(slots=True, kw_only=True)
class Loss:
    incomplete_inferences: int
    incomplete_executions: int
    executions_without_layer: int
    dropped: int
    sampled_out: int
    stray_events: int
    unreadable_packets: int
    gaps: int
    gap_bytes: int


@dataclass(slots=True, kw_only=True)
class About:
    id: str
    process: str
    pid: int
    software: str
    state: str
    started: str | None
    bytes: int
    spans: int
    in_progress: int
    warmup: int


@dataclass(slots=True, kw_only=True)
class Report:
    schema: int = 1
    by: str = "layer"
    recording: About
    loss: Loss
    networks: list[Network]
    undescribed: Undescribed
    spans: list[NamedSpan]
    counters: list[Counter]
    notes: list[str] = field(default_factory=list)


class Share(NamedTuple):
    """One row of a network's ranking: a layer, a group, or time that is in no layer."""

    name: str
    self_ns: int
    fraction: float | None
    layer: Layer | None = None
    group: Group | None = None


def ranking(network: Network) -> list[Share]:
    """Groups, or else layers with their kernels, then the rest. The fractions add up to 1.

    The order is by self time, or by device time where that is more: the host only launches a GPU's work.
    """
    kernels: dict[int | None, list[Share]] = {}
    for layer in network.layers:
        if layer.kernel:
            kernels.setdefault(layer.parent, []).append(Share(layer.name, layer.self_ns, None, layer))
    rows = [Share(group.name or "(none)", group.self_ns, 0, group=group) for group in network.groups]
    for layer in () if rows else sorted(network.layers, key=weight, reverse=True):
        if not layer.kernel:
            rows += [Share(layer.name, layer.self_ns, 0, layer), *kernels.get(layer.id, ())]
    other = network.other
    for name, time in ("(named spans)", other.named_spans_ns), ("(unknown layers)", other.unknown_layers_ns):
        if time:
            rows.append(Share(name, time, 0))
    if network.inferences.count:
        rows.append(Share("(no layer)", other.unattributed_ns, 0))
    whole = sum(row.self_ns for row in rows if row.fraction is not None) or 1
    return [row if row.fraction is None else row._replace(fraction=row.self_ns / whole) for row in rows]


def network_names(rows: Iterable[Mapping[str, Any]]) -> dict[int, str]:
    """By id, from the table `networks`. One that has no name goes by its place."""
    return {row["id"]: row["name"] or f"network {number}" for number, row in enumerate(rows, 1)}


def weight(row: Layer | Group) -> int:
    return max(row.self_ns, row.device_ns)
