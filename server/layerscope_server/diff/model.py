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
    NO_INTERVAL = "no_interval"
    """It is one mean against another, so the change is known, and the noise is not."""


class Outcome(StrEnum):
    """Of the check that `--fail-above` asks for."""

    PASSED = "passed"
    FAILED = "failed"
    UNDECIDED = "undecided"


class Kind(StrEnum):
    """What a row is of."""

    INFERENCE = "inference"
    LAYER = "layer"
    BLOCK = "block"
    REPLACED = "replaced"
    """The layers of one block that have no partner, taken together on each side."""
    EDITS = "edits"
    """The whole inference as it would be, had only the layers with no partner changed."""
    TOKEN = "token"
    """A decode step with the time since the one before, as for sampling."""
    NO_LAYER = "no_layer"


@dataclass(slots=True, kw_only=True)
class Change:
    """The times are typical ones, in one inference, and the change is their ratio."""

    network: str
    name: str
    title: str
    """The name, numbered if it repeats."""
    kind: Kind = Kind.LAYER
    base_name: str | None = None
    """A layer's, if it was renamed."""
    op: str | None = None
    base_backend: str | None = None
    new_backend: str | None = None
    device_time: bool = False
    base_count: int
    new_count: int
    base_ns: int | None = None
    new_ns: int | None = None
    share: float
    """Of the inference, on the side where it is greater."""
    change_percent: float | None = None
    low_percent: float | None = None
    high_percent: float | None = None
    verdict: Verdict = Verdict.TOO_FEW
    regressed: bool = False
    suspect: bool = False
    """It is not shown to be beyond the limit, but the signs are strong enough that the check cannot pass."""

    @property
    def has_changed(self) -> bool:
        return self.verdict in (Verdict.SLOWER, Verdict.FASTER)

    @property
    def added_ns(self) -> int:
        return self.new_ns - self.base_ns if self.base_ns and self.new_ns else 0


@dataclass(slots=True, kw_only=True)
class BlockChange(Change):
    """Of a block of the folded tree, with all that is in it. Its title is its label."""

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
    compared_in: str | None = None
    """The row of `replaced` that it is part of."""
    is_shared_block: bool = False
    """Both sides have layers inside it, as a PyTorch module and its export do. Only its self time is unmatched."""


@dataclass(slots=True, kw_only=True)
class Outlook:
    """For the whole inference, in recordings that were made apart."""

    seen_low_percent: float
    seen_high_percent: float
    """What these runs themselves show."""
    slower_share: float
    """How often a new inference is slower than one of the base, when each is drawn at random."""
    rerun_low_percent: float
    rerun_high_percent: float
    """What other runs of the two might show. With one run a side, it is only a guess."""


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
    """Whether the layers' times are scaled so that the median layer is as in the base."""
    on_cpu: bool = False
    """Whether the times leave out that in which other work kept the thread off the CPU."""
    work_change: str | None = None
    """How the mix of its inputs differs, if it does."""
    equal_work: bool = True
    """False if the sides have too few inputs in common. No layer then fails the check."""
    means: Kind | None = None
    """`layer` if some run has only means of its layers, and `inference` if it has no single inferences either."""
    partial: bool = False
    """Whether such a run may lack layers. The whole is then not compared."""
    partly_summed: bool = False
    """Whether some runs have timed inferences, and others only their layers' sum. The whole is then not compared."""
    inference: Change
    outlook: Outlook | None = None
    edits: Change | None = None
    token: Change | None = None
    """Only if the time between steps has changed by enough to matter."""
    no_layer: Change | None = None
    layers: list[Change] = field(default_factory=list)
    replaced: list[Change] = field(default_factory=list)
    tree: list[BlockChange] = field(default_factory=list)
    """The new side's, in the order of a walk. It is empty if the layers neither nest nor repeat."""
    changed: list[Change] = field(default_factory=list)
    """All that clearly changed, each thing once: a block stands for twins that changed together."""
    added: list[Unmatched] = field(default_factory=list)
    removed: list[Unmatched] = field(default_factory=list)
    moved: list[Change] = field(default_factory=list)

    @property
    def wholes(self) -> list[Change]:
        """The rows that are of the whole inference, in one way or another."""
        return [self.inference, *filter(None, (self.edits, self.token))]


@dataclass(slots=True, kw_only=True)
class Source:
    """One recording of a side."""

    id: str
    process: str
    loss: Loss
    notes: list[str]


@dataclass(slots=True, kw_only=True)
class Difference:
    """Something that the sides were run with, and every value that it has on each."""

    key: str
    base: list[str | float]
    new: list[str | float]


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
    paired: bool = False
    """Whether the runs took turns, round by round."""
    warmup: int | None = None
    """None for the default."""
    regressions: list[Change] = field(default_factory=list)
    """Of layers."""
    undecided: list[str] = field(default_factory=list)
    """What could not be compared, and why."""
    unsettled: list[str] = field(default_factory=list)
    """What the noise leaves open, and what would settle it."""
    networks: list[NetworkDiff] = field(default_factory=list)
    added_networks: list[str] = field(default_factory=list)
    removed_networks: list[str] = field(default_factory=list)
    base: list[Source]
    new: list[Source]
    differences: list[Difference] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
