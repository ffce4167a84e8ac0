"""What runs of layers cost, as arrays, from what their layers were declared with."""

import functools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, fields, replace

import numpy as np

from layerscope_protocol.costs.cost import LARGEST, MOST_FACTS, VARYING, Cost, has_shape, sizes_in
from layerscope_server.query.cost_fitting import Fit, fit
from layerscope_server.query.definitions import DeclaredLayer
from layerscope_server.query.durations import Array

FLOPS, BYTES, ACTIVATION_BYTES, LIVE_BYTES = range(len(VARYING))
"""The columns of `Runs.costs`."""
_WIDTH = len(VARYING)
_MOST_COUNTED = 2 * MOST_FACTS  # inputs, among all of a network's layers
_STEPS_AN_OCTAVE = 16  # of operations for each byte
_decoded = functools.lru_cache(10_000)(Cost.decode)


@dataclass(frozen=True, slots=True)
class Runs:
    """Each array has an entry for each set of like runs of one layer."""

    layers: Array
    counts: Array
    self_ns: Array
    costs: Array
    """Of all those runs, with NaN for what is unknown."""
    most: Array
    """The same, of the one that has most."""
    estimated: Array
    """Whether those were worked out from inputs of other sizes."""
    is_device_time: Array
    beside_device: Array
    """Whether their inferences have any device times."""

    def __getitem__(self, rows: Array) -> "Runs":
        return Runs(*(getattr(self, field.name)[rows] for field in fields(self)))

    @classmethod
    def joined(cls, several: Sequence["Runs"]) -> "Runs":
        return cls(*(np.concatenate([getattr(each, field.name) for each in several]) for field in fields(cls)))

    def merged(self) -> "Runs":
        """Runs with much the same operations for each byte have one bound, so a layer keeps few entries."""
        logs = np.log2(np.nan_to_num(self.costs[:, [FLOPS, BYTES]]) + 1)
        kinds = np.round((logs[:, 0] - logs[:, 1]) * _STEPS_AN_OCTAVE).astype(np.int64)
        for flag in self.estimated, self.is_device_time, self.beside_device, *np.isnan(self.costs).T:
            kinds = 2 * kinds + flag
        kinds -= kinds.min()
        keys = np.unique(self.layers, return_inverse=True)[1] * (kinds.max() + 1) + kinds
        order = np.argsort(keys)
        starts = np.flatnonzero(np.diff(keys[order], prepend=-1))
        sums = {name: np.add.reduceat(getattr(self, name)[order], starts) for name in ("counts", "self_ns", "costs")}
        return replace(self[order[starts]], **sums, most=np.maximum.reduceat(self.most[order], starts))


def declared_cost(layer: DeclaredLayer) -> Cost:
    """What holds whatever the inputs are, with the data type that it was last seen to have."""
    merged: dict[str, object] = {}
    for cost in map(_decoded, layer.facts or ()):
        told = cost._asdict() if cost.inputs is None else {"dtype": cost.dtype}
        merged |= {name: value for name, value in told.items() if value is not None}
    return Cost(**merged)  # type: ignore[arg-type]


def depends_on_inputs(layer: DeclaredLayer) -> bool:
    return any(_decoded(text).inputs is not None for text in layer.facts or ())


class CostTable:
    """Of one network's layers, whatever the selection."""

    def __init__(self, layers: Sequence[DeclaredLayer]) -> None:
        self._usual = np.array([declared_cost(layer)[:_WIDTH] for layer in layers], float).reshape(-1, _WIDTH)
        self._places: dict[str, int] = {}
        told = []
        for place, layer in enumerate(layers):
            for cost in (cost for cost in map(_decoded, layer.facts or ()) if cost.inputs is not None):
                if cost.inputs in self._places or len(self._places) < _MOST_COUNTED:
                    told.append((self._places.setdefault(cost.inputs or "", len(self._places)), place, cost[:_WIDTH]))
        self._counted = np.full((len(self._places), len(layers), _WIDTH), np.nan)
        self._is_blind = np.array([*(not has_shape(text) for text in self._places), False])
        seen = set()
        for given, place, counts in told:
            own = np.array(counts, float)
            if self._is_blind[given] and (given, place) in seen:
                own[own != self._counted[given, place]] = np.nan
            self._counted[given, place] = own
            seen.add((given, place))
        self._forms = _by_form(enumerate(self._places))
        self._fits: dict[object, Fit] = {}

    def look_up(self, inputs: Sequence[str], layer_of: Array, input_of: Array) -> tuple[Array, Array]:
        """The cost of one run, and whether it is an estimate, for each place in the layers and in `inputs`."""
        counted = np.array([self._places.get(text, -1) for text in inputs])[input_of]
        costs, estimated = np.full((len(layer_of), _WIDTH), np.nan), self._is_blind[counted]
        costs[counted >= 0] = self._counted[counted[counted >= 0], layer_of[counted >= 0]]
        others = _by_form(each for each in enumerate(inputs) if self._places and each[1] not in self._places)
        for form, alike in others.items():
            if len(self._forms.get(form, ())) > 1:
                places = np.full(len(inputs), -1)
                places[[*alike]] = range(len(alike))
                rows, found = np.flatnonzero(places[input_of] >= 0), self._fit(form)
                terms, columns = found.terms(np.array([*alike.values()], float)), layer_of[rows, None] * _WIDTH
                values = found.values(terms, places[input_of[rows], None], columns + np.arange(_WIDTH))
                costs[rows], estimated[rows] = np.where(values > LARGEST, np.nan, np.maximum(values, 0)), True
        return np.where(np.isnan(costs), self._usual[layer_of], costs), estimated

    def _fit(self, form: object) -> Fit:
        if form not in self._fits:
            alike = self._forms[form]
            self._fits[form] = fit(np.array([*alike.values()], float), self._counted[[*alike]].reshape(len(alike), -1))
        return self._fits[form]


def _by_form(inputs: Iterable[tuple[int, str]]) -> dict[object, dict[int, list[int]]]:
    """The sizes of each, by its number."""
    forms: dict[object, dict[int, list[int]]] = {}
    for number, text in inputs:
        form, sizes = sizes_in(text)
        forms.setdefault(form, {})[number] = sizes
    return forms
