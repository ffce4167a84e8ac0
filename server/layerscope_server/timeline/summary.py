"""What is known of a stream as a whole, beside its tables."""

from dataclasses import dataclass, field

MAX_PROBLEMS = 10


@dataclass(slots=True, kw_only=True)
class Summary:
    """The counts of a stream from its start. Its times are in the summaries by layer."""

    info: str = ""
    software: str = ""
    hardware: str = ""
    process: str = ""
    pid: int = 0
    bytes: int = 0
    spans: int = 0
    inferences: int = 0
    attributes: int = 0
    attribute_rows: int = 0
    """The second includes what the client measured of its threads."""
    known_keys: dict[str, int] = field(default_factory=dict)
    """How often each of a few keys was set. So a question need not read the attributes to learn that there are none."""
    names_requests: bool = False
    """Whether anything has the name of a request."""
    has_averages: bool = False
    """Whether any layer's times are only means."""
    has_timeline: bool = False
    undecoded: str | None = None
    """The release whose timeline is not decoded, if this is one."""

    evicted_inferences: int = 0
    evicted_executions: int = 0
    stray_events: int = 0
    open_inferences: int = 0
    open_executions: int = 0
    open_events: int = 0
    # From a loss packet in a file. Over a connection they go to the manifest instead.
    dropped: int = 0
    sampled_out: int = 0

    problem_count: int = 0
    problems: list[str] = field(default_factory=list)
    """The first few, each with its byte offset."""
    cut_off: str | None = None
    over_limit: str | None = None
    """The limit that the stream went past. Nothing after that is indexed."""

    @property
    def has_only_means(self) -> bool:
        """How many inferences there were is then unknown here, and not 0."""
        return self.has_averages and not self.inferences

    def add_problem(self, problem: Exception) -> None:
        self.problem_count += 1
        if len(self.problems) < MAX_PROBLEMS:
            self.problems.append(str(problem))
