"""The parts of a report that come from what layers cost. Their fields are in the JSON: see `docs/efficiency.md`."""

from dataclasses import dataclass, field
from enum import StrEnum

from layerscope_server.query.machine import Peaks


class Bound(StrEnum):
    COMPUTE = "compute"
    MEMORY = "memory"
    OVERHEAD = "overhead"


@dataclass(slots=True, kw_only=True)
class Rate:
    """Of the runs of some layers whose costs are known. Without peaks, its last three fields are None."""

    name: str
    op: str | None
    layers: list[int]
    dtype: str | None
    time_ns: int
    flops: int
    bytes: int | None
    estimated: bool
    """Whether any of its costs were worked out from inputs of other sizes."""
    limit_ns: int | None = None
    """The least time that the machine could do this in."""
    saving_ns: int | None = None
    bound: str | None = None

    @property
    def flops_per_second(self) -> float:
        return 1e9 * self.flops / max(self.time_ns, 1)

    @property
    def bytes_per_second(self) -> float:
        return 1e9 * (self.bytes or 0) / max(self.time_ns, 1)


@dataclass(slots=True, kw_only=True)
class Efficiency:
    """How near some inferences came to the machine's limit."""

    total: Rate
    coverage: float
    """The share of their time that `total` is of."""
    device_time: bool
    """Whether its times are a device's. They are then of only the inferences that have those."""
    peaks: Peaks | None
    at_once: float
    """How many of them ran at a time, on average, while any did."""
    blocks: list[Rate] = field(default_factory=list)
    layers: list[Rate] = field(default_factory=list)
    """In both, the largest saving comes first, or else the longest time."""


@dataclass(slots=True, kw_only=True)
class Holding:
    """The memory of some layers, without what is inside them."""

    name: str
    op: str | None
    layers: list[int]
    parameters: int | None
    weight_bytes: int | None
    activation_bytes: int | None
    """Of the tensors that they make, in a mean inference."""


@dataclass(slots=True, kw_only=True)
class Memory:
    """What some inferences' tensors take."""

    total: Holding
    peak_bytes: int | None
    """The most that the tensors which one inference made held at once."""
    peak_layer: int | None
    peak_name: str | None
    peak_estimated: bool
    cache_bytes: int | None
    """The largest cache that a step was given."""
    cache_bytes_per_token: int | None
    blocks: list[Holding] = field(default_factory=list)
    layers: list[Holding] = field(default_factory=list)
    """In both, the largest comes first."""
