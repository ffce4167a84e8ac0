"""Makes percentiles exact. The histograms tell which bucket holds each, and one pass counts what is in those alone."""

from collections.abc import Sequence

import numpy as np

from layerscope_server.errors import UnreadableError
from layerscope_server.query.durations import BUCKET, Array, Durations, bucket_of, edges_of
from layerscope_server.query.engine import Engine
from layerscope_server.query.tally import Subject

EXACT_BELOW = 5_000_000
"""Spans. From here on, a person is shown approximate percentiles unless they ask for exact ones."""
APPROXIMATE = "Percentiles are approximate, within 0.5%. Counts and totals are exact."

_IN_TARGETS = f"""
    SELECT pool, groupArray(duration_ns), groupArray(n) FROM (
        SELECT m.pool AS pool, s.duration_ns AS duration_ns, count(*) AS n
        FROM (SELECT r, kind, network, layer, device_time, duration_ns, {BUCKET} AS bucket FROM subjects) AS s
        JOIN members AS m
          ON s.r = m.r AND s.layer = m.layer AND s.kind = m.kind AND s.network = m.network
         AND s.device_time = m.device_time
        JOIN targets AS t ON m.pool = t.pool AND s.bucket = t.bucket
        GROUP BY m.pool, s.duration_ns
    ) GROUP BY pool
"""


class Pool(Durations):
    """Durations from any number of tallies, with a note of where each came from, so that the spans can be found."""

    __slots__ = ("members", "without")

    def __init__(self) -> None:
        super().__init__()
        self.members: list[tuple[int, Subject]] = []
        """Each with the position of its extent."""
        self.without: list[int] = []
        """The durations of single spans that have been taken out."""

    def include(self, r: int, subject: Subject, durations: Durations) -> None:
        self.add(durations)
        self.members.append((r, subject))

    def absorb(self, other: "Pool") -> None:
        self.add(other)
        self.members += other.members

    def exclude(self, spans: Sequence[Durations]) -> None:
        """Each is a single span."""
        together = Durations()
        for span in spans:
            together.add(span)
            self.without.append(span.total_ns)
        self.subtract(together)


class Refinement:
    """Needs an engine only if `is_needed`, and then one with the view `subjects`."""

    def __init__(self, pools: Sequence[Pool]) -> None:
        self._open: list[tuple[Pool, list[tuple[int, int, int]]]] = []
        for pool in pools:
            ranks, unsettled = pool.open_ranks(), []
            for rank, (bucket, below) in zip(ranks, pool.locate(ranks) if ranks else (), strict=True):
                shortest, longest = edges_of(bucket)
                if shortest == longest:
                    pool.exact[rank] = shortest
                else:
                    unsettled.append((rank, bucket, below))
            if unsettled:
                self._open.append((pool, unsettled))

    @property
    def is_needed(self) -> bool:
        return bool(self._open)

    def run(self, engine: Engine) -> None:
        members = [(at, r, *subject) for at, (pool, _) in enumerate(self._open) for r, subject in pool.members]
        targets = {(at, bucket) for at, (_, unsettled) in enumerate(self._open) for _, bucket, _ in unsettled}
        engine.give("members", ["pool", "r", *Subject._fields], members)
        engine.give("targets", ["pool", "bucket"], list(targets))
        found = {at: (durations, counts) for at, durations, counts in engine.tuples(_IN_TARGETS)}
        for at, (pool, unsettled) in enumerate(self._open):
            durations, counts = found.get(at, ([], []))
            taken_out = [each for each in pool.without if (at, bucket_of(each)) in targets]
            durations, counts = np.array(durations + taken_out, np.int64), np.array(counts + [-1] * len(taken_out))
            _settle(pool, unsettled, durations, counts)


def _settle(pool: Pool, unsettled: list[tuple[int, int, int]], durations: Array, counts: Array) -> None:
    order = np.lexsort((counts, durations))  # what is taken out comes first, so that no running count is too high
    durations, counts = durations[order], counts[order]
    buckets, expected = pool.histogram()
    for rank, bucket, below in unsettled:
        shortest, longest = edges_of(bucket)
        inside = slice(durations.searchsorted(shortest), durations.searchsorted(longest, "right"))
        if counts[inside].sum() != expected[buckets.searchsorted(bucket)]:
            raise UnreadableError("the spans do not agree with their summaries: a file of spans is missing or changed")
        pool.exact[rank] = int(durations[inside][np.argmax(counts[inside].cumsum() >= rank - below)])
