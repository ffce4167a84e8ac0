"""Works out costs for inputs of any size, from those that were counted at a few sizes.

A count of operations or bytes is nearly always a few products of the sizes, such as `a + b * tokens + c * tokens**2`.
So this looks for the fewest such terms that give what was counted.
"""

import itertools
from typing import NamedTuple

import numpy as np

from layerscope_server.query.durations import Array

_MOST_SIZES, _HIGHEST_DEGREE, _MOST_TERMS = 3, 3, 3
_EXACT = 1e-6  # A module that runs several times has its mean, rounded down.
_BETTER = 0.5  # of the error, for which a fit with more terms or higher ones is taken


class Fit(NamedTuple):
    """The value of a column at some sizes is that row of `terms`, times that column of `factors`."""

    terms: Array
    factors: Array


def fit(sizes: Array, counted: Array) -> Fit:
    """`sizes` has a row for each input. The first of those have a row in `counted`, with NaN for what is unknown."""
    free = sizes[:, _independent(sizes)]
    free = free / np.maximum(free.max(axis=0), 1)
    degrees = range(_HIGHEST_DEGREE + 1)
    powers = [each for n in degrees for each in itertools.combinations_with_replacement(range(free.shape[1]), n)]
    terms = np.column_stack([free[:, list(each)].prod(axis=1) for each in powers])
    factors = np.full((len(powers), counted.shape[1]), np.nan)
    patterns, kinds = np.unique(~np.isnan(counted), axis=1, return_inverse=True)
    for kind, known in enumerate(patterns.T):
        columns = np.flatnonzero(kinds.ravel() == kind)
        # One value cannot show how it grows, unless nothing else is known of these inputs either.
        if known.sum() >= min(2, len(known)):
            distinct, places = np.unique(counted[np.ix_(known, columns)], axis=1, return_inverse=True)
            found = _fewest_terms(terms[: len(known)][known], distinct, list(map(len, powers)))
            factors[:, columns] = found[:, places.ravel()]
    return Fit(terms, factors)


def _independent(sizes: Array) -> list[int]:
    """A mask's length, say, only repeats the context and the tokens."""
    chosen: list[int] = []
    centred = sizes - sizes[0]
    for column in np.flatnonzero(centred.any(axis=0)).tolist():
        if len(chosen) < _MOST_SIZES and np.linalg.matrix_rank(centred[:, [*chosen, column]]) > len(chosen):
            chosen.append(column)
    return chosen


def _fewest_terms(terms: Array, values: Array, degrees: list[int]) -> Array:
    """Errors count relative to the values, and no term may be negative."""
    scales = np.maximum(values.max(axis=0), 1)
    weights = 1 / np.maximum((values / scales).mean(axis=1, keepdims=True), _EXACT)
    terms, wanted = terms * weights, values / scales * weights
    factors, errors = np.zeros((len(degrees), values.shape[1])), np.full(values.shape[1], np.inf)
    for count in range(1, min(_MOST_TERMS, len(values)) + 1):
        for some in sorted(
            itertools.combinations(range(len(degrees)), count), key=lambda x: sum(degrees[i] for i in x)
        ):
            if not (unsettled := errors > _EXACT).any():
                return factors * scales
            found = np.linalg.lstsq(terms[:, some], wanted, rcond=None)[0]
            error = np.abs(terms[:, some] @ found - wanted).max(axis=0)
            better = unsettled & (error < _BETTER * errors) & (found >= -_EXACT).all(axis=0)
            errors[better], factors[:, better] = error[better], 0
            factors[np.ix_(some, better)] = found[:, better]
    return factors * scales
