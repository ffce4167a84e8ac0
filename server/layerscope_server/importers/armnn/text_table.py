"""One `Event Sequence` table of Arm NN's text output, as events."""

import re
from collections import Counter
from typing import NamedTuple

from layerscope_server.importers.armnn.events import Event, check_depth, nanoseconds
from layerscope_server.text import plural

OPENING = re.compile(r"Event Sequence - Name \| Duration \(\w+\).*")
REPEATS = re.compile(r"^> Begin Inference: \d+\s+Event Sequence.*", re.MULTILINE)
"""The heads of the tables for each inference, which are cut short."""

_NEXT_TABLE = re.compile(r"^.{0,9}Event\sStats\s.\sName\s\|", re.MULTILINE)
_TIME = r"(-?\d{1,20}\.\d{6})"  # The columns run together once a value fills its own.
_ROW = re.compile(rf"(?:(.*\S) +)?{_TIME} *{_TIME} *{_TIME} *(\S.*)")
_SCALE = 1000  # Arm NN's headers say ms, but its values are microseconds, as ours are.
_NOISE_NS = 1


class _OpenEvent(NamedTuple):
    """An event that later rows may be inside."""

    event: Event
    stop: int
    child_labels: Counter[str]


def read_table(text: str, notes: list[str]) -> list[Event]:
    """`text` starts with the table's header. Raises `ValueError` for a number that is no time."""
    rows, *ended = _NEXT_TABLE.split(text.partition("\n")[2], maxsplit=1)
    if not ended:
        notes.append("The table of events is cut off. All before that is counted.")
    outermost: list[Event] = []
    around: list[_OpenEvent] = []
    unread = 0
    for line in filter(None, map(str.strip, rows.split("\n"))):
        if not (row := _ROW.fullmatch(line)):
            unread += 1
            continue
        duration, start, stop = (nanoseconds(float(value), _SCALE) for value in row.groups()[1:4])
        # Rows are in order of start, with a parent before its children.
        while around and not around[-1].event.start <= start <= stop <= around[-1].stop + _NOISE_NS:
            around.pop()
        check_depth(len(around))
        label = row[1] or ""
        backend = "" if row[5] == "Unknown" else row[5]
        namesakes = around[-1].child_labels if around else Counter[str]()
        namesakes[label] += 1
        event = Event(label, start, max(duration, 0), (label, namesakes[label]), backend)
        siblings = around[-1].event.children if around else outermost
        siblings.append(event)
        around.append(_OpenEvent(event, stop, Counter()))
    if unread:
        notes.append(f"Left out: {plural(unread, 'line')} in the table of events that could not be read as a row.")
    return outermost
