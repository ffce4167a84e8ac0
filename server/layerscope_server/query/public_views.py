"""The stable views that `docs/sql.md` describes: the shared ones, with names in place of ids."""

import contextlib
import dataclasses
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import duckdb
import pyarrow as pa

from layerscope_protocol.attributes import Usage
from layerscope_server.query.attribute_views import define_attributes
from layerscope_server.query.averages import averages_in
from layerscope_server.query.caveats import Loss
from layerscope_server.query.database import Database, open_database
from layerscope_server.query.definitions import Definitions
from layerscope_server.query.recording import define_all
from layerscope_server.query.views import EXECUTION, INFERENCE, LOAD
from layerscope_server.store.manifest import Manifest
from layerscope_server.store.recording import Part
from layerscope_server.store.snapshot import LocalIndex, Snapshot
from layerscope_server.text import printable
from layerscope_server.timeline.codes import SpanKind

# An execution's layer may never have been described, and the report counts those from the spans themselves.
_LOSS = [field.name for field in dataclasses.fields(Loss) if field.name != "executions_without_layer"]
_RECORDINGS = pa.schema(
    {
        "r": pa.int64(),
        "id": pa.string(),
        "started": pa.timestamp("us"),
        **dict.fromkeys(("state", "process"), pa.string()),
        "pid": pa.int64(),
        **dict.fromkeys(("software", "host"), pa.string()),
        "tags": pa.map_(pa.string(), pa.string()),
        **dict.fromkeys(("clock_offset_ns", "inferences", "spans", "pruned_spans", *_LOSS), pa.int64()),
    }
)
_TITLES = pa.schema({"r": pa.int64(), "id": pa.int64(), "name": pa.string()})
_MEANS = pa.schema(
    {
        **dict.fromkeys(("r", "id", "inferences", "mean_ns", "self_ns", "p50_ns"), pa.int64()),
        "calls": pa.float64(),
        "device": pa.bool_(),
    }
)


_NO_ATTRIBUTES = "MAP {}::MAP(VARCHAR, VARCHAR)"
# A layer's execution may have attributes too, though nothing inherits them.
_MAPS = """
    SELECT r, id, map_from_entries(list_sort(list((key, value)))) AS attributes,
           list_sort(list([key, kind, value])) AS typed
    FROM (FROM attributes UNION ALL BY NAME FROM own_attributes ANTI JOIN frames USING (r, id)) GROUP BY r, id
"""
_ATTRIBUTE_JOINS = """
    LEFT JOIN stored.attribute_maps own ON own.r = s.r AND own.id = s.id
    LEFT JOIN stored.attribute_maps outer_map ON outer_map.r = s.r AND outer_map.id = s.inference
    LEFT JOIN stored.other_shapes o ON o.r = s.r AND o.id = s.inference
"""


def labelled(spans: str, with_attributes: bool = False) -> str:
    """The public view `spans`, for the rows of the shared one that are in the table `spans`."""
    shapes, attributes = "l.shapes", _NO_ATTRIBUTES
    if with_attributes:
        shapes = "CASE WHEN o.id IS NULL THEN l.shapes END"
        attributes = f"""
            CASE WHEN own.id IS NULL THEN coalesce(outer_map.attributes, {_NO_ATTRIBUTES})
                 WHEN s.kind = {EXECUTION} AND outer_map.id IS NOT NULL
                 THEN map_concat(outer_map.attributes, own.attributes) ELSE own.attributes END
        """
    return f"""
        SELECT c.id AS recording,
               CASE s.kind {" ".join(f"WHEN {kind} THEN '{kind.name.lower()}'" for kind in SpanKind)} END AS kind,
               coalesce(l.name, CASE s.kind WHEN {INFERENCE} THEN 'inference' WHEN {LOAD} THEN 'load'
                                            ELSE '(unknown layer)' END) AS name,
               n.name AS network, i.number AS inference, s.start_ns, s.duration_ns, s.self_ns,
               l.backend, l.operator AS op, {shapes} AS shapes, s.thread, t.text AS task,
               s.failed = 1 AS failed, s.device_time = 1 AS device_time,
               s.id, nullif(s.parent, -1) AS parent_id, nullif(s.inference, -1) AS inference_id,
               coalesce(l.network, nullif(s.network, -1), nullif(i.network, -1)) AS network_id,
               CASE WHEN l.network IS NOT NULL THEN l.id END AS layer_id, {attributes} AS attributes
        FROM {spans} s JOIN stored.recordings c ON c.r = s.r
        LEFT JOIN stored.layers l ON l.r = s.r AND l.id = s.layer
        LEFT JOIN stored.labels t ON t.r = s.r AND t.id = s.task
        LEFT JOIN stored.numbers i ON i.r = s.r AND i.id = s.inference
        LEFT JOIN stored.titles n ON n.r = s.r AND n.id = coalesce(l.network, nullif(s.network, -1), i.network)
        {_ATTRIBUTE_JOINS * with_attributes}
    """


def labelled_samples(samples: str) -> str:
    """The public view `counters`, likewise."""
    return f"""
        SELECT c.id AS recording, coalesce(d.name, 'counter ' || counter) AS name, time_ns,
               value * CASE WHEN isfinite(multiplier) THEN multiplier ELSE 1 END AS value, unit,
               coalesce(d.kind, 'delta') AS kind, ['periodic', 'before_job', 'after_job'][s.kind + 1] AS sampled,
               CASE WHEN s.kind != 0 THEN job END AS job, category, device, core, counter AS id
        FROM {samples} s JOIN stored.recordings c ON c.r = s.r
        LEFT JOIN stored.counters d ON d.r = s.r AND d.id = s.counter
    """


_VIEWS = f"""
    CREATE VIEW main.recordings AS SELECT * EXCLUDE (r) FROM stored.recordings;

    CREATE VIEW main.networks AS
    SELECT c.id AS recording, n.id, t.name, loaded_ns, unloaded_ns
    FROM stored.networks n JOIN stored.titles t ON t.r = n.r AND t.id = n.id JOIN stored.recordings c ON c.r = n.r;

    CREATE VIEW main.layers AS
    SELECT c.id AS recording, l.id, l.name, n.name AS network, backend, operator AS op, shapes,
           n.id AS network_id, parent AS parent_id, inputs AS input_ids
    FROM stored.layers l JOIN stored.recordings c ON c.r = l.r JOIN stored.titles n ON n.r = l.r AND n.id = l.network;

    CREATE VIEW main.inferences AS
    SELECT c.id AS recording, n.name AS network, number, start_ns, duration_ns, self_ns, thread, t.text AS task,
           failed = 1 AS failed, i.id, nullif(i.network, -1) AS network_id,
           coalesce(m.attributes, {_NO_ATTRIBUTES}) AS attributes, {", ".join(Usage)}
    FROM stored.inferences i JOIN stored.recordings c ON c.r = i.r
    LEFT JOIN stored.titles n ON n.r = i.r AND n.id = i.network
    LEFT JOIN stored.labels t ON t.r = i.r AND t.id = i.task
    LEFT JOIN stored.attribute_maps m ON m.r = i.r AND m.id = i.id
    LEFT JOIN stored.usage u ON u.r = i.r AND u.id = i.id;

    CREATE VIEW main.averages AS
    SELECT c.id AS recording, l.name, n.name AS network, backend, operator AS op, m.inferences, calls, mean_ns, self_ns,
           p50_ns, m.device AS device_time, n.id AS network_id, l.id AS layer_id
    FROM stored.means m JOIN stored.layers l ON l.r = m.r AND l.id = m.id JOIN stored.recordings c ON c.r = m.r
    JOIN stored.titles n ON n.r = m.r AND n.id = l.network;

    CREATE VIEW main.counters AS {labelled_samples("stored.samples")};
"""


@contextlib.contextmanager
def open_public_views(snapshots: Sequence[Snapshot]) -> Iterator[duckdb.DuckDBPyConnection]:
    """For a user's own queries."""
    with open_database() as database, tempfile.TemporaryDirectory(prefix="layerscope-") as scratch:
        definitions = define_all(database, snapshots or [_empty_snapshot(Path(scratch))], lazily=True)
        define_public_views(database, snapshots, definitions, for_many_queries=False)
        database.execute("SET schema = 'main'")
        yield database.connection


def define_public_views(
    database: Database, snapshots: Sequence[Snapshot], definitions: Sequence[Definitions], *, for_many_queries: bool
) -> None:
    """Needs all that `define_all` makes."""
    recordings = [_recording(r, snapshot) for r, snapshot in enumerate(snapshots)]
    titles = [
        {"r": r, "id": id_, "name": name}
        for r, each in enumerate(definitions)
        for id_, name in each.network_names().items()
    ]
    means = [
        {"r": r, "id": layer.id, "inferences": network.over.inferences, "self_ns": self_ns, **times._asdict()}
        for r, each in enumerate(definitions)
        for network in averages_in(each).values()
        for layer, times, self_ns in network.layers
    ]
    tables = ("recordings", recordings, _RECORDINGS), ("titles", titles, _TITLES), ("means", means, _MEANS)
    for name, rows, schema in tables:
        database.connection.from_arrow(pa.Table.from_pylist(rows, schema)).create(f"stored.{name}")
    files = database.definition_files("networks", [each.index for each in snapshots])
    if files:
        database.read_files("networks", files, range(len(files)), by_name=True)
    else:
        database.define("networks", "SELECT r, id, 0::BIGINT AS loaded_ns, 0::BIGINT AS unloaded_ns FROM titles")
    make = database.keep if for_many_queries else database.define
    make("numbers", "SELECT r, id, network, number FROM inferences")
    define_attributes(database, snapshots)
    with_attributes = any(each.has_attributes for each in snapshots)
    make("attribute_maps", f"FROM ({_MAPS}) WHERE {with_attributes}")
    make("other_shapes", f"FROM reshaped WHERE {with_attributes}")
    database.execute(f"{_VIEWS} CREATE VIEW main.spans AS {labelled('stored.spans', with_attributes)}")


def _empty_snapshot(folder: Path) -> Snapshot:
    """It gives the views their columns."""
    from layerscope_server.store.parts import write_part
    from layerscope_server.timeline.indexer import Indexer

    write_part(folder, indexer := Indexer(), ())
    manifest = Manifest(peer="", process="", pid=0, software="")
    return Snapshot("", LocalIndex([Part(folder, 0, 0)]), indexer.summary, manifest, stored=False)


def _recording(r: int, snapshot: Snapshot) -> dict[str, object]:
    manifest, loss = snapshot.manifest, Loss.of([snapshot])
    return {
        "r": r,
        "id": printable(snapshot.id),  # a path need not be UTF-8
        "started": manifest.started_unix_ns // 1000 if snapshot.stored else None,
        "state": snapshot.state,
        **{name: getattr(manifest, name) for name in ("process", "pid", "software", "host")},
        "tags": list(manifest.tags.items()),
        "clock_offset_ns": snapshot.clock_offset_ns,
        "inferences": snapshot.inferences,
        "spans": snapshot.spans,
        "pruned_spans": snapshot.pruned.spans,
        **{name: min(getattr(loss, name), (1 << 63) - 1) for name in _LOSS},  # a sender's counts are unsigned
    }
