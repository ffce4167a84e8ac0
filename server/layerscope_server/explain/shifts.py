"""Splits a network's inferences into stretches at different levels, which single stalls do not disturb."""

import functools
import itertools
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from layerscope_server.query.durations import Array
from layerscope_server.query.estimates import estimate

LEAST_CHANGE = math.log(1.05)
SHORTEST = 15
"""Inferences that a level has to last."""

_SMALLEST_BLOCK, _MOST_BLOCKS = 5, 600
_FEWEST_BLOCKS = 60  # from which to tell how they wander
_PENALTY = 3  # for one more stretch, in variances of a block times the logarithm of their count
_LEAST_ERRORS = 6  # standard errors between two levels. It is high because the cut was chosen to make it so.
_LEAST_WANDERS = 4.5  # the same, for the error that the whole run's correlation gives
_LEAST_BY_RANK = 4  # the same, by Mann and Whitney's test. Many stalls, close together by chance, pass the other two.
_LAG, _MOST_MEMORY, _MOST_LOOKED_AT = 6, 0.95, 20_000
_MAD_TO_SIGMA = 1.4826


class Stretch(NamedTuple):
    """Indexes of inferences. From `begin` to `settled` they move to the level, which holds until before `end`."""

    begin: int
    settled: int
    end: int


def spread(values: Array) -> float:
    """A standard deviation that outliers do not move."""
    return float(_MAD_TO_SIGMA * np.median(np.abs(values - np.median(values))))


class _Wander(NamedTuple):
    """Noise in which each inference keeps a share of the one before: its `memory`, or correlation.

    A short stretch looks steady when it is only one swing of such noise, so it is judged by the whole run's.
    """

    variance: float
    memory: float

    @classmethod
    def of(cls, logs: Array) -> "_Wander":
        """From how much further apart distant neighbours are than near ones. Few such pairs span a stall or a shift."""
        step = 1 + len(logs) // _MOST_LOOKED_AT
        near, far = (_clipped_variance((logs[lag:] - logs[:-lag])[::step]) / 2 for lag in (1, _LAG))
        memories = np.linspace(0, _MOST_MEMORY, 96)
        memory = float(np.interp(far / near, (1 - memories**_LAG) / (1 - memories), memories)) if near else 0
        return cls(far / (1 - memory**_LAG), memory)

    def of_a_mean(self, count: int) -> float:
        """Its variance."""
        memory = self.memory
        worth = (1 + memory) / (1 - memory) - 2 * memory * (1 - memory**count) / (count * (1 - memory) ** 2)
        return self.variance * worth / count


def _clipped_variance(values: Array) -> float:
    """Of those within three spreads. It is steadier than the spread itself."""
    return float(values[np.abs(values - np.median(values)) <= 3 * spread(values)].var())


def stretches(durations: Array) -> list[Stretch]:
    """They cover all the inferences, in order."""
    count = len(durations)
    if count < 2 * SHORTEST:
        return [Stretch(0, 0, count)]
    size = max(_SMALLEST_BLOCK, count // _MOST_BLOCKS)
    logs = np.log(np.maximum(durations, 1))
    blocks = np.median(logs[: count - count % size].reshape(-1, size), axis=1)
    blocks -= blocks.mean()
    # The second guards against times so coarse that most blocks are equal, and the third against made-up ones.
    noise = max(spread(np.diff(blocks)), spread(np.diff(logs)) / math.sqrt(size), LEAST_CHANGE / 20) ** 2 / 2
    penalty = _PENALTY * noise * math.log(len(blocks))
    edges = [size * edge for edge in _partition(blocks, penalty)[:-1]] + [count]
    of_one, of_blocks = _Wander.of(logs), _Wander.of(blocks) if len(blocks) >= _FEWEST_BLOCKS else None

    def wander(length: int) -> float:
        """A slow swing hides under quick noise, and shows in the blocks."""
        return max(of_one.of_a_mean(length), of_blocks.of_a_mean(max(length // size, 1)) if of_blocks else 0)

    edges = _merge(durations, _sharpen(logs, edges, size), wander)
    edges = _merge(durations, _sharpen(logs, edges, 2 * size), wander)
    return _join_ramps(logs, blocks, size, edges, penalty)


def _partition(values: Array, penalty: float) -> list[int]:
    """The edges that give the least squared error, at a price for each."""
    sums = np.concatenate([[0], values.cumsum()])
    cost, previous = np.zeros(len(sums)), [0]
    for end in range(1, len(sums)):
        options = cost[:end] - (sums[end] - sums[:end]) ** 2 / np.arange(end, 0, -1)
        previous.append(int(options.argmin()))
        cost[end] = options.min() + penalty
    edges = [len(values)]
    while edges[-1]:
        edges.append(previous[edges[-1]])
    return edges[::-1]


def _sharpen(logs: Array, edges: list[int], reach: int) -> list[int]:
    """Move each inner edge, by `reach` at most, to the inference where the two levels part best."""
    edges = edges.copy()
    for i in range(1, len(edges) - 1):
        start, edge, end = edges[i - 1 : i + 2]
        before, after = np.median(logs[start:edge]), np.median(logs[edge:end])
        low, high = max(start + 1, edge - reach), min(end - 1, edge + reach)
        gains = np.abs(logs[low:high] - before) - np.abs(logs[low:high] - after)
        edges[i] = low + int(np.concatenate([[0], gains.cumsum()]).argmin())
    return edges


def _merge(durations: Array, edges: list[int], wander: Callable[[int], float]) -> list[int]:
    """Remove the weakest edge, until each one left is large, lasting and beyond doubt."""

    def sample(start: int, end: int) -> Array:
        return durations[start : end : 1 + (end - start) // 2000]  # enough for a level, and keeps the merging quick

    @functools.cache
    def ranks_agree(start: int, edge: int, end: int) -> bool:
        before, after = np.sort(sample(start, edge)), sample(edge, end)
        slower = (before.searchsorted(after, "left") + before.searchsorted(after, "right")).mean() / 2 / len(before)
        return bool(abs(slower - 0.5) < _LEAST_BY_RANK * math.sqrt((1 / len(before) + 1 / len(after)) / 12))

    def level(start: int, end: int) -> tuple[float, float]:
        """With the square of the distance that doubt about it can account for."""
        times = sample(start, end)
        if not (found := estimate(times) if end - start >= SHORTEST else None):
            return math.log(max(np.median(times), 1)), math.inf
        return found.log, max(_LEAST_ERRORS**2 * found.variance, _LEAST_WANDERS**2 * wander(end - start))

    levels = [level(*pair) for pair in itertools.pairwise(edges)]
    while weak := [
        (abs(second - first), i)
        for i, ((first, one), (second, other)) in enumerate(itertools.pairwise(levels))
        if abs(second - first) < max(LEAST_CHANGE, math.sqrt(one + other)) or ranks_agree(*edges[i : i + 3])
    ]:
        _, i = min(weak)
        edges = edges[: i + 1] + edges[i + 2 :]
        levels[i : i + 2] = [level(edges[i], edges[i + 1])]
    return edges


def _join_ramps(logs: Array, blocks: Array, size: int, edges: list[int], penalty: float) -> list[Stretch]:
    """Steps in one direction are one gradual shift, if a slope fits them better."""
    found = [Stretch(0, 0, edges[1])]
    rises = np.diff([np.median(logs[start:end]) for start, end in itertools.pairwise(edges)]) > 0
    for _, run in itertools.groupby(range(1, len(edges) - 1), key=lambda i: rises[i - 1]):
        steps = list(run)
        end = edges[steps[-1] + 1]
        first, last = -(-found[-1].settled // size), min(end // size, len(blocks))
        pieces = np.split(blocks[first:last], [max(round(edges[i] / size) - first, 0) for i in steps])
        stairs = sum(piece.var() * len(piece) for piece in pieces if len(piece)) + penalty * len(steps)
        error, begin, settled = _ramp(blocks[first:last])
        begin, settled = (size * (first + at) + size // 2 for at in (begin, settled))
        begin = max(begin, found[-1].settled + SHORTEST)
        if error + 2 * penalty < stairs and begin < settled:
            found[-1] = found[-1]._replace(end=begin)
            found.append(Stretch(begin, settled, end))
        else:
            found += [Stretch(edges[i], edges[i], edges[i + 1]) for i in steps]
    return found


def _ramp(values: Array) -> tuple[float, int, int]:
    """The best fit that is level, slopes over three values or more, and is level again: its error and its corners."""
    count = len(values)
    begin, end = np.triu_indices(count, 4)
    if not len(begin):
        return math.inf, 0, 0
    values = values - values.mean()
    sums, moments = values.cumsum(), (values * np.arange(count)).cumsum()
    length, after = end - begin, count - 1 - end
    # The regressor is 0 up to `begin`, and rises to 1 at `end`.
    total = (length + 1) / 2 + after
    squares = (length + 1) * (2 * length + 1) / (6 * length) + after
    products = (moments[end] - moments[begin] - begin * (sums[end] - sums[begin])) / length - sums[end]
    explained = products**2 / (squares - total**2 / count)
    best = explained.argmax()
    return float((values**2).sum() - explained[best]), int(begin[best]), int(end[best])
