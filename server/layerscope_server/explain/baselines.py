"""What an inference is set against: one time, and the inferences that stand for it."""

from typing import NamedTuple

import numpy as np

from layerscope_server.explain.workload import Workload
from layerscope_server.query.durations import Array
from layerscope_server.query.inferences import InferenceSeries, percentile
from layerscope_server.text import duration


class Baseline(NamedTuple):
    """An inference's ratio, its excess and every share of that are all over `time_ns`."""

    time_ns: int
    words: str
    """As in `3.1 times ...`."""
    usual: Array
    """Indexes in the series. There are none if nothing else was like it."""


class Baselines:
    """Of a series, in which only the `sound` stand for the usual, and no more than `most` in one comparison."""

    def __init__(self, series: InferenceSeries, sound: Array, workload: Workload | None, most: int) -> None:
        self._series, self._sound, self._workload, self._most = series, sound, workload, most
        self._median = percentile(series.durations[sound], 50)

    def like_work(self, index: int) -> Baseline:
        series, workload = self._series, self._workload
        peers = self._peers(self._others(index), layered=series.layered[index], like=index)
        if not workload:
            is_mixed = len(peers) and (series.layered[self._sound] != series.layered[peers[0]]).any()
            time_ns = percentile(series.durations[peers], 50) if is_mixed else self._median
            which = "with" if is_mixed and series.layered[peers[0]] else "without"
            return self._baseline(time_ns, f"those {which} layer times", peers)
        expected = workload.expected[index]
        if len(peers) and np.ptp(series.layered[self._sound].astype(int)):
            expected *= np.median(series.durations[peers] / workload.expected[peers])
        return self._baseline(round(expected), "like work", peers)

    def typical_work(self, index: int, workload: Workload) -> Baseline:
        """The median of those that run the same layers, whatever their size."""
        peers = self._peers(self._others(index), layered=self._series.layered[index], like=workload.typical(index))
        return self._baseline(workload.family_median(index), workload.family_name(index), peers)

    def usual_in(self, begin: int, end: int) -> Array:
        """Those of typical work, from all over a range."""
        among = np.zeros(len(self._sound), bool)
        among[begin:end] = self._sound[begin:end]
        layered = self._series.layered[among].mean() >= 0.5
        peers = self._peers(among, layered=layered, like=self._workload.typical() if self._workload else 0)
        return self._middling(peers if len(peers) else np.flatnonzero(among))

    def _others(self, index: int) -> Array:
        return self._sound & (np.arange(len(self._sound)) != index)

    def _peers(self, among: Array, *, layered: bool, like: int) -> Array:
        """Timing layers slows an inference, so if they can, they all have layer times or all have none."""
        for wanted in among & (self._series.layered == layered), among:
            if len(found := self._workload.peers(like, wanted) if self._workload else np.flatnonzero(wanted)):
                break
        return found

    def _baseline(self, time_ns: int, what: str, peers: Array) -> Baseline:
        words = "the median" if time_ns == self._median else f"the {duration(time_ns)} of {what}"
        return Baseline(time_ns, words, self._middling(peers) if len(peers) else peers)

    def _middling(self, indexes: Array) -> Array:
        """Some of the half that is nearest to their median."""
        durations = self._series.durations[indexes]
        distances = np.abs(durations - percentile(durations, 50))
        near = indexes[distances <= percentile(distances, 50)]
        return np.random.default_rng(0).choice(near, min(self._most, len(near)), replace=False)
