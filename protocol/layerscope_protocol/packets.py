"""Every packet as a value, with the schema of its body."""

from dataclasses import dataclass
from functools import cache
from typing import TypeAlias

import construct as cs

from layerscope_protocol import link
from layerscope_protocol.attributes import Kind
from layerscope_protocol.compact_schema import Spans, spans_schema
from layerscope_protocol.counter_directory import CounterDirectory, counter_directory_schema
from layerscope_protocol.fields import Schema, build, fields, parse, record, tupled
from layerscope_protocol.framing import HEADER_SIZE, PacketType, RawPacket, frame
from layerscope_protocol.messages import (
    ARMNN_LAYOUT,
    Layout,
    Message,
    TimelineDirectory,
    decode_messages,
    message_schema,
    timeline_directory_schema,
)
from layerscope_protocol.metadata import StreamMetadata, metadata_schema

Values: TypeAlias = tuple[tuple[int, int], ...]
"""Pairs of a counter's uid and its value."""


@dataclass(frozen=True, slots=True)
class Ack:
    pass


@dataclass(frozen=True, slots=True)
class RequestDirectory:
    pass


@dataclass(frozen=True, slots=True)
class ActivateTimeline:
    pass


@dataclass(frozen=True, slots=True)
class DeactivateTimeline:
    pass


@dataclass(frozen=True, slots=True)
class PeriodicSelection:
    """A command, or its echo. A period of 0 stops sampling, and so does None, which is an empty body."""

    period_us: int | None = None
    uids: tuple[int, ...] = ()


@dataclass(frozen=True, slots=True)
class PerJobSelection:
    """A command, or its echo. None is an empty body, which turns per-job capture off."""

    object_id: int | None = None
    uids: tuple[int, ...] = ()


@dataclass(frozen=True, slots=True)
class PeriodicCapture:
    timestamp: int
    values: Values


@dataclass(frozen=True, slots=True)
class CaptureBeforeJob:
    timestamp: int
    object_id: int
    values: Values


@dataclass(frozen=True, slots=True)
class CaptureAfterJob:
    timestamp: int
    object_id: int
    values: Values


@dataclass(frozen=True, slots=True)
class Timeline:
    messages: tuple[Message, ...]


@dataclass(frozen=True, slots=True)
class Attribute:
    """`kind` is an `attributes.Kind`, and `span` a GUID."""

    kind: str
    span: int
    key: str
    value: str


@dataclass(frozen=True, slots=True)
class Attributes:
    attributes: tuple[Attribute, ...]


@dataclass(frozen=True, slots=True)
class UnknownPacket:
    word0: int
    body: bytes


Command: TypeAlias = RequestDirectory | PeriodicSelection | PerJobSelection | ActivateTimeline | DeactivateTimeline
Packet: TypeAlias = (
    StreamMetadata
    | Ack
    | Command
    | CounterDirectory
    | PeriodicCapture
    | CaptureBeforeJob
    | CaptureAfterJob
    | TimelineDirectory
    | Timeline
    | Attributes
    | Spans
    | link.ToCollector
    | link.ToSender
    | UnknownPacket
)

PACKET_TYPES: dict[type, PacketType] = {
    StreamMetadata: PacketType.STREAM_METADATA,
    Ack: PacketType.ACK,
    CounterDirectory: PacketType.COUNTER_DIRECTORY,
    RequestDirectory: PacketType.REQUEST_DIRECTORY,
    PeriodicSelection: PacketType.PERIODIC_SELECTION,
    PerJobSelection: PacketType.PER_JOB_SELECTION,
    ActivateTimeline: PacketType.ACTIVATE_TIMELINE,
    DeactivateTimeline: PacketType.DEACTIVATE_TIMELINE,
    TimelineDirectory: PacketType.TIMELINE_DIRECTORY,
    Timeline: PacketType.TIMELINE,
    PeriodicCapture: PacketType.PERIODIC_CAPTURE,
    CaptureBeforeJob: PacketType.CAPTURE_BEFORE_JOB,
    CaptureAfterJob: PacketType.CAPTURE_AFTER_JOB,
    Attributes: PacketType.ATTRIBUTES,
    Spans: PacketType.SPANS,
    link.LinkAccept: PacketType.LINK_ACCEPT,
    link.LinkDecline: PacketType.LINK_DECLINE,
    link.LinkLoss: PacketType.LINK_LOSS,
    link.LinkHello: PacketType.LINK_HELLO,
    link.LinkResume: PacketType.LINK_RESUME,
    link.LinkRefuse: PacketType.LINK_REFUSE,
    link.LinkConfirm: PacketType.LINK_CONFIRM,
    link.LinkHeartbeat: PacketType.LINK_HEARTBEAT,
    link.LinkEnd: PacketType.LINK_END,
    link.LinkNote: PacketType.LINK_NOTE,
}


@cache
def body_schemas(layout: Layout) -> dict[int, Schema]:
    f = fields(layout.order)
    uids = "uids" / tupled(cs.GreedyRange(f.u16))
    values = "values" / tupled(cs.GreedyRange(tupled(cs.Sequence(f.u16, f.u32))))
    end = cs.Terminated
    text = cs.CString("utf8")
    digits = cs.ExprValidator(text, lambda found, _: found.isascii() and found.isdigit() and len(found) <= 19)
    attribute = record(
        Attribute,
        "kind" / cs.OneOf(text, set(Kind)),
        "span" / cs.ExprAdapter(digits, lambda found, _: int(found), lambda span, _: str(span)),
        "key" / cs.NoneOf(text, [""]),
        "value" / text,
    )

    def unless_empty(field: Schema) -> Schema:
        # `Optional` would also build nothing from a value that does not fit.
        return cs.Select(field, cs.OneOf(cs.Pass, [None]))

    bodies = {
        StreamMetadata: metadata_schema(f),
        Ack: record(Ack, end),
        CounterDirectory: counter_directory_schema(f),
        RequestDirectory: record(RequestDirectory, end),
        PeriodicSelection: record(PeriodicSelection, "period_us" / unless_empty(f.u32), uids, end),
        PerJobSelection: record(PerJobSelection, "object_id" / unless_empty(f.u64), uids, end),
        ActivateTimeline: record(ActivateTimeline, end),
        DeactivateTimeline: record(DeactivateTimeline, end),
        TimelineDirectory: timeline_directory_schema(f),
        Timeline: record(Timeline, "messages" / tupled(cs.GreedyRange(message_schema(layout))), end),
        PeriodicCapture: record(PeriodicCapture, "timestamp" / f.u64, values, end),
        CaptureBeforeJob: record(CaptureBeforeJob, "timestamp" / f.u64, "object_id" / f.u64, values, end),
        CaptureAfterJob: record(CaptureAfterJob, "timestamp" / f.u64, "object_id" / f.u64, values, end),
        Attributes: record(Attributes, "attributes" / tupled(cs.GreedyRange(attribute)), end),
        Spans: spans_schema(),
        **link.link_schemas(f),
    }
    return {PACKET_TYPES[cls]: schema for cls, schema in bodies.items()}


def encode(packet: Packet, layout: Layout = ARMNN_LAYOUT) -> bytes:
    """The packet with its header."""
    if isinstance(packet, UnknownPacket):
        return frame(packet.word0, packet.body, layout.order)
    word0 = PACKET_TYPES[type(packet)]
    return frame(word0, build(body_schemas(layout)[word0], packet), layout.order)


def decode(raw: RawPacket, layout: Layout = ARMNN_LAYOUT) -> Packet:
    if raw.word0 == PacketType.TIMELINE:
        # Message by message, so that an error has the offset of the one at fault.
        return Timeline(tuple(message for _, message in decode_messages(raw.body, layout, raw.offset + HEADER_SIZE)))
    schema = body_schemas(layout).get(raw.word0)
    if schema is None:
        return UnknownPacket(raw.word0, raw.body)
    what = f"{PacketType(raw.word0).title} packet of {len(raw.body)} bytes"
    packet: Packet = parse(schema, raw.body, what=what, offset=raw.offset)
    return packet
