"""What a thread has used, for the twin. `client/kernel/usage.c` does the same, and also times garbage collections.

The twin cannot time those: a callback that is written in Python would swallow a Ctrl-C that came during one.
"""

import resource
import threading
import time
from typing import NamedTuple

from layerscope_protocol.attributes import Usage

BRIEF_NS = 100_000
"""A reading takes two system calls. So one this recent stands for an inference's start, and a briefer one has none."""
_LEAST_OFF_CPU_NS = 20_000
_WHO = getattr(resource, "RUSAGE_THREAD", resource.RUSAGE_SELF)


class Reading(NamedTuple):
    """A thread's running totals."""

    time_ns: int
    cpu_ns: int
    page_faults: int
    preemptions: int
    waits: int


class _Latest(threading.local):
    reading = Reading(-BRIEF_NS, 0, 0, 0, 0)


_latest = _Latest()


def _read() -> Reading:
    used = resource.getrusage(_WHO)
    faults = used.ru_minflt + used.ru_majflt
    _latest.reading = Reading(time.monotonic_ns(), time.thread_time_ns(), faults, used.ru_nivcsw, used.ru_nvcsw)
    return _latest.reading


def reading_at(start_ns: int) -> Reading:
    latest = _latest.reading
    return latest if start_ns - latest.time_ns < BRIEF_NS else _read()


def used_since(before: Reading, start_ns: int, end_ns: int) -> dict[Usage, int]:
    """A thread often loses the CPU in a reading's own system calls, so the wait is reckoned by the span's times."""
    if (duration_ns := end_ns - start_ns) < BRIEF_NS:
        return {}
    after = _read()
    off_cpu = min(end_ns - min(before.time_ns, start_ns) - (after.cpu_ns - before.cpu_ns), duration_ns)
    used = {
        Usage.OFF_CPU: off_cpu if off_cpu >= _LEAST_OFF_CPU_NS else 0,
        Usage.PAGE_FAULTS: after.page_faults - before.page_faults,
        Usage.PREEMPTIONS: after.preemptions - before.preemptions,
        Usage.WAITS: after.waits - before.waits,
    }
    return {key: value for key, value in used.items() if value > 0}
