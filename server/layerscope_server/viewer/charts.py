"""Latencies and counters over time, reduced to what a chart of some width can show.

Times here count from the recording's `origin`, so that they fit a JavaScript number.
"""

import itertools
import math
from typing import Any, NamedTuple

from layerscope_server.query.database import Database
from layerscope_server.timeline.codes import SpanKind

_BINS = 48
_LOGARITHMIC_FROM = 6  # beyond this ratio of slowest to fastest, a linear axis flattens all but the outliers
_STEPS_AN_OCTAVE = 64
_LAYER_BINS = 36

_NUMBERED = f"""
    CREATE TABLE numbered AS
    SELECT id, network, start_ns, duration_ns, failed,
           row_number() OVER (PARTITION BY network ORDER BY start_ns, id) AS number
    FROM spans WHERE kind = {SpanKind.INFERENCE} ORDER BY start_ns
"""
_EXTENT = """
    SELECT coalesce(min(since), 0) AS origin, coalesce(max(until), 0) AS until FROM (
        SELECT min(start_ns) AS since, max(start_ns + duration_ns) AS until FROM spans
        UNION ALL SELECT min(time_ns), max(time_ns) FROM samples WHERE kind = 0
    )
"""
_COLUMN = "least(floor(({time} - $start)::DOUBLE * $columns / ($end - $start)), $columns - 1)::INTEGER"
_CHOSEN = "FROM numbered WHERE network = $network AND number > $warmup AND start_ns BETWEEN $start AND $end"
_SPREAD = f"""
    SELECT count(*) AS count, min(duration_ns) AS min_ns, quantile_disc(duration_ns, [0.5, 0.95, 0.99]) AS percentiles,
           max(duration_ns) AS max_ns, sum(failed) AS failed {_CHOSEN}
"""
_POINTS = f"""
    SELECT max_by(start_ns, duration_ns) - $origin AS start_ns, max_by(number, duration_ns) AS number,
           count(*) AS count, min(duration_ns) AS min_ns, quantile_disc(duration_ns, 0.5) AS p50_ns,
           max(duration_ns) AS max_ns, sum(failed) AS failed
    {_CHOSEN} GROUP BY CASE WHEN $each THEN number ELSE {_COLUMN.format(time="start_ns")} END ORDER BY 1
"""
_HISTOGRAM = f"""
    SELECT floor((CASE WHEN $logarithmic THEN ln(greatest(duration_ns, 1)) ELSE duration_ns END - $low) / $step) AS bin,
           count(*) AS count
    {_CHOSEN} GROUP BY bin
"""
_SAMPLES = f"""
    SELECT counter, min(time_ns) - $origin AS time_ns, min(value) AS min, avg(value) AS mean, max(value) AS max
    FROM samples WHERE kind = 0 AND counter IN (SELECT unnest($ids::BIGINT[])) AND time_ns BETWEEN $start AND $end
    GROUP BY counter, {_COLUMN.format(time="time_ns")} ORDER BY counter, 2
"""
_DISTRIBUTIONS = f"""
    SELECT layer, histogram(floor(log2(greatest(duration_ns, 1)) * {_STEPS_AN_OCTAVE})::INTEGER) AS steps
    FROM spans WHERE kind = {SpanKind.EXECUTION} {{warm}} GROUP BY layer, device_time ORDER BY device_time DESC
"""
_WARM = f"""
    AND inference NOT IN (
        SELECT unnest(min_by(id, start_ns, $warmup)) FROM spans WHERE kind = {SpanKind.INFERENCE} GROUP BY network
    )
"""


class Extent(NamedTuple):
    """From the first start or sample to the last end."""

    origin: int
    length: int


class Window(NamedTuple):
    """A stretch of the runtime's clock, and the number of columns that show it."""

    origin: int
    start: int
    end: int
    columns: int


def number_inferences(database: Database) -> Extent:
    """Makes the table `numbered`, which the other queries need."""
    database.rows(_NUMBERED)
    return extent(database)


def extent(database: Database) -> Extent:
    [row] = database.rows(_EXTENT)
    return Extent(row["origin"], max(1, row["until"] - row["origin"]))


def latency(database: Database, window: Window, network: int, warmup: int) -> dict[str, Any]:
    """The inferences that start in the window: each one if they are few, else each column's slowest and spread."""
    chosen = {"network": network, "warmup": warmup, "start": window.start, "end": window.end}
    [spread] = database.rows(_SPREAD, **chosen)
    spread |= zip(("p50_ns", "p95_ns", "p99_ns"), spread.pop("percentiles") or (0, 0, 0), strict=True)
    spread = {name: value or 0 for name, value in spread.items()}
    each = spread["count"] <= window.columns
    points = database.rows(_POINTS, **chosen | window._asdict(), each=each)
    low, high = spread["min_ns"], max(spread["max_ns"], spread["min_ns"] + 1)
    logarithmic = high > _LOGARITHMIC_FROM * low > 0
    first, last = map(math.log if logarithmic else float, (low, high))
    counts = [0] * _BINS
    for row in database.rows(_HISTOGRAM, **chosen, logarithmic=logarithmic, low=first, step=(last - first) / _BINS):
        counts[max(0, min(int(row["bin"]), _BINS - 1))] += row["count"]
    histogram = {"low_ns": low, "high_ns": high, "logarithmic": logarithmic, "counts": counts}
    return spread | {"points": points, "histogram": histogram}


def counter_series(database: Database, window: Window, ids: list[int]) -> list[dict[str, Any]]:
    """Periodic samples, as sent. A point is a column's first time, then its least, mean and greatest value."""
    rows = database.rows(_SAMPLES, **window._asdict(), ids=ids)
    return [
        {"id": counter, "points": [[row["time_ns"], row["min"], round(row["mean"], 3), row["max"]] for row in points]}
        for counter, points in itertools.groupby(rows, lambda row: row["counter"])
    ]


def distributions(database: Database, warmup: int) -> dict[int, dict[str, Any]]:
    """Each layer's histogram of durations, over its own range: on the host, or else on the device."""
    query = _DISTRIBUTIONS.format(warm=_WARM if warmup else "")
    found = {}
    for row in database.rows(query, **({"warmup": warmup} if warmup else {})):
        first, last = min(row["steps"]), max(row["steps"])
        width = (last - first) // _LAYER_BINS + 1
        counts = [0] * ((last - first) // width + 1)
        for step, count in row["steps"].items():
            counts[(step - first) // width] += count
        low, high = (round(2 ** (step / _STEPS_AN_OCTAVE)) for step in (first, first + width * len(counts)))
        found[row["layer"]] = {"low_ns": low, "high_ns": high, "logarithmic": True, "counts": counts}
    return found
