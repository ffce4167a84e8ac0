"""The compact packet's layout. `compact` says what its fields mean, and reads and writes them more quickly."""

from dataclasses import dataclass

import construct as cs

from layerscope_protocol import compact
from layerscope_protocol.fields import Schema, record, tupled
from layerscope_protocol.span_records import END


@dataclass(frozen=True, slots=True)
class Step:
    """A start or an end, as it is on the wire. A field that the packet leaves out is None."""

    flags: int
    guid_change: int | None
    thread: int | None
    failure: int | None
    head_change: int | None
    task: int | None
    subject_change: int | None


@dataclass(frozen=True, slots=True)
class Spans:
    ended: int
    steps: tuple[Step, ...]
    time_changes: tuple[int, ...]


def spans_schema() -> Schema:
    """Its two counts are little-endian in any stream."""
    is_end, is_start = cs.this.flags & compact.KIND == END, cs.this.flags & compact.KIND != END

    def has(bit: int) -> Schema:
        return cs.this.flags & bit != 0

    step = record(
        Step,
        "flags" / cs.Byte,
        "guid_change" / cs.If(has(compact.OWN_GUID), cs.ZigZag),
        "thread" / cs.If(has(compact.OWN_THREAD), cs.VarInt),
        "failure" / cs.If(is_end & has(compact.FAILED), cs.VarInt),
        "head_change" / cs.If(is_start & has(compact.OWN_HEAD), cs.ZigZag),
        "task" / cs.If(is_start & has(compact.OWN_TASK), cs.VarInt),
        "subject_change" / cs.If(is_start, cs.ZigZag),
    )
    return record(
        Spans,
        "ended" / cs.Int32ul,
        "steps" / cs.Prefixed(cs.Int32ul, tupled(cs.GreedyRange(step))),
        "time_changes" / tupled(cs.Array(cs.len_(cs.this.steps), cs.ZigZag)),
        cs.Terminated,
    )
