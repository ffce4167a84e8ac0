"""A capture's packets and messages, one to a line, decoded by the schemas."""

import dataclasses
import json
import math
import re
from collections.abc import Iterable, Iterator
from enum import Enum
from typing import Any

from layerscope_protocol import compact
from layerscope_protocol.dialect import Dialect
from layerscope_protocol.errors import RemoteProtocolError
from layerscope_protocol.framing import HEADER_SIZE, Framer, PacketType, RawPacket
from layerscope_protocol.messages import decode_messages
from layerscope_protocol.span_encoder import expanded
from layerscope_protocol.span_records import END
from layerscope_server.text import printable

Entry = dict[str, Any]
"""`offset`; one of `packet`, `message` and `error`; and the fields."""

_GUIDS = ("guid", "name", "head", "tail", "attribute", "task", "failure")
_KINDS = ("execution", "inference", "load")


def as_plain(chunks: Iterable[bytes]) -> Iterator[bytes | memoryview]:
    """The same bytes, but with timeline packets in place of each compact one. What cannot be read stays as it is."""
    framer, unframed = Framer(watch={PacketType.SPANS}), b""
    for chunk in chunks:
        frames, at = framer.feed(chunk), 0
        for raw in frames.packets:
            plain, fault = expanded(raw.body)
            if not fault and framer.order == "little":
                yield from (frames.data[at : raw.offset - frames.offset], plain)
                at = raw.end - frames.offset
        yield frames.data[at:]
        unframed = (unframed + chunk)[len(frames.data) :]
        if framer.error:
            yield unframed
            unframed = b""
    yield unframed


def json_lines(chunks: Iterable[bytes]) -> Iterator[str]:
    return (json.dumps(entry) + "\n" for entry in _entries(chunks))


def text_lines(chunks: Iterable[bytes]) -> Iterator[str]:
    """A GUID that stands for a label or an event class is shown as its text."""
    names: dict[int, str] = {}
    for entry in _entries(chunks):
        offset = entry.pop("offset")
        if "message" in entry:
            title = entry.pop("message")
            shown = {key: names.get(entry[key], _guid(entry[key])) for key in _GUIDS if key in entry}
            shown["guid"] = _guid(entry["guid"])
            if title in ("label", "event_class"):
                names[entry["guid"]] = repr(entry["text"]) if title == "label" else shown["name"]
            title = f"  {title}"
        else:
            title, shown = entry.pop("packet", None) or f"error: {entry.pop('error')}", {}
        fields = (
            f"{key}={shown.get(key) or (value if key == 'kind' else repr(value))}" for key, value in entry.items()
        )
        yield printable(" ".join([f"{offset:>10} {title}", *fields])) + "\n"


def _guid(guid: int) -> str:
    return f"{guid:#x}" if guid >> 63 else str(guid)


def _entries(chunks: Iterable[bytes]) -> Iterator[Entry]:
    framer, dialect = Framer(), None
    for chunk in chunks:
        for raw in framer.feed(chunk).packets:
            assert framer.order
            dialect = dialect or Dialect(framer.order)
            try:
                yield from _packet(raw, dialect)
            except RemoteProtocolError as error:
                yield {"offset": error.offset, "error": error.cause}
    if fault := framer.error or framer.cut_off():
        yield {"offset": fault.offset, "error": fault.cause}
    if dialect and dialect.undecoded:
        yield {"offset": framer.offset, "error": f"the timeline of {dialect.undecoded} is not decoded"}


def _packet(raw: RawPacket, dialect: Dialect) -> Iterator[Entry]:
    if raw.word0 == PacketType.TIMELINE and dialect.decodes(raw):
        yield {"offset": raw.offset, "packet": "timeline", "length": len(raw.body)}
        for offset, message in decode_messages(raw.body, dialect.layout, raw.offset + HEADER_SIZE):
            yield {"offset": offset, "message": _title(message), **_plain(message)}
    elif raw.word0 == PacketType.SPANS:
        yield {"offset": raw.offset, "packet": "spans", "length": len(raw.body)}
        try:
            for edge in compact.edges_in(raw.body):
                yield {"offset": raw.offset, **_edge(edge)}
        except compact.UnreadableError as error:
            raise RemoteProtocolError(raw.offset, f"bad spans packet: {error}") from None
    else:
        packet = dialect.decode(raw)
        yield {"offset": raw.offset, "packet": _title(packet), "length": len(raw.body), **_plain(packet)}


def _edge(edge: compact.Edge) -> Entry:
    shared = {"guid": edge.guid, "timestamp": edge.time, "thread": edge.thread}
    if edge.kind == END:
        return {"message": "end", **shared} | ({"failure": edge.subject} if edge.subject else {})
    further = {"head": edge.head, "task": edge.task, "device_time": edge.device}
    shared |= {key: value for key, value in further.items() if value}
    return {"message": "start", "kind": _KINDS[edge.kind], "subject": edge.subject, **shared}


def _title(value: object) -> str:
    return re.sub("(?<=.)(?=[A-Z])", "_", type(value).__name__).lower()


def _plain(value: Any) -> Any:
    """As JSON can hold it."""
    if dataclasses.is_dataclass(value):
        return {field.name: _plain(getattr(value, field.name)) for field in dataclasses.fields(value)}
    if isinstance(value, tuple):
        return [_plain(item) for item in value]
    if isinstance(value, Enum):
        return value.name.lower()
    if isinstance(value, float) and not math.isfinite(value):
        return str(value)
    return value.hex() if isinstance(value, bytes) else value
