"""Turns span records into timeline packets: the Python twin of `client/kernel/encoder.c`."""

import struct
from collections.abc import Iterator

from layerscope_protocol import attributes, packing
from layerscope_protocol.packing import END_OF_LIFE, GUIDS, LABEL_LINK, LANE_GUIDS, RETENTION, START_OF_LIFE, link
from layerscope_protocol.span_records import ATTRIBUTE, END, PIECE, RECORD, WORKLOAD

_TYPE, _CHILD, _EXECUTION_OF = GUIDS["type"], GUIDS["child"], GUIDS["execution_of"]
_TYPES = GUIDS["workload_execution"], GUIDS["inference"], GUIDS["network_load"]
_MARK = packing.EVENT + packing.LINK
_mark = struct.Struct("<" + _MARK).pack
_typed = struct.Struct("<" + packing.ENTITY + packing.LINK).pack
_plain_start = struct.Struct("<" + packing.ENTITY + 3 * packing.LINK + _MARK).pack
_ROOM = packing.PACKET_SIZE - packing.HEADER.size
_KIND_AT = RECORD.size - 4
_FLOAT = attributes.Kind.FLOAT.encode()


def encode(
    records: bytes, floor: int, labels: dict[int, bytes], buffer: bytearray, with_attributes: bool = True, /
) -> tuple[int, int, int, int]:
    """Write packets at the start of `buffer`, which grows if need be. Fresh memory would cost more than this.

    Gives their size, the spans that end in them, the spans left out, and the highest GUID met.

    Whatever belongs to a root below `floor` is left out: it began on an earlier stream. `labels` has the
    label message of each backend that a WORKLOAD record names.

    Attributes come first, so that a reader never has a span without those that it was given at its start.
    """
    if len(records) % RECORD.size:
        raise ValueError(f"{len(records)} bytes are not a whole number of records")
    body = bytearray()
    size = ended = left_out = highest = 0

    def commit(word0: int = packing.TIMELINE) -> None:
        nonlocal size
        if body:
            packet = packing.HEADER.pack(word0, len(body)) + body
            buffer[size : size + len(packet)] = packet
            size += len(packet)
            body.clear()

    if with_attributes and ATTRIBUTE in records[_KIND_AT :: RECORD.size]:
        for data in _attributes(records, floor):
            if len(body) + len(data) > _ROOM:
                commit(attributes.PACKET)
            body += data
        commit(attributes.PACKET)
    # The literals below are message ids and link kinds, in the order of the formats in `packing`.
    for guid, root, head, subject, time, thread, kind, lane, device in RECORD.iter_unpack(records):
        if guid > highest:
            highest = guid
        if root < floor or kind == ATTRIBUTE:
            left_out += kind == END
            continue
        if kind == END:
            ended += 1
            data = _mark(4, time, thread, guid + 9, 3, 1, guid + 10, guid, guid + 9, END_OF_LIFE)
            if subject:
                data = link(LABEL_LINK, guid + 8, guid, subject, GUIDS["failed"]) + data
        elif kind == WORKLOAD:
            commit()
            body += _workload(guid, subject, head, labels)
            commit()
            continue
        elif head and head >= floor and not lane and not device:
            data = _plain_start(
                1, guid,
                3, 3, guid + 1, guid, _TYPES[kind], _TYPE,
                3, 0, guid + 2, head, guid, _CHILD,
                3, 0, guid + 3, subject, guid, _EXECUTION_OF,
                4, time, thread, guid + 6,
                3, 1, guid + 7, guid, guid + 6, START_OF_LIFE,
            )  # fmt: skip
        else:
            data = _typed(1, guid, 3, 3, guid + 1, guid, _TYPES[kind], _TYPE)
            if head and head >= floor:
                data += link(RETENTION, guid + 2, head, guid, _CHILD)
            data += link(RETENTION, guid + 3, subject, guid, _EXECUTION_OF)
            if lane:
                data += link(LABEL_LINK, guid + 4, guid, LANE_GUIDS[lane - 1], GUIDS["task"])
            if device:
                data += link(LABEL_LINK, guid + 5, guid, GUIDS["device_time"], GUIDS["device_time"])
            data += _mark(4, time, thread, guid + 6, 3, 1, guid + 7, guid, guid + 6, START_OF_LIFE)
        if len(body) + len(data) > _ROOM:
            commit()
        body += data
    commit()
    return size, ended, left_out, highest


def _attributes(records: bytes, floor: int) -> Iterator[bytes]:
    text = b""
    for guid, root, piece, kind, length, letter, more in PIECE.iter_unpack(records):
        if kind != ATTRIBUTE or root < floor:
            continue
        text += piece[:length]
        if not more:
            if letter == _FLOAT:
                text = text[:-8] + repr(struct.unpack("<d", text[-8:])[0]).encode()
            yield b"%b\0%d\0%b\0" % (letter, guid, text)
            text = b""


def _workload(guid: int, layer: int, backend: int, labels: dict[int, bytes]) -> bytes:
    data = packing.entity(guid) + link(LABEL_LINK, guid + 1, guid, GUIDS["workload"], _TYPE)
    if backend:
        data += labels[backend] + link(LABEL_LINK, guid + 2, guid, backend, GUIDS["backendId"])
    return data + link(RETENTION, guid + 3, layer, guid, _CHILD)
