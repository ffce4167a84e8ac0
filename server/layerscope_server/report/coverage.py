"""Which inferences have layer times, and how much of those is in no layer."""

from layerscope_server.query.database import Database
from layerscope_server.report.model import Network
from layerscope_server.timeline.codes import SpanKind

_CHILDLESS = "CREATE TABLE childless AS FROM inferences WHERE self_ns = duration_ns AND network IS NOT NULL"
# Layers that are sent after their inference has ended, as ONNX Runtime's are, have not lessened its self time.
_LATE = f"""
    WITH late AS (
        SELECT parent AS id, greatest(s.start_ns, c.start_ns) AS since,
               least(s.start_ns + s.duration_ns, c.start_ns + c.duration_ns) AS until
        FROM spans s JOIN childless c ON c.id = s.parent WHERE kind = {SpanKind.EXECUTION}
    ), apart AS (
        SELECT id, until - greatest(since, max(until) OVER earlier) AS length FROM late
        WINDOW earlier AS (PARTITION BY id ORDER BY since, until ROWS BETWEEN UNBOUNDED PRECEDING AND 1 PRECEDING)
    ), covered AS (
        SELECT id, sum(greatest(length, 0)) AS late_ns FROM apart GROUP BY id
    )
    SELECT network, coalesce(sum(late_ns), 0) AS late_ns, count(*) FILTER (late_ns IS NULL) AS bare,
           coalesce(sum(duration_ns) FILTER (late_ns IS NULL), 0) AS bare_ns
    FROM childless LEFT JOIN covered USING (id) GROUP BY network
"""


def add_coverage(database: Database, networks: dict[int, Network]) -> None:
    """Needs the table `inferences`."""
    for network in networks.values():
        network.inferences.with_layers = network.inferences.count
    database.rows(_CHILDLESS)
    for row in database.rows(_LATE) if database.rows("FROM childless LIMIT 1") else ():
        inferences, other = networks[row["network"]].inferences, networks[row["network"]].other
        inferences.with_layers -= row["bare"]
        other.without_layers_ns = row["bare_ns"] if inferences.with_layers else 0
        other.unattributed_ns -= row["late_ns"] + other.without_layers_ns
