"""layerscope's own packets, which belong to a connection and not to the stream that it carries."""

from dataclasses import dataclass, field
from enum import IntEnum
from typing import TypeAlias

import construct as cs

from layerscope_protocol.fields import Fields, Schema, decode_text, record, tupled

STREAM_ID_SIZE = 16
HEARTBEAT_SECONDS = 2.0
"""Each end sends something at least this often."""
SILENCE_SECONDS = 10.0
"""An end that hears nothing for this long takes the connection for dead."""


@dataclass(frozen=True, slots=True)
class LinkAccept:
    """The collector's answer to metadata that offers link packets."""

    compact: bool = False
    """Whether it reads compact packets of spans."""


@dataclass(frozen=True, slots=True)
class LinkDecline:
    """A relay's answer to the same, ahead of its ack. There is no link, but the stream may hold attributes."""

    compact: bool = False
    """A relay sends it again with this, at any time, once it knows that its collector reads those."""


@dataclass(frozen=True, slots=True, kw_only=True)
class LinkHello:
    stream_id: bytes = field(repr=False)
    """Random, and secret: whoever knows it can resume the stream."""
    token: str = field(default="", repr=False)
    confirmed: int = 0
    """The highest offset that any collector has confirmed. The sender no longer has what lies below it."""
    host: str = ""
    # One moment, near the stream's start, on the sender's wall clock and on its monotonic clock.
    unix_ns: int = 0
    monotonic_ns: int = 0
    tags: tuple[tuple[str, str], ...] = ()
    opening: bytes = b""
    """From a relay, the stream's own metadata packet. Otherwise the stream opens with the connection's."""


@dataclass(frozen=True, slots=True)
class LinkResume:
    """The collector has the stream up to `offset`, durably. The ack follows, and the sender goes on from there."""

    offset: int


class Refusal(IntEnum):
    LATER = 0
    """Try the same stream again, after a pause. Any unknown value means this too."""
    TOKEN = 1
    """The token is missing or wrong. That may be mended at the collector, so this is a slow `LATER`."""
    NEW_STREAM = 2
    """This stream cannot go on. Start another."""


@dataclass(frozen=True, slots=True)
class LinkRefuse:
    """The collector's last packet, at any point after `LinkAccept`."""

    refusal: int
    reason: str


@dataclass(frozen=True, slots=True)
class LinkConfirm:
    """The stream is durable up to `offset`. It is also the collector's heartbeat."""

    offset: int


@dataclass(frozen=True, slots=True)
class LinkHeartbeat:
    """The sender is there, and would like all that it has sent to be confirmed."""


@dataclass(frozen=True, slots=True)
class LinkEnd:
    """The stream is complete. The collector echoes this once the recording is closed, and all of it durable."""


@dataclass(frozen=True, slots=True)
class LinkLoss:
    """What this stream's sender has left out so far: spans for a client, and packets for a relay."""

    dropped: int = 0
    sampled_out: int = 0
    gaps: int = 0
    gap_bytes: int = 0


@dataclass(frozen=True, slots=True)
class LinkNote:
    """A line for the recording's report."""

    text: str


ToCollector: TypeAlias = LinkHello | LinkHeartbeat | LinkEnd | LinkLoss | LinkNote
ToSender: TypeAlias = LinkAccept | LinkDecline | LinkResume | LinkRefuse | LinkConfirm | LinkEnd


def link_schemas(f: Fields) -> dict[type, Schema]:
    """These packets may grow, so bytes after the known fields are ignored."""
    data = cs.Prefixed(f.u32, cs.GreedyBytes)
    text = cs.ExprAdapter(
        data, lambda raw, _: decode_text(raw), lambda value, _: value.encode(errors="backslashreplace")
    )
    flag = cs.ExprAdapter(cs.GreedyBytes, lambda raw, _: raw[:1] == b"\1", lambda is_set, _: b"\1\0\0\0" * is_set)
    members = {
        LinkAccept: ["compact" / flag],
        LinkDecline: ["compact" / flag],
        LinkHello: [
            "stream_id" / cs.Bytes(STREAM_ID_SIZE),
            "token" / text,
            "confirmed" / f.u64,
            "host" / text,
            "unix_ns" / f.u64,
            "monotonic_ns" / f.u64,
            "tags" / tupled(cs.PrefixedArray(f.u8, tupled(cs.Sequence(text, text)))),
            "opening" / data,
        ],
        LinkResume: ["offset" / f.u64],
        LinkRefuse: ["refusal" / f.u32, "reason" / text],
        LinkConfirm: ["offset" / f.u64],
        LinkHeartbeat: [],
        LinkEnd: [],
        LinkLoss: ["dropped" / f.u64, "sampled_out" / f.u64, "gaps" / f.u64, "gap_bytes" / f.u64],
        LinkNote: ["text" / text],
    }
    return {cls: record(cls, *fields) for cls, fields in members.items()}
