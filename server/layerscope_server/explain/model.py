"""An explanation as plain values. Its JSON is these fields, which `docs/explain.md` describes."""

from dataclasses import dataclass, field
from enum import StrEnum

from layerscope_server.query.caveats import Loss

MAIN_CAUSE = 0.25
"""The share of an excess from which a part is named for it."""


class Pattern(StrEnum):
    """How a slow inference stands among those around it."""

    FIRST = "first"
    STALL = "stall"
    BURST = "burst"
    SHIFT = "shift"
    ORDINARY = "ordinary"
    WORK = "work"


@dataclass(slots=True, kw_only=True)
class Cause:
    """A part of the inference that took longer than usual. For a shift to faster, one that took less."""

    kind: str
    """`layer`, `device`, `span`, `inference` (of another network), `gap`, or what layers are grouped by."""
    name: str
    title: str
    layer: int | None
    """The layer's id. For a gap, that of the layer after it, if there is one."""
    time_ns: int
    usual_ns: int
    excess_ns: int
    share: float
    """Of the whole excess."""


@dataclass(slots=True, kw_only=True)
class BlockCause:
    """A block of the folded tree, with all that is in it."""

    name: str
    label: str
    depth: int
    twins: int
    time_ns: int
    usual_ns: int
    excess_ns: int
    share: float


@dataclass(slots=True, kw_only=True)
class Activity:
    """Work on another thread or task, at the same time."""

    kind: str
    """`inference`, `layer`, `span` or `load`."""
    name: str
    threads: list[int]
    overlap_ns: int
    share: float
    usual_share: float
    """Of the inference that it overlapped, and of a usual one."""
    unusual: bool


@dataclass(slots=True, kw_only=True)
class Reading:
    """A counter, in its unit. A delta is a rate, for each second."""

    id: int
    name: str
    unit: str | None
    kind: str
    value: float
    usual: float
    unusual: bool


@dataclass(slots=True, kw_only=True)
class Reason:
    """Something that held an inference up."""

    kind: str
    """`gc`, `off_cpu`, `page_faults` or `concurrent`."""
    text: str
    value: int
    usual: int
    """Both are nanoseconds, but for page faults."""


@dataclass(slots=True, kw_only=True)
class Evidence:
    """What sets some inferences apart from the usual ones."""

    text: str = ""
    reasons: list[Reason] = field(default_factory=list)
    causes: list[Cause] = field(default_factory=list)
    tree: list[BlockCause] = field(default_factory=list)
    """In the order of a walk. It is empty if the layers neither nest nor repeat."""
    meanwhile: list[Activity] = field(default_factory=list)
    counters: list[Reading] = field(default_factory=list)


@dataclass(slots=True, kw_only=True)
class Inference(Evidence):
    """One inference, with why it took as long as it did."""

    number: int
    id: int
    start_ns: int
    duration_ns: int
    excess_ns: int
    """Over the network's median."""
    expected_ns: int
    """What like work takes. It is the median, if attributes do not tell the inferences apart."""
    usual_ns: int
    """What it is set against. Its text and the shares of its evidence are of the excess over this."""
    failed: bool
    pattern: Pattern
    attributes: dict[str, str] = field(default_factory=dict)


@dataclass(slots=True, kw_only=True)
class Shift(Evidence):
    """A lasting change in the inferences' time. Its evidence sets the stretch after it against that before."""

    number: int
    """The inference with which it began."""
    start_ns: int
    settled: int
    """The first at the new level: later than `number` if the shift was gradual."""
    until: int
    """The last at the new level."""
    before_ns: int
    after_ns: int
    change_percent: float


@dataclass(slots=True, kw_only=True)
class NetworkExplanation:
    """Of one network in one recording."""

    recording: str
    id: int
    name: str
    split: str | None = None
    """Which of its inferences these are, as in `phase=decode`."""
    count: int
    with_layers: int
    """Both include the warm-up."""
    among: int
    """How many they are set against, with themselves. It is more than `count` if the selection is narrow."""
    median_ns: int
    """Of the selected ones, as in a report."""
    usual_ns: int
    """The median of those that they are set against, but for any that failed."""
    stalls: int
    """Inferences that stand out from those around them."""
    shift_count: int
    shifts: list[Shift]
    """The largest few, in order of time."""
    inferences: list[Inference]


@dataclass(slots=True, kw_only=True)
class Explanation:
    schema: int = 1
    by: str
    recording: str
    """With commas between, if there are several."""
    process: str
    conditions: list[str]
    networks: list[NetworkExplanation]
    loss: Loss
    notes: list[str]
