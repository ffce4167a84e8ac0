"""Sees every operator of a few calls of a model, for the connections between its modules and for their costs.

It uses a dispatch mode, which sits below PyTorch's choice of fused paths, so the call computes what it always would.
"""

import contextlib
import threading
import time
from collections.abc import Iterator, Sequence
from typing import Any, Protocol

import torch
from torch.utils import _python_dispatch as dispatch

from layerscope.torch import _redispatch
from layerscope.torch._tree import ModuleLayer

_MOST_OPERATORS = 50_000  # Each costs some microseconds, and one call may loop for long.
_Mode: Any = dispatch.TorchDispatchMode


class Observer(Protocol):
    def enter(self, member: ModuleLayer, inputs: Any) -> None: ...

    def leave(self, member: ModuleLayer, outputs: Any) -> None:
        """`outputs` is None after an exception."""

    def ran(self, operator: Any, arguments: tuple[Any, ...], keywords: dict[str, Any], outputs: Any) -> None: ...


class Watcher(_Mode):  # type: ignore[misc]
    """Of one model, and one call of it at a time."""

    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Its way of doing so would import the compiler, which takes seconds."""
        return False

    def __init__(self) -> None:
        super().__init__()
        self.thread: int | None = None
        """The one whose call is being watched."""
        self.own_ns = 0
        """What the observers have taken of that call."""
        self.guests = 0
        """How many other networks' inferences are running inside that call."""
        self._observers: Sequence[Observer] = ()
        self._turn = threading.Lock()
        self._operators = 0

    @property
    def has_seen_all(self) -> bool:
        return self._operators <= _MOST_OPERATORS

    @contextlib.contextmanager
    def watching(self, observers: Sequence[Observer]) -> Iterator[bool]:
        """Gives False if another thread's call is being watched, or another tool is watching the operators."""
        if not _is_unwatched() or not self._turn.acquire(blocking=False):
            yield False
            return
        # The mode's own `with` would also set flags that all threads share.
        self.thread, self._observers, self._operators, self.own_ns = threading.get_ident(), observers, 0, 0
        dispatch._push_mode(self)
        try:
            yield True
        finally:
            self._stop()
            self._turn.release()

    def enter(self, member: ModuleLayer, inputs: Any) -> None:
        if not self.has_seen_all:
            return self._stop()
        self._tell("enter", member, inputs)

    def leave(self, member: ModuleLayer, outputs: Any) -> None:
        self._tell("leave", member, outputs)

    def __torch_dispatch__(self, operator: Any, _types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        outputs = _redispatch.run(operator, arguments, keywords or {})
        self._operators += 1
        self._tell("ran", operator, arguments, keywords or {}, outputs)
        return outputs

    def _tell(self, event: str, *details: Any) -> None:
        began = time.monotonic_ns()
        for observer in self._observers if self.has_seen_all else ():
            getattr(observer, event)(*details)
        self.own_ns += time.monotonic_ns() - began

    def _stop(self) -> None:
        if dispatch._get_current_dispatch_mode() is self:
            dispatch._pop_mode()
            self.thread, self._observers = None, ()


def can_watch() -> bool:
    """In older releases, a mode would change how compiled code runs."""
    needed = (_Mode, "ignore_compile_internals"), (_Mode, "_should_skip_dynamo"), (dispatch, "_push_mode")
    keys = all(hasattr(torch._C, name) for name in _redispatch.NEEDED)
    return keys and all(hasattr(*each) for each in needed) and hasattr(torch._C._functorch, "maybe_current_level")


def _is_unwatched() -> bool:
    is_transformed = torch._C._functorch.maybe_current_level() is not None
    return not (torch._C._len_torch_dispatch_stack() or torch.autograd._profiler_enabled() or is_transformed)
