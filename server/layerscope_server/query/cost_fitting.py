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
_MOST_SEARCHES = 16  # In a mixture of experts, each has run in other calls. The rest of those get one term.


class Fit(NamedTuple):
    """Of several columns of costs."""

    sizes: Array
    """Those that were counted, a row for each input."""
    powers: list[list[int]]
    """For each term, the places of the sizes that it multiplies."""
    chosen: Array
    factors: Array
    """For each column, its few terms and what each is multiplied by. That is NaN where nothing is known."""

    def terms(self, sizes: Array) -> Array:
        """A row for each of theirs. It is NaN if that differs in a size which was never seen to vary."""
        steady, scaled = (self.sizes == self.sizes[0]).all(axis=0), sizes / np.maximum(self.sizes.max(axis=0), 1)
        terms = np.column_stack([scaled[:, each].prod(axis=1) for each in self.powers])
        terms[(sizes != self.sizes[0])[:, steady].any(axis=1)] = np.nan
        return terms

    def values(self, terms: Array, rows: Array, columns: Array) -> Array:
        """For each pair of a row of `terms` and a column."""
        parts = zip(self.chosen, self.factors, strict=True)
        return np.round(sum(terms[rows, chosen[columns]] * factors[columns] for chosen, factors in parts))


def fit(sizes: Array, counted: Array) -> Fit:
    """Both have a row for each input. `counted` has NaN for what is unknown."""
    free, degrees = _independent(sizes), range(_HIGHEST_DEGREE + 1)
    powers = [list(each) for n in degrees for each in itertools.combinations_with_replacement(free, n)]
    terms = Fit(sizes, powers, np.empty(0), np.empty(0)).terms(sizes)
    factors = np.full((len(powers), counted.shape[1]), np.nan)
    patterns, kinds, counts = np.unique(~np.isnan(counted), axis=1, return_inverse=True, return_counts=True)
    columns_of = np.split(np.argsort(kinds.ravel(), kind="stable"), np.cumsum(counts)[:-1])
    for rank, kind in enumerate(np.argsort(-patterns.sum(axis=0), kind="stable")):
        known, columns = patterns[:, kind], columns_of[kind]
        if known.sum() > 1:  # One value cannot show how it grows.
            distinct, places = np.unique(counted[np.ix_(known, columns)], axis=1, return_inverse=True)
            most = _MOST_TERMS if rank < _MOST_SEARCHES else 1
            factors[:, columns] = _fewest_terms(terms[known], distinct, list(map(len, powers)), most)[:, places.ravel()]
    chosen = np.argsort(factors == 0, axis=0, kind="stable")[:_MOST_TERMS]
    return Fit(sizes, powers, chosen, np.take_along_axis(factors, chosen, axis=0))


def _independent(sizes: Array) -> list[int]:
    """A mask's length, say, only repeats the context and the tokens."""
    chosen: list[int] = []
    centred = sizes - sizes[0]
    for column in np.flatnonzero(centred.any(axis=0)).tolist():
        if len(chosen) < _MOST_SIZES and np.linalg.matrix_rank(centred[:, [*chosen, column]]) > len(chosen):
            chosen.append(column)
    return chosen


def _fewest_terms(terms: Array, values: Array, degrees: list[int], most: int) -> Array:
    """Errors count relative to the values, and no term may be negative."""
    scales = np.maximum(values.max(axis=0), 1)
    weights = 1 / np.maximum((values / scales).mean(axis=1, keepdims=True), _EXACT)
    terms, wanted = terms * weights, values / scales * weights
    factors, errors = np.zeros((len(degrees), values.shape[1])), np.full(values.shape[1], np.inf)
    for count in range(1, min(most, len(values)) + 1):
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
