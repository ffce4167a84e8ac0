"""Sets some inferences against others: their layers and gaps, the work beside them, and the counters."""

from typing import NamedTuple

import numpy as np

from layerscope_server.explain.counters import Counters
from layerscope_server.explain.meanwhile import Meanwhile
from layerscope_server.explain.model import Evidence
from layerscope_server.explain.names import Names
from layerscope_server.explain.parts import Parts, Side
from layerscope_server.explain.reasons import reasons
from layerscope_server.query.durations import Array
from layerscope_server.query.grouping import Grouping
from layerscope_server.query.inferences import InferenceSeries
from layerscope_server.query.recording import OpenRecording


class Question(NamedTuple):
    """Why did `subjects` take `time_ns`, when `usual` stand for `usual_ns`? Both are indexes in the series."""

    series: InferenceSeries
    subjects: Array
    usual: Array
    time_ns: int
    usual_ns: int
    answer: Evidence
    wants_reasons: bool = True


def answer(recording: OpenRecording, grouping: Grouping, questions: list[Question]) -> None:
    """Each query is made once, over the table `picked`. An inference's `place` is its position there."""
    if not questions:
        return
    picks = [each.series.take(indexes) for each in questions for indexes in (each.subjects, each.usual)]
    ids, first = np.unique(np.concatenate([pick.ids for pick in picks]), return_index=True)
    since = np.concatenate([pick.starts for pick in picks])[first]
    lengths = np.concatenate([pick.durations for pick in picks])[first]
    database, names = recording.database, Names(recording)
    database.attach("picked", inference=ids, place=np.arange(len(ids)), since=since, until=since + lengths)
    parts, meanwhile = Parts(recording, names, grouping, lengths), Meanwhile(database, names, lengths)
    counters = Counters(database, since, since + lengths)
    for series, subjects, usual, time_ns, usual_ns, evidence, wants_reasons in questions:
        excess = time_ns - usual_ns
        ours, theirs = (np.searchsorted(ids, series.ids[indexes]) for indexes in (subjects, usual))
        evidence.causes, evidence.tree = parts.causes(series, Side(ours, time_ns), Side(theirs, usual_ns))
        evidence.meanwhile = meanwhile.activities(ours, theirs, excess)
        evidence.counters = list(counters.readings(ours, theirs))
        if wants_reasons:
            evidence.reasons = reasons(recording.snapshot, ids[ours], ids[theirs], excess, evidence.meanwhile)
