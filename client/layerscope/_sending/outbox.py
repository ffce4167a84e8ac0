"""A stream's encoded packets, until they are written or confirmed, with an account of the spans that end in them."""

from collections import deque
from itertools import chain
from typing import NamedTuple

from layerscope_protocol import compact
from layerscope_protocol.packing import END_OF_LIFE, HEADER

_END_MARK = END_OF_LIFE.to_bytes(8, "little")
_CHUNK_OVERHEAD = 200
"""Bytes of Python objects around a chunk's packets."""


class SpanLedger:
    """What became of the spans that left the queue, over all of a process's streams."""

    def __init__(self, next_guid: int) -> None:
        self.sent = 0
        self.lost = 0
        self.unconfirmed = 0
        """Written to a link whose stream was then abandoned."""
        self.passed = next_guid
        """The starts of spans below this GUID have left the queue."""
        self.reported = (0, 0)
        """The dropped and sampled-out spans that collectors have been told of."""


class _Chunk(NamedTuple):
    """Whole packets, at the offsets from `start` to `end` of the stream. `packets` may be longer."""

    packets: bytes | bytearray
    start: int
    end: int
    spans: int

    def boundary(self, offset: int, *, after: bool, known: int = 0) -> int:
        """The chunk's nearest packet boundary on one side of `offset`. The search starts from a `known` one."""
        if not self.start < offset < self.end:
            return min(max(offset, self.start), self.end)
        packets, unpack, header = self.packets, HEADER.unpack_from, HEADER.size  # Locals are quicker in the loop.
        goal = offset - self.start
        before = at = max(known - self.start, 0)
        while at < goal:
            before, at = at, at + header + unpack(packets, at)[1]
        return self.start + (at if after or at == goal else before)

    def spans_below(self, offset: int) -> int:
        """The spans that end in whole packets below `offset`."""
        if offset >= self.end or not self.spans:
            return self.spans
        at = spans = 0
        while (end := at + HEADER.size + HEADER.unpack_from(self.packets, at)[1]) <= offset - self.start:
            if HEADER.unpack_from(self.packets, at)[0] == compact.PACKET:
                spans += compact.COUNTS.unpack_from(self.packets, at + HEADER.size)[0]
            else:  # In a chunk of spans, the GUID of the event class occurs in their end marks alone.
                spans += self.packets.count(_END_MARK, at, end)
            at = end
        return spans


class Outbox:
    """Holds packets by their offset in the stream.

    Its offsets keep this order: `confirmed`, the next to write, the highest ever written, `end`.
    """

    def __init__(self, ledger: SpanLedger, start: int, window: int) -> None:
        self.awaits_confirms = False
        """If not, bytes count as confirmed once they are written."""
        self.confirmed = self._next = self._highest_written = self.end = start
        self.held = 0
        """Bytes of memory in the chunks."""
        self._ledger = ledger
        self._window = window
        self._written: deque[_Chunk] = deque()
        self._unwritten: deque[_Chunk] = deque()
        self._spares: list[bytearray] = []
        self._spare_bytes = 0

    def __bool__(self) -> bool:
        """Whether there is something to write."""
        return bool(self._unwritten)

    @property
    def spans(self) -> int:
        return sum(chunk.spans for chunk in chain(self._written, self._unwritten))

    @property
    def spans_in_flight(self) -> int:
        """Any thread may ask."""
        return sum(chunk.spans for chunk in self._written.copy())

    def add(self, packets: bytes) -> None:
        self._append(packets, len(packets), 0)

    def lend_buffer(self) -> bytearray:
        """For `add_spans`. Buffers go round, because fresh memory would cost more than the encoding."""
        buffer = self._spares.pop() if self._spares else bytearray()
        self._spare_bytes -= len(buffer)
        return buffer

    def add_spans(self, buffer: bytearray, size: int, spans: int) -> None:
        """Take the buffer over. A few packets are copied out, so that they do not tie up a large one."""
        if size > len(buffer) // 2:
            self._append(buffer, size, spans)
        else:
            self._append(bytes(memoryview(buffer)[:size]), size, spans)
            self._recycle(buffer)
        while len(self._spares) > 1 and self.held + self._spare_bytes > self._window:
            self.lend_buffer()  # to nobody, which frees it

    def peek(self) -> memoryview:
        packets, start, end, _ = self._unwritten[0]
        return memoryview(packets)[self._next - start : end - start]

    def advance(self, count: int) -> None:
        self._next += count
        self._highest_written = max(self._highest_written, self._next)
        if self._unwritten and self._next == self._unwritten[0].end:
            self._written.append(self._unwritten.popleft())
            if not self.awaits_confirms:
                self._settle(self._next)

    def confirm(self, offset: int) -> bool:
        """Let go of what lies below `offset`. An offset that cannot be true gives False, and changes nothing."""
        if possible := self._is_boundary(offset, self._next):
            self._settle(offset)
        return possible

    def rewind(self, offset: int) -> bool:
        """Like `confirm`, on a new connection. What lies above `offset` is to be written again."""
        if possible := self._is_boundary(offset, self._highest_written):
            self._written += self._unwritten
            self._settle(offset)
            self._unwritten = self._written
            self._written = deque()
            self._next = offset
        return possible

    def drop_unwritten_spans(self) -> None:
        """Count them as lost. Other packets stay, and so does any that was begun: a collector may have it."""
        chunks, self._unwritten = self._unwritten, deque()
        if chunks:
            self.end = chunks[0].start
        for chunk in chunks:
            cut = chunk.boundary(self._highest_written, after=True) if chunk.spans else chunk.end
            spans = chunk.spans_below(cut)
            self._ledger.lost += chunk.spans - spans
            self.held -= len(chunk.packets) + _CHUNK_OVERHEAD
            self._append(chunk.packets, cut - chunk.start, spans)
        self.advance(0)

    def abandon(self) -> None:
        """Count every span as sent, unconfirmed or lost. Nothing more will be written."""
        chunks = [*self._written, *self._unwritten]
        self._written, self._unwritten, self._spares = deque(), deque(), []
        for chunk in chunks:
            written = chunk.spans_below(self._highest_written)
            sent = chunk.spans_below(self.confirmed) if self.awaits_confirms else written
            self._ledger.sent += sent
            self._ledger.unconfirmed += written - sent
            self._ledger.lost += chunk.spans - written

    def _append(self, packets: bytes | bytearray, size: int, spans: int) -> None:
        if size:
            self._unwritten.append(_Chunk(packets, self.end, self.end + size, spans))
            self.end += size
            self.held += len(packets) + _CHUNK_OVERHEAD

    def _is_boundary(self, offset: int, highest: int) -> bool:
        if not self.confirmed <= offset <= highest:
            return False
        chunk = next((chunk for chunk in chain(self._written, self._unwritten) if offset <= chunk.end), None)
        return chunk is None or chunk.boundary(offset, after=True, known=self.confirmed) == offset

    def _settle(self, offset: int) -> None:
        self.confirmed = offset
        while self._written and self._written[0].end <= offset:
            packets, _, _, spans = self._written.popleft()
            self._ledger.sent += spans
            self.held -= len(packets) + _CHUNK_OVERHEAD
            if isinstance(packets, bytearray):
                self._recycle(packets)

    def _recycle(self, buffer: bytearray) -> None:
        self._spares.append(buffer)
        self._spare_bytes += len(buffer)
