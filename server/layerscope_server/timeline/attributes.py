"""Attribute packets as rows. They may come with every inference, so they bypass the schemas, and nothing is kept."""

import re
from collections import Counter
from typing import NamedTuple

from layerscope_protocol.attributes import Key, Kind
from layerscope_protocol.errors import RemoteProtocolError
from layerscope_protocol.framing import RawPacket
from layerscope_server.timeline.summary import Summary

_WHOLE = re.compile(rf"(?:[{''.join(Kind)}]\0[0-9]{{1,19}}\0[^\0]++\0[^\0]*+\0)*+")
_FIELDS = 4
_COUNTED: tuple[Key, ...] = (Key.MODULE, Key.PHASE, Key.REQUEST, Key.SHAPE)
_COUNTED += (Key.CACHE, Key.COUNTING, Key.TIMED_NODES, Key.FLOPS, Key.BYTES, Key.ACTIVATIONS)


class AttributeRows(NamedTuple):
    """The bodies of some packets, and how many attributes the stream had before them."""

    before: int
    bodies: list[str]


def columns_of(text: str) -> list[list[str]]:
    """The kinds, spans, keys and values in some bodies."""
    fields = text.split("\0")[:-1]
    return [fields[place::_FIELDS] for place in range(_FIELDS)]


class Attributes:
    """Those that have come since the last `take`. It counts them in the stream's summary."""

    def __init__(self, summary: Summary) -> None:
        self._summary = summary
        self._rows = AttributeRows(summary.attribute_rows, [])

    def add(self, raw: RawPacket) -> None:
        try:
            text = raw.body.decode()
        except UnicodeDecodeError as error:
            raise RemoteProtocolError(raw.offset, f"bad attributes packet: {error}") from None
        if not _WHOLE.fullmatch(text):
            cause = "expected a kind, a span's GUID, a key and a value for each, every one ended by a NUL"
            raise RemoteProtocolError(raw.offset, f"bad attributes packet of {len(raw.body)} bytes: {cause}")
        kinds, _, keys, _ = columns_of(text)
        summary, counts = self._summary, Counter(keys)
        summary.attribute_rows += len(kinds)
        summary.attributes += len(kinds) - kinds.count(Kind.USAGE)
        for key in filter(counts.get, _COUNTED):
            summary.known_keys[key.value] = summary.known_keys.get(key, 0) + counts[key]
        self._rows.bodies.append(text)

    def take(self) -> AttributeRows:
        rows, self._rows = self._rows, AttributeRows(self._summary.attribute_rows, [])
        return rows
