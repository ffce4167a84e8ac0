"""What the in-process profiler measures an event with.

Pickles of these values name this module, so it stays where it is.
"""

import time
from collections.abc import Sequence
from typing import Literal, NamedTuple, Protocol

MICROSECONDS_IN = {"ms": 1e3, "us": 1.0, "ns": 1e-3}
WALL_CLOCK = "Wall clock time"
WALL_CLOCK_START = "Wall clock time (Start)"
WALL_CLOCK_STOP = "Wall clock time (Stop)"


class Measurement(NamedTuple):
    """What an instrument read for one event."""

    name: str
    value: float
    unit: Literal["ms", "us", "ns"]


class Instrument(Protocol):
    """`measurements` is called straight after `stop`, so one instrument can serve event after event."""

    def start(self) -> None: ...

    def stop(self) -> None: ...

    def measurements(self) -> Sequence[Measurement]: ...


class WallClock:
    """Elapsed time, with its start and stop on the clock of `time.monotonic_ns`."""

    _start = _stop = 0

    def start(self) -> None:
        self._start = time.monotonic_ns()

    def stop(self) -> None:
        self._stop = time.monotonic_ns()

    def measurements(self) -> list[Measurement]:
        return [
            Measurement(WALL_CLOCK, (self._stop - self._start) / 1000, "us"),
            Measurement(WALL_CLOCK_START, self._start / 1000, "us"),
            Measurement(WALL_CLOCK_STOP, self._stop / 1000, "us"),
        ]


class CpuTime:
    """The CPU time of the calling thread, or with `process=True` of all the process's threads."""

    _start = _stop = 0

    def __init__(self, *, process: bool = False) -> None:
        self._clock = time.process_time_ns if process else time.thread_time_ns
        self._name = "Process CPU time" if process else "CPU time"

    def start(self) -> None:
        self._start = self._clock()

    def stop(self) -> None:
        self._stop = self._clock()

    def measurements(self) -> list[Measurement]:
        return [Measurement(self._name, (self._stop - self._start) / 1000, "us")]
