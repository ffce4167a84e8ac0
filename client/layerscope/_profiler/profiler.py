"""`Profiler`, and which profiler each thread has registered."""

from __future__ import annotations

import contextlib
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Protocol, TextIO

from layerscope._log import Warnings
from layerscope._profiler.record import EventRecord
from layerscope._spans.kernel import Span

if TYPE_CHECKING:

    class SpanOpener(Protocol):
        """What a profiler needs of a `Client`."""

        @property
        def span(self) -> Callable[[str], Span]: ...


class _Registrations(threading.local):
    """Each thread's registrations. The last that is alive gives its profiler."""

    def __init__(self) -> None:
        self.stack: list[_Registration] = []


class _Registration:
    """A profiler's place on a thread. It is weak, so that a profiler that is gone leaves. Any thread may cancel it."""

    def __init__(self, profiler: Profiler) -> None:
        self.profiler: Callable[[], Profiler | None] = weakref.ref(profiler)

    def cancel(self) -> None:
        self.profiler = lambda: None


_thread = _Registrations()


class Profiler:
    """Keeps the events of the threads that register it, up to `max_events`. It starts disabled.

    With a `client`, each event is also streamed as a named span.
    """

    def __init__(self, *, client: SpanOpener | None = None, max_events: int = 1_000_000) -> None:
        if not isinstance(max_events, int) or max_events < 0:
            raise ValueError(f"max_events must be an integer, 0 or more, not {max_events!r}")
        self._client = client
        self._max_events = max_events
        self._enabled = False
        self._events: list[EventRecord] = []
        self._beneath: weakref.WeakSet[_Registration] = weakref.WeakSet()
        self._warnings = Warnings()

    @staticmethod
    def current() -> Profiler | None:
        """The calling thread's profiler."""
        stack = _thread.stack
        while stack:
            if profiler := stack[-1].profiler():
                return profiler
            stack.pop()
        return None

    @property
    def enabled(self) -> bool:
        return self._enabled

    @property
    def event_count(self) -> int:
        return len(self._events)

    def enable(self) -> None:
        self._enabled = True

    def disable(self) -> None:
        self._enabled = False

    def clear(self) -> None:
        """Forget the events so far."""
        self._events = []

    def registered(self) -> contextlib.AbstractContextManager[None]:
        """Make this the calling thread's profiler for a block."""
        return _registered(_Registration(self))

    def write_text(self, file: TextIO) -> None:
        """Write the finished events in order, and then their statistics by name."""
        from layerscope._profiler.as_text import format_text

        file.write(format_text(self._finished()))

    def write_json(self, file: TextIO) -> None:
        """Write the finished events in the layout of Arm NN's profiler."""
        from layerscope._profiler.as_json import format_json

        file.write(format_json(self._finished()))

    def _finished(self) -> list[EventRecord]:
        return [record for record in self._events[:] if record.stop_ns is not None]


@contextlib.contextmanager
def _registered(registration: _Registration) -> Iterator[None]:
    stack = _thread.stack
    stack.append(registration)
    try:
        yield
    finally:
        with contextlib.suppress(ValueError):
            stack.remove(registration)


def register_beneath(profiler: Profiler) -> None:
    """Register for this thread until `unregister`, under any `registered()` block."""
    stack = _thread.stack
    lasting: list[_Registration] = []
    of_blocks: list[_Registration] = []
    for each in stack[:]:
        owner = each.profiler()
        if owner is None:
            continue
        if each not in owner._beneath:
            of_blocks.append(each)
        elif owner is not profiler:
            lasting.append(each)
    registration = _Registration(profiler)
    profiler._beneath.add(registration)
    stack[:] = [*lasting, registration, *of_blocks]


def unregister(profiler: Profiler) -> None:
    for registration in list(profiler._beneath):
        registration.cancel()
