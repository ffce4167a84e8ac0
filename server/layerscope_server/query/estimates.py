"""Typical times, and intervals for their ratios, as logarithms. `docs/regressions.md` has the method."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from layerscope_server.query.durations import Array

CONFIDENCE = 0.99
NORMAL = 2.576
"""Standard errors, for that confidence."""
FEWEST = 10
"""Times that an estimate needs."""
FEWEST_RELATIVE = 5
"""Layers that it takes for their median to stand for the machine."""

_TRIM = 0.2  # at each end
_BATCHES, _FEWEST_BATCHES = 10, 5
_MOST_CORRELATION = 0.95
_LEAST_VARIANCE = 1e-12  # so that made-up, constant times divide by something
_MOST_BORROWED = 30  # degrees of freedom
_HIGH = 0.85  # the quantile by which the rows' agreement is judged


class Estimate(NamedTuple):
    """The logarithm of a trimmed mean, with how sure it is."""

    log: float
    variance: float
    """Of `log`, going by this one run."""
    freedom: int


class Interval(NamedTuple):
    """The logarithm of new over base, give or take the margin."""

    log: float
    margin: float


Row = tuple[list[Estimate | None], list[Estimate | None]]
"""One thing's estimate in each run of the base, and of the new."""


def estimate(times: Array, fewest: int = FEWEST) -> Estimate | None:
    """The trimmed mean of times, which come in the order they were taken. None if they are too few."""
    if (count := len(times)) < fewest:
        return None
    cut = int(_TRIM * count)
    kept = np.sort(times)[cut : count - cut].astype(float)
    trimmed_mean = max(kept.mean(), 1.0)
    # To first order, the trimmed mean's relative error is the plain mean of these.
    pulls = times.clip(kept[0], kept[-1]) * (count / len(kept) / trimmed_mean)
    pulls -= pulls.mean()
    batches = min(_BATCHES, count)
    edges = np.arange(batches + 1) * count // batches
    by_batches = (np.add.reduceat(pulls, edges[:-1]) / np.diff(edges)).var(ddof=1) / batches
    # Batches understate the error when neighbours stay alike for nearly as long as a batch.
    squares = (pulls * pulls).sum()
    alike = min((pulls[1:] * pulls[:-1]).sum() / squares, _MOST_CORRELATION) if squares else 0
    by_neighbours = squares / (count - 1) / count * (1 + alike) / (1 - alike)
    variance = max(by_batches, by_neighbours, _LEAST_VARIANCE)
    # They also make the batches fewer than they seem.
    worth = max(int(count * (1 - alike) / (1 + alike) / 2), _FEWEST_BATCHES) if alike > 0 else _BATCHES
    return Estimate(math.log(trimmed_mean), float(variance), min(_BATCHES, len(kept), worth) - 1)


def intervals(rows: Sequence[Row], tests: int) -> list[Interval]:
    """For rows of one network, each with an estimate on both sides. They hold all at once, among `tests` in all."""
    base, new = _tables(rows)
    logs = base[..., 0], new[..., 0]
    tail = (1 - CONFIDENCE) / 2
    margins = _within_runs(base, new, tail / tests)
    if (several := _count(logs[0]) + _count(logs[1]) > 2).any():
        margins[several] = _between_runs(base[several], new[several], tail, tests)
    changes = np.nanmean(logs[1], axis=1) - np.nanmean(logs[0], axis=1)
    return list(map(Interval, changes.tolist(), margins.tolist()))


def paired_intervals(rows: Sequence[Row], tests: int) -> list[Interval]:
    """The same for rounds, in each of which the two sides met one machine. Only their differences count."""
    base, new = _tables(rows)
    differences, noise = new[..., 0] - base[..., 0], base[..., 1] + new[..., 1]
    # A round that was far noisier than the rest counts for less.
    weights = 1 / (noise + np.nanmedian(noise, axis=1, keepdims=True))
    weights /= np.nansum(weights, axis=1, keepdims=True)
    count, changes = _count(differences), np.nansum(weights * differences, axis=1)
    freedom = np.maximum(count - 1, 1)
    own = np.nansum((weights * (differences - changes[:, None])) ** 2, axis=1) * count / freedom
    within = np.nansum(weights**2 * noise, axis=1)
    usual, borrowed = _prior(own / within, freedom) if len(rows) > 1 else (1, 0)
    variance = np.maximum.reduce([own, within, (freedom * own + borrowed * usual * within) / (freedom + borrowed)])
    margins = _student(freedom + borrowed, (1 - CONFIDENCE) / 2 / tests) * np.sqrt(variance)
    return list(map(Interval, changes.tolist(), np.where(count > 1, margins, np.inf).tolist()))


def as_seen(row: Row, tests: int) -> Interval:
    """Of these very runs: it allows for the noise within each, and not for what another run might be like."""
    base, new = (np.array([each for each in side if each], float) for side in row)
    parts = np.concatenate([side[:, 1] / len(side) ** 2 for side in (base, new)])
    freedom = parts.sum() ** 2 / (parts**2 / np.concatenate([base[:, 2], new[:, 2]])).sum()
    margin = _student(freedom, (1 - CONFIDENCE) / 2 / tests) * math.sqrt(parts.sum())
    return Interval(float(new[:, 0].mean() - base[:, 0].mean()), float(margin))


def _tables(rows: Sequence[Row]) -> list[Array]:
    """For each side: by row, by run, the fields of an `Estimate`."""
    absent = (math.nan,) * 3
    return [np.array([[each or absent for each in row[side]] for row in rows], float) for side in (0, 1)]


def slowness(rows: Sequence[tuple[Array, Array]], inferences: int) -> Array:
    """For each inference, how many times its usual time the median layer took, or 1 if it has too few layers.

    A row is one layer's inferences, and its time in each.
    """
    places = np.concatenate([places for places, _ in rows])
    ratios = np.concatenate([times.clip(1) / max(np.median(times), 1) for _, times in rows])
    counts = np.bincount(places, minlength=inferences)
    middles = (counts.cumsum() - counts + counts // 2).clip(max=len(places) - 1)
    return np.where(counts >= FEWEST_RELATIVE, ratios[np.lexsort((ratios, places))[middles]], 1)


def leveller(rows: Sequence[Row]) -> Callable[[Row], Row]:
    """Scales each run so that its median among `rows` is as in the base. That takes out what a run's rows all share."""
    logs = np.array([[each.log if each else math.nan for side in row for each in side] for row in rows])
    count = len(rows[0][0])
    speeds = _medians(logs - np.nanmean(logs[:, :count], axis=1, keepdims=True)).tolist()

    def scaled(side: list[Estimate | None], speeds: list[float]) -> list[Estimate | None]:
        return [each and each._replace(log=each.log - speed) for each, speed in zip(side, speeds, strict=True)]

    return lambda row: (scaled(row[0], speeds[:count]), scaled(row[1], speeds[count:]))


def _medians(table: Array) -> Array:
    """Of each run, over the rows that it has."""
    return np.ma.median(np.ma.masked_invalid(table), axis=0).filled(0)


def _within_runs(base: Array, new: Array, tail: float) -> Array:
    """Welch's interval, for rows that have one run on each side."""
    (_, first, first_freedom), (_, second, second_freedom) = (np.nanmean(side, axis=1).T for side in (base, new))
    freedom = (first + second) ** 2 / (first**2 / first_freedom + second**2 / second_freedom)
    return _student(freedom, tail) * np.sqrt(first + second)


def _between_runs(base: Array, new: Array, tail: float, tests: int) -> Array:
    """A run strays from its side's mean by what all its rows share, such as a busy machine, and by each row's own part.

    The shared part is one test, however many rows there are. The rest is a test for each.
    """
    counts = _count(base[..., 0]), _count(new[..., 0])
    freedom, weight = counts[0] + counts[1] - 2, 1 / counts[0] + 1 / counts[1]
    strays = [side[..., 0] - np.nanmean(side[..., 0], axis=1, keepdims=True) for side in (base, new)]
    shared = [np.where(np.isnan(side), side, _medians(side)) for side in strays]

    def variance(base_and_new: list[Array]) -> Array:
        """Pooled, unless the side with fewer runs is the noisier. A side of one run borrows the other's."""
        squares = [np.nansum(side**2, axis=1) for side in base_and_new]
        apart = sum(total / np.maximum(count - 1, 1) / count for total, count in zip(squares, counts, strict=True))
        return np.maximum((squares[0] + squares[1]) / freedom * weight, apart)

    together, own = variance(shared), variance([side - common for side, common in zip(strays, shared, strict=True)])
    # A layer that feels a busy machine more than the rest has its two parts in step, and then they add up in full.
    in_step = ((variance(strays) - together - own) / (2 * np.sqrt(together * own) + _LEAST_VARIANCE)).clip(0, 1)
    within = np.nanmean(base[..., 1], axis=1) / counts[0] + np.nanmean(new[..., 1], axis=1) / counts[1]
    usual, borrowed = _prior(own / within, freedom)
    own = np.maximum.reduce([own, within, (freedom * own + borrowed * usual * within) / (freedom + borrowed)])
    first = _student(freedom, tail) * np.sqrt(together)
    second = _student(freedom + borrowed, tail / tests) * np.sqrt(own)
    return np.sqrt(first**2 + second**2 + 2 * in_step * first * second)


def _prior(ratios: Array, freedom: Array) -> tuple[float, Array]:
    """A few runs say little about one row's variance, but the rows together say more, as far as they agree.

    Gives their usual ratio of the variance between runs to that within, and the degrees of freedom that each row may
    borrow: the most for which an F distribution is as spread out as the ratios are. A row far above them borrows none.
    """
    from scipy import special

    middle, high = np.quantile(ratios, [0.5, _HIGH])
    ours = np.median(freedom)
    theirs = np.arange(1, max(min(_MOST_BORROWED, (len(ratios) - 1) * ours), 1) + 1)
    wide_enough = special.fdtri(ours, theirs, _HIGH) * middle >= special.fdtri(ours, theirs, 0.5) * high
    borrowed = theirs[wide_enough].max(initial=1)
    usual = middle / special.fdtri(ours, borrowed, 0.5)
    limit = max(usual, 1) * special.fdtri(freedom, borrowed, CONFIDENCE)
    return float(usual), np.where(ratios <= limit, borrowed, 0)


def _student(freedom: Array, tail: float) -> Array:
    from scipy import special  # late, as it is slow to load and `explain` does without

    return -special.stdtrit(freedom, tail)


def _count(logs: Array) -> Array:
    return np.isfinite(logs).sum(axis=1)
