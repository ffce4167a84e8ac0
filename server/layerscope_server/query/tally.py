"""Everything that a report needs to know about some spans of one recording, in a form that adds up."""

from collections import Counter
from dataclasses import dataclass, field
from enum import IntEnum
from typing import NamedTuple

from layerscope_server.query.durations import Durations
from layerscope_server.timeline.codes import SpanKind

NONE = -1


class Subject(NamedTuple):
    """What spans are runs of."""

    kind: int
    network: int
    """An execution has its layer's. Any other span has the one that it was sent with, or `NONE`."""
    layer: int
    """`NONE` for an inference, a load, and the execution of a layer that is unknown."""
    device_time: int

    @property
    def is_inference(self) -> bool:
        return self.kind == SpanKind.INFERENCE

    @property
    def is_unknown_layer(self) -> bool:
        return self.kind == SpanKind.EXECUTION and self.layer == NONE


class Use(IntEnum):
    """What the time inside an inference went to. Summaries store these numbers."""

    ITSELF = 0
    LAYER = 1
    NAMED_SPAN = 2
    UNKNOWN_LAYER = 3
    OTHER_NETWORK = 4  # its inference or load, or a layer of it
    # These two are of the whole inference.
    COUNT = 5
    DURATION = 6


class Share(NamedTuple):
    """A key to one sum over a network's inferences."""

    network: int
    layered: int
    """1 for the inferences that have layer times, and 0 for the rest."""
    use: int
    other_network: int = NONE


class FirstPart(NamedTuple):
    """The runs of one thing in a first inference. `what` is a layer, or for `Use.OTHER_NETWORK` a network."""

    use: int
    what: int
    device_time: int
    total_ns: int
    self_ns: int


class First(NamedTuple):
    """A network's first inference."""

    start_ns: int
    id: int
    duration_ns: int
    self_ns: int
    failed: int
    parts: list[FirstPart]


class Samples(NamedTuple):
    """Of one counter. The middle four are of the periodic samples, and None if there are none."""

    periodic: int
    total: int
    min: int | None
    max: int | None
    last: tuple[int, int] | None
    """Its time and its value."""
    job_samples: int

    def merged(self, other: "Samples") -> "Samples":
        return Samples(
            self.periodic + other.periodic,
            self.total + other.total,
            min((each for each in (self.min, other.min) if each is not None), default=None),
            max((each for each in (self.max, other.max) if each is not None), default=None),
            max((each for each in (self.last, other.last) if each is not None), default=None),
            self.job_samples + other.job_samples,
        )


@dataclass(slots=True)
class Tally:
    """The sums and histograms of some spans of one recording, by its own ids."""

    durations: dict[Subject, Durations] = field(default_factory=dict)
    shares: Counter[Share] = field(default_factory=Counter)
    firsts: dict[int, First] = field(default_factory=dict)
    """By network."""
    counters: dict[int, Samples] = field(default_factory=dict)
    period: tuple[int, int] | None = None
    """From the first start or periodic sample to the last end."""
    has_loose: bool = False
    has_amended: bool = False
    """Whether any span is `loose`, and whether any needed amending: see `views.py`."""

    @property
    def spans(self) -> int:
        return sum(each.count for each in self.durations.values())

    def inferences(self) -> dict[int, Durations]:
        """Of each network that has any."""
        return {key.network: each for key, each in self.durations.items() if key.is_inference and each.count}

    def add(self, other: "Tally") -> None:
        """If both have the same first inference, `other` is taken to have seen more of it."""
        for subject, durations in other.durations.items():
            if subject not in self.durations:
                self.durations[subject] = Durations()
            self.durations[subject].add(durations)
        self.shares.update(other.shares)
        for network, first in other.firsts.items():
            if network not in self.firsts or first[:2] <= self.firsts[network][:2]:
                self.firsts[network] = first
        for counter, samples in other.counters.items():
            self.counters[counter] = self.counters[counter].merged(samples) if counter in self.counters else samples
        if other.period:
            self.cover(*other.period)
        self.has_loose |= other.has_loose
        self.has_amended |= other.has_amended

    def subtract(self, other: "Tally") -> None:
        """Take away the durations and shares of spans that are among these."""
        for subject, durations in other.durations.items():
            self.durations[subject].subtract(durations)
        self.shares.subtract(other.shares)

    def cover(self, since_ns: int, until_ns: int) -> None:
        since, until = self.period or (since_ns, until_ns)
        self.period = min(since, since_ns), max(until, until_ns)
