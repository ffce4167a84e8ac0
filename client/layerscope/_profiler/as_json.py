"""A profiler's events in the layout of Arm NN 20.08's JSON, to the byte."""

from __future__ import annotations

import collections
import itertools
import json
from collections.abc import Iterator

from layerscope._instruments import MICROSECONDS_IN
from layerscope._profiler.record import EventRecord

INFERENCE_EVENT = "EnqueueWorkload"

_Key = tuple[str, int]
"""A name, and how many siblings had it before. Like events of different inferences share a key."""


class _MergedEvent:
    """Like events of all inferences as one, with a list of values for each measurement."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.measurements: dict[_Key, tuple[str, list[float]]] = {}
        self.children: dict[_Key, _MergedEvent] = {}

    def add(self, event: EventRecord) -> None:
        seen: collections.Counter[str] = collections.Counter()
        for name, value, unit in event.measurements:
            first_unit, values = self.measurements.setdefault((name, seen[name]), (unit, []))
            values.append(value * (MICROSECONDS_IN[unit] / MICROSECONDS_IN[first_unit]))
            seen[name] += 1


def format_json(events: list[EventRecord]) -> str:
    # Arm NN prints only inferences. Here other outermost events follow them, merged by name.
    roots = {INFERENCE_EVENT: _MergedEvent("inference_measurements")}
    places: dict[EventRecord, _MergedEvent] = {}
    siblings: collections.Counter[tuple[EventRecord, str]] = collections.Counter()
    for event in events:
        parent = event.parent
        while parent is not None and parent not in places:
            parent = parent.parent
        if parent is None or event.name == INFERENCE_EVENT:
            place = roots.setdefault(event.name, _MergedEvent(event.name))
        else:
            key = event.name, siblings[parent, event.name]
            siblings[parent, event.name] += 1
            place = places[parent].children.setdefault(key, _MergedEvent(event.name))
        place.add(event)
        places[event] = place
    numbers = itertools.count(1)
    body = ",\n".join(_event(root, numbers, 2) for root in roots.values())
    return f'{{\n\t"ArmNN": {{\n{body}\n\t}}\n}}\n'


def _event(event: _MergedEvent, numbers: Iterator[int], depth: int) -> str:
    number = next(numbers)
    inside = "\t" * (depth + 1)
    members = [f'{inside}"type": "Event"']
    for (name, repeat), (unit, values) in event.measurements.items():
        raw = ",\n".join(f"{inside}\t\t{value:.6f}" for value in values)
        fields = '"type": "Measurement"', f'"raw": [\n{raw}\n{inside}\t]', f'"unit": "{unit}"'
        # A JSON reader would keep only the last of two equal keys.
        title = f"{name} ({repeat + 1})" if repeat else name
        members.append(_object(title, number, [f"{inside}\t{field}" for field in fields], inside))
    for child in event.children.values():
        members.append(_event(child, numbers, depth + 1))
    return _object(event.name, number, members, "\t" * depth)


def _object(name: str, number: int, members: list[str], indent: str) -> str:
    return f"{indent}{json.dumps(f'{name}_#{number}')}: {{\n" + ",\n".join(members) + f"\n{indent}}}"
