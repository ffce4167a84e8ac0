"""Reads a trace's array of events in batches, so that the file is never held whole."""

import itertools
import json
import re
from collections.abc import Iterator, Sequence
from decimal import Decimal
from typing import Any

import msgspec
import numpy as np
from msgspec import Raw

Array = Any
Id = int | float | str | None

LONGEST_EVENT = 1 << 22
UNUSABLE = -(1 << 62)
"""Stands for a time that is missing, or out of range."""
NO_ARGUMENTS = Raw(b"{}")

_BATCH, _TAIL = 1 << 17, 1 << 14
_LATEST_US = 1 << 52  # a start plus a duration then fits 63 bits of nanoseconds
_EXACT_US = 1 << 43  # below this, a double holds microseconds to the nanosecond
_TO_THE_LAST_JOIN = re.compile(r".*\}(?=\s*,\s*\{)", re.DOTALL)
_BETWEEN = re.compile(r"[\s,]*")
_FRACTIONAL_START = re.compile(rb'"ts"\s*:\s*"?\d+[.eE]')
# Kineto prints a rate of nothing as C does, and has not always escaped the backslashes of a path.
_NOT_A_NUMBER = re.compile(r'(?<=": )-?(?:inf|nan)(?=\s*[,}])')
_BACKSLASH = re.compile(r'(\\["\\/bfnrt]|\\u[0-9a-fA-F]{4})|\\(?=.{5})', re.DOTALL)
_decode_leniently = json.JSONDecoder(strict=False, parse_float=Decimal).raw_decode
_encode = msgspec.json.Encoder(decimal_format="number").encode


class Event(msgspec.Struct, gc=False):
    ph: str = ""
    cat: str | None = None
    name: str | None = None
    pid: Id = None
    tid: Id = None
    ts: float | None = None
    dur: float | None = None
    id: Id = None
    id2: Raw = NO_ARGUMENTS
    args: Raw = NO_ARGUMENTS


class _ExactStart(msgspec.Struct, gc=False):
    ts: Decimal | None = None


_decode = msgspec.json.Decoder(list[Event], strict=False).decode
_decode_starts = msgspec.json.Decoder(list[_ExactStart], strict=False).decode


class Batch:
    """Some events, and their JSON."""

    def __init__(self, data: bytes) -> None:
        self.data, self.events = data, _decode(data)

    def starts(self, events: Sequence[Event]) -> Array:
        """In nanoseconds."""
        starts = _nanoseconds([event.ts for event in events])
        if starts.max(initial=0) >= _EXACT_US * 1000 and _FRACTIONAL_START.search(self.data):
            exact = dict(zip(map(id, self.events), _decode_starts(self.data), strict=True))
            for at in np.flatnonzero(starts != UNUSABLE).tolist():
                starts[at] = round((exact[id(events[at])].ts or 0) * 1000)
        return starts


def durations(events: Sequence[Event]) -> Array:
    return _nanoseconds([event.dur for event in events])


def _nanoseconds(microseconds: list[float | None]) -> Array:
    values = np.fromiter(microseconds, np.float64, len(microseconds))  # None becomes NaN
    usable = np.abs(values) < _LATEST_US
    fraction, whole = np.modf(np.where(usable, values, 0))
    return np.where(usable, whole.astype(np.int64) * 1000 + np.rint(fraction * 1000).astype(np.int64), UNUSABLE)


class Reader:
    """Its `chunks` start after the array's `[`. Iterating raises `ValueError` at an event that cannot be read."""

    def __init__(self, chunks: Iterator[str]) -> None:
        self._chunks = chunks
        self.count = 0
        """Of the events that have been read."""
        self.is_cut_off = True

    def __iter__(self) -> Iterator[Batch]:
        text, has_more = "", True
        while has_more and self.is_cut_off:
            pieces, size = [text], 0
            while size < _BATCH and (has_more := (chunk := next(self._chunks, None)) is not None):
                pieces.append(chunk or "")
                size += len(pieces[-1])
            text = "".join(pieces).lstrip(", \t\n")
            batch, text = (has_more and self._at_once(text)) or self._one_by_one(text)
            self.count += len(batch.events)
            yield batch
            if self.is_cut_off and len(text) > LONGEST_EVENT:
                break
        if not self.is_cut_off:
            if any('"traceEvents"' in rest or '"ph"' in rest for rest in itertools.chain([text], self._chunks)):
                raise ValueError("the file holds more than one trace; give each as a file of its own")
        elif text.count('"ph"') > 1:
            raise ValueError(f"it is not JSON: {' '.join(text[:200].split())[:80]!r}")
        elif len(text) > LONGEST_EVENT:
            raise ValueError(f"it does not end within {LONGEST_EVENT:,} characters: {text[:80]!r}")

    def _at_once(self, text: str) -> tuple[Batch, str] | None:
        """It guesses where the last whole event ends. Only a right guess gives valid JSON."""
        if not (join := _TO_THE_LAST_JOIN.match(text, max(len(text) - _TAIL, 0))):
            return None
        try:
            return Batch(f"[{text[: join.end()]}]".encode()), text[join.end() :]
        except (ValueError, RecursionError, msgspec.MsgspecError):
            return None

    def _one_by_one(self, text: str) -> tuple[Batch, str]:
        text = _BACKSLASH.sub(lambda found: found[1] or r"\\", _NOT_A_NUMBER.sub("null", text))
        events: list[bytes] = []
        at = 0
        while between := _BETWEEN.match(text, at):
            if text.startswith("]", at := between.end()):
                self.is_cut_off = False
                break
            try:
                event, end = _decode_leniently(text, at)
                events.append(_encode(event))
                _decode(b"[%b]" % events[-1])
            except json.JSONDecodeError:
                break
            except (ValueError, ArithmeticError, RecursionError, msgspec.MsgspecError) as error:
                self.count += max(len(events) - isinstance(error, msgspec.DecodeError), 0)
                cause = "it is nested too deeply" if isinstance(error, RecursionError) else str(error)
                raise ValueError(cause.replace("$[0].", "").removesuffix(" - at `$[0]`")) from None
            at = end
        return Batch(b"[%b]" % b",".join(events)), text[at:]
