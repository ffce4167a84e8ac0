"""The views of attributes. They are DuckDB's alone: another engine is told which inferences they choose.

| View | Holds |
|---|---|
| `frames` | The spans that inherit attributes: inferences, named spans and loads |
| `outers` | The frame that each is directly inside. It may not have ended yet, and is then in no other view |
| `own_attributes` | Each span's last value for each key |
| `heirs` | The frames whose attributes are wanted, which at first is all of them |
| `attributes` | An heir's own, and for each other key, the value of the nearest frame around it |
| `usage` | What the client measured of each inference's thread |
| `reshaped` | The inferences whose inputs differ from those that their layers' `shapes` were taken with |
"""

from collections.abc import Sequence

from layerscope_protocol.attributes import Key, Kind, Usage
from layerscope_server.errors import UnreadableError
from layerscope_server.query.database import Database
from layerscope_server.query.views import EXECUTION, INFERENCE, LOAD
from layerscope_server.sources.retrying import ask_again
from layerscope_server.store.snapshot import Snapshot

DEEPEST = 64  # it also ends a circle of parents, which only a damaged stream has

_NONE_STORED = """
    SELECT 0::BIGINT AS r, 0::BIGINT AS serial, 0::BIGINT AS span, '' AS kind, '' AS key, '' AS value WHERE false
"""
_SENT_AS = {key: f"'{key}'" for key in Usage} | {Usage.PEAK: f"'{Usage.PEAK}', '{Usage.RESIDENT}'"}
_USAGE = ", ".join(f"max(TRY_CAST(value AS BIGINT)) FILTER (key IN ({_SENT_AS[key]})) AS {key}" for key in Usage)
_VIEWS = {
    "frames": f"FROM stored_spans WHERE kind != {EXECUTION} AND (kind != {LOAD} OR layer = -1)",
    # What runs inside a layer is inside that layer's inference.
    "outers": """
        WITH inner_frames AS MATERIALIZED (SELECT r, id, parent FROM frames WHERE parent != -1),
        strays AS (SELECT r, parent AS id FROM inner_frames EXCEPT SELECT r, id FROM frames),
        executions AS (SELECT r, id, inference FROM stored_spans SEMI JOIN strays USING (r, id) WHERE inference != -1)
        SELECT i.r, i.id, coalesce(e.inference, i.parent) AS outer_id
        FROM inner_frames i LEFT JOIN executions e ON e.r = i.r AND e.id = i.parent
    """,
    "heirs": "FROM frames",
    "own_attributes": f"""
        SELECT r, span AS id, key, arg_max(kind, serial) AS kind, arg_max(value, serial) AS value
        FROM stored_attributes WHERE kind != '{Kind.USAGE}' GROUP BY r, span, key
    """,
    "attributes": f"""
        WITH RECURSIVE links AS MATERIALIZED (FROM outers), around AS (
            SELECT r, id, id AS holder, 0 AS depth FROM heirs
            UNION ALL
            SELECT a.r, a.id, l.outer_id, depth + 1 FROM around a JOIN links l ON l.r = a.r AND l.id = a.holder
            WHERE depth < {DEEPEST}
        )
        SELECT a.r, a.id, key, arg_min(kind, depth) AS kind, arg_min(value, depth) AS value
        FROM around a JOIN own_attributes o ON o.r = a.r AND o.id = a.holder GROUP BY a.r, a.id, key
    """,
    "usage": f"SELECT r, span AS id, {_USAGE} FROM stored_attributes WHERE kind = '{Kind.USAGE}' GROUP BY r, span",
    # A module that is called on its own, as an encoder is, has a first call of its own.
    "reshaped": f"""
        WITH given AS (
            SELECT r, id, any_value(value) FILTER (key = '{Key.MODULE}') AS module,
                   string_agg(value, ' ' ORDER BY key) FILTER (key != '{Key.MODULE}') AS inputs
            FROM own_attributes WHERE key IN ('{Key.SHAPE}', '{Key.CONTEXT}', '{Key.MODULE}') GROUP BY r, id
        )
        SELECT r, id FROM frames JOIN given USING (r, id) WHERE kind = {INFERENCE} AND inputs IS NOT NULL
        QUALIFY r IN (FROM without_start)
             OR inputs != first_value(inputs) OVER (PARTITION BY r, network, module ORDER BY start_ns, id)
    """,
}


def define_attributes(database: Database, snapshots: Sequence[Snapshot]) -> None:
    """Needs `stored_spans`, whose `r` is a position in `snapshots`."""
    expected = {r: each.summary.attribute_rows - each.pruned.attribute_rows for r, each in enumerate(snapshots)}
    wanted = [(r, part) for r, rows in expected.items() if rows for part in range(len(snapshots[r].index.parts))]
    paths = database.attribute_files([(snapshots[r].index, part) for r, part in wanted])
    if found := [(path, r) for path, (r, _) in zip(paths, wanted, strict=True) if path]:
        database.read_files("stored_attributes", [path for path, _ in found], [r for _, r in found])
    else:
        database.define("stored_attributes", _NONE_STORED)
    counts = dict(database.tuples("SELECT r, count(*) FROM stored_attributes GROUP BY r")) if found else {}
    for r, rows in expected.items():
        if counts.get(r, 0) != rows and not snapshots[r].missing_spans:
            cause = f"cannot read {snapshots[r].id}: it has {counts.get(r, 0):,} of {rows:,} attributes"
            raise ask_again() if snapshots[r].index.mend() else UnreadableError(cause)
    database.give("without_start", ["r"], [[r] for r, each in enumerate(snapshots) if not each.has_its_start])
    for name, query in _VIEWS.items():
        database.define(name, query)
