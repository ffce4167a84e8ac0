"""How one network's inferences went in one recording: its levels, the shifts between them, and its stalls."""

import itertools
import math

import numpy as np

from layerscope_server.explain.evidence import Question
from layerscope_server.explain.model import Inference, NetworkExplanation, Pattern, Shift
from layerscope_server.explain.shifts import LEAST_CHANGE, SHORTEST, Stretch, spread, stretches
from layerscope_server.query.durations import Array
from layerscope_server.query.inferences import InferenceSeries, percentile, selected_indexes
from layerscope_server.query.recording import OpenRecording
from layerscope_server.query.selection import Selection
from layerscope_server.text import duration

_MOST_SHIFTS = 4
_STALL_SPREADS, _LEAST_STALL = 4.5, math.log(1.1)
_SURE_STALL = math.log(2)  # among inferences that are too few to have a spread
_SHORTEST_BURST = 3


class Course:
    """An index is a position among the selected inferences. The warm-up comes first in them, and sets no level."""

    def __init__(self, selection: Selection, recording: OpenRecording, whole: InferenceSeries) -> None:
        self.recording = recording
        with_warmup = selected_indexes(selection.with_warmup(), recording, whole)
        self.series, self.numbers = whole.take(with_warmup), with_warmup + 1
        self.warmup = len(with_warmup) - len(selected_indexes(selection, recording, whole))
        self.questions: list[Question] = []
        """What `explain` leaves for the spans to answer."""

    @property
    def count(self) -> int:
        """After the warm-up."""
        return len(self.numbers) - self.warmup

    def index_of(self, number: int) -> int | None:
        index = int(np.searchsorted(self.numbers, min(number, np.iinfo(np.int64).max)))
        return index if index < len(self.numbers) and self.numbers[index] == number else None

    def slowest(self, count: int) -> list[int]:
        """The slowest first, and of equals the earliest."""
        durations = self.series.durations[self.warmup :]
        count = min(count, len(durations))
        candidates = np.flatnonzero(durations >= np.partition(durations, -count)[-count])
        ranked = candidates[np.argsort(-durations[candidates], kind="stable")[:count]]
        return [self.warmup + int(index) for index in ranked]

    def explain(self, indexes: list[int], most_usual: int) -> NetworkExplanation:
        """Up to `most_usual` inferences stand for the usual, in each comparison."""
        self._most_usual = most_usual
        self._find_levels()
        self._find_stalls()
        series = self.series
        # Timing layers slows an inference, so each is set against its own kind.
        kinds = {bool(series.layered[index]) for index in indexes}
        usual = {layered: self._usual_ones(self.warmup, len(series.ids), layered=layered) for layered in kinds}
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
            inferences=[self._inference(index, usual[bool(series.layered[index])]) for index in indexes],
        )

    def _find_levels(self) -> None:
        durations, warmup = self.series.durations, self.warmup
        self._median = _median(durations[warmup:])
        self._stretches = [Stretch(*(warmup + at for at in each)) for each in stretches(durations[warmup:])]
        self._levels = [_median(durations[each.settled : each.end]) for each in self._stretches]
        # What each inference was expected to take, as a logarithm: level along a stretch, and sloping between two.
        corners = [at for each in self._stretches for at in (each.settled, each.end - 1)]
        heights = np.log(np.maximum(self._levels, 1)).repeat(2)
        self._expected = np.interp(np.arange(len(durations)), corners, heights)

    def _find_stalls(self) -> None:
        over = np.log(np.maximum(self.series.durations, 1)) - self._expected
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

    def _usual_ones(self, begin: int, end: int, *, layered: bool) -> Array:
        """Inferences from all over a range, with layer times or without, among the half nearest to their median."""
        alike = self.series.layered[begin:end] == layered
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
        shift = Shift(
            text=f"From inference {number:,}, {since} in{gradual}, the median went from {duration(before)} "
            f"to {duration(after)} ({change:+,.0f}%). That lasted {lasted}.",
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

    def _inference(self, index: int, usual: Array) -> Inference:
        series = self.series
        took, failed = int(series.durations[index]), bool(series.failed[index])
        pattern, verdict = self._pattern(index)
        text = f"It took {duration(took)}, {took / max(self._median, 1):,.2f} times the median"
        text += f", and failed. {verdict}" if failed else f". {verdict}"
        if not series.layered[index]:
            text += " It has no layer times."
        found = Inference(
            text=text,
            number=int(self.numbers[index]),
            id=int(series.ids[index]),
            start_ns=int(series.starts[index]),
            duration_ns=took,
            excess_ns=took - self._median,
            failed=failed,
            pattern=pattern,
        )
        usual_ns = self._median if series.layered.all() else _median(series.durations[usual])
        self.questions.append(Question(series, np.array([index]), usual, max(took - usual_ns, 0), found))
        return found

    def _pattern(self, index: int) -> tuple[Pattern, str]:
        stretch = next((each for each in reversed(self._stretches) if each.begin <= index), self._stretches[0])
        ordinary = math.log(max(min(self._levels[0], self._median), 1))
        raised = self._expected[index] - ordinary >= LEAST_CHANGE
        slower = f"the slower stretch from inference {self._range(stretch.begin, stretch.end)}"
        if not self._stalled[index]:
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


def _median(values: Array) -> int:
    return percentile(values, 50)
