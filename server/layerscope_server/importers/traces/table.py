"""A trace's spans as columns, at some tens of bytes each."""

import contextlib
import itertools
from array import array
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import msgspec
import numpy as np
from msgspec import Raw

from layerscope_protocol.torch_trace import MODULE_PREFIX, PYTHON
from layerscope_server.importers.traces.events import NO_ARGUMENTS, UNUSABLE, Array, Batch, Event, Id, durations

MOST_NAMES, MOST_NAME_TEXT = 200_000, 20_000_000
MOST_WITH_ARGUMENTS, _LONGEST_ARGUMENTS = 100_000, 2048
_MOST_INPUTS = 200_000
_NOTHING = Raw(b"")
_BEGINS, _ENDS = ("B", "b", "S"), ("E", "e", "F")
_POINTS = "C", "i", "I", "n"

Inputs = tuple[bytes, bytes, bytes]
"""The JSON of an operator's `Input Dims`, `Input type` and `Concrete Inputs`."""


class _Arguments(msgspec.Struct, gc=False):
    correlation: Any = 0
    dimensions: Raw = msgspec.field(default=_NOTHING, name="Input Dims")
    types: Raw = msgspec.field(default=_NOTHING, name="Input type")
    values: Raw = msgspec.field(default=_NOTHING, name="Concrete Inputs")


_decode_arguments = msgspec.json.Decoder(list[_Arguments]).decode


def _numbering() -> defaultdict[Any, int]:
    return defaultdict(itertools.count().__next__)


class Table:
    """A row for each complete event, and for each that begins something. `kind`, `track` and `inputs` are indexes."""

    def __init__(self) -> None:
        self.kinds: dict[tuple[str | None, str | None], int] = _numbering()
        """By category and name."""
        self.tracks: dict[tuple[Any, ...], int] = _numbering()
        """By process and thread, and then whatever tells an asynchronous span from others."""
        self.inputs: dict[Inputs, int] = _numbering()
        self.inputs[b"", b"", b""]
        self.process_names: dict[Id, str] = {}
        self.thread_names: dict[tuple[Id, Id], str] = {}
        self.arguments: list[bytes] = []
        """Of the first rows."""
        self.points = self.stray_ends = 0
        self._columns = {name: array("i") for name in ("kind", "track", "inputs")}
        self._columns |= {name: array("q") for name in ("start", "end", "correlation")}
        self._open: dict[tuple[Any, ...], list[int]] = {}
        self._name_text = 0

    def __len__(self) -> int:
        return len(self._columns["kind"])

    def take(self, name: str) -> Array:
        """A column, which the table then lets go of. A row with no usable times has an end of `UNUSABLE`."""
        column = self._columns.pop(name)
        return np.frombuffer(column, column.typecode)

    def add(self, batch: Batch) -> None:
        known = len(self.kinds)
        complete = [event for event in batch.events if event.ph == "X"]
        if len(complete) < len(batch.events):
            self._add_others(batch, [event for event in batch.events if event.ph not in "Xsf"])
        # With stacks, most events are calls of Python functions.
        complete = [each for each in complete if each.cat != PYTHON or (each.name or "").startswith(MODULE_PREFIX)]
        starts, lengths = batch.starts(complete), durations(complete)
        ends = np.where((starts == UNUSABLE) | (lengths < 0), UNUSABLE, starts + lengths)
        tracks = self.tracks
        self._add_rows(batch, complete, [tracks[event.pid, event.tid] for event in complete], starts, ends)
        new = itertools.islice(reversed(self.kinds), len(self.kinds) - known)
        self._name_text += sum(len(name or "") + len(category or "") for category, name in new)
        if len(self.kinds) > MOST_NAMES or self._name_text > MOST_NAME_TEXT:
            raise ValueError(f"there are more than {MOST_NAMES:,} names, or {MOST_NAME_TEXT:,} characters of them")

    def _add_rows(self, batch: Batch, events: list[Event], tracks: list[int], starts: Array, ends: Array) -> None:
        kinds, columns = self.kinds, self._columns
        columns["kind"].fromlist([kinds[event.cat, event.name] for event in events])
        columns["track"].fromlist(tracks)
        columns["start"].frombytes(starts.tobytes())
        columns["end"].frombytes(ends.tobytes())
        for event in events[: MOST_WITH_ARGUMENTS - len(self.arguments)]:
            self.arguments.append(bytes(event.args if len(event.args) <= _LONGEST_ARGUMENTS else NO_ARGUMENTS))
        has_launches, has_inputs = b'"correlation"' in batch.data, b'"Input Dims"' in batch.data
        has_inputs &= len(self.inputs) < _MOST_INPUTS
        correlations = inputs = [0] * len(events)
        # Another program may mean something else by these keys, and its arguments need not be an object.
        with contextlib.suppress(msgspec.MsgspecError):
            if has_launches or has_inputs:
                arguments = _decode_arguments(b"[%b]" % b",".join([event.args for event in events]))
            if has_launches:
                given = [each.correlation for each in arguments]
                correlations = [each if type(each) is int and 0 < each < 1 << 63 else 0 for each in given]
            if has_inputs:
                known = self.inputs
                inputs = [known[bytes(x.dimensions), bytes(x.types), bytes(x.values)] for x in arguments]
        columns["correlation"].fromlist(correlations)
        columns["inputs"].fromlist(inputs)

    def _add_others(self, batch: Batch, events: list[Event]) -> None:
        self.points += sum(event.ph in _POINTS for event in events)
        for event in events:
            if event.ph == "M":
                self._add_name(event)
        if not (halves := [event for event in events if event.ph in _BEGINS or event.ph in _ENDS]):
            return
        begun, tracks, starts, ended = [], [], [], []
        for event, time in zip(halves, batch.starts(halves).tolist(), strict=True):
            key: tuple[Any, ...] = event.pid, event.tid
            own = () if event.ph in "BE" else (event.cat, event.id, bytes(event.id2))
            key = (event.pid, *own) if own else key
            if event.ph in _BEGINS:
                self._open.setdefault(key, []).append(len(self) + len(begun))
                begun.append(event)
                tracks.append(self.tracks[event.pid, event.tid, *own])
                starts.append(time)
            elif rows := self._open.get(key):
                ended.append((rows.pop(), time))
                if not rows:
                    del self._open[key]
            else:
                self.stray_ends += 1
        self._add_rows(batch, begun, tracks, np.array(starts, np.int64), np.full(len(begun), UNUSABLE))
        for row, time in ended:
            if UNUSABLE < self._columns["start"][row] <= time:
                self._columns["end"][row] = time

    def _add_name(self, event: Event) -> None:
        arguments = None
        with contextlib.suppress(msgspec.MsgspecError):
            arguments = msgspec.json.decode(event.args)
        if isinstance(arguments, dict) and isinstance(name := arguments.get("name"), str):
            if event.name == "thread_name":
                self.thread_names[event.pid, event.tid] = name
            elif event.name == "process_name":
                self.process_names[event.pid] = name

    def thread_numbers(self) -> Array:
        """For each track. A thread keeps its own number, unless that is no number, or another process has used it."""
        numbers: dict[tuple[Id, Id], int] = {}
        taken, spare = set[int](), itertools.count(1 << 31)
        for process, thread, *_ in self.tracks:
            if (process, thread) not in numbers:
                own = as_number(thread)
                numbers[process, thread] = own = next(spare) if own is None or own in taken else own
                taken.add(own)
        return np.array([numbers[track[0], track[1]] for track in self.tracks], np.uint32)


def as_number(id_: Id) -> int | None:
    text = str(id_)
    return int(text) if text.isdecimal() and len(text) <= 10 and int(text) < 1 << 31 else None


def runs_of(values: Array) -> Iterator[slice]:
    """The stretches in which they stay the same."""
    edges = [0, *(np.flatnonzero(values[1:] != values[:-1]) + 1).tolist(), len(values)]
    return (slice(start, end) for start, end in itertools.pairwise(edges) if end > start)


def by_track_and_time(rows: Array, track: Array, start: Array, end: Array) -> Array:
    """These rows in the order that nesting needs."""
    return rows[np.lexsort((-end[rows], start[rows], track[rows]))]
