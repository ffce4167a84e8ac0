"""Finds which modules feed which, by following the tensors of a model's first call through every operator."""

import contextlib
import weakref
from typing import Any

import torch

from layerscope._network import Layer, Network
from layerscope.torch._tree import ModuleLayer, tensors_in

_MOST_SOURCES = 64
_Sources = tuple[Layer, ...]


class Connections:
    """An `Observer` of one model. A tensor is known by its storage, so a view, or a write to a slice, needs no care."""

    def __init__(self, network: Network) -> None:
        self._network = network
        self._sources: weakref.WeakKeyDictionary[Any, _Sources] = weakref.WeakKeyDictionary()

    def enter(self, member: ModuleLayer, inputs: Any) -> None:
        self._network._connect(self._sources_of(inputs), member.layer)

    def leave(self, member: ModuleLayer, outputs: Any) -> None:
        self._mark(outputs, (member.layer,))

    def ran(self, _operator: Any, arguments: tuple[Any, ...], keywords: dict[str, Any], outputs: Any) -> None:
        if sources := self._sources_of((*arguments, *keywords.values()) if keywords else arguments):
            self._mark(outputs, sources)

    def _sources_of(self, values: Any) -> _Sources:
        found = (source for storage in _storages(values) for source in self._sources.get(storage, ()))
        return tuple(dict.fromkeys(found))[-_MOST_SOURCES:]

    def _mark(self, values: Any, sources: _Sources) -> None:
        for storage in _storages(values):
            self._sources[storage] = sources


def _storages(values: Any) -> list[Any]:
    """Weights pass through some modules unchanged, and must not then seem to come from those."""
    found = []
    with contextlib.suppress(Exception):  # A sparse tensor has none, and a subclass may refuse any question.
        for tensor in tensors_in(values):
            if not isinstance(tensor, torch.nn.Parameter):
                with torch._C.DisableTorchFunction():
                    found.append(tensor.untyped_storage())
    return found
