"""Writes millions of nested spans at once, each between the two ends of its parent."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from layerscope_protocol.span_records import END, GUID_STRIDE
from layerscope_protocol.torch_trace import NONE
from layerscope_server.importers.stream import StreamWriter
from layerscope_server.importers.traces.events import Array

_WORDS = [(name, "<u8") for name in ("guid", "root", "head", "subject", "time")]
_RECORD = np.dtype([*_WORDS, ("thread", "<u4"), ("kind", "u1"), ("lane", "u1"), ("device", "<u2")])
"""As `span_records.RECORD`."""
_BATCH = 1 << 13


def levels_of(parent: Array) -> list[Array]:
    """The spans at each depth, in the order of their numbers."""
    depth, above = (parent != NONE).astype(np.int16), parent.copy()
    while len(going := np.flatnonzero(above != NONE).astype(np.int32)):  # Each round doubles the reach.
        depth[going] += depth[above[going]]
        above[going] = above[above[going]]
    order = np.argsort(depth, kind="stable").astype(np.int32)
    return list(np.split(order, np.cumsum(np.bincount(depth))[:-1]))


@dataclass(slots=True, kw_only=True)
class Forest:
    """A column for each field of a span. `parent` is a row, or `NONE`."""

    parent: Array
    start: Array
    end: Array
    thread: Array
    subject: Array
    """An index into the columns that `write` is given."""

    def write(
        self,
        writer: StreamWriter,
        subjects: list[tuple[int, int, bool]],
        described: Array,
        describe: Callable[[int, int], None],
    ) -> Iterator[float]:
        """A subject is a GUID, a kind of span, and whether it runs on a device.

        `describe` is given the row and the GUID of each span for which `described` is true, to set its attributes.
        """
        guid_of, kind_of, device_of = np.array(subjects, np.int64).reshape(-1, 3).T
        tour, first = self._tour(), writer.reserve(len(self.parent))
        origin = min(self.start.min(initial=0), 0)
        for at in range(0, len(tour), _BATCH):
            steps = tour[at : at + _BATCH].astype(np.int64)
            opens = steps >= 0
            rows = np.where(opens, steps, ~steps)
            parents, subject = self.parent[rows].astype(np.int64), self.subject[rows]
            records = np.zeros(len(rows), _RECORD)
            records["guid"] = records["root"] = first + rows * GUID_STRIDE
            records["head"] = (first + parents * GUID_STRIDE) * (opens & (parents != NONE))
            records["subject"] = guid_of[subject] * opens
            records["time"] = np.where(opens, self.start[rows], self.end[rows]) - origin
            records["thread"] = self.thread[rows]
            records["kind"] = np.where(opens, kind_of[subject], END)
            records["device"] = device_of[subject] * opens
            for row in rows[opens & described[rows]].tolist():
                describe(row, first + row * GUID_STRIDE)
            writer.add(records.tobytes())
            yield at / len(tour)

    def _tour(self) -> Array:
        """Each row where its span starts, and its complement where it ends. Siblings are in order of start."""
        levels, width = levels_of(self.parent), np.full(len(self.parent), 2, np.int32)
        for level in reversed(levels[1:]):
            np.add.at(width, self.parent[level], width[level])
        tour, opening = np.empty(2 * len(width), np.int32), np.empty(len(width), np.int32)
        for depth, level in enumerate(levels):
            level = level[np.lexsort((self.start[level], self.parent[level]))]
            parents = self.parent[level]
            before = np.cumsum(width[level], dtype=np.int32) - width[level]
            if depth:
                is_eldest = np.append(True, parents[1:] != parents[:-1])
                before += opening[parents] + 1 - np.maximum.accumulate(before * is_eldest)
            opening[level] = before
            tour[before], tour[before + width[level] - 1] = level, ~level
        return tour
