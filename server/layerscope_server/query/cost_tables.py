"""What runs of layers cost, as arrays, from what their layers were declared with."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, fields

import numpy as np

from layerscope_protocol.costs.cost import VARYING, Cost, sizes_in
from layerscope_server.query.cost_fitting import fit
from layerscope_server.query.definitions import DeclaredLayer
from layerscope_server.query.durations import Array

FLOPS, BYTES, ACTIVATION_BYTES, LIVE_BYTES = range(len(VARYING))
"""The columns of `Runs.costs`."""
_decoded = functools.lru_cache(10_000)(Cost.decode)


@dataclass(frozen=True, slots=True)
class Runs:
    """Each array has an entry for each set of like runs of one layer."""

    layers: Array
    counts: Array
    self_ns: Array
    costs: Array
    """Of one such run, with NaN for what is unknown."""
    estimated: Array
    """Whether that was worked out from inputs of other sizes."""
    is_device_time: Array
    beside_device: Array
    """Whether their inferences have any device times."""

    def __getitem__(self, rows: Array) -> "Runs":
        return Runs(*(getattr(self, field.name)[rows] for field in fields(self)))

    @classmethod
    def joined(cls, several: Sequence["Runs"]) -> "Runs":
        return cls(*(np.concatenate([getattr(each, field.name) for each in several]) for field in fields(cls)))


def declared_cost(layer: DeclaredLayer) -> Cost:
    """What holds whatever the inputs are, with the data type that it was last seen to have."""
    merged: dict[str, object] = {}
    for cost in map(_decoded, layer.facts or ()):
        told = cost._asdict() if cost.inputs is None else {"dtype": cost.dtype}
        merged |= {name: value for name, value in told.items() if value is not None}
    return Cost(**merged)  # type: ignore[arg-type]


def depends_on_inputs(layer: DeclaredLayer) -> bool:
    return any(_decoded(text).inputs is not None for text in layer.facts or ())


def look_up(layers: Sequence[DeclaredLayer], inputs: Sequence[str], rows: Array) -> tuple[Array, Array]:
    """Gives `Runs.costs` and `Runs.estimated` for `rows`, each of which is a place in `layers` and one in `inputs`."""
    width, (layer_of, input_of) = len(VARYING), rows.T
    counted: dict[str, Array] = {}
    for place, layer in enumerate(layers):
        for cost in map(_decoded, layer.facts or ()):
            if cost.inputs is not None:
                if cost.inputs not in counted:
                    counted[cost.inputs] = np.full((len(layers), width), np.nan)
                counted[cost.inputs][place] = np.array(cost[:width], float)
    costs, estimated = np.full((len(rows), width), np.nan), np.zeros(len(rows), bool)
    forms: dict[object, dict[str, list[int]]] = {}
    for text in [*counted, *inputs] if counted else ():
        form, sizes = sizes_in(text)
        forms.setdefault(form, {})[text] = sizes
    for alike in forms.values():
        if not (known := [counted[text] for text in alike if text in counted]):
            continue
        places = {text: place for place, text in enumerate(alike)}
        own = np.array([places.get(text, -1) for text in inputs])[input_of]
        seen, unseen = (own >= 0) & (own < len(known)), own >= len(known)
        costs[seen] = np.stack(known)[own[seen], layer_of[seen]]
        if unseen.any() and known[1:]:
            terms, factors = fit(np.array([*alike.values()], float), np.stack(known).reshape(len(known), -1))
            parts = zip(terms.T, factors.reshape(-1, len(layers), width), strict=True)
            costs[unseen] = np.round(sum(term[own[unseen], None] * each[layer_of[unseen]] for term, each in parts))
            estimated |= unseen
    usual = np.array([declared_cost(layer)[:width] for layer in layers], float).reshape(-1, width)
    return np.where(np.isnan(costs), usual[layer_of], costs), estimated
