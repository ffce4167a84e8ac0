"""How one network's inferences went in one recording: its levels, the shifts between them, and its stalls."""

import functools
import itertools
import math

import numpy as np

from layerscope_server.explain.evidence import Question
from layerscope_server.explain.model import Inference, NetworkExplanation, Pattern, Shift
from layerscope_server.explain.shifts import LEAST_CHANGE, SHORTEST, Stretch, spread, stretches
from layerscope_server.explain.workload import Workload
from layerscope_server.query.durations import Array
from layerscope_server.query.inferences import InferenceSeries, percentile, selected_indexes
from layerscope_server.query.recording import OpenRecording
from layerscope_server.query.selection import Selection
from layerscope_server.text import duration

_MOST_SHIFTS = 4
_STALL_SPREADS, _LEAST_STALL = 4.5, math.log(1.1)
_SURE_STALL = math.log(2)  # among inferences that are too few to have a spread
_SHORTEST_BURST = 3
_OTHER_WORK = math.log(1.15)  # how far from the median an expected time is, before that is worth saying


class Course:
    """An index is a position among the selected inferences. The warm-up comes first in them, and sets no level."""

    def __init__(self, selection: Selection, recording: OpenRecording, whole: InferenceSeries) -> None:
        self.recording = recording
        counted = selected_indexes(selection, recording, whole)
        warmup = np.setdiff1d(selected_indexes(selection.with_warmup(), recording, whole), counted, assume_unique=True)
        with_warmup, self.warmup = np.concatenate([warmup, counted]), len(warmup)
        self.series, self.numbers = whole.take(with_warmup), with_warmup + 1
        self.questions: list[Question] = []
        """What `explain` leaves for the spans to answer."""

    @property
    def count(self) -> int:
        """After the warm-up."""
        return len(self.numbers) - self.warmup

    def index_of(self, number: int) -> int | None:
        found = np.flatnonzero(self.numbers == min(number, np.iinfo(np.int64).max))
        return int(found[0]) if len(found) else None

    def slowest(self, count: int) -> list[int]:
        """The slowest first, and of equals the earliest. Where work differs, as many of the worst stalls follow."""
        found = _greatest(self.series.durations, self.warmup, count)
        if self._workload:
            self._analyse()
            excess = np.where(self._stalled, self.series.durations - self._workload.expected, 0)
            found += [index for index in _greatest(excess, self.warmup, count) if excess[index] and index not in found]
        return found

    def is_slow_for_its_work(self, index: int) -> bool:
        """For one that `slowest` gave."""
        return bool(self._workload and self._stalled[index])

    @functools.cached_property
    def _workload(self) -> Workload | None:
        return Workload.of(self.recording.snapshot, self.series)

    def _analyse(self) -> None:
        """`_times` are the durations as they would have been, had every inference been given the typical work."""
        if hasattr(self, "_times"):
            return
        durations = self._times = self.series.durations
        self._median = _median(durations[self.warmup :])
        if self._workload:
            self._times = (durations * (self._median / self._workload.expected)).round().astype(np.int64)
        self._find_levels()
        self._find_stalls()

    def explain(self, indexes: list[int], most_usual: int) -> NetworkExplanation:
        """Up to `most_usual` inferences stand for the usual, in each comparison."""
        self._most_usual = most_usual
        self._analyse()
        series = self.series
        return NetworkExplanation(
            recording=self.recording.snapshot.id,
            id=series.network,
            name=series.name,
            count=len(series.ids),
            with_layers=int(series.layered.sum()),
            median_ns=self._median,
            stalls=int(self._stalled[self.warmup :].sum()),
            shift_count=len(self._stretches) - 1,
            shifts=[self._shift(place) for place in self._after_the_largest_shifts()],
            inferences=[self._inference(index) for index in indexes],
        )

    def _find_levels(self) -> None:
        durations, warmup = self._times, self.warmup
        self._stretches = [Stretch(*(warmup + at for at in each)) for each in stretches(durations[warmup:])]
        self._levels = [_median(durations[each.settled : each.end]) for each in self._stretches]
        # What each inference was expected to take, as a logarithm: level along a stretch, and sloping between two.
        corners = [at for each in self._stretches for at in (each.settled, each.end - 1)]
        heights = np.log(np.maximum(self._levels, 1)).repeat(2)
        self._expected = np.interp(np.arange(len(durations)), corners, heights)

    def _find_stalls(self) -> None:
        over = np.log(np.maximum(self._times, 1)) - self._expected
        self._stalled = np.zeros(len(over), bool)
        for place, stretch in enumerate(self._stretches):
            begin = stretch.begin if place else 0  # a chosen inference may be in the warm-up
            own = over[begin : stretch.end]
            limit = max(_STALL_SPREADS * spread(own), _LEAST_STALL)
            if len(own) < SHORTEST:
                limit = min(limit, _SURE_STALL)
            self._stalled[begin : stretch.end] = own > limit

    def _after_the_largest_shifts(self) -> list[int]:
        """Positions of stretches. A shift weighs as much as its step, times the shorter of the two that it parts."""
        lengths = [each.end - each.begin for each in self._stretches]
        steps = [abs(after - before) for before, after in itertools.pairwise(self._levels)]
        weights = {place: step * min(lengths[place - 1], lengths[place]) for place, step in enumerate(steps, 1)}
        return sorted(sorted(weights, key=weights.__getitem__)[-_MOST_SHIFTS:])

    def _usual_ones(self, begin: int, end: int, *, layered: bool, like: int | None = None) -> Array:
        """Inferences from all over a range, among the half nearest to their median.

        Timing layers slows an inference, so they have layer times or have none. Their work is `like` one's, or typical.
        """
        alike = self.series.layered[begin:end] == layered
        if self._workload and (peers := self._workload.peers(like)[begin:end]).any():
            alike = alike & peers if (alike & peers).any() else peers
        indexes = begin + np.flatnonzero(alike) if alike.any() else np.arange(begin, end)
        durations = self.series.durations[indexes]
        distances = np.abs(durations - _median(durations))
        near = indexes[distances <= _median(distances)]
        return np.random.default_rng(0).choice(near, min(self._most_usual, len(near)), replace=False)

    def _usual_in(self, stretch: Stretch) -> Array:
        mostly_layered = self.series.layered[stretch.settled : stretch.end].mean() >= 0.5
        return self._usual_ones(stretch.settled, stretch.end, layered=mostly_layered)

    def _shift(self, place: int) -> Shift:
        earlier, stretch = self._stretches[place - 1], self._stretches[place]
        before, after = self._levels[place - 1], self._levels[place]
        number, settled, until = (int(self.numbers[at]) for at in (stretch.begin, stretch.settled, stretch.end - 1))
        start_ns, change = int(self.series.starts[stretch.begin]), 100 * (after / max(before, 1) - 1)
        since = duration(start_ns - self.recording.period[0])
        gradual = f", gradually until {settled:,}" if settled > number else ""
        lasted = "to the end" if stretch.end == len(self.numbers) else f"until inference {until:,}"
        for_like_work = " for like work" if self._workload else ""
        shift = Shift(
            text=f"From inference {number:,}, {since} in{gradual}, the median{for_like_work} went from "
            f"{duration(before)} to {duration(after)} ({change:+,.0f}%). That lasted {lasted}.",
            number=number,
            start_ns=start_ns,
            settled=settled,
            until=until,
            before_ns=before,
            after_ns=after,
            change_percent=change,
        )
        subjects, usual = self._usual_in(stretch), self._usual_in(earlier)
        self.questions.append(Question(self.series, subjects, usual, after - before, shift))
        return shift

    def _inference(self, index: int) -> Inference:
        series = self.series
        took, failed = int(series.durations[index]), bool(series.failed[index])
        pattern, verdict = self._pattern(index)
        text = f"It took {duration(took)}, {took / max(self._median, 1):,.2f} times the median"
        expected = round(self._workload.expected[index]) if self._workload else self._median
        if pattern != Pattern.WORK and abs(math.log(max(expected, 1) / max(self._median, 1))) >= _OTHER_WORK:
            text += f" and {took / max(expected, 1):,.2f} times the {duration(expected)} of like work"
        text += f", and failed. {verdict}" if failed else f". {verdict}"
        if not series.layered[index]:
            text += " It has no layer times."
            if pattern in (Pattern.STALL, Pattern.BURST) and index and series.layered[index - 1]:
                text += " Those had just ended, and sending them may have held it up."
        found = Inference(
            text=text,
            number=int(self.numbers[index]),
            id=int(series.ids[index]),
            start_ns=int(series.starts[index]),
            duration_ns=took,
            excess_ns=took - self._median,
            expected_ns=expected,
            failed=failed,
            pattern=pattern,
        )
        like = None if pattern == Pattern.WORK else index
        usual = self._usual_ones(self.warmup, len(series.ids), layered=bool(series.layered[index]), like=like)
        usual_ns = self._median if like is None else expected
        if not series.layered.all() and not self._workload:
            usual_ns = _median(series.durations[usual])
        is_held_up = pattern not in (Pattern.WORK, Pattern.ORDINARY)
        self.questions.append(Question(series, np.array([index]), usual, max(took - usual_ns, 0), found, is_held_up))
        return found

    def _pattern(self, index: int) -> tuple[Pattern, str]:
        stretch = next((each for each in reversed(self._stretches) if each.begin <= index), self._stretches[0])
        ordinary = math.log(max(min(self._levels[0], self._median), 1))
        raised = self._expected[index] - ordinary >= LEAST_CHANGE
        slower = f"the slower stretch from inference {self._range(stretch.begin, stretch.end)}"
        if not self._stalled[index]:
            if self._workload and self.series.durations[index] > self._median:
                larger = math.log(self._workload.expected[index] / max(self._median, 1))
                if larger >= max(_OTHER_WORK, self._expected[index] - ordinary):
                    return Pattern.WORK, f"Its work explains that: {self._workload.describe(index)}."
            if raised:
                return Pattern.SHIFT, f"That is no stall: it is part of {slower}."
            if self.series.durations[index] <= self._median:
                return Pattern.ORDINARY, "It was not slow."
            return Pattern.ORDINARY, "That is within the ordinary spread."
        if self.numbers[index] == 1 and self.recording.snapshot.has_its_start:
            return Pattern.FIRST, "It was the first of the recording, which often pays for setting up."
        begin, end = self._burst_around(index)
        on_top = f", on top of {slower}" if raised else ""
        if end - begin >= _SHORTEST_BURST:
            return Pattern.BURST, f"It was in a burst of slow inferences, from {self._range(begin, end)}{on_top}."
        return Pattern.STALL, f"It was a single stall{on_top}."

    def _burst_around(self, index: int) -> tuple[int, int]:
        calm = np.concatenate([[-1], np.flatnonzero(~self._stalled), [len(self._stalled)]])
        after = np.searchsorted(calm, index)
        return int(calm[after - 1]) + 1, int(calm[after])

    def _range(self, begin: int, end: int) -> str:
        return f"{self.numbers[begin]:,} to {self.numbers[end - 1]:,}"


def _greatest(values: Array, begin: int, count: int) -> list[int]:
    """Indexes from `begin` on."""
    values = values[begin:]
    count = min(count, len(values))
    candidates = np.flatnonzero(values >= np.partition(values, -count)[-count])
    return [begin + int(index) for index in candidates[np.argsort(-values[candidates], kind="stable")[:count]]]


def _median(values: Array) -> int:
    return percentile(values, 50)
