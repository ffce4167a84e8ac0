"""What each inference could be expected to take, going by others that were given like work."""

import math
from collections.abc import Iterator

import numpy as np

from layerscope_protocol.attributes import Key
from layerscope_server.query.durations import Array
from layerscope_server.query.inferences import InferenceSeries, groups
from layerscope_server.query.work import SIZES, Column, Work, read_work
from layerscope_server.store.snapshot import Snapshot
from layerscope_server.text import plural

_ALIKE = math.log(1.07)  # sizes this close are taken for one
_ENOUGH_PEERS, _NEIGHBOURS = 8, 5
_STEEPEST = 1.5
"""Beyond the sizes that others had, time may grow by this power of the size, as attention is partly quadratic."""
_HELPS = 0.8  # an attribute counts as work if it leaves at most this share of the scatter
_WITH_THE_CLOCK = 0.9  # a number that correlates so with time is a serial number, and would explain any shift away
_MOST_KEYS, _MOST_VALUES = 16, 12
_NOTABLE = math.log(1.1)
_KINDS = (Key.PHASE, Key.MODULE)
_NO_WORK = {*SIZES, *_KINDS, Key.REQUEST, Key.TRACE, Key.STATUS, Key.SEQUENCES}


class Workload:
    """Of a series. Its `kinds` run different layers, as phases do, and `expected` is in nanoseconds."""

    def __init__(self, work: Work, series: InferenceSeries, others: list[str]) -> None:
        places = work.places(series.ids)
        self._columns = {
            key: Column(work.column(key).codes[places], work.column(key).values) for key in (*SIZES, *_KINDS, *others)
        }
        phases, modules = (self._columns[key] for key in _KINDS)
        self.kinds = phases.codes * len(modules.values) + modules.codes
        self._sizes = work.sizes()[places]
        logs = np.log(np.maximum(series.durations, 1))
        expected = _by_size(logs, self.kinds, self._sizes)
        self._effects: dict[str, Array] = {}
        for key in others:
            left = logs - expected
            effect = self._effect_of(key, left, work.keys[key])
            if effect is not None and _scatter(left - effect) < _HELPS * _scatter(left):
                self._effects[key] = effect
                expected += effect
        self.expected = np.exp(expected)
        self._typical = int(np.lexsort((self._sizes, self.expected))[(len(logs) - 1) // 2])

    @classmethod
    def of(cls, snapshot: Snapshot, series: InferenceSeries) -> "Workload | None":
        """None if all were given the same work, for all that their attributes tell."""
        if not snapshot.has_attributes or not len(series.ids):
            return None
        [work] = read_work([snapshot], [*SIZES, *_KINDS])
        others = [key for key in work.keys if key not in _NO_WORK][:_MOST_KEYS]
        found = cls(read_work([snapshot], others)[0], series, others)
        sizes = np.nan_to_num(found._sizes)
        return found if found._effects or np.ptp(found.kinds) or np.ptp(sizes) else None

    def peers(self, index: int | None = None) -> Array:
        """Whether each other inference had like work, or at least like layers. By default, like the typical one."""
        own = self._typical if index is None else index
        same_kind = (self.kinds == self.kinds[own]) & (np.arange(len(self.kinds)) != index)
        alike = same_kind & (np.abs(np.log(self.expected / self.expected[own])) < _NOTABLE)
        return alike if alike.any() else same_kind

    def describe(self, index: int) -> str:
        """What sets its work apart, as in `400 tokens, against a median of 1`."""
        return "; ".join(self._differences(index)) or "its work is unlike most"

    def _differences(self, index: int) -> Iterator[str]:
        def text(key: str, of: int = index) -> str:
            codes, values = self._columns[key]
            return values[int(codes[of])].text

        def above_median(key: str) -> str | None:
            numbers = self._columns[key].numbers()
            median = np.sort(numbers)[(np.count_nonzero(~np.isnan(numbers)) - 1) // 2]
            return f"against a median of {median:,.10g}" if numbers[index] > median else None

        if against := above_median(Key.TOKENS):
            yield f"{plural(int(self._columns[Key.TOKENS].numbers()[index]), 'token')}, {against}"
        elif not text(Key.TOKENS) and text(Key.SHAPE) and self._sizes[index] > self._sizes[self._typical]:
            yield f"inputs of {text(Key.SHAPE)}, against a median of {text(Key.SHAPE, self._typical)}"
        if against := above_median(Key.BATCH):
            yield f"a batch of {text(Key.BATCH)}, {against}"
        for key, effect in self._effects.items():
            if effect[index] - effect[self._typical] > _NOTABLE:
                yield f"{key} {text(key) or 'none'}, {above_median(key) or f'against {text(key, self._typical)}'}"
        for key in _KINDS:
            if text(key) and text(key) != text(key, self._typical):
                yield f"its {key} is {text(key)}"
                return

    def _effect_of(self, key: str, logs: Array, is_numeric: bool) -> Array | None:
        column = self._columns[key]
        distinct = np.unique(column.codes)
        if len(distinct) == 1:
            return None
        if is_numeric:
            numbers = column.numbers()
            ranks = np.argsort(np.argsort(numbers, kind="stable"))
            is_serial = (
                len(distinct) > _MOST_VALUES and abs(np.corrcoef(ranks, np.arange(len(ranks)))[0, 1]) > _WITH_THE_CLOCK
            )
            return None if is_serial and key != Key.CONTEXT else _by_size(logs, self.kinds, numbers)
        if len(distinct) > _MOST_VALUES:
            return None
        effect = np.zeros(len(logs))
        for own in (column.codes == code for code in distinct):
            effect[own] = np.median(logs[own]) if own.sum() >= _NEIGHBOURS else 0
        return effect


def _scatter(logs: Array) -> float:
    return float(np.abs(logs - np.median(logs)).mean())


def _by_size(logs: Array, kinds: Array, sizes: Array) -> Array:
    """For each, the median among those of its kind and size. One with few such peers goes by its neighbours in size."""
    known = sizes >= 0
    sizes = np.log(np.where(known, np.maximum(sizes, np.min(sizes, where=sizes > 0, initial=2) / 2), 1))
    families = 2 * kinds + known
    order = np.lexsort((sizes, families))
    expected = np.empty(len(logs))
    for _, family in groups(families[order]):
        members = order[family]
        own_logs, own_sizes = logs[members], sizes[members]
        for _, rows in groups(np.floor(own_sizes / _ALIKE)):
            if rows.stop - rows.start >= _ENOUGH_PEERS or own_sizes[0] == own_sizes[-1]:
                expected[members[rows]] = np.median(own_logs[rows])
            else:
                expected[members[rows]] = [_between(own_logs, own_sizes, at) for at in range(rows.start, rows.stop)]
    return expected


def _between(logs: Array, sizes: Array, at: int) -> float:
    """In order of size. With neighbours on one side only, any time that their sizes allow is as expected."""
    sides = [
        side for side in (np.s_[max(at - _NEIGHBOURS, 0) : at], np.s_[at + 1 : at + 1 + _NEIGHBOURS]) if len(logs[side])
    ]
    points = [(float(np.median(sizes[side])), float(np.median(logs[side]))) for side in sides]
    if len(points) == 2:
        (smaller, quicker), (larger, slower) = points
        return (
            (quicker + slower) / 2
            if smaller == larger
            else float(np.interp(sizes[at], (smaller, larger), (quicker, slower)))
        )
    [(size, log)] = points
    return float(np.clip(logs[at], *sorted((log, log + _STEEPEST * (sizes[at] - size)))))
