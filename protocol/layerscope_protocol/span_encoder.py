"""Turns span records into timeline packets: the Python twin of `client/kernel/encoder.c`."""

import struct

from layerscope_protocol import packing
from layerscope_protocol.packing import END_OF_LIFE, GUIDS, LABEL_LINK, LANE_GUIDS, RETENTION, START_OF_LIFE, link
from layerscope_protocol.span_records import END, RECORD, WORKLOAD

_TYPE, _CHILD, _EXECUTION_OF = GUIDS["type"], GUIDS["child"], GUIDS["execution_of"]
_TYPES = GUIDS["workload_execution"], GUIDS["inference"], GUIDS["network_load"]
_MARK = packing.EVENT + packing.LINK
_mark = struct.Struct("<" + _MARK).pack
_typed = struct.Struct("<" + packing.ENTITY + packing.LINK).pack
_plain_start = struct.Struct("<" + packing.ENTITY + 3 * packing.LINK + _MARK).pack
_ROOM = packing.PACKET_SIZE - packing.HEADER.size


def encode(records: bytes, floor: int, labels: dict[int, bytes], buffer: bytearray, /) -> tuple[int, int, int, int]:
    """Write packets at the start of `buffer`, which grows if need be. Fresh memory would cost more than this.

    Gives their size, the spans that end in them, the spans left out, and the highest GUID met.

    Whatever belongs to a root below `floor` is left out: it began on an earlier stream. `labels` has the
    label message of each backend that a WORKLOAD record names.
    """
    if len(records) % RECORD.size:
        raise ValueError(f"{len(records)} bytes are not a whole number of records")
    body = bytearray()
    size = ended = left_out = highest = 0

    def commit() -> None:
        nonlocal size
        if body:
            packet = packing.HEADER.pack(packing.TIMELINE, len(body)) + body
            buffer[size : size + len(packet)] = packet
            size += len(packet)
            body.clear()

    # The literals below are message ids and link kinds, in the order of the formats in `packing`.
    for guid, root, head, subject, time, thread, kind, lane, device in RECORD.iter_unpack(records):
        if guid > highest:
            highest = guid
        if root < floor:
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


def _workload(guid: int, layer: int, backend: int, labels: dict[int, bytes]) -> bytes:
    data = packing.entity(guid) + link(LABEL_LINK, guid + 1, guid, GUIDS["workload"], _TYPE)
    if backend:
        data += labels[backend] + link(LABEL_LINK, guid + 2, guid, backend, GUIDS["backendId"])
    return data + link(RETENTION, guid + 3, layer, guid, _CHILD)
