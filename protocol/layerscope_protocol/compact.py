"""The compact packet, which has the starts and ends of spans in a few bytes each. This imports no `construct`.

It stands for the timeline messages that `span_encoder` would otherwise write. Its schema is in `compact_schema`, and
`client/core/compact.h` writes the same bytes. Each packet is read on its own, so any may be lost or sent again.
"""

import struct
from collections.abc import Iterator
from typing import NamedTuple

from layerscope_protocol.packing import HEADER, PACKET_SIZE
from layerscope_protocol.span_records import END, GUID_STRIDE

PACKET = 0xF0110000
COUNTS = struct.Struct("<II")
"""What a body opens with: how many spans end in it, and the size of its steps. The steps' times follow those."""

KIND, OWN_GUID, OWN_THREAD, OWN_HEAD, OWN_TASK, ON_DEVICE = 3, 4, 8, 16, 32, 64
FAILED = OWN_HEAD
"""The bits of a step's first byte. A field that is not its own is what the steps before would suggest."""
MOST_NESTED = 64

_FULL = PACKET_SIZE - HEADER.size - COUNTS.size - 64
_MASK, _HALF = (1 << 64) - 1, 1 << 63
_LONGEST_VARINT = 10


class Edge(NamedTuple):
    """The start or the end of a span. 0 is no GUID."""

    kind: int
    guid: int
    time: int
    thread: int
    subject: int
    """What a start is an execution of, or the label of what made an end a failure."""
    head: int = 0
    task: int = 0
    device: bool = False


def _put(data: bytearray, value: int) -> None:
    while value >= 0x80:
        data.append(value & 0x7F | 0x80)
        value >>= 7
    data.append(value)


def _zigzag(change: int) -> int:
    if -_HALF <= change < _HALF:
        return 2 * change if change >= 0 else -2 * change - 1
    return _zigzag((change + _HALF & _MASK) - _HALF)  # A difference wraps round at 64 bits.


class Writer:
    """Fills one packet."""

    def __init__(self) -> None:
        self._steps, self._times, self._open = bytearray(), bytearray(), list[int]()
        self._ended = self._guid = self._thread = self._subject = self._time = self._task = 0

    def add(self, edge: tuple[int, int, int, int, int, int, int, bool]) -> bool:
        """Takes the fields of an `Edge`, and says whether the packet is now full."""
        kind, guid, time, thread, subject, head, task, device = edge
        steps, opened = self._steps, self._open
        first, innermost = len(steps), opened[-1] if opened else 0
        steps.append(kind)
        if guid != (innermost if kind == END else self._guid + GUID_STRIDE & _MASK):
            self._field(first, OWN_GUID, _zigzag(guid - self._guid))
        if thread != self._thread:
            self._thread = self._field(first, OWN_THREAD, thread)
        if kind == END:
            if subject:
                self._field(first, FAILED, subject)
            if guid == innermost:
                del opened[-1:]
            self._ended += 1
        else:
            if head != innermost:
                self._field(first, OWN_HEAD, _zigzag(head and head - guid))
            if task != self._task:
                self._task = self._field(first, OWN_TASK, task)
            if device:
                steps[first] |= ON_DEVICE
            _put(steps, _zigzag(subject - self._subject))
            self._subject, self._guid = subject, guid
            if len(opened) < MOST_NESTED:
                opened.append(guid)
        _put(self._times, _zigzag(time - self._time))
        self._time = time
        return len(steps) + len(self._times) >= _FULL

    def _field(self, first: int, bit: int, value: int) -> int:
        self._steps[first] |= bit
        _put(self._steps, value)
        return value

    def body(self) -> bytes:
        return COUNTS.pack(self._ended, len(self._steps)) + self._steps + self._times if self._steps else b""


class UnreadableError(ValueError):
    """The rest of a body cannot be read."""


def _read_varint(data: Iterator[int]) -> int:
    value = 0
    for place in range(_LONGEST_VARINT):
        if (byte := next(data, None)) is None:
            break
        value |= (byte & 0x7F) << 7 * place
        if byte < 0x80:
            return value & _MASK
    raise UnreadableError("a number is cut off, or too long")


def _read_change(data: Iterator[int]) -> int:
    value = _read_varint(data)
    return value >> 1 ^ -(value & 1)


def edges_in(body: bytes) -> Iterator[Edge]:
    """Raises `UnreadableError` after those that are whole."""
    if len(body) < COUNTS.size or (end := COUNTS.size + COUNTS.unpack_from(body)[1]) > len(body):
        raise UnreadableError("its steps are longer than it is")
    steps, times, opened = iter(body[COUNTS.size : end]), iter(body[end:]), list[int]()
    latest = thread = subject = time = task = 0
    for step in steps:
        kind, innermost = step & KIND, opened[-1] if opened else 0
        if step >= (OWN_TASK if kind == END else 2 * ON_DEVICE):
            raise UnreadableError(f"a step starts with {step:#x}")
        guid = innermost if kind == END else latest + GUID_STRIDE & _MASK
        guid = latest + _read_change(steps) & _MASK if step & OWN_GUID else guid
        thread = _read_varint(steps) & 0xFFFFFFFF if step & OWN_THREAD else thread
        time = time + _read_change(times) & _MASK
        if kind == END:
            if guid == innermost:
                del opened[-1:]
            yield Edge(kind, guid, time, thread, _read_varint(steps) if step & FAILED else 0)
            continue
        head = (change := _read_change(steps)) and guid + change & _MASK if step & OWN_HEAD else innermost
        task = _read_varint(steps) if step & OWN_TASK else task
        subject, latest = subject + _read_change(steps) & _MASK, guid
        if len(opened) < MOST_NESTED:
            opened.append(guid)
        yield Edge(kind, guid, time, thread, subject, head, task, bool(step & ON_DEVICE))
