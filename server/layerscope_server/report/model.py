"""A report as plain values. Its JSON is these fields, which `docs/commands.md` describes."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from layerscope_server.query.caveats import Loss
from layerscope_server.query.definitions import titles
from layerscope_server.query.durations import Times
from layerscope_server.query.grouping import NO_GROUP
from layerscope_server.query.machine import Setting
from layerscope_server.query.nesting import DEEPEST
from layerscope_server.report.cost_model import Efficiency, Memory
from layerscope_server.text import inner_title


@dataclass(slots=True, kw_only=True)
class Inferences(Times):
    """Of one network. `first_ns` is 0, and `rest` has them all, if the recording lacks its start."""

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
    flops: int | None = None
    bytes: int | None = None
    activation_bytes: int | None = None
    """These three are summed over its runs. Like the next two, they leave out the layers inside it."""
    parameters: int | None = None
    weight_bytes: int | None = None
    dtype: str | None = None


@dataclass(slots=True, kw_only=True)
class Other:
    """Self time inside a network's inferences that is in none of its layers."""

    named_spans_ns: int = 0
    unknown_layers_ns: int = 0
    inner_networks_ns: int = 0
    unattributed_ns: int = 0
    without_layers_ns: int = 0
    """Inferences that have no layer times, while others have. They are in no share."""
    other_layers_ns: int = 0
    """The layers that `--layer` has left out."""


@dataclass(slots=True, kw_only=True)
class InnerNetwork:
    """Another network that ran inside this one's inferences. It has a table of its own as well."""

    id: int | None
    name: str
    time_ns: int


@dataclass(slots=True, kw_only=True)
class Group:
    """The layers of one operator, backend or block."""

    name: str | None
    layers: int = 0
    count: int = 0
    self_ns: int = 0
    device_ns: int = 0
    total_ns: int = 0
    """With what is inside its members. What is inside two of them counts once."""


@dataclass(slots=True, kw_only=True)
class Branch:
    """A block of the folded tree. Its total is its self time, and the totals of the blocks inside it."""

    name: str
    label: str
    depth: int
    op: str | None
    twins: int
    layers: list[int]
    """Those of its twins that are layers. A step of a path is none."""
    total_ns: int
    self_ns: int
    device_ns: int
    least_ns: int
    most_ns: int
    """These two are the totals of its quickest and its slowest twin."""
    is_kernel: bool


@dataclass(slots=True, kw_only=True)
class Finding:
    """Something that deserves a look, and the time that it concerns."""

    kind: str
    text: str
    time_ns: int
    layers: list[int]


@dataclass(slots=True, kw_only=True)
class Averages:
    """Of a network whose layers have only mean times. Their counts and totals are over all `with_layers`."""

    recordings: int
    inferences: int | None
    """That the means are over. If a file does not say, it is None, and that file counts as one inference."""
    layers_ns: int
    """All the layers together, in one inference."""
    on_device: bool
    """Whether they all were timed on a device."""
    whole_inferences: bool
    """Whether the inferences were timed one by one. If not, their time is that of their layers."""


@dataclass(slots=True, kw_only=True)
class Breakdown:
    """Where the time of some inferences of one network went."""

    inferences: Inferences = field(default_factory=Inferences)
    other: Other = field(default_factory=Other)
    layers: list[Layer] = field(default_factory=list)
    inner_networks: list[InnerNetwork] = field(default_factory=list)
    groups: list[Group] = field(default_factory=list)
    tree: list[Branch] = field(default_factory=list)
    """Of the layers that ran. Each block comes before those inside it."""
    averages: Averages | None = None
    efficiency: Efficiency | None = None
    memory: Memory | None = None

    @property
    def is_nested(self) -> bool:
        """Whether its tree says more than a list would."""
        return any((branch.depth or branch.twins > 1) and not branch.is_kernel for branch in self.tree)

    def titles(self) -> dict[int, str]:
        """Each layer's name, numbered in order if it is not the only one. Kernels stand under their layer."""
        on_host = [layer for layer in self.layers if not layer.kernel]
        numbered = zip(on_host, titles([layer.name for layer in on_host]), strict=True)
        return {layer.id: layer.name for layer in self.layers} | {layer.id: title for layer, title in numbered}


@dataclass(slots=True, kw_only=True)
class Split(Breakdown):
    """The inferences that have one value of an attribute, or a value in one range."""

    value: str | None
    """None for those that lack the attribute."""
    where: list[str]
    """The conditions that select just these."""


@dataclass(slots=True, kw_only=True)
class Generation:
    """Of the requests in which a network generated tokens."""

    requests: int
    prompt_tokens: int
    generated_tokens: int
    tokens_per_second: float
    """Over `total_ns`, so requests that run at once do not raise it."""
    first_token: Times
    next_token: Times
    total_ns: int
    outside_ns: int
    """The part of `total_ns` in which no inference ran."""
    other_networks_ns: int = 0
    """The part in which only other networks ran, as a draft model does."""
    phases: list[Split] = field(default_factory=list)


@dataclass(slots=True, kw_only=True)
class ProcessMemory:
    """What the whole process had resident, in those of a network's selected inferences in which that was read."""

    inferences: int
    peak_bytes: int
    p50_peak_bytes: int
    """Each inference's peak is the most that was seen in it. It is exact only if the process had never had more."""
    first_bytes: int | None
    last_bytes: int | None
    """At the end of the first and the last. None for several recordings."""


@dataclass(slots=True, kw_only=True)
class Network(Breakdown):
    id: int
    name: str
    load_ns: int = 0
    findings: list[Finding] = field(default_factory=list)
    splits: list[Split] = field(default_factory=list)
    generation: Generation | None = None
    environments: list[Setting] = field(default_factory=list)
    """Each one that differs among its recordings."""
    process_memory: ProcessMemory | None = None


@dataclass(slots=True, kw_only=True)
class Route(Times):
    """The requests of one route or pipeline. Their self time is that in which no inference ran."""

    name: str
    inferences: int
    inference_ns: int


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
class About:
    """The recording, or all of them together, and what was asked of it."""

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
    warmup_unit: str
    """`inference`, or `request` in a recording that has those."""
    sources: list[str]
    conditions: list[str]
    """On times, numbers and attributes, in words."""


@dataclass(slots=True, kw_only=True)
class Report:
    schema: int = 1
    by: str = "layer"
    split: str | None = None
    percentiles: str = "exact"
    recording: About
    loss: Loss
    networks: list[Network]
    undescribed: Undescribed
    spans: list[NamedSpan]
    counters: list[Counter]
    requests: list[Route] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


class Share(NamedTuple):
    """One row of a network's ranking: a layer, a group, or time that is in no layer."""

    name: str
    self_ns: int
    fraction: float | None
    layer: Layer | None = None
    group: Group | None = None


def ranking(network: Breakdown) -> list[Share]:
    """Groups, or else layers with their kernels, among the inner networks; then the rest.

    The fractions add up to 1. The order is by self time, or by device time where that is more: the host only
    launches a GPU's work.
    """
    kernels: dict[int | None, list[Share]] = {}
    for layer in network.layers:
        if layer.kernel:
            kernels.setdefault(layer.parent, []).append(Share(layer.name, layer.self_ns, None, layer))
    whole, beside, inner = shared_ns(network), beside_layers(network), len(network.inner_networks)
    rows = [Share(x.name or NO_GROUP, x.self_ns, x.self_ns / whole, group=x) for x in network.groups]
    rows = rows or [Share(x.name, x.self_ns, x.self_ns / whole, x) for x in network.layers if not x.kernel]
    rows += beside[:inner]
    rows.sort(key=lambda row: weight(own) if (own := row.layer or row.group) else row.self_ns, reverse=True)
    if kernels:
        rows = [each for row in rows for each in (row, *(kernels.get(row.layer.id, ()) if row.layer else ()))]
    return rows + beside[inner:]


def shared_ns(network: Breakdown) -> int:
    """The time that the rows of its ranking are fractions of. It is never 0."""
    own = [group.self_ns for group in network.groups] or [x.self_ns for x in network.layers if not x.kernel]
    return sum(own) + sum(time for _, time in _times_beside_layers(network)) or 1


def beside_layers(network: Breakdown) -> list[Share]:
    """The rows that are no layer or group: the inner networks, and then the rest."""
    whole = shared_ns(network)
    return [Share(name, time, time / whole) for name, time in _times_beside_layers(network)]


def _times_beside_layers(network: Breakdown) -> list[tuple[str, int]]:
    other = network.other
    rest = {
        "(other layers)": other.other_layers_ns,
        "(named spans)": other.named_spans_ns,
        "(unknown layers)": other.unknown_layers_ns,
    }
    times = [(inner_title(inner.name), inner.time_ns) for inner in network.inner_networks]
    times += [(name, time) for name, time in rest.items() if time]
    if network.inferences.count and (other.unattributed_ns or not network.averages):
        times.append(("(no layer)", other.unattributed_ns))
    return times


def weight(row: Layer | Group) -> int:
    return max(row.self_ns, row.device_ns)


def holders(network: Breakdown) -> dict[int, int | None]:
    """For each layer that ran, the nearest around it that did too. A mere list of modules is never called."""
    layers: dict[int | None, Layer] = {layer.id: layer for layer in network.layers}

    def holder(parent: int | None) -> int | None:
        for _ in range(DEEPEST):
            if parent not in layers or layers[parent].count:
                return parent
            parent = layers[parent].parent
        return None

    return {layer.id: holder(layer.parent) for layer in network.layers if layer.count}


def median_self_times(network: Network, others: Mapping[int, Times] | None = None) -> dict[int, float]:
    """What each layer costs an inference: its median less its children's, or else its kernels' if that is more.

    Medians do not add up, so one that has children gets no more than its mean self time. `others` stand in for the
    layers' own times, and a layer that they lack is left out.
    """
    times = {layer.id: layer for layer in network.layers if layer.count} if others is None else others
    layers = [layer for layer in network.layers if layer.id in times and network.inferences.with_layers]
    runs = {layer.id: layer.count / network.inferences.with_layers for layer in layers}
    around, inside = holders(network), defaultdict[tuple[int | None, bool], float](float)
    for layer in layers:
        inside[around.get(layer.id), layer.kernel] += times[layer.id].typical_ns * runs[layer.id]

    def on_host(id_: int) -> float:
        own, whole = times[id_], times[id_].typical_ns * runs[id_]
        return min(whole - inside[id_, False], own.self_ns / own.count * runs[id_]) if (id_, False) in inside else whole

    return {layer.id: max(on_host(layer.id), inside.get((layer.id, True), 0)) for layer in layers if not layer.kernel}
