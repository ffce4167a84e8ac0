"""A comparison as plain values. Its JSON is these fields, which `docs/regressions.md` describes."""

from dataclasses import dataclass, field
from enum import StrEnum

from layerscope_server.query.caveats import Loss


class Verdict(StrEnum):
    """What can be said of one row."""

    SLOWER = "slower"
    FASTER = "faster"
    NO_CLEAR_CHANGE = "no_clear_change"
    TOO_FEW = "too_few"


class Outcome(StrEnum):
    """Of the check that `--fail-above` asks for."""

    PASSED = "passed"
    FAILED = "failed"
    UNDECIDED = "undecided"


@dataclass(slots=True, kw_only=True)
class Change:
    """Of a layer, the time in no layer, or the whole inference. The times are typical ones, in one inference."""

    network: str
    name: str
    title: str
    """The name, numbered if it repeats."""
    op: str | None = None
    base_backend: str | None = None
    new_backend: str | None = None
    device_time: bool = False
    base_count: int
    new_count: int
    base_ns: int | None
    new_ns: int | None
    share: float
    """Of the inference, on the side where it is greater."""
    change_percent: float | None = None
    low_percent: float | None = None
    high_percent: float | None = None
    verdict: Verdict = Verdict.TOO_FEW
    regressed: bool = False


@dataclass(slots=True, kw_only=True)
class BlockChange(Change):
    """Of a block of the folded tree, with all that is in it. Its title is its label. It is no part of the check."""

    depth: int
    twins: int


@dataclass(slots=True, kw_only=True)
class Unmatched:
    """A layer that only one side has."""

    name: str
    title: str
    op: str | None
    backend: str | None
    time_ns: int | None
    share: float


@dataclass(slots=True, kw_only=True)
class NetworkDiff:
    name: str
    base_name: str
    split: str | None = None
    """Which of its inferences these are, as in `phase=decode`. Both names then end in that."""
    base_runs: int
    new_runs: int
    """The recordings that were used: those with enough of its inferences, less the disturbed."""
    disturbed_runs: int
    between_runs: bool
    """Whether the intervals allow for the variation between runs."""
    relative: bool = False
    """Whether the layers' changes are measured against that of the median layer."""
    inference: Change
    no_layer: Change | None = None
    layers: list[Change] = field(default_factory=list)
    tree: list[BlockChange] = field(default_factory=list)
    """The new side's, in the order of a walk. It is empty if the layers neither nest nor repeat."""
    added: list[Unmatched] = field(default_factory=list)
    removed: list[Unmatched] = field(default_factory=list)
    moved: list[Change] = field(default_factory=list)


@dataclass(slots=True, kw_only=True)
class Source:
    """One recording of a side."""

    id: str
    process: str
    loss: Loss
    notes: list[str]


@dataclass(slots=True, kw_only=True)
class Diff:
    schema: int = 1
    by: str = "layer"
    outcome: Outcome | None = None
    """None if no check was asked for."""
    summary: str = ""
    fail_above_percent: float | None
    min_share_percent: float
    confidence: float
    regressions: list[Change] = field(default_factory=list)
    undecided: list[str] = field(default_factory=list)
    """What could not be compared, and why."""
    networks: list[NetworkDiff] = field(default_factory=list)
    added_networks: list[str] = field(default_factory=list)
    removed_networks: list[str] = field(default_factory=list)
    base: list[Source]
    new: list[Source]
    notes: list[str] = field(default_factory=list)
