"""Timeline messages as `struct` formats. The schemas are a hundred times slower, and are their oracle."""

import struct

from layerscope_protocol.guids import static_guid
from layerscope_protocol.labels import EVENT_CLASS_SEEDS, Further, Known
from layerscope_protocol.span_records import LANES

HEADER = struct.Struct("<II")
TIMELINE = 0x04010000
PACKET_SIZE = 4096

ENTITY = "IQ"
LINK = "IIQQQQ"
EVENT = "IQIQ"
LABEL_ID, ENTITY_ID, LINK_ID, EVENT_ID = 0, 1, 3, 4
RETENTION, EXECUTION_LINK, LABEL_LINK = 0, 1, 3

NOTE, PATH, FACTS = "note", "path", "facts"
GUIDS = {label.value: static_guid(label) for label in (*Known, *Further)}
START_OF_LIFE = static_guid(EVENT_CLASS_SEEDS[Known.START_OF_LIFE])
END_OF_LIFE = static_guid(EVENT_CLASS_SEEDS[Known.END_OF_LIFE])
LANE_NAMES = tuple(f"task {lane}" for lane in range(1, LANES + 1))
LANE_GUIDS = tuple(map(static_guid, LANE_NAMES))

_label = struct.Struct("<IQI").pack
_entity = struct.Struct("<" + ENTITY).pack
_link = struct.Struct("<" + LINK).pack
_event = struct.Struct("<" + EVENT).pack


def label(guid: int, text: str) -> bytes:
    """`text` is already escaped."""
    return _label(LABEL_ID, guid, len(text) + 1) + text.encode() + bytes(4 - len(text) % 4)


def entity(guid: int) -> bytes:
    return _entity(ENTITY_ID, guid)


def link(kind: int, guid: int, head: int, tail: int, attribute: int) -> bytes:
    return _link(LINK_ID, kind, guid, head, tail, attribute)


def event(time: int, thread: int, guid: int) -> bytes:
    return _event(EVENT_ID, time, thread, guid)
