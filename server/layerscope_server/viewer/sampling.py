"""Which of a live runtime's counters are being sampled, and how often."""

from layerscope_server.collector.commanded import Commanded
from layerscope_server.query.database import Database
from layerscope_server.viewer.descriptions import Json

_LAST_TWO = """
    SELECT counter, max(time_ns) AS last_ns, max(time_ns) - max(time_ns, 2)[2] AS period_ns
    FROM samples WHERE kind = 0 GROUP BY counter ORDER BY counter
"""
_MISSED_SAMPLES = 3
_LATE_NS = 10**9  # spans and samples are not sent in step


def as_commanded(commanded: Commanded) -> Json:
    period_ms = max(1, round(commanded.period_us / 1000)) if commanded.period_us else None
    return {"ids": list(map(str, commanded.counters)), "period_ms": period_ms, "estimated": False}


def as_sampled(database: Database, end_ns: int) -> Json:
    """Where a relay chose: the counters whose next sample is not long overdue at `end_ns`."""
    current = [
        row
        for row in database.rows(_LAST_TWO)
        if row["period_ns"] is None or end_ns - row["last_ns"] <= _MISSED_SAMPLES * row["period_ns"] + _LATE_NS
    ]
    period_ns = max((row["period_ns"] or 0 for row in current), default=0)
    period_ms = max(1, round(float(f"{period_ns / 1e6:.2g}"))) if period_ns else None
    return {"ids": [str(row["counter"]) for row in current], "period_ms": period_ms, "estimated": True}
