"""Finds which modules feed which, by following the tensors of a model's first call through every operator.

It uses a dispatch mode, which sits below PyTorch's choice of fused paths, so the call computes what it always would.
"""

import contextlib
import threading
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils import _python_dispatch as dispatch

from layerscope._network import Layer, Network
from layerscope.torch._tree import tensors_in

_MOST_OPERATORS = 50_000  # Each costs some microseconds, and one call may loop for long.
_MOST_SOURCES = 64
_Sources = tuple[Layer, ...]
_Mode: Any = dispatch.TorchDispatchMode


class Connections(_Mode):  # type: ignore[misc]
    """Of one model. A tensor is known by its storage, so a view, or a write into a slice, needs no care."""

    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Its way of doing so would import the compiler, which takes seconds."""
        return False

    def __init__(self, network: Network) -> None:
        super().__init__()
        self.thread: int | None = None
        """The one whose call is being followed."""
        self._network = network
        self._sources: weakref.WeakKeyDictionary[Any, _Sources] = weakref.WeakKeyDictionary()
        self._turn = threading.Lock()
        self._operators = 0

    @contextlib.contextmanager
    def following(self) -> Iterator[None]:
        """Unless another thread's call is being followed, or another tool is watching the operators."""
        if self._operators > _MOST_OPERATORS or not _is_unwatched() or not self._turn.acquire(blocking=False):
            yield
            return
        # The mode's own `with` would also set flags that all threads share.
        self.thread = threading.get_ident()
        dispatch._push_mode(self)
        try:
            yield
        finally:
            self._stop()
            self._turn.release()

    def enter(self, layer: Layer, inputs: Any) -> None:
        if self._operators > _MOST_OPERATORS:
            return self._stop()
        self._network._connect(self._sources_of(inputs), layer)

    def leave(self, layer: Layer, outputs: Any) -> None:
        self._mark(outputs, (layer,))

    def __torch_dispatch__(self, operator: Any, _types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        outputs = operator(*arguments, **(keywords or {}))
        self._operators += 1
        if sources := self._sources_of((*arguments, *keywords.values()) if keywords else arguments):
            self._mark(outputs, sources)
        return outputs

    def _stop(self) -> None:
        if dispatch._get_current_dispatch_mode() is self:
            dispatch._pop_mode()
            self.thread = None

    def _sources_of(self, values: Any) -> _Sources:
        found = (source for storage in _storages(values) for source in self._sources.get(storage, ()))
        return tuple(dict.fromkeys(found))[-_MOST_SOURCES:]

    def _mark(self, values: Any, sources: _Sources) -> None:
        for storage in _storages(values):
            self._sources[storage] = sources


def can_follow() -> bool:
    """In older releases, a mode would change how compiled code runs."""
    needed = (_Mode, "ignore_compile_internals"), (_Mode, "_should_skip_dynamo"), (dispatch, "_push_mode")
    return all(hasattr(*each) for each in needed) and hasattr(torch._C._functorch, "maybe_current_level")


def _is_unwatched() -> bool:
    is_transformed = torch._C._functorch.maybe_current_level() is not None
    return not (torch._C._len_torch_dispatch_stack() or torch.autograd._profiler_enabled() or is_transformed)


def _storages(values: Any) -> list[Any]:
    """Weights pass through some modules unchanged, and must not then seem to come from those."""
    found = []
    with contextlib.suppress(Exception):  # A sparse tensor has none, and a subclass may refuse any question.
        for tensor in tensors_in(values):
            if not isinstance(tensor, torch.nn.Parameter):
                with torch._C.DisableTorchFunction():
                    found.append(tensor.untyped_storage())
    return found
