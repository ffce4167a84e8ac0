"""A trace's spans as columns, at some tens of bytes each."""

import contextlib
import itertools
import operator
from array import array
from collections import defaultdict
from collections.abc import Iterator
from typing import Annotated, Any

import msgspec
import numpy as np
from msgspec import Raw

from layerscope_protocol.torch_trace import MODULE_PREFIX, PYTHON, Kind, Role
from layerscope_server.importers.traces.events import NO_ARGUMENTS, UNUSABLE, Array, Batch, Event, Id, durations

MOST_NAMES, MOST_NAME_TEXT = 200_000, 20_000_000
MOST_WITH_ARGUMENTS, _LONGEST_ARGUMENTS = 100_000, 2048
_MOST_INPUTS = 200_000
_SAMPLE = 32  # of a batch's operators, to see whether the trace has shapes
_NOTHING = Raw(b"")
_BEGINS, _ENDS = ("B", "b", "S"), ("E", "e", "F")
_POINTS = "C", "i", "I", "n"
_sort_of = operator.attrgetter("cat", "name", "pid", "tid")

Inputs = tuple[bytes, bytes, bytes]
"""The JSON of an operator's `Input Dims`, `Input type` and `Concrete Inputs`."""


class _Arguments(msgspec.Struct, gc=False):
    correlation: Annotated[int, msgspec.Meta(ge=-(1 << 63), le=(1 << 63) - 1)] | None = 0
    dimensions: Raw = msgspec.field(default=_NOTHING, name="Input Dims")
    types: Raw = msgspec.field(default=_NOTHING, name="Input type")
    values: Raw = msgspec.field(default=_NOTHING, name="Concrete Inputs")


_decode_arguments = msgspec.json.Decoder(list[_Arguments], strict=False).decode


def _arguments_of(events: list[Event], rows: Array) -> list[_Arguments]:
    """Those that are not as Kineto writes them count as empty."""
    try:
        return _decode_arguments(b"[%b]" % b",".join([events[row].args for row in rows.tolist()]))
    except msgspec.MsgspecError:
        return [_Arguments()] if len(rows) == 1 else [_arguments_of(events, row)[0] for row in rows[:, None]]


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
        self._roles, self._name_text = array("b"), 0

    def __len__(self) -> int:
        return len(self._columns["kind"])

    def take(self, name: str) -> Array:
        """A column, which the table then lets go of. A row with no usable times has an end of `UNUSABLE`."""
        column = self._columns.pop(name)
        return np.frombuffer(column, column.typecode)

    def add(self, batch: Batch) -> None:
        # With stacks, most events are calls of Python functions.
        complete = [
            event
            for event in batch.events
            if event.ph == "X" and (event.cat != PYTHON or (event.name or "").startswith(MODULE_PREFIX))
        ]
        if len(complete) < len(batch.events):
            self._add_others(batch, [event for event in batch.events if event.ph not in "Xsf"])
        starts, lengths = batch.starts(complete), durations(complete)
        self._add_rows(complete, starts, np.where((starts == UNUSABLE) | (lengths < 0), UNUSABLE, starts + lengths))

    def _add_rows(self, events: list[Event], starts: Array, ends: Array, tracks: list[int] | None = None) -> None:
        if not events:
            return
        sorts = _numbering()
        sort = np.fromiter(map(sorts.__getitem__, map(_sort_of, events)), np.int32, len(events))
        kind = np.array([self._kind_of(key[:2]) for key in sorts], np.int32)[sort]
        track = np.array(tracks, np.int32) if tracks else np.array([self.tracks[x[2:]] for x in sorts], np.int32)[sort]
        for event in events[: MOST_WITH_ARGUMENTS - len(self.arguments)]:
            self.arguments.append(bytes(event.args if len(event.args) <= _LONGEST_ARGUMENTS else NO_ARGUMENTS))
        role = np.frombuffer(self._roles, np.int8)[kind]
        correlation, inputs = np.zeros(len(events), np.int64), np.zeros(len(events), np.int32)
        rows = np.flatnonzero(role >= Role.CALL)
        if given := [each.correlation or 0 for each in _arguments_of(events, rows)]:
            correlation[rows] = given
        rows, known = np.flatnonzero(role == Role.OPERATOR), self.inputs
        has_inputs = len(known) > 1 or any(each.dimensions for each in _arguments_of(events, rows[:_SAMPLE]))
        if has_inputs and len(known) < _MOST_INPUTS and (arguments := _arguments_of(events, rows)):
            inputs[rows] = [known[bytes(x.dimensions), bytes(x.types), bytes(x.values)] for x in arguments]
        for column, values in zip(
            self._columns.values(), (kind, track, inputs, starts, ends, correlation), strict=True
        ):
            column.frombytes(values.tobytes())

    def _kind_of(self, key: tuple[str | None, str | None]) -> int:
        if (kind := self.kinds[key]) == len(self._roles):
            category, name = key
            self._roles.append(Kind.of(category, name or "").role)
            self._name_text += len(name or "") + len(category or "")
            if len(self.kinds) > MOST_NAMES or self._name_text > MOST_NAME_TEXT:
                raise ValueError(f"there are more than {MOST_NAMES:,} names, or {MOST_NAME_TEXT:,} characters of them")
        return kind

    def _add_others(self, batch: Batch, events: list[Event]) -> None:
        self.points += sum(event.ph in _POINTS for event in events)
        for event in events:
            if event.ph == "M":
                self._add_name(event)
        if not (halves := [event for event in events if event.ph in _BEGINS or event.ph in _ENDS]):
            return
        begun: list[Event] = []
        tracks, starts, ended = [], [], []
        for event, time in zip(halves, batch.starts(halves).tolist(), strict=True):
            own = () if event.ph in "BE" else (event.cat, event.id, bytes(event.id2))
            key: tuple[Any, ...] = (event.pid, *own) if own else (event.pid, event.tid)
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
        self._add_rows(begun, np.array(starts, np.int64), np.full(len(begun), UNUSABLE), tracks)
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
    text = str(id_).removesuffix(".0")
    return int(text) if text.isdecimal() and len(text) <= 10 and int(text) < 1 << 31 else None


def runs_of(values: Array) -> Iterator[slice]:
    """The stretches in which they stay the same."""
    edges = [0, *(np.flatnonzero(values[1:] != values[:-1]) + 1).tolist(), len(values)]
    return (slice(start, end) for start, end in itertools.pairwise(edges) if end > start)


def by_track_and_time(rows: Array, track: Array, start: Array, end: Array) -> Array:
    """These rows in the order that nesting needs."""
    return rows[np.lexsort((-end[rows], start[rows], track[rows]))]
