"""Turns span records into packets: the Python twin of `client/core/encoder.c`."""

import struct
from collections.abc import Iterator

from layerscope_protocol import attributes, compact, packing
from layerscope_protocol.packing import END_OF_LIFE, GUIDS, LABEL_LINK, LANE_GUIDS, RETENTION, START_OF_LIFE, link
from layerscope_protocol.span_records import ATTRIBUTE, END, GUID_STRIDE, PIECE, RECORD, WORKLOAD

_TYPE, _CHILD, _EXECUTION_OF = GUIDS["type"], GUIDS["child"], GUIDS["execution_of"]
_TYPES = GUIDS["workload_execution"], GUIDS["inference"], GUIDS["network_load"]
_MARK = packing.EVENT + packing.LINK
_mark = struct.Struct("<" + _MARK).pack
_typed = struct.Struct("<" + packing.ENTITY + packing.LINK).pack
_plain_start = struct.Struct("<" + packing.ENTITY + 3 * packing.LINK + _MARK).pack
_ROOM = packing.PACKET_SIZE - packing.HEADER.size
_KIND_AT = RECORD.size - 4
_LAST_GUID = (1 << 64) - GUID_STRIDE
_FLOAT = attributes.Kind.FLOAT.encode()


def encode(
    records: bytes,
    floor: int,
    labels: dict[int, bytes],
    buffer: bytearray,
    with_attributes: bool = True,
    is_compact: bool = False,
    /,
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
    writer = compact.Writer()

    def commit(word0: int = packing.TIMELINE) -> None:
        nonlocal size
        if body:
            packet = packing.HEADER.pack(word0, len(body)) + body
            buffer[size : size + len(packet)] = packet
            size += len(packet)
            body.clear()

    def flush() -> None:
        nonlocal writer
        if is_compact:
            body.extend(writer.body())
            writer = compact.Writer()
        commit(compact.PACKET if is_compact else packing.TIMELINE)

    if with_attributes and ATTRIBUTE in records[_KIND_AT :: RECORD.size]:
        for data in _attributes(records, floor):
            if len(body) + len(data) > _ROOM:
                commit(attributes.PACKET)
            body += data
        commit(attributes.PACKET)
    for guid, root, head, subject, time, thread, kind, lane, device in RECORD.iter_unpack(records):
        if guid > highest:
            highest = guid
        if root < floor or kind == ATTRIBUTE:
            left_out += kind == END
        elif kind == WORKLOAD:
            flush()
            body += _workload(guid, subject, head, labels)
            commit()
        else:
            ended += kind == END
            task = LANE_GUIDS[lane - 1] if lane and kind != END else 0
            edge = kind, guid, time, thread, subject, head if floor <= head != guid else 0, task, device
            if kind > END:
                raise IndexError("a record is of no known form")
            if not is_compact:
                if len(body) + len(data := messages_of(*edge)) > _ROOM:
                    commit()
                body += data
            elif writer.add(edge):
                flush()
    flush()
    return size, ended, left_out, highest


def messages_of(
    kind: int, guid: int, time: int, thread: int, subject: int, head: int, task: int, device: bool
) -> bytes:
    """Of a `compact.Edge`. The literals are message ids and link kinds, in the order of the formats in `packing`."""
    own = guid if guid < _LAST_GUID else 0  # what its links and events are numbered from
    if kind == END:
        data = _mark(4, time, thread, own + 9, 3, 1, own + 10, guid, own + 9, END_OF_LIFE)
        return link(LABEL_LINK, own + 8, guid, subject, GUIDS["failed"]) + data if subject else data
    if head and not task and not device:
        return _plain_start(
            1, guid,
            3, 3, own + 1, guid, _TYPES[kind], _TYPE,
            3, 0, own + 2, head, guid, _CHILD,
            3, 0, own + 3, subject, guid, _EXECUTION_OF,
            4, time, thread, own + 6,
            3, 1, own + 7, guid, own + 6, START_OF_LIFE,
        )  # fmt: skip
    data = _typed(1, guid, 3, 3, own + 1, guid, _TYPES[kind], _TYPE)
    if head:
        data += link(RETENTION, own + 2, head, guid, _CHILD)
    data += link(RETENTION, own + 3, subject, guid, _EXECUTION_OF)
    if task:
        data += link(LABEL_LINK, own + 4, guid, task, GUIDS["task"])
    if device:
        data += link(LABEL_LINK, own + 5, guid, GUIDS["device_time"], GUIDS["device_time"])
    return data + _mark(4, time, thread, own + 6, 3, 1, own + 7, guid, own + 6, START_OF_LIFE)


def expanded(body: bytes) -> tuple[bytes, str | None]:
    """The timeline packets that a compact one stands for, and why they stop short if they do."""
    bodies, fault = [bytearray()], None
    try:
        for edge in compact.edges_in(body):
            if len(bodies[-1]) + len(data := messages_of(*edge)) > _ROOM:
                bodies.append(bytearray())
            bodies[-1] += data
    except compact.UnreadableError as error:
        fault = str(error)
    return b"".join(packing.HEADER.pack(packing.TIMELINE, len(each)) + each for each in bodies if each), fault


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
