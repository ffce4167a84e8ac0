"""Stands in for the GIL, on which the twin relies, where Python has none."""

import functools
import os
import threading
from collections.abc import Callable
from typing import Any

from layerscope._spans.twin import Queue, Span

_PAUSE = 0.001
_turn = threading.Condition()  # Its lock is re-entrant, as a finalizer may record a span in the middle of another.


def serialise() -> None:
    for kind, names in (Span, ("__enter__", "__exit__", "set")), (Queue, ("take", "close")):
        for name in names:
            setattr(kind, name, _in_turn(getattr(kind, name)))
    Queue._let_others_run = staticmethod(lambda: _turn.wait(_PAUSE))  # type: ignore[method-assign]
    os.register_at_fork(after_in_child=_renew)


def _in_turn(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def in_turn(*arguments: Any) -> Any:
        with _turn:
            return method(*arguments)

    return in_turn


def _renew() -> None:
    global _turn
    _turn = threading.Condition()
