"""Latencies and counters over time, and layers' histograms, reduced to what a chart of some width can show.

Times here count from the recording's `origin`, so that they fit a JavaScript number.
"""

import itertools
import math
from typing import Any, NamedTuple

import numpy as np

from layerscope_server.query.database import Database
from layerscope_server.query.durations import PERCENTS, Array, Durations, edges_of, rank_of
from layerscope_server.query.inferences import groups, percentile
from layerscope_server.viewer.numbering import Charted

_BINS = 48
_LOGARITHMIC_FROM = 6  # beyond this ratio of slowest to fastest, a linear axis flattens all but the outliers
_STEPS_AN_OCTAVE = 64
_LAYER_BINS = 36

_SAMPLES = """
    SELECT counter, min(time_ns) - $origin AS time_ns, min(value) AS min, avg(value) AS mean, max(value) AS max
    FROM samples WHERE kind = 0 AND counter IN (SELECT unnest($ids::BIGINT[])) AND time_ns BETWEEN $start AND $end
    GROUP BY counter, least(floor((time_ns - $start)::DOUBLE * $columns / ($end - $start)), $columns - 1)::INTEGER
    ORDER BY counter, 2
"""


class Window(NamedTuple):
    """A stretch of the runtime's clock, and the number of columns that show it."""

    origin: int
    start: int
    end: int
    columns: int


def latency(inferences: Charted, window: Window) -> dict[str, Any]:
    """The inferences that start in the window: each one if they are few, else each column's slowest and spread."""
    start, end = window.start - window.origin, window.end - window.origin
    if not (inside := (inferences.starts >= start) & (inferences.starts <= end)).all():
        inferences = inferences.take(inside)
    ordered, count = np.sort(inferences.durations), len(inferences.numbers)
    figures = {"min_ns": 0, **{f"p{percent}_ns": percent for percent in PERCENTS}, "max_ns": 100}
    spread = {name: int(ordered[rank_of(percent, count) - 1]) if count else 0 for name, percent in figures.items()}
    if count <= window.columns:
        columns = np.arange(count)
    else:
        columns = np.minimum((inferences.starts - start) * (window.columns / (end - start)), window.columns - 1)
    points = [_point(inferences.take(rows)) for _, rows in groups(columns.astype(np.int64))]
    return spread | {
        "count": count,
        "failed": int(inferences.failed.sum()),
        "points": sorted(points, key=lambda point: point["start_ns"]),
        "histogram": _histogram(ordered, spread["min_ns"], spread["max_ns"]),
    }


def _point(column: Charted) -> dict[str, int]:
    slowest = column.durations.argmax()
    return {
        "start_ns": int(column.starts[slowest]),
        "number": int(column.numbers[slowest]),
        "count": len(column.numbers),
        "min_ns": int(column.durations.min()),
        "p50_ns": percentile(column.durations, 50),
        "max_ns": int(column.durations[slowest]),
        "failed": int(column.failed.sum()),
    }


def _histogram(ordered: Array, low: int, high: int) -> dict[str, Any]:
    if low == high:  # One time alone would give the chart an axis of a nanosecond.
        low, high = low - low // 20, high + high // 20 + 1
    logarithmic = high > _LOGARITHMIC_FROM * low > 0
    edges = (np.geomspace if logarithmic else np.linspace)(low, high, _BINS + 1)[1:-1]
    counts = np.diff(ordered.searchsorted(np.ceil(edges).astype(np.int64)), prepend=0, append=len(ordered))
    return {"low_ns": low, "high_ns": high, "logarithmic": logarithmic, "counts": counts.tolist()}


def counter_series(database: Database, window: Window, ids: list[int]) -> list[dict[str, Any]]:
    """Periodic samples, as sent. A point is a column's first time, then its least, mean and greatest value."""
    rows = database.rows(_SAMPLES, **window._asdict(), ids=ids)
    return [
        {"id": counter, "points": [[row["time_ns"], row["min"], round(row["mean"], 3), row["max"]] for row in points]}
        for counter, points in itertools.groupby(rows, lambda row: row["counter"])
    ]


def distribution(durations: Durations) -> dict[str, Any]:
    """Over their own range. A bucket that lies across two bins is shared between them, or the bars would be jagged."""
    buckets, counts = durations.histogram()
    shortest, longest = np.array([edges_of(bucket) for bucket in buckets.tolist()], float).T
    first, last = (int(math.log2(max(ns, 1)) * _STEPS_AN_OCTAVE) for ns in (shortest[0], longest[-1]))
    width = (last - first) // _LAYER_BINS + 1
    edges = 2 ** (np.arange(first, last + width + 1, width) / _STEPS_AN_OCTAVE)
    so_far = counts.cumsum()
    corners, heights = np.column_stack([shortest, longest + 1]), np.column_stack([so_far - counts, so_far])
    below = np.interp(edges[1:-1], corners.ravel(), heights.ravel()).round().astype(np.int64)
    return {
        "low_ns": round(edges[0]),
        "high_ns": round(edges[-1]),
        "logarithmic": True,
        "counts": np.diff(below, prepend=0, append=durations.count).tolist(),
    }
