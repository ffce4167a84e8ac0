"""Counters, as the application sees them, and the client's list of them."""

from __future__ import annotations

import math
import threading
from collections.abc import Callable
from typing import Literal, NamedTuple

from layerscope._log import Warnings
from layerscope._spans.kernel import Queue
from layerscope_protocol.labels import escape_name, escape_text

MAX_VALUE = 0xFFFFFFFF
MAX_DIRECTORY_BYTES = 1 << 16
"""The collector selects counters only from a directory of this size or less."""
_RECORD_BYTES = 24
"""At least the directory's header, or the record of a category, device or set without its name."""

CaptureKind = Literal["periodic", "job"]
"""The two kinds of capture. Each has its own account of a delta, so neither takes from the other."""


class CounterDefinition(NamedTuple):
    name: str
    category: str
    device: str
    counter_set: str
    kind: str
    unit: str
    description: str
    multiplier: float

    @property
    def size(self) -> int:
        """At least its bytes in the directory, but for those of its category, device and set."""
        return 60 + len(escape_text(self.name + self.description)) + len(escape_name(self.unit))


class Counter:
    """A running total, whose changes are sent, or a level, whose value is."""

    def __init__(self, definition: CounterDefinition, read: Callable[[], float] | None, counters: CounterTable) -> None:
        self.name = definition.name
        self._definition = definition
        self._read = read
        self._counters = counters
        self._value: float = 0
        self._reported: dict[CaptureKind, int] = {"periodic": 0, "job": 0}

    def add(self, amount: float = 1) -> None:
        """Add to the total or the level."""
        self._counters.note_use()
        if (number := self._number(amount)) is not None:
            self._value += number

    def set(self, value: float) -> None:
        """Replace the total or the level."""
        self._counters.note_use()
        if (number := self._number(value)) is not None:
            self._value = number

    def __repr__(self) -> str:
        return f"<layerscope.Counter {self.name!r}>"

    def _number(self, value: float) -> float | None:
        try:
            number = value if type(value) is int else float(value)
            if math.isfinite(number):
                return number
        except Exception:
            pass
        self._counters.warnings.once("counter %r ignores %.60r, which is not a finite number", self.name, value)
        return None

    def _steps(self) -> int | None:
        """The value in multiples of the multiplier, or None if it cannot be had."""
        try:
            value = self._number(self._read()) if self._read else self._value
            multiplier = self._definition.multiplier
            return None if value is None else round(value if multiplier == 1 else value / multiplier)
        except Exception as error:
            self._counters.warnings.once("cannot read the counter %r: %r", self.name, error)
            return None

    def _sample(self, capture_kind: CaptureKind) -> int | None:
        steps = self._steps()
        if steps is None:
            return None
        if self._definition.kind == "level":
            if not 0 <= steps <= MAX_VALUE:
                self._counters.warnings.once(
                    "counter %r is clipped: a level is from 0 to 2**32 - 1 times its multiplier", self.name
                )
            return min(max(steps, 0), MAX_VALUE)
        # A total that fell has been reset. What does not fit one sample is left for the next.
        reported = min(self._reported[capture_kind], steps)
        change = min(steps - reported, MAX_VALUE)
        self._reported[capture_kind] = reported + change
        return change

    def _start_from_now(self, capture_kind: CaptureKind) -> None:
        self._reported[capture_kind] = self._steps() or 0


class CounterTable:
    """A client's counters, in the order of their declaration."""

    def __init__(self, queue: Queue, warnings: Warnings) -> None:
        self.all: list[Counter] = []
        """A counter's place is its uid."""
        self.warnings = warnings
        self._queue = queue
        self._by_key: dict[tuple[str, ...], Counter] = {}
        self._groups: set[tuple[int, str]] = set()
        self._size = _RECORD_BYTES
        self._lock = threading.RLock()

    def note_use(self) -> None:
        if on_use := self._queue.on_use:
            on_use()

    def renew_lock(self) -> None:
        self._lock = threading.RLock()

    def declare(self, definition: CounterDefinition, read: Callable[[], float] | None) -> Counter:
        _check(definition, read)
        group_names = definition.category, definition.device, definition.counter_set
        key = definition.name, *group_names
        with self._lock:
            if known := self._by_key.get(key):
                if (known._definition, known._read) != (definition, read):
                    raise ValueError(f"the counter {definition.name!r} is already declared, with other options")
                return known
            groups = {(role, name) for role, name in enumerate(group_names) if name} - self._groups
            size_of_groups = sum(_RECORD_BYTES + _longest_escape(name) for _, name in groups)
            size = self._size + definition.size + size_of_groups
            if size > MAX_DIRECTORY_BYTES:
                raise ValueError(
                    f"no room for the counter {definition.name[:60]!r}: after {len(self.all)} counters, "
                    f"their directory would pass {MAX_DIRECTORY_BYTES} bytes"
                )
            self._size = size
            self._groups |= groups
            counter = self._by_key[key] = Counter(definition, read, self)
            self.all.append(counter)
        return counter


def _longest_escape(name: str) -> int:
    return max(len(escape_name(name)), len(escape_text(name)))


def _check(definition: CounterDefinition, read: object) -> None:
    if definition.kind not in ("delta", "level"):
        raise ValueError(f"kind must be 'delta' or 'level', not {definition.kind!r}")
    if not isinstance(definition.multiplier, int | float) or not 0 < definition.multiplier < math.inf:
        raise ValueError(f"multiplier must be a number above 0, not {definition.multiplier!r}")
    if read is not None and not callable(read):
        raise TypeError(f"read must be a function that gives the counter's value, not {read!r}")
