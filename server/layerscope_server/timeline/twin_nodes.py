"""The entities that the ingest kernel's twin remembers, and the time that a span's children cover."""

import dataclasses
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass, field

from layerscope_server.timeline.codes import NONE, SPAN_TYPES, Pool


@dataclass(slots=True, eq=False)
class Node:
    """An entity or a waiting event. A checkpoint has these fields in this order, as does `Node` in `ingest.h`."""

    guid: int
    pool: int = Pool.OPEN
    type: int = 0  # one of ENTITY_TYPES, EVENT_TYPE, or 0 until it is known
    flags: int = 0
    network: int = NONE
    layer: int = NONE
    inference: int = NONE
    parent: int = NONE
    task: int = NONE
    backend: int = NONE
    thread: int = 0
    start: int = 0
    end: int = 0
    described: int = 0  # a layer's link from a network that was not seen loading
    running: int = 0  # children that have started and not ended
    running_since: int = 0
    folded: int = 0  # time covered by children that are no longer in `intervals`
    floor: int = 0  # where the last of those ended
    intervals: list[tuple[int, int]] = field(default_factory=list)

    @property
    def is_span(self) -> bool:
        return self.type in SPAN_TYPES

    def child_started(self, time: int) -> None:
        if not self.running:
            self.running_since = time
        self.running += 1

    def add_child(self, start: int, end: int, bound: int) -> None:
        self.intervals.append((start, end))
        if len(self.intervals) >= bound:
            self._merge(end)
            excess = max(0, len(self.intervals) - bound // 2)
            self._fold(self.intervals[:excess], NONE)
            del self.intervals[:excess]

    def children_time(self) -> int:
        """How much of this finished span had at least one child running."""
        self._merge(self.end)
        self._fold(self.intervals, self.end)
        return min(self.folded, self.end - self.start)

    def _merge(self, now: int) -> None:
        if self.running and self.running_since < now:
            self.intervals.append((self.running_since, now))
        merged: list[tuple[int, int]] = []
        for start, end in sorted(self.intervals):
            if merged and start <= merged[-1][1]:
                merged[-1] = merged[-1][0], max(merged[-1][1], end)
            else:
                merged.append((start, end))
        self.intervals = merged

    def _fold(self, intervals: list[tuple[int, int]], limit: int) -> None:
        for start, end in intervals:
            start, end = max(start, self.start, self.floor), min(end, limit)
            if start < end:
                self.folded += end - start
                self.floor = end


NODE_WORDS = [member.name for member in dataclasses.fields(Node) if member.name != "intervals"]
"""A saved node is these, then the count of its intervals, then the start and end of each."""


class Nodes:
    """Nodes by GUID. Each is in one pool, least recently used first."""

    def __init__(self) -> None:
        self._by_guid: dict[int, Node] = {}
        self.pools = [OrderedDict[int, Node]() for _ in (Pool.OPEN, Pool.SPENT, Pool.PINNED)]
        self.get = self._by_guid.get

    def typed(self, guid: int, kind: int) -> Node | None:
        return node if (node := self.get(guid)) and node.type == kind else None

    def span(self, guid: int) -> Node | None:
        return node if (node := self.get(guid)) and node.is_span else None

    def obtain(self, guid: int) -> Node:
        return self.get(guid) or self._add(Node(guid))

    def move(self, node: Node, pool: int) -> None:
        del self.pools[node.pool][node.guid]
        node.pool = pool
        self.pools[pool][node.guid] = node

    def remove(self, node: Node) -> None:
        del self._by_guid[node.guid], self.pools[node.pool][node.guid]

    def words(self) -> list[int]:
        words: list[int] = []
        for pool in self.pools:
            for node in pool.values():
                words += (getattr(node, name) for name in NODE_WORDS)
                words.append(len(node.intervals))
                words += (time for interval in node.intervals for time in interval)
        return words

    def restore(self, words: Sequence[int]) -> None:
        at = 0
        while at < len(words):
            count_at = at + len(NODE_WORDS)
            node = Node(**dict(zip(NODE_WORDS, words[at:count_at], strict=True)), intervals=[])
            intervals_at = count_at + 1
            at = intervals_at + 2 * words[count_at]
            node.intervals += ((words[i], words[i + 1]) for i in range(intervals_at, at, 2))
            self._add(node)

    def _add(self, node: Node) -> Node:
        self._by_guid[node.guid] = self.pools[node.pool][node.guid] = node
        return node
