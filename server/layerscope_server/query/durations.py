"""The durations of a set of spans, in a form that adds up: exact sums, and a histogram for the percentiles."""

from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from layerscope_server.text import UNKNOWN_NS, Unknown

Array: TypeAlias = Any
PERCENTS = (50, 95, 99)

# A bucket holds the durations that share their first eight bits, so its middle is within 0.4% of each. The numbering
# runs on across powers of two in such a way that a logarithm which is off in its last bit gives the same bucket.
_DROPPED_BITS = "greatest(CAST(floor(log2(greatest(duration_ns, 1))) AS BIGINT) - 7, 0)"
BUCKET = f"128 * {_DROPPED_BITS} + bitShiftRight(duration_ns, {_DROPPED_BITS})"
_MOST_CHUNKS = 64
_FIELDS = "count", "total_ns", "self_ns", "failed", "mean_ns", "min_ns", "p50_ns", "p95_ns", "p99_ns", "max_ns"


def bucket_of(duration: int) -> int:
    dropped = max(duration.bit_length() - 8, 0)
    return 128 * dropped + (duration >> dropped)


def edges_of(bucket: int) -> tuple[int, int]:
    """Its shortest and its longest duration."""
    dropped = max(bucket // 128 - 1, 0)
    shortest = (bucket - 128 * dropped) << dropped
    return shortest, shortest + (1 << dropped) - 1


def rows_by(values: Array) -> dict[int, Array]:
    """The places of each value, in order."""
    order = np.argsort(values, kind="stable")
    starts = np.flatnonzero(values[order][1:] != values[order][:-1]) + 1
    return {int(values[rows[0]]): rows for rows in np.split(order, starts) if len(rows)}


def rank_of(percent: int, count: int) -> int:
    """From 1. Every percentile in layerscope is the duration of this nearest rank."""
    return max(-(-percent * count // 100), 1)


@dataclass(slots=True, kw_only=True)
class Times:
    """The figures of a set of spans. Percentiles are by nearest rank. All are 0 if there are no spans."""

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

    @property
    def typical_ns(self) -> int:
        """The median, or the mean where the source has no more."""
        return self.mean_ns if type(self.p50_ns) is Unknown else self.p50_ns


def times_of(durations: Array, failed: int = 0) -> Times:
    """Exact, of spans that are at hand, and have nothing inside them."""
    if not (count := len(durations)):
        return Times()
    ordered = np.sort(durations).tolist()
    total = sum(ordered)
    return Times(
        count=count,
        total_ns=total,
        self_ns=total,
        min_ns=ordered[0],
        mean_ns=(2 * total + count) // (2 * count),
        **{f"p{percent}_ns": ordered[rank_of(percent, count) - 1] for percent in PERCENTS},
        max_ns=ordered[-1],
        failed=failed,
    )


class Durations:
    """With a count of 0 it may still carry a correction to the self time of others."""

    __slots__ = (
        "_chunks", "averaged", "count", "exact", "failed", "max_ns", "min_ns", "self_ns", "since_ns", "total_ns",
    )  # fmt: skip

    def __init__(
        self,
        count: int = 0,
        total_ns: int = 0,
        self_ns: int = 0,
        failed: int = 0,
        min_ns: int | None = None,
        max_ns: int | None = None,
        histogram: tuple[Array, Array] | None = None,
        since_ns: int = 0,
    ) -> None:
        """`histogram` is the buckets in order, and the count in each."""
        self.count, self.total_ns, self.self_ns, self.failed = count, total_ns, self_ns, failed
        self.min_ns, self.max_ns = min_ns, max_ns
        """None if the span that had it was taken away. It is then found like a percentile."""
        self.since_ns = since_ns
        """When the earliest started, by which layers can be put in the order that they run."""
        self.exact: dict[int, int] = {}
        """Durations by rank, where the spans themselves have been asked."""
        self._chunks = [] if histogram is None else [histogram]
        self.averaged = False
        """Whether some are known only by their sum. The histogram then lacks those, and tells nothing."""

    @classmethod
    def of_sums(
        cls,
        count: int,
        total_ns: int,
        self_ns: int,
        *,
        min_ns: int | None = None,
        p50_ns: int | None = None,
        max_ns: int | None = None,
    ) -> "Durations":
        self = cls(count, total_ns, self_ns, 0, min_ns, max_ns)
        self.averaged, self.exact = True, {} if p50_ns is None else {rank_of(50, count): p50_ns}
        return self

    @classmethod
    def of_one(cls, duration_ns: int, self_ns: int, failed: int) -> "Durations":
        histogram = np.array([bucket_of(duration_ns)]), np.array([1])
        return cls(1, duration_ns, self_ns, failed, duration_ns, duration_ns, histogram)

    def add(self, other: "Durations") -> None:
        self.averaged |= other.averaged
        if self.averaged and other.count:  # Two medians do not make a third.
            self.exact = {} if self.count else other.exact
        if not self.count:
            self.min_ns, self.max_ns, self.since_ns = other.min_ns, other.max_ns, other.since_ns
        elif other.count:
            self.since_ns = min(self.since_ns, other.since_ns)
            self.min_ns = None if self.min_ns is None or other.min_ns is None else min(self.min_ns, other.min_ns)
            self.max_ns = None if self.max_ns is None or other.max_ns is None else max(self.max_ns, other.max_ns)
        self.count += other.count
        self.total_ns += other.total_ns
        self.self_ns += other.self_ns
        self.failed += other.failed
        self._chunks += other._chunks
        if len(self._chunks) > _MOST_CHUNKS:
            self.histogram()

    def subtract(self, other: "Durations") -> None:
        """Take away spans that are among these."""
        if other.count and other.min_ns == self.min_ns:
            self.min_ns = None
        if other.count and other.max_ns == self.max_ns:
            self.max_ns = None
        self.count -= other.count
        self.total_ns -= other.total_ns
        self.self_ns -= other.self_ns
        self.failed -= other.failed
        self._chunks += [(buckets, -counts) for buckets, counts in other._chunks]

    def histogram(self) -> tuple[Array, Array]:
        """The buckets that are in use, in order, and the count in each."""
        if len(self._chunks) > 1:
            buckets, counts = map(np.concatenate, zip(*self._chunks, strict=True))
            totals = np.bincount(buckets, counts)  # as floats, which are exact up to 2**53 spans
            used = np.flatnonzero(totals)
            self._chunks = [(used, totals[used].astype(np.int64))]
        return self._chunks[0] if self._chunks else (np.zeros(0, np.int64), np.zeros(0, np.int64))

    def open_ranks(self) -> list[int]:
        """Those whose durations `times` needs, and the sums do not tell."""
        if self.averaged or (self.count <= 2 and self.min_ns is not None and self.max_ns is not None):
            return []
        ranks = {1, self.count, *(rank_of(percent, self.count) for percent in PERCENTS)}
        return sorted(rank for rank in ranks if self._known(rank) is None) if self.count else []

    def locate(self, ranks: list[int]) -> list[tuple[int, int]]:
        """For each rank, its bucket, and how many spans are in earlier ones."""
        buckets, counts = self.histogram()
        so_far = counts.cumsum()
        places = so_far.searchsorted(ranks)
        return list(zip(buckets[places].tolist(), (so_far[places] - counts[places]).tolist(), strict=True))

    def times(self) -> dict[str, int]:
        """The fields of `Times`."""
        if not self.count:
            return {}
        count = self.count
        ranks = 1, *(rank_of(percent, count) for percent in PERCENTS), count
        found = list(map(self._known, ranks))
        if self.averaged:
            told = self.min_ns, self.exact.get(ranks[1]), None, None, self.max_ns
            found = [UNKNOWN_NS if each is None else each for each in told]
        elif None in found:
            estimates = [self._middle(bucket) for bucket, _ in self.locate(list(ranks))]
            found = [estimate if known is None else known for known, estimate in zip(found, estimates, strict=True)]
        sums = count, self.total_ns, self.self_ns, self.failed, (2 * self.total_ns + count) // (2 * count)
        return dict(zip(_FIELDS, (*sums, *found), strict=True))  # type: ignore[arg-type]

    def _known(self, rank: int) -> int | None:
        if self.count == 1:
            return self.total_ns
        if self.min_ns is not None and (rank == 1 or self.min_ns == self.max_ns):
            return self.min_ns
        if self.max_ns is not None and rank == self.count:
            return self.max_ns
        return self.exact.get(rank)

    def _middle(self, bucket: int) -> int:
        middle = max(sum(edges_of(bucket)) // 2, self.min_ns or 0)
        return middle if self.max_ns is None else min(middle, self.max_ns)
