"""Counter captures as columns. Periodic ones come many times a second, so they bypass the schemas."""

import struct
from array import array
from enum import IntEnum

from layerscope_protocol.errors import RemoteProtocolError
from layerscope_protocol.fields import STRUCT_PREFIX, ByteOrder
from layerscope_protocol.framing import PacketType, RawPacket
from layerscope_server.timeline.codes import NONE


class SampleKind(IntEnum):
    """When a counter was read."""

    PERIODIC = 0
    BEFORE_JOB = 1
    AFTER_JOB = 2


SAMPLE_KINDS: dict[int, SampleKind] = {
    PacketType.PERIODIC_CAPTURE: SampleKind.PERIODIC,
    PacketType.CAPTURE_BEFORE_JOB: SampleKind.BEFORE_JOB,
    PacketType.CAPTURE_AFTER_JOB: SampleKind.AFTER_JOB,
}
SAMPLE_COLUMNS = {"kind": "B", "time_ns": "Q", "job": "Q", "counter": "Q", "value": "Q"}
_TIME_SIZE = _JOB_SIZE = 8
_PAIR_SIZE = 6  # a counter's uid, and its value


class Samples:
    """The counter values that have come since the last `take`, in the columns of `SAMPLE_COLUMNS`."""

    def __init__(self) -> None:
        self._columns = [array(code) for code in SAMPLE_COLUMNS.values()]

    def __len__(self) -> int:
        return len(self._columns[0])

    def add(self, raw: RawPacket, order: ByteOrder) -> None:
        kind, prefix = SAMPLE_KINDS[raw.word0], STRUCT_PREFIX[order]
        has_job = kind is not SampleKind.PERIODIC
        fixed = _TIME_SIZE + _JOB_SIZE if has_job else _TIME_SIZE
        count, left_over = divmod(len(raw.body) - fixed, _PAIR_SIZE)
        if count < 0 or left_over:
            what = f"{PacketType(raw.word0).title} packet of {len(raw.body)} bytes"
            raise RemoteProtocolError(raw.offset, f"bad {what}: expected {fixed}, then {_PAIR_SIZE} for each value")
        (time,) = struct.unpack_from(prefix + "Q", raw.body)
        (job,) = struct.unpack_from(prefix + "Q", raw.body, _TIME_SIZE) if has_job else (NONE,)
        kinds, times, jobs, counters, values = self._columns
        kinds.extend([kind] * count)
        times.extend([time] * count)
        jobs.extend([job] * count)
        for uid, value in struct.iter_unpack(prefix + "HI", raw.body[fixed:]):
            counters.append(uid)
            values.append(value)

    def take(self) -> list[bytes]:
        columns = [column.tobytes() for column in self._columns]
        for column in self._columns:
            del column[:]
        return columns
