"""A capture's packets and messages, one to a line, decoded by the schemas."""

import dataclasses
import json
import math
import re
from collections.abc import Iterable, Iterator
from enum import Enum
from typing import Any

from layerscope_protocol.dialect import Dialect
from layerscope_protocol.errors import RemoteProtocolError
from layerscope_protocol.framing import HEADER_SIZE, Framer, PacketType, RawPacket
from layerscope_protocol.messages import decode_messages
from layerscope_server.text import printable

Entry = dict[str, Any]
"""`offset`; one of `packet`, `message` and `error`; and the fields."""

_GUIDS = ("guid", "name", "head", "tail", "attribute")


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
    else:
        packet = dialect.decode(raw)
        yield {"offset": raw.offset, "packet": _title(packet), "length": len(raw.body), **_plain(packet)}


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
