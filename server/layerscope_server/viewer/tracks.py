"""Spans by thread, reduced to what a timeline of some width can show.

Spans that are wide enough are drawn one by one. The rest become a strip that says how busy each column is.
"""

from collections import Counter, defaultdict
from collections.abc import Callable
from typing import Any

import numpy as np

from layerscope_server.query.durations import Array
from layerscope_server.query.measurements import Member
from layerscope_server.query.recording import OpenRecording
from layerscope_server.query.views import EXECUTION, INFERENCE, LOAD, NAMED
from layerscope_server.timeline.codes import SpanKind
from layerscope_server.viewer.charts import Window
from layerscope_server.viewer.numbering import Period
from layerscope_server.viewer.span_names import Matches, SpanNames

MOST_SPANS = 3000
_MOST_TRACKS = 48
_MOST_LANES = 32
_MOST_COLUMNS = 1000
_GRAINS = 1 << 16  # a column of at least one grain is answered from the overview, without reading any span
_SMALL = 200_000  # up to this many spans, reading them all is as quick as the overview

_FIELDS = "kind, failed, device_time, id, network, layer, inference, parent, thread, task, start_ns, duration_ns"
_OF_A_SPAN = f"SELECT {_FIELDS}, self_ns, 1::BIGINT AS count FROM spans"
# With the long spans kept apart, a window needs only the row groups that start in it or just before it.
_LONG = f"CREATE TABLE long_spans AS {_OF_A_SPAN} WHERE duration_ns >= $grain"
_OVERVIEW = """
    CREATE TABLE overview AS
    SELECT thread, device_time, min(start_ns) AS start_ns, max(start_ns + duration_ns) - min(start_ns) AS duration_ns,
           sum(self_ns)::BIGINT AS self_ns, count(*) AS count
    FROM spans WHERE duration_ns < $grain AND start_ns - $origin BETWEEN 0 AND $length
    GROUP BY thread, device_time, (start_ns - $origin) // $grain
"""
_OVERLAPS = "start_ns <= $end AND start_ns + duration_ns >= $start"
_IN_WINDOW = f"""
    CREATE OR REPLACE TABLE in_window AS FROM long_spans WHERE {_OVERLAPS}
    UNION ALL BY NAME {{short}} start_ns >= $start - $grain AND {_OVERLAPS}
"""
_SHORT = f"{_OF_A_SPAN} WHERE duration_ns < $grain AND"
_COARSE = "FROM overview WHERE"
_OF_AN_INFERENCE = f"CREATE OR REPLACE TABLE in_window AS {_OF_A_SPAN} WHERE inference = $id"
_TOTALS = """
    SELECT thread, device_time, sum(count) AS count, count(id) AS apart FROM in_window GROUP BY ALL
    ORDER BY count DESC, thread, device_time
"""
_DRAWN = f"""
    CREATE OR REPLACE TABLE drawn AS
    SELECT rowid AS place, {_FIELDS}, self_ns FROM in_window WHERE id IS NOT NULL AND duration_ns >= $least
    ORDER BY duration_ns DESC, start_ns LIMIT $most
"""
_DESCRIBED = """
    SELECT d.* REPLACE (labels.text AS task) FROM drawn d LEFT JOIN labels ON labels.id = d.task
    ORDER BY d.start_ns, d.duration_ns DESC, d.kind != 0, d.id
"""
# A span's self time is spread evenly over it. `whole` is for the columns after its first, and is taken back at its end.
_BUSY = """
    WITH rest AS (
        SELECT thread, device_time, self_ns / greatest(duration_ns, 1) AS weight,
               greatest((start_ns - $start) / $step, 0) AS since, (start_ns + duration_ns - $start) / $step AS until
        FROM in_window WHERE rowid NOT IN (SELECT place FROM drawn)
    ), edges AS (
        SELECT thread, device_time, since AS x, weight FROM rest
        UNION ALL SELECT thread, device_time, until, -weight FROM rest WHERE until < $columns
    )
    SELECT thread, device_time, floor(x)::INTEGER AS place, sum(weight * (floor(x) + 1 - x)) AS part,
           sum(weight) AS whole
    FROM edges GROUP BY ALL
"""
_ONE_SPAN = f"""
    SELECT s.* REPLACE (labels.text AS task)
    FROM ({_OF_A_SPAN} WHERE {{wanted}} ORDER BY start_ns {{order}}, id {{order}} LIMIT 1) s
    LEFT JOIN labels ON labels.id = s.task
"""
# By the fields of `Matches`.
_MATCHING = {
    "layers": "layer IN (SELECT unnest($layers::BIGINT[]))",
    "unknown_layers": f"$unknown_layers AND kind IN ({EXECUTION}, {NAMED}) AND layer NOT IN (SELECT id FROM layers)",
    "loads_of": f"kind = {LOAD} AND network IN (SELECT unnest($loads_of::BIGINT[]))",
    "inferences_of": f"kind = {INFERENCE} AND network IN (SELECT unnest($inferences_of::BIGINT[]))",
    "inferences": "id IN (SELECT unnest($inferences::BIGINT[]))",
}
_BEYOND = "start_ns {sign}= $time AND (start_ns {sign} $time OR id {sign} $after::BIGINT)"
_KINDS = {kind.value: kind.name.lower() for kind in SpanKind}


class Tracks:
    """Of one recording. `numbers_of` gives the network and the number of the inferences with some ids."""

    def __init__(
        self,
        recording: OpenRecording,
        member: Member,
        names: SpanNames,
        numbers_of: Callable[[Array], dict[int, tuple[int, int]]],
    ) -> None:
        self.database, self._period, self._numbers_of = recording.database, Period.of(member), numbers_of
        self._large, self._live = recording.snapshot.spans > _SMALL, recording.snapshot.live
        self._grain = self._period.length // (_GRAINS if self._large else 1) + 1
        self._made: set[str] = set()
        self.names = names

    def in_window(self, window: Window, most: int) -> dict[str, Any]:
        window = window._replace(columns=min(window.columns, _MOST_COLUMNS))
        coarse = self._large and (window.end - window.start) / window.columns >= self._grain
        self._make(_LONG)
        # Made early, so that no zoom waits for it. A live snapshot is gone too soon for that to pay.
        if coarse or (self._large and not self._live):
            self._make(_OVERVIEW, **self._period._asdict())
        query = _IN_WINDOW.format(short=_COARSE if coarse else _SHORT)
        self.database.rows(query, start=window.start, end=window.end, grain=self._grain)
        return self._draw(window, most)

    def of_inference(self, id_: int, start_ns: int, duration_ns: int, most: int) -> dict[str, Any]:
        """Times count from its start."""
        self.database.rows(_OF_AN_INFERENCE, id=id_)
        return self._draw(Window(start_ns, start_ns, start_ns + max(1, duration_ns), _MOST_COLUMNS), most)

    def nearest(
        self, matches: Matches, backwards: bool, beyond: tuple[int, int | None] | None
    ) -> dict[str, Any] | None:
        """The first or last match, in order of start and then of id: of all, or of those `beyond` a time and an id."""
        values: dict[str, object] = {name: value for name, value in matches._asdict().items() if value}
        if not values:
            return None
        wanted = " OR ".join(_MATCHING[name] for name in values)
        if beyond:
            wanted = f"({wanted}) AND {_BEYOND.format(sign='<' if backwards else '>')}"
            values |= {"time": self._period.origin + beyond[0], "after": beyond[1]}
        return self._one(wanted, "DESC" if backwards else "ASC", values)

    def with_id(self, id_: int) -> dict[str, Any] | None:
        return self._one("id = $id", "ASC", {"id": id_})

    def _one(self, wanted: str, order: str, values: dict[str, object]) -> dict[str, Any] | None:
        for row in self.database.rows(_ONE_SPAN.format(wanted=wanted, order=order), **values):
            numbered = self._numbers_of(np.array([row["inference"]])).get(row["inference"])
            return self._span(row | {"numbered": numbered}, self._period.origin)
        return None

    def _make(self, table: str, **values: int) -> None:
        if table not in self._made:
            self.database.rows(table, grain=self._grain, **values)
            self._made.add(table)

    def _draw(self, window: Window, most: int) -> dict[str, Any]:
        totals = self.database.rows(_TOTALS)
        step = (window.end - window.start) / window.columns
        count = sum(row["count"] for row in totals)
        few = count <= most and count == sum(row["apart"] for row in totals)
        self.database.rows(_DRAWN, least=0 if few else 2 * step, most=most)
        spans, edges = defaultdict(list), defaultdict(list)
        described = self.database.rows(_DESCRIBED)
        numbers = self._numbers_of(np.unique([row["inference"] for row in described]))
        for row in described:
            spans[row["thread"], row["device_time"]].append(row | {"numbered": numbers.get(row["inference"])})
        for row in () if few else self.database.rows(_BUSY, start=window.start, step=step, columns=window.columns):
            edges[row["thread"], row["device_time"]].append(row)
        tracks = []
        for total in sorted(totals[:_MOST_TRACKS], key=lambda row: (row["thread"], row["device_time"])):
            key = total["thread"], total["device_time"]
            drawn = [self._span(row, window.origin) | {"lane": lane} for row, lane in _in_lanes(spans[key])]
            tracks.append(
                {
                    "thread": str(total["thread"]),
                    "device": bool(total["device_time"]),
                    "spans": drawn,
                    "not_drawn": total["count"] - len(drawn),
                    "busy": _percentages(edges[key], window.columns),
                }
            )
        return {
            "start_ns": window.start - window.origin,
            "end_ns": window.end - window.origin,
            "tracks": tracks,
            "more_tracks": len(totals) - len(tracks),
        }

    def _span(self, row: dict[str, Any], origin: int) -> dict[str, Any]:
        span = {
            "id": row["id"],
            **self.names.of(row["kind"], row["network"], row["layer"]),
            "kind": _KINDS[row["kind"]],
            "start_ns": row["start_ns"] - origin,
            "duration_ns": row["duration_ns"],
            "self_ns": row["self_ns"],
        }
        where = dict(zip(("network", "number"), row["numbered"], strict=True)) if row["numbered"] else {}
        return span | where | {name: row[name] for name in ("task", "failed") if row[name]}


def _in_lanes(spans: list[dict[str, Any]]) -> list[tuple[dict[str, Any], int]]:
    """Each span, in order of start, goes in the first lane below its parent's that is free."""
    ends: dict[int, int] = {}
    lanes: dict[int, int] = {}
    placed = []
    for span in spans:
        below = range(lanes.get(span["parent"], -1) + 1, _MOST_LANES)
        lane = next((n for n in below if ends.get(n, span["start_ns"]) <= span["start_ns"]), _MOST_LANES)
        lanes[span["id"]] = lane
        if lane < _MOST_LANES:
            ends[lane] = span["start_ns"] + span["duration_ns"]
            placed.append((span, lane))
    return placed


def _percentages(edges: list[dict[str, Any]], columns: int) -> list[int]:
    parts, changes = (Counter({row["place"]: row[name] for row in edges}) for name in ("part", "whole"))
    busy, level = [], 0.0
    for column in range(columns if edges else 0):
        share = level + parts[column]
        busy.append(min(100, max(round(100 * share), column in parts)))  # the least work still shows
        level += changes[column]
    return busy
