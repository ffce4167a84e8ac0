"""`event`, which measures a block for the profiler of the calling thread."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Iterable
from contextvars import ContextVar
from typing import Any, TypeVar

from layerscope._instruments import MICROSECONDS_IN, Instrument, Measurement, WallClock
from layerscope._log import Warnings
from layerscope._profiler.profiler import Profiler
from layerscope._profiler.record import EventRecord
from layerscope._spans.declarations import text_of
from layerscope._spans.kernel import Span
from layerscope._spans.slow_paths import decorate
from layerscope_protocol.labels import UNNAMED

_Function = TypeVar("_Function", bound=Callable[..., Any])

# The event that a task entered last, which may have ended since.
_latest: ContextVar[EventRecord | None] = ContextVar("layerscope event", default=None)


def event(name: str, *, backend: str | None = None, instruments: Iterable[Instrument] | None = None) -> Event:
    """A context manager or decorator that adds one event to the thread's profiler, if that is enabled.

    Without `instruments`, it is measured by the wall clock.
    """
    return Event(name, backend, None if instruments is None else tuple(instruments))


class Event:
    """What `event` gives. It may be entered again, even inside itself."""

    def __init__(self, name: str, backend: str | None, instruments: tuple[Instrument, ...] | None) -> None:
        self._options = name, backend, instruments
        self._entered: list[_RunningEvent | None] = []

    def __call__(self, function: _Function, /) -> _Function:
        timed: _Function = decorate(lambda: Event(*self._options), function)
        return timed

    def __enter__(self) -> None:
        profiler = Profiler.current()
        running = _RunningEvent(profiler, *self._options) if profiler and profiler.enabled else None
        self._entered.append(running)

    def __exit__(self, kind: type[BaseException] | None, error: object, traceback: object) -> None:
        if self._entered and (running := self._entered.pop()):
            running.stop(kind)


class _RunningEvent:
    """One entry of an event, from the start of its instruments to their stop."""

    def __init__(
        self, profiler: Profiler, name: str, backend: str | None, instruments: tuple[Instrument, ...] | None
    ) -> None:
        parent = _latest.get()
        while parent is not None and parent.stop_ns is not None:
            parent = parent.parent
        self._record = record = EventRecord(text_of(name) or UNNAMED, text_of(backend) or "Unknown", parent)
        self._warnings = profiler._warnings
        _latest.set(record)
        if profiler.event_count < profiler._max_events:
            profiler._events.append(record)
        else:
            self._warnings.once("a profiler is full at %d events, and keeps no more", profiler._max_events)
        self._span: Span | None = profiler._client.span(record.name).__enter__() if profiler._client else None
        record.start_ns = time.monotonic_ns()
        self._started: list[Instrument] = []
        for instrument in (WallClock(),) if instruments is None else instruments:
            with self._guard(instrument):
                instrument.start()
                self._started.append(instrument)

    def stop(self, kind: type[BaseException] | None) -> None:
        stopped = []
        for instrument in reversed(self._started):
            with self._guard(instrument):
                instrument.stop()
                stopped.append(instrument)
        stop_ns = time.monotonic_ns()
        if self._span:
            self._span.__exit__(kind, None, None)
        for instrument in reversed(stopped):
            with self._guard(instrument):
                self._record.measurements += [_checked(*each) for each in instrument.measurements()]
        self._record.stop_ns = stop_ns

    def _guard(self, instrument: Instrument) -> _InstrumentGuard:
        return _InstrumentGuard(self._warnings, instrument)


class _InstrumentGuard:
    """Keeps an instrument's faults from the application."""

    def __init__(self, warnings: Warnings, instrument: Instrument) -> None:
        self._warnings = warnings
        self._instrument = instrument

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        if isinstance(error, Exception):
            self._warnings.once("left out the measurements of %r: %r", self._instrument, error)
        return isinstance(error, Exception)


def _checked(name: str, value: float, unit: Any) -> Measurement:
    if unit not in MICROSECONDS_IN or not math.isfinite(value):
        raise ValueError(f"{name!r} is {value!r} {unit!r}, and must be a finite number of ms, us or ns")
    return Measurement(text_of(name), float(value), unit)
