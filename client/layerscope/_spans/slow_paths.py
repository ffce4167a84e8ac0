"""What the span kernel and its twin both leave to Python: tasks, keyword options and decorators."""

import functools
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from layerscope._log import Warnings

MEASURED = -1
"""In place of a time that the clock is to give."""

_warnings = Warnings()
_modules = sys.modules


def current_task() -> int:
    """The identity of the running asyncio or trio task, or 0. Neither library is imported for this."""
    try:
        # Trio comes first: as a guest of asyncio, it runs its tasks inside that loop's callbacks.
        if "trio" in _modules and (lowlevel := _modules["trio"].lowlevel).in_trio_task():
            return id(lowlevel.current_task())
        if "asyncio" in _modules and (loop := _modules["asyncio"]._get_running_loop()):
            task = _modules["asyncio"].current_task(loop)
            return 0 if task is None else id(task)
    except AttributeError:
        pass  # The library is still being imported.
    return 0


def read_options(
    *, parent: object = None, start_ns: Any = None, end_ns: Any = None, device_time: object = False
) -> tuple[object, int, int, bool, bool]:
    """Gives the parent, both times, whether they are a device's, and whether they can be sent."""
    try:
        start = MEASURED if start_ns is None else int(start_ns)
        end = MEASURED if end_ns is None else int(end_ns)
        both_measured = start_ns is None and end_ns is None
        latest = start if end_ns is None else end
        if both_measured or 0 <= start <= latest < 1 << 63:
            return parent, start, end, bool(device_time), True
    except Exception:
        pass
    _warnings.once(
        "dropped a span from %r to %r: times are nanoseconds, with 0 <= start_ns <= end_ns < 2**63",
        start_ns,
        end_ns,
    )
    return parent, MEASURED, MEASURED, False, False


def decorate(open_span: Callable[[], AbstractContextManager[object]] | None, function: Any) -> Any:
    """`function`, with a fresh span around each call. Without `open_span` it is only checked."""
    import inspect

    if isinstance(function, staticmethod | classmethod):
        return type(function)(decorate(open_span, function.__func__))
    if not callable(function):
        raise TypeError(f"a span decorates a function, not {function!r}")
    bodies = function, type(function).__call__
    if any(inspect.isgeneratorfunction(body) or inspect.isasyncgenfunction(body) for body in bodies):
        raise TypeError(f"{function!r} is a generator, which returns before its work is done: use `with` inside it")
    if open_span is None:
        return function

    async def timed_coroutine(*arguments: Any, **keywords: Any) -> Any:
        with open_span():
            return await function(*arguments, **keywords)

    def timed(*arguments: Any, **keywords: Any) -> Any:
        with open_span():
            return function(*arguments, **keywords)

    is_async = any(map(inspect.iscoroutinefunction, bodies))
    return functools.wraps(function)(timed_coroutine if is_async else timed)
