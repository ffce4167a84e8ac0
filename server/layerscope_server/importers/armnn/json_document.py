"""One document of Arm NN's JSON, of any generation, as events.

The document is one tree for all inferences. Each measurement in it has a value for each inference.
"""

import bisect
import json
import re
from dataclasses import dataclass, field
from typing import Any

from layerscope_protocol.labels import restore_backslashes
from layerscope_server.importers.armnn.details import NO_DETAILS, Details, details_of
from layerscope_server.importers.armnn.events import EXECUTE_EVENT, INFERENCE_EVENT, Event, check_depth, nanoseconds
from layerscope_server.importers.logs import BETWEEN
from layerscope_server.text import plural

OPENING = re.compile(rf'\{{{BETWEEN}"ArmNN"\s*:\s*\{{')

_WALL_CLOCK = ["Wall clock time", "Wall clock time (Start)", "Wall clock time (Stop)"]
_LABELS = {
    "inference_measurements": INFERENCE_EVENT,
    "layer_measurements": EXECUTE_EVENT,
    "optimize_measurements": "Optimizer",
    "loaded_network_measurements": "LoadedNetwork",
}
_SCALES = {"s": 10**9, "ms": 10**6, "us": 10**3, "ns": 1}
_NUMBER = re.compile(r"_#(\d{1,18})\Z")
_KERNEL = re.compile(r"\w*KernelTimer/(\d{1,18}): ?")
_NOISE_NS = 10

_NAME_LINE = re.compile(r'^([ \t]*)"(.*)"(: \{)$|^([ \t]*"Name": )"(.*)"(,?)$', re.MULTILINE)
_LOG_LINE = re.compile(r"^(?:Trace|Debug|Info|Warning|Error|Fatal): .*", re.MULTILINE)
_LAST_COMMA = re.compile(r",(?=\n\s*[}\]])")


class _Members(list[tuple[str, Any]]):
    """An object. The oldest generation repeats keys."""


_decode = json.JSONDecoder(object_pairs_hook=_Members, strict=False).raw_decode


@dataclass(slots=True, eq=False)
class _Node:
    """An event of the document's tree, which stands for its occurrences in all inferences."""

    label: str
    details: Details = NO_DETAILS
    measurements: list[tuple[str, list[int]]] = field(default_factory=list)
    children: list["_Node"] = field(default_factory=list)


def read_document(text: str, notes: list[str]) -> list[Event]:
    """`text` starts with the document. Raises `ValueError`, which for bad syntax is a `JSONDecodeError`."""
    try:
        document = _decode(text)[0]
    except ValueError:
        document = _decode(_repaired(text))[0]
    try:
        members = document[0][1]
        entries = (dict(entry) for key, graph in members if key == "Graph" for entry in graph)
        roots = _node("", members, {str(entry.get("GUID")): details_of(entry) for entry in entries}).children
    except (TypeError, AttributeError) as error:
        raise ValueError(f"a field has the wrong type: {error}") from None
    if unmeasured := sum(map(_count_unmeasured, roots)):
        notes.append(
            f"Device time was not measured for {plural(unmeasured, 'layer')}, whose kernel timers are all zero."
        )
    events: list[Event] = []
    for root in roots:
        end = max((event.start + event.duration for event in events), default=0)
        for event in _occurrences(root, notes):
            end = _place(event, end)
            events.append(event)
    return sorted(events, key=lambda event: event.start)


def _repaired(text: str) -> str:
    """Arm NN writes names as they are, each on a line of its own. Every line keeps its number."""

    def escape(found: re.Match[str]) -> str:
        before, name, after = found.groups()[:3] if found[3] else found.groups()[3:]
        return before + json.dumps(name) + after

    return _LAST_COMMA.sub("", _NAME_LINE.sub(escape, _LOG_LINE.sub("", text)))


def _node(label: str, members: _Members, details: dict[str, Details], depth: int = 0) -> _Node:
    check_depth(depth)
    fields = {key: value for key, value in members if not isinstance(value, _Members)}
    node = _Node(_LABELS.get(label, label), details.get(str(fields.get("GUID", "")), NO_DETAILS))
    for key, value in sorted(members, key=_position):
        if isinstance(value, _Members):
            name, inner = restore_backslashes(_NUMBER.sub("", key)), dict(value)
            if inner.get("type") == "Measurement" or ("type" not in inner and _KERNEL.match(name)):
                node.measurements.append((name, _values(inner)))
            else:
                node.children.append(_node(name, value, details, depth + 1))
    if "raw" in fields:
        node.measurements.append((_WALL_CLOCK[0], _values(fields)))
    return node


def _count_unmeasured(node: _Node) -> int:
    timers = [time for name, times in node.measurements if _KERNEL.match(name) for time in times]
    return (bool(timers) and not any(timers)) + sum(map(_count_unmeasured, node.children))


def _position(member: tuple[str, Any]) -> tuple[int, int, int]:
    """Arm NN's own order, which a tool that sorts keys will have lost."""
    number, kernel, name = _NUMBER.search(member[0]), _KERNEL.match(member[0]), _NUMBER.sub("", member[0])
    wall = _WALL_CLOCK.index(name) if name in _WALL_CLOCK else -1
    return int(number[1]) if number else 0, wall, int(kernel[1]) if kernel else 0


def _values(fields: dict[str, Any]) -> list[int]:
    if (unit := fields.get("unit", "us")) not in _SCALES:
        raise ValueError(f"the unit {unit!r} is not one of {', '.join(_SCALES)}")
    if not all(isinstance(value, int | float) for value in fields.get("raw", ())):
        raise ValueError(f"raw is not a list of numbers: {fields['raw']!r:.60}")
    return [nanoseconds(value, _SCALES[unit]) for value in fields.get("raw", ())]


_UNPLACED = -(1 << 63)
"""In place of a start that the file does not give."""


def _occurrences(node: _Node, notes: list[str]) -> list[Event]:
    children = [_occurrences(child, notes) for child in node.children]
    count = max((len(values) for _, values in node.measurements), default=0)
    measured = [list(each) for each in zip(*(_column(node, number) for number in range(count)), strict=True)]
    wall = {name: values for (name, _), values in zip(node.measurements, measured, strict=False)}
    durations, starts = (wall.get(name, []) for name in _WALL_CLOCK[:2])
    if not durations:
        count = max([count, *map(len, children)])
        if count:
            notes.append("Events with no wall-clock time are given the sum of their children's.")
    events = []
    for number in range(count):
        duration, start = durations[number] if durations else 0, starts[number] if starts else None
        if duration is not None:
            events.append(Event(node.label, _UNPLACED if start is None else start, max(duration, 0), node))
            events[-1].details = node.details
            events[-1].children += _kernels(node, measured, number)
    for occurrences in children:
        _adopt(events, occurrences, notes)
    for event in () if durations else events:
        event.duration = sum(child.duration for child in event.children if not child.device)
    return events


def _column(node: _Node, number: int) -> list[int | None]:
    """Each measurement's value in one inference.

    When a later inference launches fewer kernels than the first, Arm NN up to 21.x fills the arrays from the top,
    so the wall clock's three values land among the kernels'. The kernels that it lacks are the first, which prepare.
    """
    column = [values[number] if number < len(values) else None for _, values in node.measurements]
    if None in column and [name for name, _ in node.measurements[-3:]] == _WALL_CLOCK:
        found = [value for value in column if value is not None]
        if len(found) >= 3 and abs(found[-1] - found[-2] - found[-3]) <= _NOISE_NS:
            return [*[None] * (len(column) - len(found)), *found]
    return column


def _kernels(node: _Node, measured: list[list[int | None]], number: int) -> list[Event]:
    """A time of zero was not measured."""
    return [
        Event(name[prefix.end() :], _UNPLACED, time, (node, position), device=True)
        for position, ((name, _), values) in enumerate(zip(node.measurements, measured, strict=False))
        if (prefix := _KERNEL.match(name)) and (time := values[number]) and time > 0
    ]


def _adopt(parents: list[Event], children: list[Event], notes: list[str]) -> None:
    """Where the counts differ, the starts tell which goes with which."""
    timed = len(parents) != len(children) and all(event.start != _UNPLACED for event in parents + children)
    by_start = sorted(parents, key=lambda event: event.start) if timed else parents
    for number, child in enumerate(children):
        if timed:
            number = bisect.bisect_right(by_start, child.start + _NOISE_NS, key=lambda event: event.start) - 1
        if 0 <= number < len(parents):
            by_start[number].children.append(child)
        else:
            notes.append(f"Left out: times of {child.label} that belong to no inference.")


def _place(event: Event, earliest: int) -> int:
    """What has only a duration follows what came before it. Gives the event's end."""
    if event.start == _UNPLACED:
        event.start = earliest
    ends = {False: event.start, True: event.start}
    for child in event.children:
        ends[child.device] = _place(child, ends[child.device])
    return event.start + event.duration
