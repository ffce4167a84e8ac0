"""Packet headers, and the framer that cuts a byte stream into packets."""

import struct
from collections.abc import Container
from dataclasses import dataclass, field
from enum import IntEnum
from functools import cache
from typing import NamedTuple

import construct as cs

from layerscope_protocol import attributes, compact
from layerscope_protocol.errors import InvalidArgumentError, RemoteProtocolError
from layerscope_protocol.fields import STRUCT_PREFIX, ByteOrder, Schema, build, fields

MAGIC = 0x45495434
HEADER_SIZE = 8
OPENING_SIZE = 12
"""The first header and the magic, which gives the byte order."""
MAX_BODY = 1 << 20
"""Arm NN's packets stop at 4096 bytes. This leaves other runtimes room, and bounds a reader's memory."""


class PacketType(IntEnum):
    """A header's first word: the family in bits 31..26, the id in bits 25..16, and zeros."""

    STREAM_METADATA = 0x00000000
    ACK = 0x00010000
    COUNTER_DIRECTORY = 0x00020000
    REQUEST_DIRECTORY = 0x00030000
    PERIODIC_SELECTION = 0x00040000
    PER_JOB_SELECTION = 0x00050000
    ACTIVATE_TIMELINE = 0x00060000
    DEACTIVATE_TIMELINE = 0x00070000
    TIMELINE_DIRECTORY = 0x04000000
    TIMELINE = 0x04010000
    PERIODIC_CAPTURE = 0x0C000000
    CAPTURE_BEFORE_JOB = 0x0C080000
    CAPTURE_AFTER_JOB = 0x0C090000
    # Family 60 is layerscope's own.
    LINK_ACCEPT = 0xF0000000
    LINK_LOSS = 0xF0010000
    LINK_HELLO = 0xF0020000
    LINK_RESUME = 0xF0030000
    LINK_REFUSE = 0xF0040000
    LINK_CONFIRM = 0xF0050000
    LINK_HEARTBEAT = 0xF0060000
    LINK_END = 0xF0070000
    LINK_NOTE = 0xF0080000
    LINK_DECLINE = 0xF0090000
    ATTRIBUTES = attributes.PACKET
    SPANS = compact.PACKET

    @property
    def title(self) -> str:
        return self.name.lower().replace("_", " ")


_TIMELINE = int(PacketType.TIMELINE)


@cache
def packet_schema(order: ByteOrder) -> Schema:
    f = fields(order)
    return cs.Struct("word0" / f.u32, "body" / cs.Prefixed(f.u32, cs.GreedyBytes))


# `packet_schema`'s two words, for the loops that see every packet.
HEADER = {order: struct.Struct(prefix + "II") for order, prefix in STRUCT_PREFIX.items()}


def frame(word0: int, body: bytes, order: ByteOrder = "little") -> bytes:
    if len(body) > MAX_BODY:
        raise InvalidArgumentError(f"a packet of {len(body)} bytes is over the limit of {MAX_BODY}")
    return build(packet_schema(order), {"word0": word0, "body": body})


def byte_order(opening: bytes | bytearray | memoryview) -> ByteOrder:
    """The order of a runtime's stream, from its first `OPENING_SIZE` bytes."""
    found = bytes(opening[:OPENING_SIZE])
    for order in STRUCT_PREFIX:
        if found[:4] == bytes(4) and found[HEADER_SIZE:] == MAGIC.to_bytes(4, order):
            return order
    raise RemoteProtocolError(
        0, f"expected stream metadata (4 zero bytes, a length, the magic {MAGIC:#x}), found {found.hex(' ')}"
    )


def check_header(word0: int, length: int, offset: int) -> None:
    """Raise if these words cannot be a header, after which nothing in the stream can be found."""
    if word0 & 0xFFFF:
        raise RemoteProtocolError(offset, f"expected a packet header, whose low 16 bits are 0, found {word0:#010x}")
    if length > MAX_BODY:
        raise RemoteProtocolError(offset, f"packet {word0:#010x} claims {length} bytes; the limit is {MAX_BODY}")


class RawPacket(NamedTuple):
    offset: int
    word0: int
    body: bytes

    @property
    def end(self) -> int:
        return self.offset + HEADER_SIZE + len(self.body)


@dataclass(slots=True)
class Frames:
    """Whole packets, back to back in `data`, which starts at `offset` in the stream."""

    offset: int
    data: memoryview
    packets: list[RawPacket] = field(default_factory=list)


class Framer:
    """Takes a stream in pieces of any size and gives whole packets.

    Without an `order`, the stream must open with metadata. `watch` limits the packets that are copied out
    one by one. After a bad header, `error` is set and the rest is ignored; what came before still comes out.
    """

    def __init__(self, order: ByteOrder | None = None, *, watch: Container[int] | None = None) -> None:
        self.order = order
        self.offset = 0
        self.packet_count = 0
        self.error: RemoteProtocolError | None = None
        self._watch = watch
        self._pending = bytearray()
        self.due = HEADER_SIZE if order else OPENING_SIZE
        """The size that what is pending must reach before more can be said."""

    @property
    def pending(self) -> bytes:
        """The start of a packet whose end has not come."""
        return bytes(self._pending)

    def feed(self, data: bytes) -> Frames:
        frames = Frames(self.offset, memoryview(b""))
        if self.error:
            return frames
        if len(self._pending) + len(data) < self.due:
            self._pending += data
            return frames
        if self._pending:
            data = b"".join((self._pending, data))
        at, count, size, watch = 0, 0, len(data), self._watch
        try:
            self.order = self.order or byte_order(data)
            unpack = HEADER[self.order].unpack_from
            self.due = HEADER_SIZE
            while at + HEADER_SIZE <= size:
                word0, length = unpack(data, at)
                if word0 != _TIMELINE or length > MAX_BODY:  # spares nearly every packet the call
                    check_header(word0, length, self.offset + at)
                end = at + HEADER_SIZE + length
                if end > size:
                    self.due = end - at
                    break
                if watch is None or word0 in watch:
                    frames.packets.append(RawPacket(self.offset + at, word0, data[at + HEADER_SIZE : end]))
                at, count = end, count + 1
        except RemoteProtocolError as error:
            self.error = error
        self._pending = bytearray() if self.error else bytearray(data[at:])
        self.offset += at
        self.packet_count += count
        frames.data = memoryview(data)[:at]
        return frames

    def cut_off(self) -> RemoteProtocolError | None:
        """What is wrong if the stream ends here."""
        return cut_off_error(self.offset, len(self._pending), self.due) if self._pending else None


def cut_off_error(offset: int, arrived: int, due: int) -> RemoteProtocolError:
    return RemoteProtocolError(offset, f"the stream is cut off mid-packet, after {arrived} of {due} bytes")
