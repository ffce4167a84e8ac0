"""Makes both sides' inferences comparable where their inputs differ: in size from one to the next, or in their mix."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from layerscope_server.diff.sample import Inputs, NetworkRun
from layerscope_server.query.durations import Array

_LEAST_OVERLAP = 0.5  # of the two mixes, for a way of telling inputs apart to be used without trying a rougher one
_SAME_MIX = 0.8
_STEPS = 4  # of size, in each doubling
_WAYS: tuple[Callable[[Inputs], Array], ...] = (
    lambda inputs: inputs.shapes,
    lambda inputs: inputs.first_shapes,
    lambda inputs: np.round(_STEPS * np.log2(np.nan_to_num(inputs.sizes, nan=1).clip(1))).astype(np.int64),
)


class Levelled(NamedTuple):
    sides: list[list[NetworkRun]]
    change: str | None = None
    is_equal: bool = True
    widening: float = 1.0
    """For variances. What is divided out was measured on the same inferences, which hides some of their noise."""


def equalised(sides: list[list[NetworkRun]], fewest: int) -> Levelled:
    """Keeps the same mix of inputs on both sides, and scales each inference to the usual input."""
    if not all(sides) or not all(run.inputs and len(run.numbers) for side in sides for run in side):
        return Levelled(sides)
    base_shapes, new_shapes = (_mix([run.inputs.first_shapes for run in side if run.inputs]) for side in sides)
    if len(base_shapes) == len(new_shapes) == 1 and base_shapes != new_shapes:
        went = f"the input went from {sides[0][0].first_input} to {sides[1][0].first_input}"
        return Levelled(sides, went, is_equal=False)
    best: tuple[float, list[list[Array]], dict[int, float]] = -1.0, [], {}
    for way in _WAYS:
        kinds = [[way(run.inputs) for run in side if run.inputs] for side in sides]
        base, new = map(_mix, kinds)
        common = {kind: min(share, new[kind]) for kind, share in base.items() if kind in new}
        if (overlap := sum(common.values())) > best[0]:
            best = overlap, kinds, common
        if overlap >= _LEAST_OVERLAP:
            break
    overlap, kinds, common = best
    if len(common) == 1 and overlap > 0.9999:
        return Levelled(sides)
    change = _describe(sides) if overlap < _SAME_MIX and _differ(sides, overlap) else None
    wanted = [[_drawn(own, common, _mix(side)) for own in side] for side in kinds]
    if any(max(each.sum() for each in side) < fewest for side in wanted):
        return Levelled(sides, change, is_equal=not change)
    kept = [[run.only(each) for run, each in zip(*pair, strict=True)] for pair in zip(sides, wanted, strict=True)]
    kinds = [[own[each] for own, each in zip(*pair, strict=True)] for pair in zip(kinds, wanted, strict=True)]
    scaled, widening = _scaled(kept, kinds)
    return Levelled(scaled, change, widening=widening)


def _mix(kinds: Sequence[Array]) -> dict[int, float]:
    values, counts = np.unique(np.concatenate(kinds), return_counts=True)
    return dict(zip(values.tolist(), (counts / counts.sum()).tolist(), strict=True))


def _drawn(kinds: Array, common: dict[int, float], mix: dict[int, float]) -> Array:
    """Of each kind, the part that the other side has too, evenly through the run."""
    values, codes, counts = np.unique(kinds, return_inverse=True, return_counts=True)
    rates = np.array([common.get(value, 0) / mix[value] for value in values.tolist()])[codes]
    ranks = np.empty(len(codes))
    ranks[np.argsort(codes, kind="stable")] = np.arange(len(codes)) - np.repeat(counts.cumsum() - counts, counts)
    return np.ceil((ranks + 1) * rates - 1e-9) > np.ceil(ranks * rates - 1e-9)


def _scaled(sides: list[list[NetworkRun]], kinds: list[list[Array]]) -> tuple[list[list[NetworkRun]], float]:
    values = np.unique(np.concatenate([own for side in kinds for own in side]))
    levels, count = np.zeros(len(values)), 0
    for runs, own in zip(sides, kinds, strict=True):
        codes = np.searchsorted(values, np.concatenate(own))
        logs = np.log(np.concatenate([run.durations for run in runs]).clip(1))
        counts = np.bincount(codes, minlength=len(values))
        levels += logs[np.lexsort((logs, codes))][counts.cumsum() - 1 - counts // 2] / 2
        count += len(codes)
    factors = np.exp(levels - np.median(levels[codes]))
    scaled = [
        [run.divided(factors[np.searchsorted(values, own)]) for run, own in zip(*pair, strict=True)]
        for pair in zip(sides, kinds, strict=True)
    ]
    return scaled, count / max(count - len(values) + 1, 1)


def _sizes(side: list[NetworkRun]) -> Array:
    return np.concatenate([run.inputs.sizes for run in side if run.inputs])


def _differ(sides: list[list[NetworkRun]], overlap: float) -> bool:
    """Two draws from one mix share few inputs if there are many kinds, so their sizes are asked too."""
    base, new = (np.sort(np.nan_to_num(_sizes(side))) for side in sides)
    both = np.concatenate([base, new])
    gap = np.abs(base.searchsorted(both, "right") / len(base) - new.searchsorted(both, "right") / len(new)).max()
    by_chance = 1.63 * np.sqrt(1 / len(base) + 1 / len(new))  # Kolmogorov and Smirnov's bound, at 99%
    return bool(gap > by_chance or gap == 1 or (not gap and overlap > 0))


def _describe(sides: list[list[NetworkRun]]) -> str:
    before, after = (np.nan_to_num(_sizes(side)).mean() for side in sides)
    if before and abs(after / before - 1) > 0.01:
        return f"the new inputs are on average {after / before:,.2f} times as large"
    return "the inputs have other shapes"
