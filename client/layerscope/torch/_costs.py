"""Counts each module's operations and bytes in a call, and chooses the few calls that are counted.

A collector gives every other inference the costs of one that had the same inputs, or else works them out from those
that had inputs of other sizes. So most calls pay nothing.
"""

import functools
import weakref
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from layerscope.torch._tree import ModuleLayer
from layerscope.torch._watcher import Watcher
from layerscope_protocol.costs import aten
from layerscope_protocol.costs.cost import UNKNOWN, Cost, has_shape, inputs_of, sizes_in
from layerscope_protocol.costs.tensors import Tensor, dtype_named

_FIRST_OF_A_FORM, _FIRST_OF_A_SIZE = 4, 3  # enough to tell a constant, a linear and a quadratic term, and to check them
_MOST_CALLS, _MOST_COSTS = 48, 20_000  # Each cost is a label, of which a stream may have only so many.
_dtype_named = functools.cache(lambda dtype: dtype_named(str(dtype)))


class Chooser:
    """Takes the first few values of each size in the inputs, and then one for each power of two that they reach."""

    def __init__(self) -> None:
        self._taken = Counter[str]()
        self._forms: dict[object, list[list[int]]] = {}
        self._scales: set[object] = set()
        self._latest: Mapping[str, object] | None = None
        self._calls = 0

    def wants(self, work: Mapping[str, object], modules: int) -> bool:
        if work == self._latest or self._calls >= min(_MOST_CALLS, max(_MOST_COSTS // modules, _FIRST_OF_A_FORM)):
            return False
        if not has_shape(inputs := inputs_of(work)):  # Only several calls can show whether its work varies.
            if self._taken[inputs] < _FIRST_OF_A_FORM:
                return True
        elif inputs not in self._taken:
            form, sizes = sizes_in(inputs)
            alike = self._forms.get(form, [])
            if len(alike) < _FIRST_OF_A_FORM or (form, *map(int.bit_length, sizes)) not in self._scales:
                return True
            if any(
                size not in seen and len(set(seen)) < _FIRST_OF_A_SIZE
                for size, *seen in zip(sizes, *alike, strict=True)
            ):
                return True
        self._latest = work
        return False

    def took(self, work: Mapping[str, object]) -> None:
        self._taken[inputs := inputs_of(work)] += 1
        self._calls += 1
        form, sizes = sizes_in(inputs)
        self._forms.setdefault(form, []).append(sizes)
        self._scales.add((form, *map(int.bit_length, sizes)))


@dataclass(slots=True)
class _Account:
    """Of all the calls of one module."""

    calls: int = 0
    operators: list[tuple[Any, Any, Any]] = field(default_factory=list)
    activation_bytes: int = 0
    live_bytes: int = 0
    is_known: bool = True


class Counting:
    """An `Observer` of one call. It only notes shapes, and `costs` does the sums once the call is over."""

    def __init__(self, watcher: Watcher) -> None:
        self._watcher = watcher
        self._accounts: dict[ModuleLayer, _Account] = {}
        self._open: list[_Account] = []
        self._live: dict[weakref.ref[Any], int] = {}
        self._live_bytes = 0

    def enter(self, member: ModuleLayer, _inputs: Any) -> None:
        self._open.append(account := self._accounts.setdefault(member, _Account()))
        account.calls += 1

    def leave(self, _member: ModuleLayer, _outputs: Any) -> None:
        self._open.pop()

    def ran(self, operator: Any, arguments: tuple[Any, ...], keywords: dict[str, Any], outputs: Any) -> None:
        if not self._open:
            return
        account = _Account() if self._watcher.guests else self._open[-1]
        try:
            with torch._C.DisableTorchFunction():
                given, made = list[Any](), list[Any]()
                inputs = _described(arguments, given) + _described([*keywords.values()], given)
                results = _described(outputs if isinstance(outputs, tuple | list) else [outputs], made)
                if self._allocates(account, given, made) or not made or operator._schema.is_mutable:
                    account.operators.append((operator, inputs, results))
        except Exception:  # A sparse or nested tensor has no plain shape, and a subclass may refuse any question.
            account.is_known = False

    def costs(self, work: Mapping[str, object]) -> Iterator[tuple[ModuleLayer, Cost]]:
        """Of one run of each module: the mean, if it ran several times."""
        self._live.clear()
        inputs = inputs_of(work)
        for member, account in self._accounts.items():
            each = [_cost_of(*operator) for operator in account.operators]
            cost = Cost(inputs=inputs)
            if account.is_known and not member.is_compiled:
                cost = cost._replace(activation_bytes=account.activation_bytes // account.calls)
                cost = cost._replace(live_bytes=account.live_bytes)
                if UNKNOWN not in each:
                    flops, moved = (sum(getattr(one, name) for one in each) for name in ("flops", "bytes"))
                    dtype = max(each, key=lambda one: one.flops or 0, default=UNKNOWN).dtype
                    cost = cost._replace(flops=flops // account.calls, bytes=moved // account.calls, dtype=dtype)
            yield member, cost

    def _allocates(self, account: _Account, given: list[Any], made: list[Any]) -> bool:
        """A view does not, and neither does `to` or `reshape` if it has nothing to do."""
        old, allocates = [tensor.untyped_storage() for tensor in given], False
        for storage in (tensor.untyped_storage() for tensor in made):
            if not any(storage is each for each in old):
                old.append(storage)
                allocates, size = True, storage.nbytes()
                self._live[weakref.ref(storage, self._freed)] = size
                self._live_bytes += size
                account.activation_bytes += size
        account.live_bytes = max(account.live_bytes, self._live_bytes)
        return allocates

    def _freed(self, reference: "weakref.ref[Any]") -> None:
        self._live_bytes -= self._live.pop(reference, 0)


def _described(values: Any, found: list[Any]) -> list[Any]:
    """With a `Tensor` for each real one, which is added to `found`."""
    described = []
    for value in values:
        if isinstance(value, torch.Tensor):
            found.append(value)
            held = None
            if 0 in (strides := value.stride()):
                held = torch.Size(size for size, stride in zip(value.shape, strides, strict=True) if stride).numel()
            described.append(Tensor(value.shape, _dtype_named(value.dtype), held))
        else:
            described.append(_described(value, found) if isinstance(value, list | tuple) else value)  # type: ignore[arg-type]
    return described


def _cost_of(operator: Any, inputs: list[Any], results: list[Any]) -> Cost:
    try:
        name = operator._schema.name
        if name.startswith("quantized::conv"):  # Its weight is packed in an object.
            inputs = [inputs[0], *_described([inputs[1].weight()], [])]
        outputs = [each for each in results if isinstance(each, Tensor)]
        return aten.cost_of(name, inputs, outputs, element_wise=torch.Tag.pointwise in operator.tags)
    except Exception:
        return UNKNOWN
