"""Borrows PyTorch's profiler for one inference at a time. A process has just one, and the program's use comes first.

It starts and stops within one call, on one thread. So nothing is left on between inferences, at a fork or at exit.
"""

import contextlib
import functools
import gc
import os
import tempfile
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch

from layerscope_protocol.onnxruntime_events import read_events

_PATIENCE = 5.0
"""Seconds that the program's profiler waits, on another thread, for the module that is running to end."""
_LARGEST_TRACE = 100_000_000
_CHUNK = 1 << 16
_LOG_LEVEL, _SILENT = "KINETO_LOG_LEVEL", "6"
_ARRAY = '"traceEvents": ['
_WAYS_IN = "profiler._prepare_profiler", "profiler._enable_profiler", "profiler_legacy._enable_profiler_legacy"

_lending = threading.Lock()
_current: "Session | None" = None


class InUseError(Exception):
    """The program has the profiler."""


class Session:
    """The profiler, from `begin` until `stop`, which only the same thread may call."""

    def __init__(self, activities: list[Any]) -> None:
        self.thread = threading.get_ident()
        self.is_wanted_back = self.is_forked = self._is_lost = False
        self._profile = torch.profiler.profiler._KinetoProfile(activities=activities)
        self._stopped, self._stopping = threading.Event(), threading.Lock()
        self._originals: list[tuple[Any, str, Any]] = []

    @classmethod
    def begin(cls) -> "Session | None":
        """None if this inference cannot have the profiler, though a later one may."""
        global _current
        activities = [torch.profiler.ProfilerActivity.CPU]
        if torch.cuda.is_initialized():
            if torch.cuda.is_current_stream_capturing():  # Stopping waits for the device, which would end the capture.
                return None
            activities.append(torch.profiler.ProfilerActivity.CUDA)
        if not _lending.acquire(blocking=False):
            return None
        try:
            if _is_in_use():
                raise InUseError
            session = _current = cls(activities)
            session._start()
        except BaseException:
            _current = None
            _lending.release()
            raise
        return session

    def _start(self) -> None:
        self._is_starting = True
        for path in _WAYS_IN:
            holder, name = path.split(".")
            if original := getattr(module := getattr(torch.autograd, holder, None), name, None):
                self._originals.append((module, name, original))
                setattr(module, name, functools.partial(self._give_way, original))
        try:
            with _silenced():
                self._profile.start()
        except BaseException:
            self._stand_down()
            raise
        self._is_starting = False

    def _give_way(self, original: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        if threading.get_ident() != self.thread:
            self.is_wanted_back = True
            if not self._stopped.wait(_PATIENCE):  # The module may be waiting for this very thread.
                with self._stopping:
                    self._is_lost = True
        elif not self._is_starting:
            self.is_wanted_back = True
            with contextlib.suppress(Exception):
                self.stop()
        return original(*arguments, **keywords)

    def _stand_down(self) -> None:
        for module, name, original in self._originals:
            setattr(module, name, original)
        self._stopped.set()

    def stop(self) -> None:
        """On a GPU, this waits for the device."""
        global _current
        if self.is_forked or self._stopped.is_set():
            return
        try:
            with self._stopping, _silenced():
                if self._is_lost:
                    _let_go()
                else:
                    self._profile.stop()
        finally:
            self._stand_down()
            _current = None
            _lending.release()

    def events(self) -> Iterator[dict[str, Any]]:
        """As a trace file has them, which is the one form that all releases share."""
        with tempfile.TemporaryDirectory(prefix="layerscope-") as folder:
            self._profile.export_chrome_trace(path := os.path.join(folder, "trace.json"))
            if os.path.getsize(path) > _LARGEST_TRACE:
                raise ValueError(f"the trace of one inference has more than {_LARGEST_TRACE:,} bytes")
            with open(path, encoding="utf-8", errors="replace") as file:
                if not any(_ARRAY in line for line in iter(file.readline, "")):
                    raise ValueError("the trace has no events")
                yield from read_events(iter(lambda: file.read(_CHUNK), ""))


def _let_go() -> None:
    """Cease to collect on this thread, and leave Kineto alone. It crashes if it is stopped by one that has lost it."""
    autograd = torch._C._autograd
    try:
        autograd._disable_profiler_legacy(autograd._ProfilerDisableOptions(True, False))
    except (AttributeError, TypeError):  # A release may lack those options.
        autograd._enable_record_function(False)


def _is_in_use() -> bool:
    profiler = torch.autograd.profiler
    if profiler._is_profiler_enabled or torch.autograd._profiler_enabled():
        return True
    # One that is warming up sets no flag. The search is slow, so it is made only if there has been a schedule.
    holders = gc.get_referrers(profiler.profile) if profiler.KinetoStepTracker._step_dict else ()
    return any(
        type(each) is profiler.profile and getattr(each, "entered", False) and each.kineto_results is None
        for each in holders
    )


@contextlib.contextmanager
def _silenced() -> Iterator[None]:
    """Kineto would print a line at each start and stop."""
    is_ours = _LOG_LEVEL not in os.environ
    os.environ.setdefault(_LOG_LEVEL, _SILENT)
    try:
        yield
    finally:
        if is_ours:
            os.environ.pop(_LOG_LEVEL, None)


def _after_fork() -> None:
    """A child cannot stop a profiler that it was born with, so that only ceases to collect, and stays lent."""
    global _lending
    if not (session := _current):
        _lending = threading.Lock()
        return
    session.is_forked = True
    session._originals, originals = [], session._originals
    for module, name, original in originals:
        setattr(module, name, original)
    torch.autograd.profiler._run_on_profiler_stop()
    if session.thread == threading.get_ident():
        _let_go()


os.register_at_fork(after_in_child=_after_fork)
