"""What a thread has used, for the twin. `client/binding/usage.c` does the same, and also times garbage collections.

The twin cannot time those: a callback that is written in Python would swallow a Ctrl-C that came during one. Nor
does it read the memory at the ends of layers: in Python each reading lets go of the GIL, and may have to wait for it.
"""

import os
import resource
import sys
import threading
import time
from typing import NamedTuple

from layerscope_protocol.attributes import Usage

BRIEF_NS = 100_000
"""A reading takes two system calls. So one this recent stands for an inference's start, and a briefer one has none."""
_LEAST_OFF_CPU_NS = 20_000
_MEMORY_NS = 20_000_000
"""A thread reads the resident memory no more often, unless the process has reached a new peak. In C it is 4 ms."""
_HIGH_WATER_UNIT = 1 if sys.platform == "darwin" else 1024
_WHO = getattr(resource, "RUSAGE_THREAD", resource.RUSAGE_SELF)


class Reading(NamedTuple):
    """A thread's running totals."""

    time_ns: int
    cpu_ns: int
    page_faults: int
    preemptions: int
    waits: int
    high_water: int = 0
    """The most bytes that the whole process has had resident."""


class _Latest(threading.local):
    reading = Reading(-BRIEF_NS, 0, 0, 0, 0)
    memory_read_at = -_MEMORY_NS


_latest = _Latest()


def _read() -> Reading:
    used = resource.getrusage(_WHO)
    faults = used.ru_minflt + used.ru_majflt
    counts = faults, used.ru_nivcsw, used.ru_nvcsw, used.ru_maxrss * _HIGH_WATER_UNIT
    _latest.reading = Reading(time.monotonic_ns(), time.thread_time_ns(), *counts)
    return _latest.reading


def _resident_bytes() -> int:
    try:
        with open("/proc/self/statm", "rb", buffering=0) as file:
            return int(os.read(file.fileno(), 64).split()[1]) * resource.getpagesize()
    except (OSError, ValueError, IndexError):
        return 0


def reading_at(start_ns: int) -> Reading:
    """Asking for the CPU time makes Linux see that a time slice is over. So an inference starts only after this."""
    latest = _latest.reading
    return latest if start_ns - latest.time_ns < BRIEF_NS else _read()


def used_since(before: Reading, start_ns: int, end_ns: int) -> dict[Usage, int]:
    """A thread often loses the CPU in a reading's own system calls, so the wait is reckoned by the span's times."""
    if (duration_ns := end_ns - start_ns) < BRIEF_NS:
        return {}
    after = _read()
    off_cpu = min(end_ns - min(before.time_ns, start_ns) - (after.cpu_ns - before.cpu_ns), duration_ns)
    resident, peak = 0, after.high_water if after.high_water > before.high_water else 0
    if peak or end_ns - _latest.memory_read_at >= _MEMORY_NS:
        _latest.memory_read_at, resident = end_ns, _resident_bytes()
    used = {
        Usage.OFF_CPU: off_cpu if off_cpu >= _LEAST_OFF_CPU_NS else 0,
        Usage.PAGE_FAULTS: after.page_faults - before.page_faults,
        Usage.PREEMPTIONS: after.preemptions - before.preemptions,
        Usage.WAITS: after.waits - before.waits,
        Usage.RESIDENT: resident,
        Usage.PEAK: peak if peak > resident else 0,
    }
    return {key: value for key, value in used.items() if value > 0}
