"""What the span kernel and its twin both leave to Python: tasks, keyword options, unusual attributes and decorators."""

import functools
import numbers
import struct
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from layerscope._log import Warnings
from layerscope_protocol.attributes import MAX_KEY, MAX_VALUE, Kind

MEASURED = -1
"""In place of a time that the clock is to give."""

_warnings = Warnings()
_modules = sys.modules


def current_task() -> int:
    """The identity of the running asyncio or trio task or gevent greenlet, or 0. No library is imported for this."""
    try:
        # Trio comes first: as a guest of asyncio, it runs its tasks inside that loop's callbacks.
        if "trio" in _modules and (lowlevel := _modules["trio"].lowlevel).in_trio_task():
            return id(lowlevel.current_task())
        if "asyncio" in _modules and (loop := _modules["asyncio"]._get_running_loop()):
            task = _modules["asyncio"].current_task(loop)
            return 0 if task is None else id(task)
        if "gevent" in _modules and (greenlet := _modules["gevent"].getcurrent()).parent:
            return id(greenlet)
    except AttributeError:
        pass  # The library is still being imported.
    return 0


def read_options(
    *,
    parent: object = None,
    start_ns: Any = None,
    end_ns: Any = None,
    device_time: object = False,
    attributes: Any = None,
) -> tuple[object, int, int, bool, bool, dict[Any, Any] | None]:
    """Gives the parent, both times, whether they are a device's, whether they can be sent, and the attributes."""
    try:
        attributes = attributes if attributes is None or type(attributes) is dict else dict(attributes)
    except Exception:
        _warnings.once("left out attributes: they must be a mapping, not a %s", type(attributes).__name__)
        attributes = None
    try:
        start = MEASURED if start_ns is None else int(start_ns)
        end = MEASURED if end_ns is None else int(end_ns)
        both_measured = start_ns is None and end_ns is None
        latest = start if end_ns is None else end
        if both_measured or 0 <= start <= latest < 1 << 63:
            return parent, start, end, bool(device_time), True, attributes
    except Exception:
        pass
    _warnings.once(
        "dropped a span from %r to %r: times are nanoseconds, with 0 <= start_ns <= end_ns < 2**63",
        start_ns,
        end_ns,
    )
    return parent, MEASURED, MEASURED, False, False, attributes


def spell_attribute(key: object, value: Any) -> tuple[bytes, bytes] | None:
    """Its kind, and the text of its records. None for a value of None, and for what cannot be spelt."""
    if value is None:
        return None
    try:
        if not (name := _spell(key, MAX_KEY)):
            raise ValueError("its key is empty")
        kind, spelt = _spell_value(value)
        return kind.encode(), name + b"\0" + spelt
    except Exception as error:
        _warnings.once("left out an attribute: %r", error)
        return None


def _spell_value(value: Any) -> tuple[Kind, bytes]:
    # NumPy's scalars are known by their abstract classes, but for its booleans.
    if type(value).__name__ in ("bool", "bool_"):
        return Kind.BOOLEAN, b"true" if value else b"false"
    if isinstance(value, numbers.Integral):
        if -(1 << 63) <= int(value) < 1 << 63:
            return Kind.INTEGER, b"%d" % int(value)
    elif isinstance(value, numbers.Real):
        return Kind.FLOAT, struct.pack("<d", value)
    return Kind.TEXT, _spell(value, MAX_VALUE)


def _spell(value: object, most: int) -> bytes:
    return str(value)[:most].replace("\0", r"\x00").encode(errors="backslashreplace")


def warn_of_lost_attribute() -> None:
    _warnings.once("the queue had no room for an attribute; a span that is still open is then dropped")


def decorate(
    open_span: Callable[..., AbstractContextManager[object]] | None, function: Any, attributes: object = None
) -> Any:
    """`function`, with a fresh span around each call. Without `open_span` it is only checked."""
    import inspect

    if isinstance(function, staticmethod | classmethod):
        return type(function)(decorate(open_span, function.__func__, attributes))
    if not callable(function):
        raise TypeError(f"a span decorates a function, not {function!r}")
    bodies = function, type(function).__call__
    if any(inspect.isgeneratorfunction(body) or inspect.isasyncgenfunction(body) for body in bodies):
        raise TypeError(f"{function!r} is a generator, which returns before its work is done: use `with` inside it")
    if open_span is None:
        return function
    if attributes is not None:
        open_span = functools.partial(open_span, attributes=attributes)

    async def timed_coroutine(*arguments: Any, **keywords: Any) -> Any:
        with open_span():
            return await function(*arguments, **keywords)

    def timed(*arguments: Any, **keywords: Any) -> Any:
        with open_span():
            return function(*arguments, **keywords)

    is_async = any(map(inspect.iscoroutinefunction, bodies))
    return functools.wraps(function)(timed_coroutine if is_async else timed)
