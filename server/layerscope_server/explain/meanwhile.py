"""What other threads and tasks were doing during some inferences, against what they did during others."""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from layerscope_server.explain.model import Activity
from layerscope_server.explain.names import Names
from layerscope_server.query.database import Database
from layerscope_server.query.durations import Array
from layerscope_server.timeline.codes import SpanKind

_MOST_ACTIVITIES, _LEAST_OVERLAP = 5, 0.25  # the second is a share of the excess
_SLOT_LENGTHS = 4  # mean inferences in a slot of time

# Its own request may be on another thread, around it or around its call of `generate`.
_TRACKS = f"""
    SELECT picked.*, s.thread, s.task, s.parent, coalesce(around.parent, -1) AS grandparent
    FROM spans s JOIN picked ON picked.inference = s.id
    LEFT JOIN (FROM stored_spans WHERE kind = {SpanKind.NAMED}) around ON around.id = s.parent
    WHERE s.kind = {SpanKind.INFERENCE}
"""
# An inference stands for the layers in it. A join on ranges is slow, so short spans are first sifted by slots of time.
_BESIDE = f"""
    WITH slots AS (
        SELECT DISTINCT unnest(generate_series(since // $slot - 1, until // $slot)) AS slot FROM tracks
    ), work AS (
        FROM spans WHERE kind != {SpanKind.EXECUTION}
        UNION ALL FROM spans WHERE kind = {SpanKind.EXECUTION} AND inference = -1
    ), others AS (
        SELECT kind, if(kind = {SpanKind.INFERENCE} OR kind = {SpanKind.LOAD}, network, layer) AS what, thread, task,
               id, inference, start_ns, start_ns + duration_ns AS end_ns
        FROM work WHERE (kind != {SpanKind.LOAD} OR layer = -1) AND NOT ($alone AND thread = $thread AND task = $task)
            AND (duration_ns > $slot OR start_ns // $slot IN (FROM slots))
    )
    SELECT place, kind, what, list(DISTINCT o.thread) AS threads,
           sum(least(end_ns, until) - greatest(start_ns, since))::DOUBLE AS overlap_ns
    FROM others o JOIN tracks t ON start_ns < until AND end_ns > since
    WHERE (o.thread != t.thread OR o.task != t.task) AND o.inference != t.inference
      AND o.id NOT IN (t.parent, t.grandparent)
    GROUP BY ALL
"""
_KINDS = {SpanKind.INFERENCE: "inference", SpanKind.EXECUTION: "layer", SpanKind.NAMED: "span", SpanKind.LOAD: "load"}


class _Overlap(NamedTuple):
    """Of some work with one inference."""

    kind: str
    name: str
    share: float
    threads: list[int]


@dataclass(slots=True)
class _Presence:
    """Of some work, over a set of inferences."""

    share: float = 0.0
    threads: set[int] = field(default_factory=set)


class Meanwhile:
    """`lengths` are those of the picked inferences, by place."""

    def __init__(self, database: Database, names: Names, lengths: Array) -> None:
        self._lengths = lengths
        self._overlaps = defaultdict[int, list[_Overlap]](list)
        database.keep("tracks", _TRACKS)
        tracks = database.rows("SELECT DISTINCT thread, task FROM tracks")
        slot = min(int(_SLOT_LENGTHS * lengths.mean()) + 1, 1 << 62)
        found = database.tuples(_BESIDE, slot=slot, alone=len(tracks) == 1, **tracks[0])
        for place, kind, what, threads, overlap_ns in found:
            of_network = kind in (SpanKind.INFERENCE, SpanKind.LOAD)
            name = names.networks.get(what, "(unknown network)") if of_network else names.title(what)
            share = overlap_ns / max(int(lengths[place]), 1)
            self._overlaps[place].append(_Overlap(_KINDS[kind], name, share, threads))

    def activities(self, ours: Array, theirs: Array, excess: int) -> list[Activity]:
        """Work that only `theirs` had counts when `ours` were faster."""
        during, usually = self._presence(ours), self._presence(theirs)
        length, found = float(np.median(self._lengths[ours])), []
        for kind, name in {*during, *(usually if excess < 0 else ())}:
            now, usual = during[kind, name], usually[kind, name]
            explains = bool(excess) and (now.share - usual.share) * length / excess >= _LEAST_OVERLAP
            found.append(
                Activity(
                    kind=kind,
                    name=name,
                    threads=sorted(now.threads | usual.threads if excess < 0 else now.threads),
                    overlap_ns=round(now.share * length),
                    share=now.share,
                    usual_share=usual.share,
                    unusual=explains and max(now.share, usual.share) >= 2 * min(now.share, usual.share),
                )
            )
        found.sort(key=lambda each: (not each.unusual, -abs(each.share - each.usual_share), each.kind, each.name))
        return found[:_MOST_ACTIVITIES]

    def _presence(self, places: Array) -> defaultdict[tuple[str, str], _Presence]:
        found = defaultdict[tuple[str, str], _Presence](_Presence)
        for place in places.tolist():
            for kind, name, share, threads in self._overlaps.get(place, ()):
                found[kind, name].share += share / len(places)
                found[kind, name].threads.update(threads)
        return found
