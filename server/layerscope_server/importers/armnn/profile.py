"""What Arm NN's profiler printed, among whatever else did: a JSON document or a table for each network."""

import itertools
import json
import re
from collections.abc import Iterator

from layerscope_server.errors import InputError
from layerscope_server.importers.armnn import json_document, text_table
from layerscope_server.importers.armnn.events import (
    Event,
    NetworkWriter,
    count_inferences,
    has_load,
    has_results,
    has_times,
    with_load,
)
from layerscope_server.importers.conversion import Conversion, ProfileText
from layerscope_server.importers.stream import StreamWriter
from layerscope_server.text import plural

OPENING = re.compile(f"{json_document.OPENING.pattern}|{text_table.OPENING.pattern}")
MARKS = '"ArmNN"', "Event Sequence"
LOADING_TIME = re.compile(r"Network loading time: (\d{1,12}(?:\.\d{1,9})?) ms")

LONGEST = 500_000_000
"""Characters. The whole text is held in memory."""


def read(source: ProfileText) -> Conversion:
    text = "".join(source.chunks)
    notes: list[str] = []
    if json_document.OPENING.search(text):
        opening, read_part = json_document.OPENING, json_document.read_document
        if text_table.OPENING.search(text):
            notes.append("The file has both JSON and text tables. Only the JSON is counted.")
    else:
        opening, read_part = text_table.OPENING, text_table.read_table
    repeats = {found.end() for found in text_table.REPEATS.finditer(text)}
    starts = [found.start() for found in opening.finditer(text) if found.end() not in repeats]
    networks: list[list[Event]] = []
    for start, end in itertools.pairwise([*starts, len(text)]):
        try:
            _add(networks, read_part(text[start:end], notes))
        except (ValueError, RecursionError) as error:
            line = source.lines_before + text.count("\n", 0, start) + getattr(error, "lineno", 1)
            where = f"line {line:,} of {source.name}"
            raise InputError(f"cannot read the Arm NN profile at {where}: {_cause(error)}") from None
    if not any(map(has_results, networks)):
        hint = "was profiling on while the network ran?"
        raise InputError(f"{source.name} is an Arm NN profile with no inferences: {hint}")
    if not any(map(has_times, networks)):
        notes.append("The times were not measured: every timer in the profile is zero.")
    _add_loads(networks, LOADING_TIME.findall("\n".join(source.remarks)) + LOADING_TIME.findall(text), notes)

    def write(writer: StreamWriter) -> Iterator[float]:
        steps = itertools.chain.from_iterable(NetworkWriter(writer, events).write() for events in networks)
        total = sum(map(len, networks))
        return (number / total for number, _ in enumerate(steps))

    return Conversion(software="Arm NN profile", write=write, notes=list(dict.fromkeys(notes)))


def _add_loads(networks: list[list[Event]], milliseconds: list[str], notes: list[str]) -> None:
    """Older profiles do not time the loading, but Arm NN's programs log it. The log names no network."""
    if not milliseconds or all(map(has_load, networks)):
        return
    if len(milliseconds) != len(networks):
        counts = f"{plural(len(milliseconds), 'loading time')} in the log, for {plural(len(networks), 'network')}"
        notes.append(f"Left out: {counts}. The log does not say which is whose.")
        return
    for events, time in zip(networks, milliseconds, strict=True):
        if not has_load(events):
            events[:] = with_load(events, round(float(time) * 1e6))


def _add(networks: list[list[Event]], events: list[Event]) -> None:
    """A profiler that is printed after each inference repeats all the earlier ones."""
    count = count_inferences(events)
    for number, earlier in enumerate(networks):
        if earlier and count and _first(earlier) == _first(events) and count_inferences(earlier) < count:
            networks[number] = events
            return
    networks.append(events)


def _first(events: list[Event]) -> tuple[str, int, int]:
    return events[0].label, events[0].start, events[0].duration


def _cause(error: Exception) -> str:
    if isinstance(error, json.JSONDecodeError):
        return "it is cut off" if "\n" not in error.doc[error.pos :].strip() else error.msg.lower()
    return "it is nested too deeply" if isinstance(error, RecursionError) else str(error)
