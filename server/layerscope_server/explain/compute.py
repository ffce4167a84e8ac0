"""Why slow inferences were slow. An inference goes by its number in its network: from 1, in order of start and id."""

import itertools
import math
from collections.abc import Iterator

import numpy as np

from layerscope_server.errors import InputError
from layerscope_server.explain.evidence import Question, answer
from layerscope_server.explain.model import (
    Evidence,
    Explanation,
    Inference,
    NetworkExplanation,
    Pattern,
    Shift,
)
from layerscope_server.explain.shifts import LEAST_CHANGE, SHORTEST, Stretch, spread, stretches
from layerscope_server.query.database import open_database
from layerscope_server.query.inferences import Array, Series, caveats, read_series
from layerscope_server.store.snapshot import Snapshot
from layerscope_server.text import duration, plural
from layerscope_server.viewer.charts import extent

__all__ = ["Explanation", "explain"]

_MOST_SHIFTS = 4
_STALL_SPREADS, _LEAST_STALL = 4.5, math.log(1.1)
_SURE_STALL = math.log(2)  # among inferences that are too few to have a spread
_SHORTEST_BURST = 3
# The inferences that stand for the usual. There are fewer if they would hold more spans than this in all.
_MOST_USUAL, _FEWEST_USUAL, _MOST_SPANS = 51, 5, 100_000
_MAIN_CAUSE = 0.25


def explain(
    snapshot: Snapshot,
    *,
    network: int | str | None = None,
    inference: int | None = None,
    slowest: int = 3,
    warmup: int = 0,
) -> Explanation:
    """Explain the `slowest` inferences of each network, or else the one whose number is `inference`.

    `network` is an id or a name. `warmup` leaves out that many of the first, and does not change their numbers.
    """
    with open_database(snapshot) as database:
        loss, notes = caveats(snapshot, database)
        everything = read_series(database)
        chosen = _choose(everything, network, inference)
        spans_in_one = snapshot.summary.spans / max(snapshot.summary.inferences, 1)
        usual = max(min(int(_MOST_SPANS / max(spans_in_one * len(chosen), 1)), _MOST_USUAL), _FEWEST_USUAL)
        networks, questions, origin = [], [], extent(database).origin
        for series in chosen:
            notes += _notes(series, warmup)
            if len(series.ids) > warmup:
                course = _Course(series, warmup, usual, origin)
                networks.append(course.explain(course.slowest(slowest) if inference is None else [inference - 1]))
                questions += course.questions
        answer(database, everything, questions)
    for question in questions:
        question.answer.text += "".join(f" {sentence}" for sentence in _conclusions(question.answer))
    if not everything:
        notes.append(f"No inference has finished{' yet' if snapshot.live else ''}, so there is nothing to explain.")
    return Explanation(
        recording=snapshot.id, process=snapshot.manifest.process, networks=networks, loss=loss, notes=notes
    )


def _choose(everything: list[Series], network: int | str | None, inference: int | None) -> list[Series]:
    chosen = [series for series in everything if network in (None, series.network.name)]
    chosen = chosen or [series for series in everything if str(series.network.id) == str(network)]
    if network is not None and not chosen:
        names = ", ".join(dict.fromkeys(series.network.name for series in everything)) or "none"
        raise InputError(f"no network named {network!r} ran; those that did: {names}")
    if inference is None:
        return chosen
    most = max((len(series.ids) for series in chosen), default=0)
    if not 1 <= inference <= most:
        raise InputError(f"there is no inference {inference}: {f'they run from 1 to {most}' if most else 'none ran'}")
    return [series for series in chosen if len(series.ids) >= inference]


def _notes(series: Series, warmup: int) -> Iterator[str]:
    name, count, layered = series.network.name, len(series.ids) - warmup, int(series.layered[warmup:].sum())
    if count <= 0:
        yield f"{name} has no inference after its warm-up."
    elif count < 2 * SHORTEST:
        yield f"{name} has {plural(count, 'inference')}. Telling a shift from a stall takes {2 * SHORTEST}."
    if 0 < layered < count:
        yield (
            f"{name}: layer times cover {layered:,} of {plural(count, 'inference')}. Timing layers slows an "
            "inference, so a shift where those times begin or end may be the profiler's own."
        )


class _Course:
    """How one network's inferences went, and the questions that this raises."""

    def __init__(self, series: Series, warmup: int, usual: int, origin: int) -> None:
        self.questions: list[Question] = []
        self._series, self._warmup, self._usual, self._origin = series, warmup, usual, origin
        durations = series.durations
        self._median = _median(durations[warmup:])
        self._stretches = [Stretch(*(warmup + at for at in each)) for each in stretches(durations[warmup:])]
        self._levels = [_median(durations[each.settled : each.end]) for each in self._stretches]
        logs = np.log(np.maximum(durations, 1))
        corners = [at for each in self._stretches for at in (each.settled, each.end - 1)]
        self._expected = np.interp(np.arange(len(logs)), corners, np.log(np.maximum(self._levels, 1)).repeat(2))
        over = logs - self._expected
        self._stalled = np.zeros(len(logs), bool)
        for begin, _, end in self._stretches:
            begin *= begin > warmup  # a chosen inference may be in the warm-up
            limit = max(_STALL_SPREADS * spread(over[begin:end]), _LEAST_STALL)
            self._stalled[begin:end] = over[begin:end] > (limit if end - begin >= SHORTEST else min(limit, _SURE_STALL))

    def slowest(self, count: int) -> list[int]:
        durations = self._series.durations[self._warmup :]
        least = np.partition(durations, -min(count, len(durations)))[-min(count, len(durations))]
        candidates = np.flatnonzero(durations >= least)
        return list(map(int, self._warmup + candidates[np.argsort(-durations[candidates], kind="stable")[:count]]))

    def explain(self, indexes: list[int]) -> NetworkExplanation:
        series = self._series
        # A shift weighs as much as its step, times the shorter of the stretches that it parts.
        levels = zip(self._levels, (each.end - each.begin for each in self._stretches), strict=True)
        steps = [abs(after[0] - before[0]) * min(before[1], after[1]) for before, after in itertools.pairwise(levels)]
        largest = sorted(range(len(steps)), key=steps.__getitem__)[-_MOST_SHIFTS:]
        # Timing layers slows an inference, so each is set against its own kind.
        kinds = {bool(series.layered[index]) for index in indexes}
        usual = {layered: self._typical(self._warmup, len(series.ids), layered=layered) for layered in kinds}
        return NetworkExplanation(
            id=series.network.id,
            name=series.network.name,
            count=len(series.ids),
            median_ns=self._median,
            stalls=int(self._stalled[self._warmup :].sum()),
            shift_count=len(steps),
            shifts=[self._shift(number + 1) for number in sorted(largest)],
            inferences=[self._inference(index, usual[bool(series.layered[index])]) for index in indexes],
        )

    def _typical(self, begin: int, end: int, *, layered: bool) -> Array:
        """Inferences from all over a range, with layer times or without, among the half nearest to their median."""
        alike = self._series.layered[begin:end] == layered
        indexes = begin + np.flatnonzero(alike) if alike.any() else np.arange(begin, end)
        durations = self._series.durations[indexes]
        distances = np.abs(durations - _median(durations))
        near = indexes[distances <= _median(distances)]
        return np.random.default_rng(0).choice(near, min(self._usual, len(near)), replace=False)

    def _shift(self, number: int) -> Shift:
        series, (before, after) = self._series, self._levels[number - 1 : number + 1]
        earlier, stretch = self._stretches[number - 1 : number + 1]
        change = 100 * (after / max(before, 1) - 1)
        since = duration(int(series.starts[stretch.begin]) - self._origin)
        gradual = f", gradually until {stretch.settled + 1:,}" if stretch.settled > stretch.begin else ""
        lasted = "to the end" if stretch.end == len(series.ids) else f"until inference {stretch.end:,}"
        shift = Shift(
            text=f"From inference {stretch.begin + 1:,}, {since} in{gradual}, the median went from {duration(before)} "
            f"to {duration(after)} ({change:+,.0f}%). That lasted {lasted}.",
            number=stretch.begin + 1,
            start_ns=int(series.starts[stretch.begin]),
            settled=stretch.settled + 1,
            until=stretch.end,
            before_ns=before,
            after_ns=after,
            change_percent=change,
        )
        subjects, usual = (
            self._typical(settled, end, layered=series.layered[settled:end].mean() >= 0.5)
            for _, settled, end in (stretch, earlier)
        )
        self.questions.append(Question(series, subjects, usual, after - before, shift))
        return shift

    def _inference(self, index: int, usual: Array) -> Inference:
        series = self._series
        took = int(series.durations[index])
        pattern, text = self._pattern(index)
        ratio = f"{took / max(self._median, 1):,.2f} times the median"
        found = Inference(
            text=f"It took {duration(took)}, {ratio}{', and failed' * bool(series.failed[index])}. {text}",
            number=index + 1,
            id=int(series.ids[index]),
            start_ns=int(series.starts[index]),
            duration_ns=took,
            excess_ns=took - self._median,
            failed=bool(series.failed[index]),
            pattern=pattern,
        )
        if not series.layered[index]:
            found.text += " It has no layer times."
        excess = took - (self._median if series.layered.all() else _median(series.durations[usual]))
        self.questions.append(Question(series, np.array([index]), usual, max(excess, 0), found))
        return found

    def _pattern(self, index: int) -> tuple[Pattern, str]:
        number = max(sum(stretch.begin <= index for stretch in self._stretches) - 1, 0)
        stretch = self._stretches[number]
        raised = self._expected[index] - math.log(max(min(self._levels[0], self._median), 1)) >= LEAST_CHANGE
        slower = f"the slower stretch from inference {stretch.begin + 1:,} to {stretch.end:,}"
        if not self._stalled[index]:
            if raised:
                return Pattern.SHIFT, f"That is no stall: it is part of {slower}."
            if self._series.durations[index] <= self._median:
                return Pattern.ORDINARY, "It was not slow."
            return Pattern.ORDINARY, "That is within the ordinary spread."
        if index == 0:
            return Pattern.FIRST, "It was the first of the recording, which often pays for setting up."
        calm = np.concatenate([[-1], np.flatnonzero(~self._stalled), [len(self._stalled)]])
        after = np.searchsorted(calm, index)
        first, end = calm[after - 1] + 1, calm[after]
        on_top = f", on top of {slower}" if raised else ""
        if end - first >= _SHORTEST_BURST:
            return Pattern.BURST, f"It was in a burst of slow inferences, from {first + 1:,} to {end:,}{on_top}."
        return Pattern.STALL, f"It was a single stall{on_top}."


def _median(values: Array) -> int:
    """By nearest rank, as in a report."""
    middle = (len(values) - 1) // 2
    return int(np.partition(values, middle)[middle])


def _conclusions(evidence: Evidence) -> Iterator[str]:
    if main := [cause for cause in evidence.causes if cause.share >= _MAIN_CAUSE]:
        yield f"Of the difference, {' and '.join(f'{cause.share:.0%} is in {cause.title}' for cause in main)}."
    elif evidence.causes:
        yield "The difference is spread widely: no one part has a quarter of it."
