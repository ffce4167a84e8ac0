"""Gives each inference its place in a chart and its number. Several recordings are laid end to end."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from layerscope_server.query.durations import Array
from layerscope_server.query.inferences import (
    InferenceSeries,
    counted_indexes,
    percentile,
    read_series,
    selected_indexes,
)
from layerscope_server.query.measurements import Member
from layerscope_server.query.recording import open_recording
from layerscope_server.query.selection import Selection
from layerscope_server.store.snapshot import Snapshot


class Period(NamedTuple):
    """On the runtime's clock, from the first start or sample to the last end."""

    origin: int
    length: int

    @classmethod
    def of(cls, member: Member) -> "Period":
        since, until = member.period or (0, 0)
        return cls(since, max(1, until - since))


class Charted(NamedTuple):
    """Inferences in order. `starts` count from the chart's left edge."""

    numbers: Array
    starts: Array
    durations: Array
    failed: Array

    def take(self, indexes: Array) -> "Charted":
        return Charted(*(column[indexes] for column in self))


class Run(NamedTuple):
    """One network's inferences in one recording."""

    member: int
    series: InferenceSeries
    snapshot: Snapshot
    selected: Array
    """Indexes in the series, before any one question's warm-up and conditions."""
    numbers_before: int
    shift_ns: int
    """What turns its clock into the chart's."""

    def charted(self, asked: Selection, *, layered: bool) -> Charted:
        series, indexes = self.series, counted_indexes(asked, self.snapshot, self.series)
        if asked.by_time:
            indexes = np.intersect1d(indexes, self.selected, assume_unique=True)
        if layered:
            indexes = indexes[series.layered[indexes]]
        # A slice copies nothing, and there may be millions.
        unbroken = len(indexes) and indexes[-1] - indexes[0] + 1 == len(indexes)
        rows = slice(indexes[0], indexes[-1] + 1) if unbroken else indexes
        numbers = indexes + (self.numbers_before + 1)
        return Charted(numbers, series.starts[rows] + self.shift_ns, series.durations[rows], series.failed[rows])


class Numbering:
    """Networks go by their common ids. The numbers of a later recording go on from those of the one before."""

    def __init__(self, selection: Selection, members: Sequence[Member], *, layered: bool) -> None:
        self._runs: dict[int, list[Run]] = {}
        elapsed = 0
        for place, member in enumerate(members):
            period, snapshot = Period.of(member), member.extent.snapshot
            for series, selected in _read(selection, member, layered):
                if common := member.ids.networks.get(series.network):
                    run = Run(place, series, snapshot, selected, self.count(common.id), elapsed - period.origin)
                    self._runs.setdefault(common.id, []).append(run)
            elapsed += period.length

    def runs(self, network: int) -> list[Run]:
        return self._runs.get(network, [])

    def every_run(self) -> list[Run]:
        return [run for runs in self._runs.values() for run in runs]

    def count(self, network: int) -> int:
        return sum(len(run.series.ids) for run in self.runs(network))

    def charted(self, network: int, asked: Selection, *, layered: bool = False) -> Charted:
        """With `layered`, only those that have layer times."""
        runs = [run.charted(asked, layered=layered) for run in self.runs(network)]
        if len(runs) == 1:
            return runs[0]
        none = Charted(*(np.zeros(0, np.int64) for _ in Charted._fields))
        return Charted(*map(np.concatenate, zip(none, *runs, strict=True)))

    def median(self, network: int, asked: Selection, *, layered: bool) -> int | None:
        """The number of the first inference that has the median duration."""
        among = self.charted(network, asked, layered=layered)
        if not len(among.numbers):
            return None
        return int(among.numbers[np.argmax(among.durations == percentile(among.durations, 50))])

    def find(self, network: int, number: int) -> tuple[Run, int] | None:
        """Also gives its index in the run's series."""
        for run in self.runs(network):
            if 0 <= (index := number - 1 - run.numbers_before) < len(run.series.ids):
                return run, index
        return None

    def numbers_of(self, member: int, ids: Array) -> dict[int, tuple[int, int]]:
        """The network and the number of those among one recording's span `ids` that are inferences."""
        found = {}
        for network, runs in self._runs.items():
            for run in (run for run in runs if run.member == member):
                for index in np.flatnonzero(np.isin(run.series.ids, ids)).tolist():
                    found[int(run.series.ids[index])] = network, run.numbers_before + index + 1
        return found


def _read(selection: Selection, member: Member, layered: bool) -> Iterator[tuple[InferenceSeries, Array]]:
    # Without `layered` only inferences are read, and amending never changes their times.
    looseness = member.looseness if layered else member.looseness._replace(amended=False)
    with open_recording(member.extent.snapshot, looseness) as recording:
        for series in read_series(recording, layered=layered):
            yield series, selected_indexes(selection.with_warmup(), recording, series)
