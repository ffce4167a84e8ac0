"""What each inference could be expected to take, going by others that were given like work."""

import math
from collections.abc import Iterator

import numpy as np

from layerscope_protocol.attributes import Key, Phase
from layerscope_protocol.costs.cost import VARYING
from layerscope_protocol.torch_trace import GPU_BUSY, GPU_IDLE
from layerscope_server.explain.sizes import NEIGHBOURS, by_size, encoder_lengths, sizes_of
from layerscope_server.query.durations import Array
from layerscope_server.query.inferences import InferenceSeries, percentile
from layerscope_server.query.work import SIZES, Column, Work, read_work
from layerscope_server.store.snapshot import Snapshot
from layerscope_server.text import plural

_HELPS = 0.8  # an attribute counts as work if it leaves at most this share of the scatter
_WITH_THE_CLOCK = 0.9  # a number that correlates so with time is a serial number, and would explain any shift away
_MOST_KEYS, _MOST_VALUES = 16, 12
_NOTABLE = math.log(1.1)
_ENOUGH_PEERS, _FURTHEST_PEER = 24, math.log(1.5)
KINDS = (Key.PHASE, Key.MODULE)
_OF_THE_REQUEST = (Key.REQUEST, Key.TRACE, Key.STATUS, Key.SEQUENCES, Key.PROMPT_TOKENS, Key.NEW_TOKENS)
_NO_WORK = {*SIZES, *KINDS, *_OF_THE_REQUEST, Key.CACHE, Key.COUNTING, *VARYING, GPU_BUSY, GPU_IDLE}


def kinds_of(work: Work) -> Array:
    """A number for each phase and module. It needs `KINDS`."""
    phases, modules = map(work.column, KINDS)
    return phases.codes * len(modules.values) + modules.codes


class Workload:
    """Of a series, going by those of its inferences that are `sound`. `expected` is in nanoseconds.

    A *family* are the inferences that run the same layers: those of one kind, but that with no encoder, a prefill
    and a decode step are of one family.
    """

    def __init__(self, work: Work, series: InferenceSeries, others: list[str], sound: Array) -> None:
        places = work.places(series.ids)
        self._columns = {
            key: Column(work.column(key).codes[places], work.column(key).values) for key in (*SIZES, *KINDS, *others)
        }
        self._durations, self._sound = series.durations, sound
        self._kinds, self._sizes = kinds_of(work)[places], sizes_of(work)[places]
        self._encoded = encoder_lengths(work)[places]
        phases, modules = (self._columns[key] for key in KINDS)
        has_encoder = phases.equals(Phase.ENCODE).any() or not np.isnan(self._encoded).all()
        self._are_steps = (phases.equals(Phase.PREFILL) | phases.equals(Phase.DECODE)) & (not has_encoder)
        self._families = np.where(self._are_steps, -1 - modules.codes, self._kinds)
        logs = np.log(np.maximum(series.durations, 1))
        expected = by_size(logs, self._kinds, self._sizes, sound)
        self._effects: dict[str, Array] = {}
        for key in others:
            left = logs - expected
            effect = self._effect_of(key, left, work.keys[key])
            if effect is not None and _scatter((left - effect)[sound]) < _HELPS * _scatter(left[sound]):
                self._effects[key] = effect
                expected += effect
        self.expected = np.exp(expected)

    @classmethod
    def of(cls, snapshot: Snapshot, series: InferenceSeries, sound: Array) -> "Workload | None":
        """None if all were given the same work, for all that their attributes tell."""
        if not snapshot.has_attributes or not len(series.ids):
            return None
        [work] = read_work([snapshot], [*SIZES, *KINDS])
        others = [key for key in work.keys if key not in _NO_WORK][:_MOST_KEYS]
        found = cls(read_work([snapshot], others)[0], series, others, sound)
        sizes = np.nan_to_num(found._sizes)
        return found if found._effects or np.ptp(found._kinds) or np.ptp(sizes) else None

    def typical(self, index: int | None = None) -> int:
        """The one with the median work: of them all, or of the family of `index`."""
        among = np.flatnonzero(self._sound) if index is None else self._family(index)
        return int(among[np.lexsort((self._sizes[among], self.expected[among]))[(len(among) - 1) // 2]])

    def family_median(self, index: int) -> int:
        return percentile(self._durations[self._family(index)], 50)

    def family_name(self, index: int) -> str:
        """As in `the 26 ms of ...`."""
        phase, module = (self._text(key, index) for key in KINDS)
        if module:
            return f"a usual call of {module}"
        return f"a usual {'step' if self._are_steps[index] else phase or 'call'}"

    def peers(self, index: int, among: Array) -> Array:
        """Those `among` some that had work like that of `index`. If they are few, the nearest of its kind join."""
        same_kind = np.flatnonzero(among & (self._kinds == self._kinds[index]))
        distances = np.abs(np.log(self.expected[same_kind] / self.expected[index]))
        if len(alike := same_kind[distances < _NOTABLE]) >= _ENOUGH_PEERS:
            return alike
        near = min(int(np.count_nonzero(distances < _FURTHEST_PEER)), _ENOUGH_PEERS)
        return same_kind[np.argsort(distances, kind="stable")[: near or NEIGHBOURS]]

    def firsts(self) -> list[int]:
        """Of each family."""
        return [int(index) for index in np.unique(self._families, return_index=True)[1]]

    def describe(self, index: int) -> str:
        """What sets its work apart, as in `400 tokens, against a median of 1`."""
        return "; ".join(self._differences(index)) or "its work is unlike most"

    def _family(self, index: int) -> Array:
        """Its sound members, if it has any."""
        members = self._families == self._families[index]
        return np.flatnonzero(members & self._sound if (members & self._sound).any() else members)

    def _text(self, key: str, index: int) -> str:
        codes, values = self._columns[key]
        return values[int(codes[index])].text

    def _differences(self, index: int) -> Iterator[str]:
        family, typical = self._family(index), self.typical(index)

        def text(key: str, of: int = index) -> str:
            return self._text(key, of)

        def above(numbers: Array) -> str | None:
            median = np.sort(numbers[family])[(np.count_nonzero(~np.isnan(numbers[family])) - 1) // 2]
            return f"against a median of {median:,.10g}" if numbers[index] > median else None

        def above_median(key: str) -> str | None:
            return above(self._columns[key].numbers())

        if against := above_median(Key.TOKENS):
            yield f"{plural(int(self._columns[Key.TOKENS].numbers()[index]), 'token')}, {against}"
        elif not text(Key.TOKENS) and text(Key.SHAPE) and self._sizes[index] > self._sizes[typical]:
            yield f"inputs of {text(Key.SHAPE)}, against a median of {text(Key.SHAPE, typical)}"
        if against := above(self._encoded):
            yield f"{plural(int(self._encoded[index]), 'position')} from the encoder, {against}"
        if against := above_median(Key.BATCH):
            yield f"a batch of {text(Key.BATCH)}, {against}"
        for key, effect in self._effects.items():
            if effect[index] - effect[typical] > _NOTABLE:
                yield f"{key} {text(key) or 'none'}, {above_median(key) or f'against {text(key, typical)}'}"
        for key in KINDS:
            if text(key) and text(key) != text(key, self.typical()):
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
            return None if is_serial and key != Key.CONTEXT else by_size(logs, self._kinds, numbers, self._sound)
        if len(distinct) > _MOST_VALUES:
            return None
        effect = np.zeros(len(logs))
        for own in (column.codes == code for code in distinct):
            peers = logs[own & self._sound]
            effect[own] = np.median(peers) if len(peers) >= NEIGHBOURS else 0
        return effect


def _scatter(logs: Array) -> float:
    return float(np.abs(logs - np.median(logs)).mean())
