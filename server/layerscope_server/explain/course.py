"""How one network's inferences went in one recording: its levels, the shifts between them, and its stalls."""

import functools
import itertools
import math

import numpy as np

from layerscope_server.explain.baselines import Baseline, Baselines
from layerscope_server.explain.company import company_of
from layerscope_server.explain.evidence import Question
from layerscope_server.explain.model import Inference, NetworkExplanation, Pattern, Shift
from layerscope_server.explain.shifts import LEAST_CHANGE, SHORTEST, Stretch, spread, stretches
from layerscope_server.explain.workload import Workload
from layerscope_server.query.durations import Array
from layerscope_server.query.inferences import InferenceSeries, percentile
from layerscope_server.query.recording import OpenRecording
from layerscope_server.query.selection import Selection
from layerscope_server.text import duration

_MOST_SHIFTS = 4
_STALL_SPREADS, _LEAST_STALL = 4.5, math.log(1.1)
_SURE_STALL = math.log(2)  # among inferences that are too few to have a spread
_FAR_BEYOND = math.log(10)  # which no spread excuses
_COLD = math.log(1.3)  # over like work, for a first call that is also slower than all its peers
_SHORTEST_BURST = 3
_MORE_THAN_ITS_WORK = math.log(1.3)  # beyond which its work is only part of the story
_OTHER_WORK = math.log(1.15)  # how far from the median an expected time is, before that is worth saying


class Course:
    """An index is a position among the inferences that tell what is usual, which include the selected ones.

    The warm-up comes first in them. It sets no level, and nor do those that failed, unless all did.
    """

    def __init__(self, selection: Selection, recording: OpenRecording, whole: InferenceSeries) -> None:
        self.recording = recording
        own, company = company_of(selection, recording, whole)
        indexes, self._warmup = np.concatenate(company), len(company.warmup)
        self.series, self._numbers = whole.take(indexes), indexes + 1
        self.numbers = np.concatenate(own) + 1
        """Of the selected ones, with their warm-up."""
        self.counted = np.flatnonzero(np.isin(indexes, own.counted))
        """The selected ones after the warm-up."""
        self._sound = np.arange(len(indexes)) >= self._warmup
        if not self.series.failed[self._sound].all():
            self._sound &= ~self.series.failed
        self.questions: list[Question] = []
        """What `explain` leaves for the spans to answer."""

    @property
    def count(self) -> int:
        """After the warm-up."""
        return len(self.counted)

    @property
    def company(self) -> Array:
        """Those after the warm-up, whether selected or not."""
        return np.arange(self._warmup, len(self._numbers))

    def index_of(self, number: int) -> int | None:
        """If it is selected."""
        number = min(number, np.iinfo(np.int64).max)
        return int(np.flatnonzero(self._numbers == number)[0]) if (self.numbers == number).any() else None

    def slowest(self, count: int) -> list[int]:
        """The slowest first, and of equals the earliest. Where work differs, as many of the worst stalls follow."""
        found = _greatest(self.series.durations, self.counted, count)
        if self._workload:
            self._analyse()
            excess = np.where(self._stalled, self.series.durations - self._workload.expected, 0)
            found += [index for index in _greatest(excess, self.counted, count) if excess[index] and index not in found]
        return found

    def is_slow_for_its_work(self, index: int) -> bool:
        """For one that `slowest` gave."""
        return bool(self._workload and self._stalled[index])

    @functools.cached_property
    def _workload(self) -> Workload | None:
        return Workload.of(self.recording.snapshot, self.series, self._sound)

    def _analyse(self) -> None:
        """`_times` are the durations as they would have been, had every inference been given the typical work."""
        if hasattr(self, "_times"):
            return
        durations = self._times = self.series.durations
        self._median, self._selected_median = _median(durations[self._sound]), _median(durations[self.counted])
        if self._workload:
            self._times = (durations * (self._median / self._workload.expected)).round().astype(np.int64)
        self._find_levels()
        self._find_stalls()

    def explain(self, indexes: list[int], most_usual: int) -> NetworkExplanation:
        """Up to `most_usual` inferences stand for the usual, in each comparison."""
        self._analyse()
        series, selected = self.series, np.isin(self._numbers, self.numbers)
        self._baselines = Baselines(series, self._sound, self._workload, most_usual)
        shifts = [place for place, each in enumerate(self._stretches) if place and selected[each.begin]]
        return NetworkExplanation(
            recording=self.recording.snapshot.id,
            id=series.network,
            name=series.name,
            count=len(self.numbers),
            with_layers=int(series.layered[selected].sum()),
            among=len(series.ids),
            median_ns=self._selected_median,
            usual_ns=self._median,
            stalls=int(self._stalled[self.counted].sum()),
            shift_count=len(shifts),
            shifts=[self._shift(place) for place in self._largest(shifts)],
            inferences=[self._inference(index) for index in indexes],
        )

    def _find_levels(self) -> None:
        durations, sound = self._times, np.flatnonzero(self._sound)
        found, edges = stretches(durations[sound]), np.append(sound, len(durations))
        self._stretches = [Stretch(*(int(edges[at]) for at in each)) for each in found]
        self._levels = [_median(durations[sound[each.settled : each.end]]) for each in found]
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
            peers = own[~self.series.failed[begin : stretch.end]]
            limit = max(_STALL_SPREADS * spread(peers if len(peers) else own), _LEAST_STALL)
            limit = min(limit, _SURE_STALL if len(peers) < SHORTEST else _FAR_BEYOND)
            self._stalled[begin : stretch.end] = own > limit
        if workload := self._workload:
            for index in (each for each in self._firsts if over[each] > _COLD):
                peers = workload.peers(index, self._sound & (np.arange(len(over)) != index))
                self._stalled[index] |= (self.series.durations[index] > self.series.durations[peers]).all()

    @functools.cached_property
    def _firsts(self) -> list[int]:
        """The recording's first, and where some run other layers, as a decoder does, the first of those."""
        firsts = self._workload.firsts() if self._workload else [0]
        return [at for at in firsts if self._numbers[at] == at + 1 and self.recording.snapshot.has_its_start]

    def _largest(self, places: list[int]) -> list[int]:
        """Of the stretches after shifts. A shift weighs its step, times the shorter of the two that it parts."""
        lengths = [each.end - each.begin for each in self._stretches]
        steps = [abs(after - before) for before, after in itertools.pairwise(self._levels)]
        weights = {place: steps[place - 1] * min(lengths[place - 1], lengths[place]) for place in places}
        return sorted(sorted(weights, key=weights.__getitem__)[-_MOST_SHIFTS:])

    def _shift(self, place: int) -> Shift:
        earlier, stretch = self._stretches[place - 1], self._stretches[place]
        before, after = self._levels[place - 1], self._levels[place]
        number, settled, until = (int(self._numbers[at]) for at in (stretch.begin, stretch.settled, stretch.end - 1))
        start_ns, change = int(self.series.starts[stretch.begin]), 100 * (after / max(before, 1) - 1)
        since = duration(start_ns - self.recording.period[0])
        gradual = f", gradually until {settled:,}" if settled > number else ""
        lasted = "to the end" if stretch.end == len(self._numbers) else f"until inference {until:,}"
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
        subjects, usual = (self._baselines.usual_in(each.settled, each.end) for each in (stretch, earlier))
        self.questions.append(Question(self.series, subjects, usual, after, before, shift))
        return shift

    def _inference(self, index: int) -> Inference:
        series = self.series
        took, failed = int(series.durations[index]), bool(series.failed[index])
        pattern, verdict, baseline = self._pattern(index)
        text = f"It took {duration(took)}"
        if len(baseline.usual):
            text += f", {took / max(baseline.time_ns, 1):,.2f} times {baseline.words}"
        else:
            baseline = baseline._replace(time_ns=took)
            nothing = "There is no other like it to set it against."
            verdict = nothing if pattern == Pattern.ORDINARY else f"{verdict} {nothing}"
        text += f", and failed. {verdict}" if failed else f". {verdict}"
        if not series.layered[index]:
            text += " It has no layer times."
            if pattern in (Pattern.STALL, Pattern.BURST) and index and series.layered[index - 1]:
                text += " Those had just ended, and sending them may have held it up."
        found = Inference(
            text=text,
            number=int(self._numbers[index]),
            id=int(series.ids[index]),
            start_ns=int(series.starts[index]),
            duration_ns=took,
            excess_ns=took - self._selected_median,
            expected_ns=round(self._workload.expected[index]) if self._workload else self._median,
            usual_ns=baseline.time_ns,
            failed=failed,
            pattern=pattern,
        )
        is_held_up = pattern not in (Pattern.WORK, Pattern.ORDINARY)
        if len(baseline.usual):
            usual_ns = min(baseline.time_ns, took)
            self.questions.append(
                Question(series, np.array([index]), baseline.usual, took, usual_ns, found, is_held_up)
            )
        return found

    def _pattern(self, index: int) -> tuple[Pattern, str, Baseline]:
        stretch = next((each for each in reversed(self._stretches) if each.begin <= index), self._stretches[0])
        rise = self._expected[index] - math.log(max(min(self._levels[0], self._median), 1))
        slower = f"the slower stretch from inference {self._range(stretch.begin, stretch.end)}"
        like = self._baselines.like_work(index)
        if not self._stalled[index]:
            if self._workload and (found := self._by_its_work(index, self._workload, rise, like)):
                return Pattern.WORK, *found
            if rise >= LEAST_CHANGE:
                return Pattern.SHIFT, f"That is no stall: it is part of {slower}.", like
            if self.series.durations[index] <= like.time_ns:
                return Pattern.ORDINARY, "It was not slow.", like
            return Pattern.ORDINARY, "That is within the ordinary spread.", like
        if index in self._firsts:
            among = "its kind" if index else "the recording"
            return Pattern.FIRST, f"It was the first of {among}, which often pays for setting up.", like
        begin, end = self._burst_around(index)
        on_top = f", on top of {slower}" if rise >= LEAST_CHANGE else ""
        if end - begin >= _SHORTEST_BURST:
            burst = self._range(begin, end)
            return Pattern.BURST, f"It was in a burst of slow inferences, from {burst}{on_top}.", like
        return Pattern.STALL, f"It was a single stall{on_top}.", like

    def _by_its_work(self, index: int, workload: Workload, rise: float, like: Baseline) -> tuple[str, Baseline] | None:
        """Work has to account for more of its time than the `rise` of its stretch does, and than is left over."""
        took, expected = int(self.series.durations[index]), workload.expected[index]
        least = max(_OTHER_WORK, rise, math.log(max(took, 1) / expected))

        def accounts_for(usual_ns: int) -> bool:
            return took > usual_ns and math.log(expected / max(usual_ns, 1)) >= least

        work, is_partly = workload.describe(index), math.log(max(took, 1) / expected) >= _MORE_THAN_ITS_WORK
        rest = f". Such work takes {duration(round(expected))}, and the rest is within the ordinary spread" * is_partly
        if accounts_for(workload.family_median(index)):
            typical = self._baselines.typical_work(index, workload)
            return f"Its work explains {'part of ' * is_partly}that: {work}{rest}.", typical
        if accounts_for(self._median):
            return f"Its work explains {'in part ' * is_partly}why it is slower than most: {work}{rest}.", like
        return None

    def _burst_around(self, index: int) -> tuple[int, int]:
        calm = np.concatenate([[-1], np.flatnonzero(~self._stalled), [len(self._stalled)]])
        after = np.searchsorted(calm, index)
        return int(calm[after - 1]) + 1, int(calm[after])

    def _range(self, begin: int, end: int) -> str:
        return f"{self._numbers[begin]:,} to {self._numbers[end - 1]:,}"


def _greatest(values: Array, among: Array, count: int) -> list[int]:
    """Indexes from `among`."""
    values = values[among]
    count = min(count, len(values))
    candidates = np.flatnonzero(values >= np.partition(values, -count)[-count])
    return [int(among[index]) for index in candidates[np.argsort(-values[candidates], kind="stable")[:count]]]


def _median(values: Array) -> int:
    return percentile(values, 50)
