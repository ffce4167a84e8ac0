"""Perfetto's protobuf: one sequence of track events, on the runtime's clock.

Each slice's end follows its beginning at once. Perfetto sorts by time, and keeps the file's order among equal times.
"""

from enum import IntEnum
from typing import IO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from layerscope_server.exports.columns import joined, sparse, write_rows
from layerscope_server.exports.extract import Attributes, Extract, Series, Subject
from layerscope_server.exports.protobuf import field, integers, messages
from layerscope_server.exports.tracks import Tracks

# The numbers of the fields in perfetto_trace.proto.
_Packet = IntEnum("_Packet", {"TIME": 8, "SEQUENCE": 10, "EVENT": 11, "INTERNED": 12, "FLAGS": 13, "TRACK": 60})
_Event = IntEnum("_Event", {"CATEGORY": 3, "ANNOTATION": 4, "TYPE": 9, "NAME": 10, "TRACK": 11, "VALUE": 44})
_Track = IntEnum("_Track", {"UUID": 1, "NAME": 2, "PROCESS": 3, "PARENT": 5, "COUNTER": 8})
_Annotation = IntEnum(
    "_Annotation", {"NAME": 1, "BOOL": 2, "INT": 4, "DOUBLE": 5, "TEXT": 6, "KEY": 10, "ENTRY": 11, "STRING": 17}
)
_Table = IntEnum("_Table", {"CATEGORIES": 1, "NAMES": 2, "ANNOTATION_NAMES": 3, "ANNOTATION_STRINGS": 29})
_BY_TYPE = {bool: _Annotation.BOOL, int: _Annotation.INT, float: _Annotation.DOUBLE, str: _Annotation.TEXT}
_PACKET, _PID, _PROCESS_NAME, _UNIT_NAME, _IID, _TEXT = 1, 1, 6, 6, 1, 2

_BEGIN, _END, _COUNTER = (field(_Event.TYPE, number) for number in (1, 2, 4))
_STATE_CLEARED, _NEEDS_STATE = (field(_Packet.FLAGS, number) for number in (1, 2))
_SEQUENCE = field(_Packet.SEQUENCE, 1)
_PROCESS_UUID = 1 << 40  # the counters' tracks come after it, and the slices' count from 1


def write(extract: Extract, file: IO[bytes]) -> None:
    manifest = extract.snapshot.manifest
    process = field(_PID, manifest.pid & 0x7FFFFFFF or 1) + field(_PROCESS_NAME, manifest.process)
    track = field(_Track.UUID, _PROCESS_UUID) + field(_Track.PROCESS, process)
    file.write(_packet(_STATE_CLEARED + field(_Packet.TRACK, track)))
    _write_slices(extract, file)
    uuids: dict[Series, int] = {}
    for samples in extract.samples():
        packets = []
        for series, time, value in samples:
            if series not in uuids:
                uuids[series] = _PROCESS_UUID + len(uuids) + 1
                counter = field(_Track.COUNTER, field(_UNIT_NAME, series.unit) if series.unit else b"")
                packets.append(_track(uuids[series], series.title, counter))
            event = _COUNTER + field(_Event.TRACK, uuids[series]) + field(_Event.VALUE, value)
            packets.append(_packet(field(_Packet.TIME, time) + field(_Packet.EVENT, event)))
        file.write(b"".join(packets))


def _write_slices(extract: Extract, file: IO[bytes]) -> None:
    tracks, strings = Tracks(), _Strings(file)
    number_name = field(_Annotation.NAME, strings.intern(_Table.ANNOTATION_NAMES, "inference"))
    for spans in extract.spans():
        layout = tracks.lay_out(spans)
        file.write(b"".join(_track(*track) for track in layout.new_tracks.items()))
        subjects = pa.array(map(strings.describe, spans.subjects), pa.binary()).take(spans.subject)
        numbers = messages(_Event.ANNOTATION, number_name, integers(_Annotation.INT, np.abs(layout.inference)))
        track = integers(_Event.TRACK, layout.track)
        numbered = pc.if_else(layout.inference > 0, joined(*numbers), b"")
        attributes = sparse(len(spans.id), {row: _attributes(own) for row, own in spans.attributes.items()})
        begin = messages(_Packet.EVENT, subjects, track, numbered, attributes)
        end = messages(_Packet.EVENT, _END, track)
        write_rows(
            file,
            *messages(_PACKET, integers(_Packet.TIME, spans.start_ns), _SEQUENCE + _NEEDS_STATE, *begin),
            *messages(_PACKET, integers(_Packet.TIME, spans.start_ns + spans.duration_ns), _SEQUENCE, *end),
        )


def _attributes(attributes: Attributes) -> bytes:
    """Their texts are not interned, as there may be millions."""
    entries = (field(_Annotation.KEY, key) + field(_BY_TYPE[type(value)], value) for key, value in attributes.items())
    body = b"".join(field(_Annotation.ENTRY, entry) for entry in entries)
    return field(_Event.ANNOTATION, field(_Annotation.KEY, "attributes") + body)


class _Strings:
    """Each text is written once, and has a number from then on."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._numbers: dict[tuple[int, str], int] = {}
        self._described: dict[Subject, bytes] = {}

    def intern(self, table: _Table, text: str) -> int:
        if (table, text) not in self._numbers:
            number = self._numbers[table, text] = len(self._numbers) + 1
            entry = field(table, field(_IID, number) + field(_TEXT, text))
            self._file.write(_packet(_NEEDS_STATE + field(_Packet.INTERNED, entry)))
        return self._numbers[table, text]

    def describe(self, subject: Subject) -> bytes:
        """The fields that begin each of its slices."""
        if subject not in self._described:
            name, category = self.intern(_Table.NAMES, subject.title), self.intern(_Table.CATEGORIES, subject.kind)
            details = b"".join(field(_Event.ANNOTATION, self._annotation(*pair)) for pair in subject.details().items())
            self._described[subject] = _BEGIN + field(_Event.NAME, name) + field(_Event.CATEGORY, category) + details
        return self._described[subject]

    def _annotation(self, name: str, value: str | int) -> bytes:
        key = field(_Annotation.NAME, self.intern(_Table.ANNOTATION_NAMES, name))
        if isinstance(value, str):
            return key + field(_Annotation.STRING, self.intern(_Table.ANNOTATION_STRINGS, value))
        return key + field(_Annotation.BOOL if isinstance(value, bool) else _Annotation.INT, value)


def _packet(fields: bytes) -> bytes:
    return field(_PACKET, _SEQUENCE + fields)


def _track(uuid: int, name: str, fields: bytes = b"") -> bytes:
    named = field(_Track.UUID, uuid) + field(_Track.PARENT, _PROCESS_UUID) + field(_Track.NAME, name)
    return _packet(field(_Packet.TRACK, named + fields))
