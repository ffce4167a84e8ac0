"""Why slow inferences were slow, in one recording or several."""

import contextlib
import dataclasses
import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np

from layerscope_server.errors import InputError
from layerscope_server.explain import means
from layerscope_server.explain.course import Course
from layerscope_server.explain.evidence import answer
from layerscope_server.explain.model import (
    MAIN_CAUSE,
    BlockCause,
    Evidence,
    Explanation,
    Inference,
    NetworkExplanation,
    Pattern,
)
from layerscope_server.explain.shifts import SHORTEST
from layerscope_server.query import caveats
from layerscope_server.query.grouping import BY_LAYER, Grouping
from layerscope_server.query.inferences import read_series
from layerscope_server.query.measuring import measure, selected_frames
from layerscope_server.query.recording import OpenRecording, open_recording
from layerscope_server.query.selection import Selection
from layerscope_server.query.splitting import pieces_of
from layerscope_server.query.work import attributes_of, read_work
from layerscope_server.store.snapshot import Snapshot
from layerscope_server.text import each_once, plural

_MOST_RECORDINGS = 10
_MORE_THAN_ALL = 1.2  # of an excess, allowing for rounding and noise
# The inferences that stand for the usual. There are fewer if they would hold more spans than this in all.
_MOST_USUAL, _FEWEST_USUAL, _MOST_SPANS = 51, 5, 100_000


def explain(
    selection: Selection, grouping: Grouping = BY_LAYER, *, inference: int | None = None, slowest: int = 3
) -> Explanation:
    """Explain the `slowest` inferences of each network, or else the one whose number is `inference`.

    Each is set against the usual ones of its own recording.
    """
    sources = _worth_reading(selection, max(slowest, _MOST_RECORDINGS))
    with contextlib.ExitStack() as stack:
        recordings = [stack.enter_context(open_recording(each)) for each in sources]
        declared = [x for each in recordings for x in each.definitions.layers.values() if x.network is not None]
        grouping.check(declared)
        networks, courses = [], []
        if inference is not None and all(each.summary.has_averages and not each.inferences for each in sources):
            raise InputError(f"there is no inference {inference}: the source has only means")
        for piece in pieces_of(selection.of(*sources), grouping.split) if grouping.split and not inference else [None]:
            own = _courses(selection.within(piece) if piece else selection, recordings)
            own = [course for course in own if course.count or not piece]
            picks = _slowest(own, slowest) if inference is None else _numbered(own, inference)
            for network in (each for recording in recordings for each in _explain_in(recording, picks, grouping)):
                networks.append(dataclasses.replace(network, split=str(piece) if piece else None))
            courses += own
        loss = caveats.Loss.of(sources, sum(each.unknown_executions() for each in recordings))
    shown = [course for course in courses if inference is None or course.index_of(inference) is not None]
    of_means = {id(each.snapshot): list(means.notes(each)) for each in recordings}
    notes = caveats.of_each(sources, lambda snapshot: [*of_means[id(snapshot)], *_notes(selection, snapshot, shown)])
    notes += [*grouping.caveats(declared), *caveats.about_own_work(sources, _own_work(selection.of(*sources)))]
    if others := len(selection.sources) - len(sources):
        notes.append(f"These are the {len(sources)} recordings with the slowest inferences. Not read: {others:,} more.")
    return Explanation(
        by=grouping.by,
        recording=",".join(each.id for each in sources),
        process=each_once(each.manifest.process for each in sources),
        conditions=selection.describe(),
        networks=networks,
        loss=loss,
        notes=list(dict.fromkeys(notes)),
    )


def _worth_reading(selection: Selection, most: int) -> Sequence[Snapshot]:
    """Of many recordings, those whose summaries have the slowest inferences. Each network gets its turn."""
    if len(selection.sources) <= most:
        return selection.sources
    measured = measure(selection, BY_LAYER, exact=False)
    by_network = defaultdict[str, list[tuple[int, int]]](list)
    for place, member in enumerate(measured.members):
        for network, slowest_ns in member.slowest_ns.items():
            by_network[member.ids.networks[network].name].append((-slowest_ns, place))
    [wanted] = selection.networks([measured.network_names])
    names = {measured.network_names[id_] for id_ in wanted}
    turns = sorted((turn, place) for name in names for turn, (_, place) in enumerate(sorted(by_network[name])))
    places = list(dict.fromkeys(place for _, place in turns))[:most] or range(most)
    return [selection.sources[place] for place in sorted(places)]


def _courses(selection: Selection, recordings: list[OpenRecording]) -> list[Course]:
    everything = [read_series(recording) for recording in recordings]
    names = [
        recording.definitions.network_names(series.network for series in own)
        for recording, own in zip(recordings, everything, strict=True)
    ]
    return [
        Course(selection, recording, series)
        for recording, own, wanted in zip(recordings, everything, selection.networks(names), strict=True)
        for series in own
        if series.network in wanted
    ]


def _slowest(courses: list[Course], count: int) -> dict[Course, list[int]]:
    """Networks of one name compete across the recordings. A recording's own twins are each explained."""
    picks = {course: course.slowest(count) for course in courses if course.count}
    rivals = defaultdict[tuple[str, int], list[Course]](list)
    twins = defaultdict[tuple[OpenRecording, str], int](int)
    for course in picks:
        twins[course.recording, course.series.name] += 1
        rivals[course.series.name, twins[course.recording, course.series.name]].append(course)
    for group in rivals.values():
        candidates = [(course, index) for course in group for index in picks[course]]
        slowest, *others = sorted(candidates, key=lambda pick: -int(pick[0].series.durations[pick[1]]))
        # Large inputs would otherwise take every place, and hide the stalls.
        winners = [slowest, *sorted(others, key=lambda pick: not pick[0].is_slow_for_its_work(pick[1]))][:count]
        picks |= {course: [index for owner, index in winners if owner is course] for course in group}
    return picks


def _numbered(courses: list[Course], number: int) -> dict[Course, list[int]]:
    indexes = {course: index for course in courses if (index := course.index_of(number)) is not None}
    if not indexes:
        ran = [course.numbers for course in courses if len(course.numbers)]
        known = (
            f"they run from {min(each.min() for each in ran)} to {max(each.max() for each in ran)}"
            if ran
            else "none ran"
        )
        raise InputError(f"there is no inference {number}: {known}")
    return {course: [index] for course, index in indexes.items() if course.count}


def _explain_in(
    recording: OpenRecording, picks: dict[Course, list[int]], grouping: Grouping
) -> list[NetworkExplanation]:
    courses, summary = [course for course in picks if course.recording is recording], recording.snapshot.summary
    spans_in_one_of_each = len(courses) * summary.spans / max(summary.inferences, 1)
    most_usual = max(min(int(_MOST_SPANS / max(spans_in_one_of_each, 1)), _MOST_USUAL), _FEWEST_USUAL)
    networks = [course.explain(picks[course], most_usual) for course in courses]
    questions = [question for course in courses for question in course.questions]
    answer(recording, grouping, questions)
    for question in questions:
        question.answer.text += "".join(f" {sentence}" for sentence in _conclusions(question.answer))
    explained = [inference for network in networks for inference in network.inferences]
    for each, attributes in zip(explained, attributes_of(recording.snapshot, [x.id for x in explained]), strict=True):
        each.attributes = attributes
    return networks


def _own_work(selection: Selection) -> Iterator[tuple[str, int]]:
    """It is in no inference, so nothing else here would tell why a request was slow."""
    for work, selected in zip(read_work(selection.sources), selected_frames(selection), strict=True):
        for place in np.flatnonzero(selected & work.is_own_work):
            yield work.names.values[work.names.codes[place]].text, int(work.durations[place])


def _notes(selection: Selection, snapshot: Snapshot, courses: list[Course]) -> Iterator[str]:
    yield from caveats.about_the_stream(snapshot)
    own = [course for course in courses if course.recording.snapshot is snapshot]
    for course in own:
        name, count = course.series.name, len(course.company)
        layered = int(course.series.layered[course.company].sum())
        if not len(course.numbers):
            if any(len(each.numbers) for each in courses if each.series.name == name):
                continue  # as when another worker served the request
            yield f"{name} has no inference among those selected: {', '.join(selection.describe())}."
        elif not count:
            yield f"{name} has no inference after its warm-up."
        elif count < 2 * SHORTEST:
            yield f"{name} has {plural(count, 'inference')}. Telling a shift from a stall takes {2 * SHORTEST}."
        if 0 < layered < count:
            yield (
                f"{name}: layer times cover {layered:,} of {plural(count, 'inference')}. Timing layers slows an "
                "inference, so a shift where those times begin or end may be the profiler's own."
            )
    if snapshot.summary.has_averages and not snapshot.inferences:
        return
    if not snapshot.inferences:
        yield f"No inference has finished{' yet' if snapshot.live else ''}, so there is nothing to explain."
    elif not courses:
        yield f"No inference of {selection.network} has finished, so there is nothing to explain."


def _conclusions(evidence: Evidence) -> Iterator[str]:
    yield from (reason.text for reason in evidence.reasons)
    if main := [cause for cause in evidence.causes if cause.share >= MAIN_CAUSE]:
        yield f"Of the difference, {' and '.join(f'{cause.share:.0%} is in {cause.title}' for cause in main)}."
        if sum(cause.share for cause in main) > _MORE_THAN_ALL:
            yield "That is more than all of it, as other parts were faster than usual, or these ran side by side."
    elif blocks := _main_blocks(evidence.tree):
        yield f"Of the difference, {' and '.join(f'{block.share:.0%} is in {block.name}' for block in blocks)}."
    elif evidence.causes and not (isinstance(evidence, Inference) and evidence.pattern == Pattern.WORK):
        yield "The difference is spread widely: no one part has a quarter of it."


def _main_blocks(tree: list[BlockCause]) -> list[BlockCause]:
    """The innermost that have much of the excess. A model that holds all the rest says nothing."""
    main = [block for block in tree if block.share >= MAIN_CAUSE]
    innermost = [
        block for block, after in itertools.zip_longest(main, main[1:]) if not after or after.depth <= block.depth
    ]
    has_one_root = sum(not block.depth for block in tree) == 1
    return [block for block in innermost if block.depth or block.twins > 1 or not has_one_root]
