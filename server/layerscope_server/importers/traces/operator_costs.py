"""The shapes and costs of a trace's operators, if it was made with `record_shapes`.

Of operators inside each other only the outermost that is known counts. Its cost goes to the one among them that takes
the time, such as the `addmm` in a `linear`, and the others cost nothing.
"""

import json
from collections.abc import Sequence
from typing import Any

import numpy as np

from layerscope_protocol.costs.aten import cost_of
from layerscope_protocol.costs.cost import UNKNOWN, Cost
from layerscope_protocol.costs.tensors import FREE, Tensor, dtype_named
from layerscope_protocol.layers import format_tensors
from layerscope_protocol.torch_trace import NONE, Kind, Place, Role
from layerscope_server.importers.traces.events import Array
from layerscope_server.importers.traces.forest import Forest, levels_of
from layerscope_server.importers.traces.table import Inputs

_UNKNOWN, _FREE = range(2)
_NO_TENSORS = "", "Scalar", "ScalarList", "GenericList"
_MOST_DIMENSIONS = 64


class OperatorCosts:
    """`kind` and `inputs` are columns for the forest's first rows, and index the lists before them."""

    def __init__(
        self,
        forest: Forest,
        places: Sequence[Place],
        kinds: Sequence[Kind],
        kind: Array,
        all_inputs: Sequence[Inputs],
        inputs: Array,
    ) -> None:
        self._forest, self._costs = forest, [UNKNOWN, FREE]
        self._of_place = np.zeros(len(places) + 1, np.int32)
        self._of_row = np.zeros(len(forest.parent), np.int32)
        self._shapes: dict[int, str] = {}
        if not inputs.any():
            return
        arguments = [_arguments(each) for each in all_inputs]
        self._shapes = _steady_shapes(forest.subject[: len(inputs)], inputs, arguments)
        calls, call = np.unique(kind.astype(np.int64) * len(all_inputs) + inputs, return_inverse=True)
        numbers = {UNKNOWN: _UNKNOWN, FREE: _FREE}
        pairs = (divmod(each, len(all_inputs)) for each in calls.tolist())
        costs = (cost_of(kinds[own].name, arguments[given]) if given else UNKNOWN for own, given in pairs)
        self._of_row[: len(call)] = np.array([numbers.setdefault(each, len(numbers)) for each in costs], np.int32)[call]
        self._costs = list(numbers)
        del call
        self._hand_down(np.array([*(place.kind.role for place in places), Role.STEP], np.int8))
        self._choose_usual()

    def of_place(self, place: int) -> tuple[str, Cost]:
        """Its inputs' shapes, if they never vary, and its most common cost."""
        return self._shapes.get(place, ""), self._costs[self._of_place[place]]

    def of_row(self, row: int) -> Cost:
        return self._costs[int(self._of_row[row])]

    def unusual_rows(self) -> Array:
        usual = self._of_place[self._forest.subject]
        return (usual != self._of_row) & (usual != _UNKNOWN)

    def _hand_down(self, roles: Array) -> None:
        forest, own = self._forest, self._of_row
        outermost = np.where(own != _UNKNOWN, np.arange(len(own), dtype=np.int32), np.int32(NONE))
        for level in levels_of(forest.parent)[1:]:
            above = outermost[forest.parent[level]]
            outermost[level] = np.where(above == NONE, outermost[level], above)
        members = np.flatnonzero((outermost != NONE) & (roles[forest.subject] != Role.KERNEL)).astype(np.int32)
        members = members[np.lexsort((self._ranks(roles)[forest.subject[members]], outermost[members]))]
        groups = outermost[members]
        is_last = np.append(groups[1:] != groups[:-1], True)[: len(groups)]
        own[members] = np.where(is_last, own[groups], _FREE)

    def _ranks(self, roles: Array) -> Array:
        """Of the places: by the time of an operator's kernels in a usual call, and then by its self time."""
        forest, count = self._forest, len(roles)
        subject, length = forest.subject, forest.end - forest.start
        total, calls = np.bincount(subject, length, count), np.maximum(np.bincount(subject, minlength=count), 1)
        around = np.full(count, count)
        has_parent = forest.parent != NONE
        around[subject[has_parent]] = subject[forest.parent[has_parent]]
        is_kernel = roles == Role.KERNEL
        on_device, on_host = (np.bincount(around, total * own, count + 1)[:count] for own in (is_kernel, ~is_kernel))
        order = np.lexsort(((total - on_host) / calls, on_device / calls, roles == Role.OPERATOR))
        return np.argsort(order).astype(np.int32)

    def _choose_usual(self) -> None:
        """A place's cost is unknown if that of any of its calls is."""
        pairs = self._forest.subject.astype(np.int64) * len(self._costs) + self._of_row
        pairs, counts = np.unique(pairs, return_counts=True)
        for pair in pairs[np.lexsort((counts, pairs % len(self._costs) == _UNKNOWN))].tolist():
            place, self._of_place[place] = divmod(pair, len(self._costs))


def _steady_shapes(place: Array, inputs: Array, arguments: Sequence[list[Any]]) -> dict[int, str]:
    """The shapes of the tensors that each place is given, or nothing if they vary."""
    texts = [format_tensors([each.shape for each in given if isinstance(each, Tensor)]) for given in arguments]
    shapes: dict[int, str] = {}
    for pair in np.unique(place.astype(np.int64) * len(texts) + inputs).tolist():
        own, given = divmod(pair, len(texts))
        shapes[own] = texts[given] if shapes.get(own, texts[given]) == texts[given] else ""
    return {own: f"{text} ->" for own, text in shapes.items() if text}


def _arguments(inputs: Inputs) -> list[Any]:
    """The trace has no type for the tensors in a list, so such a list is unknown."""
    try:
        dimensions, types, values = (json.loads(each or b"[]") for each in inputs)
        return [_argument(*each) for each in zip(dimensions, types, values or [""] * len(types), strict=True)]
    except (ValueError, TypeError, AttributeError, RecursionError):
        return []


def _argument(shape: Any, type_: str, value: str) -> Any:
    if type_ in _NO_TENSORS:
        try:
            return json.loads(value.lower())
        except ValueError:
            return None
    is_a_shape = len(shape) <= _MOST_DIMENSIONS and all(type(size) is int and 0 <= size < 1 << 63 for size in shape)
    return Tensor(tuple(shape), dtype_named(type_)) if is_a_shape and type_ != "TensorList" else None
