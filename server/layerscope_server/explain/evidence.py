"""Sets some inferences against others: their layers and gaps, the work beside them, and the counters."""

from collections import defaultdict
from typing import Any, NamedTuple

import numpy as np

from layerscope_server.explain.counters import Counters
from layerscope_server.explain.model import Activity, Cause, Evidence
from layerscope_server.query.database import Database
from layerscope_server.query.inferences import Array, Series, groups, span_names
from layerscope_server.report.model import network_names
from layerscope_server.timeline.codes import SpanKind

_MOST_CAUSES, _LEAST_CAUSE = 8, 0.03  # the second is a share of the excess
_MOST_ACTIVITIES, _LEAST_OVERLAP = 5, 0.25  # the second is a share of the excess too
_SLOT_LENGTHS = 4  # mean inferences in a slot of time
_DEVICE, _GAP = 1, 2  # kinds of part; 0 is time on the host
_EDGE = -2  # in place of a layer: the inference's own start or end

# Another network's inference may run inside this one. It counts whole, with its network in place of a layer.
_INSIDE = f"""
    CREATE TABLE inside AS
    WITH own AS MATERIALIZED (
        SELECT id, inference, layer, device_time, self_ns, parent, start_ns, duration_ns
        FROM spans SEMI JOIN picked USING (inference) WHERE kind IN ({SpanKind.EXECUTION}, {SpanKind.NAMED})
    ), hosts AS (
        SELECT id, inference FROM own UNION ALL SELECT inference, inference FROM picked
    ), guests AS (
        SELECT s.id, hosts.inference, network, 0, duration_ns, parent, start_ns, duration_ns
        FROM spans s JOIN hosts ON hosts.id = parent WHERE kind = {SpanKind.INFERENCE} AND parent != -1
    )
    SELECT place, layer, device_time, self_ns, parent = inference AS top, start_ns - since AS start_ns, duration_ns,
           until - since AS length
    FROM (FROM own UNION ALL FROM guests) JOIN picked USING (inference)
"""
# A gap goes by what came after it. `earlier` is what had ended last.
_PARTS = f"""
    WITH tops AS (
        SELECT place, layer, least(greatest(start_ns, 0), length) AS since,
               least(greatest(start_ns + duration_ns, 0), length) AS until FROM inside WHERE top
        UNION ALL SELECT DISTINCT place, {_EDGE}, length, length FROM inside
    ), gaps AS (
        SELECT place, layer, greatest(since - coalesce(max(until) OVER before, 0), 0) AS time_ns,
               coalesce(max_by(layer, until) OVER before, {_EDGE}) AS earlier
        FROM tops WINDOW before AS (
            PARTITION BY place ORDER BY since, layer = {_EDGE}, until ROWS BETWEEN UNBOUNDED PRECEDING AND 1 PRECEDING
        )
    )
    SELECT place, {_GAP} AS part, layer, sum(time_ns)::DOUBLE AS time_ns, max_by(earlier, time_ns) AS earlier
    FROM gaps GROUP BY ALL
    UNION ALL SELECT place, device_time, layer, sum(self_ns)::DOUBLE, {_EDGE} FROM inside GROUP BY ALL
    ORDER BY place
"""
_TRACKS = f"""
    CREATE TABLE tracks AS
    SELECT picked.*, thread, task FROM spans JOIN picked ON picked.inference = id WHERE kind = {SpanKind.INFERENCE}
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
               inference, start_ns, start_ns + duration_ns AS end_ns
        FROM work WHERE (kind != {SpanKind.LOAD} OR layer = -1) AND NOT ($alone AND thread = $thread AND task = $task)
            AND (duration_ns > $slot OR start_ns // $slot IN (FROM slots))
    )
    SELECT place, kind, what, list(DISTINCT o.thread) AS threads,
           sum(least(end_ns, until) - greatest(start_ns, since))::DOUBLE AS overlap_ns
    FROM others o JOIN tracks t ON start_ns < until AND end_ns > since
    WHERE (o.thread != t.thread OR o.task != t.task) AND o.inference != t.inference GROUP BY ALL
"""
_KINDS = {SpanKind.INFERENCE: "inference", SpanKind.EXECUTION: "layer", SpanKind.NAMED: "span", SpanKind.LOAD: "load"}


class Question(NamedTuple):
    """Why did `subjects` take `excess` longer than `usual`? Both are indexes in the series."""

    series: Series
    subjects: Array
    usual: Array
    excess: int
    answer: Evidence


def answer(database: Database, everything: list[Series], questions: list[Question]) -> None:
    """Each query is made once, for all of the questions."""
    if not questions:
        return
    picks = [(q.series, indexes) for q in questions for indexes in (q.subjects, q.usual)]
    ids, first = np.unique(np.concatenate([series.ids[indexes] for series, indexes in picks]), return_index=True)
    since = np.concatenate([series.starts[indexes] for series, indexes in picks])[first]
    until = since + np.concatenate([series.durations[indexes] for series, indexes in picks])[first]
    database.attach("picked", inference=ids, place=np.arange(len(ids)), since=since, until=until)
    names = _Names(database, everything)
    parts, beside = _Parts(database, names), _Beside(database, names, until - since)
    counters = Counters(database, since, until)
    for series, subjects, usual, excess, evidence in questions:
        ours, theirs = (np.searchsorted(ids, series.ids[indexes]) for indexes in (subjects, usual))
        evidence.causes = parts.causes(ours, theirs, excess)
        evidence.meanwhile = beside.activities(ours, theirs, excess)
        evidence.counters = list(counters.readings(ours, theirs))


class _Names:
    def __init__(self, database: Database, everything: list[Series]) -> None:
        self.spans = span_names(database)
        self.networks = network_names(database.rows("SELECT id, name FROM networks"))
        self.networks |= {series.network.id: series.network.name for series in everything}
        self.plain = {row["id"]: row["name"] for row in database.rows("SELECT id, name FROM layers")}
        self.titles = self.plain | {k: v for series in everything for k, v in series.network.titles().items()}

    def title(self, layer: int) -> str:
        if layer in self.networks:
            return f"an inference of {self.networks[layer]}"
        return self.titles.get(layer, "(unknown layer)")


class _Parts:
    """The self time of each layer and named span, and the gaps between the outermost. They add up to the inference."""

    def __init__(self, database: Database, names: _Names) -> None:
        database.rows(_INSIDE)
        self._found, self._names = database.columns(_PARTS), names
        self._rows = dict(groups(self._found["place"]))

    def causes(self, ours: Array, theirs: Array, excess: int) -> list[Cause]:
        sides = [[self._rows[place] for place in side.tolist() if place in self._rows] for side in (ours, theirs)]
        if not all(sides) or not excess:
            return []
        slices = sides[0] + sides[1]
        rows = np.concatenate([np.arange(each.start, each.stop) for each in slices])
        inference = np.repeat(np.arange(len(slices)), [each.stop - each.start for each in slices])
        layers, column = np.unique(self._found["layer"][rows], return_inverse=True)
        keys, example, column = np.unique(3 * column + self._found["part"][rows], True, True)
        table = np.zeros((len(slices), len(keys)))
        table[inference, column] = self._found["time_ns"][rows]
        time, usual = (np.median(side, axis=0).round() for side in np.split(table, [len(sides[0])]))
        shares = (time - usual) / excess
        causes = []
        least = min(_LEAST_CAUSE, shares.max() / 2)  # among hundreds of layers, none may have much
        for i in np.argsort(-shares, kind="stable")[:_MOST_CAUSES]:
            if shares[i] >= least and shares[i] > 0:
                earlier = int(self._found["earlier"][rows[example[i]]])
                about = self._about(int(keys[i] % 3), int(layers[keys[i] // 3]), earlier)
                about |= {"time_ns": int(time[i]), "usual_ns": int(usual[i]), "excess_ns": int(time[i] - usual[i])}
                causes.append(Cause(**about, share=float(shares[i])))
        return causes

    def _about(self, part: int, layer: int, earlier: int) -> dict[str, Any]:
        names, title = self._names, self._names.title(layer)
        id_ = layer if layer in names.plain and layer not in names.spans else None
        if part != _GAP and layer in names.networks:
            return {"kind": "inference", "name": names.networks[layer], "title": title, "layer": None}
        if part != _GAP:
            kind = "device" if part == _DEVICE else "span" if layer in names.spans else "layer"
            name = names.plain.get(layer, title)
            return {"kind": kind, "name": name, "title": title + " (device)" * (part == _DEVICE), "layer": id_}
        if earlier == _EDGE:
            title = "the time outside layers" if layer == _EDGE else f"the gap before {title}"
        elif layer == _EDGE:
            title = f"the gap after {names.title(earlier)}"
        else:
            title = f"the gap between {names.title(earlier)} and {title}"
        return {"kind": "gap", "name": title, "title": title, "layer": id_}


class _Beside:
    def __init__(self, database: Database, names: _Names, lengths: Array) -> None:
        self._lengths = lengths
        database.rows(_TRACKS)
        tracks = database.rows("SELECT DISTINCT thread, task FROM tracks")
        self._rows: dict[int, list[tuple[tuple[str, str], float, list[int]]]] = defaultdict(list)
        slot = min(int(_SLOT_LENGTHS * lengths.mean()) + 1, 1 << 62)
        for row in database.rows(_BESIDE, slot=slot, alone=len(tracks) == 1, **tracks[0]):
            of_network = row["kind"] in (SpanKind.INFERENCE, SpanKind.LOAD)
            name = names.networks.get(row["what"], "(unknown network)") if of_network else names.title(row["what"])
            self._rows[row["place"]].append(((_KINDS[row["kind"]], name), row["overlap_ns"], row["threads"]))

    def activities(self, ours: Array, theirs: Array, excess: int) -> list[Activity]:
        lengths = self._lengths
        shares: dict[tuple[str, str], list[float]] = defaultdict(lambda: [0.0, 0.0])
        threads: dict[tuple[str, str], set[int]] = defaultdict(set)
        for side, places in enumerate((ours, theirs)):
            for place in places.tolist():
                for key, overlap, on in self._rows.get(place, ()):
                    shares[key][side] += overlap / max(int(lengths[place]), 1) / len(places)
                    if side == 0 or excess < 0:
                        threads[key].update(on)
        length = float(np.median(lengths[ours]))
        found = [
            Activity(
                kind=kind,
                name=name,
                threads=sorted(threads[kind, name]),
                overlap_ns=round(share * length),
                share=share,
                usual_share=usual,
                unusual=bool(excess)
                and (share - usual) * length / excess >= _LEAST_OVERLAP
                and max(share, usual) >= 2 * min(share, usual),
            )
            for (kind, name), (share, usual) in shares.items()
            if threads[kind, name]
        ]
        found.sort(key=lambda each: (not each.unusual, -abs(each.share - each.usual_share), each.kind, each.name))
        return found[:_MOST_ACTIVITIES]
