"""The stable views that `docs/sql.md` describes, over any number of snapshots.

The schema `stored` has the parts' own tables, each row with `r`, the position of its snapshot.
"""

import contextlib
import dataclasses
import glob
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import duckdb
import pyarrow as pa

from layerscope_server.errors import InputError
from layerscope_server.query.database import interruptible
from layerscope_server.report import model
from layerscope_server.report.overview import overview
from layerscope_server.store.folder import Store
from layerscope_server.store.snapshot import Snapshot, open_snapshot
from layerscope_server.text import printable
from layerscope_server.timeline.codes import SpanKind

_GROWING = ("spans", "samples")
_DEFINED = ("networks", "layers", "counters", "labels", "adoptions")
# An execution's layer may never have been described, and the report counts those from the spans themselves.
_LOSS = [field.name for field in dataclasses.fields(model.Loss) if field.name != "executions_without_layer"]
_RECORDINGS = pa.schema(
    {
        "r": pa.int32(),
        "id": pa.string(),
        "started": pa.timestamp("us"),
        **dict.fromkeys(("state", "process"), pa.string()),
        "pid": pa.int64(),
        **dict.fromkeys(("software", "host"), pa.string()),
        "tags": pa.map_(pa.string(), pa.string()),
        **dict.fromkeys(("clock_offset_ns", "inferences", "spans", "pruned_spans", *_LOSS), pa.int64()),
    }
)

_STORED = """
    CREATE VIEW stored.{name} AS SELECT * EXCLUDE (file) FROM (
        SELECT *, file_index AS file {position} FROM read_parquet([{paths}], hive_partitioning = false)
    ) JOIN stored.{files} USING (file)
"""

# Layers that are sent after their inference has ended, as ONNX Runtime's are, have not lessened its self time.
_LATE = f"""
    WITH inside AS (
        SELECT r, i.id, greatest(s.start_ns, i.start_ns) AS since,
               least(s.start_ns + s.duration_ns, i.start_ns + i.duration_ns) AS until
        FROM stored.spans s JOIN stored.spans i USING (r)
        WHERE i.id = s.parent AND s.kind = {SpanKind.EXECUTION} AND s.network = -1
          AND i.kind = {SpanKind.INFERENCE} AND i.children_ns = 0
    ), apart AS (
        SELECT r, id, until - greatest(since, max(until) OVER earlier) AS length FROM inside
        WINDOW earlier AS (PARTITION BY r, id ORDER BY since, until ROWS BETWEEN UNBOUNDED PRECEDING AND 1 PRECEDING)
    )
    SELECT r, id, sum(greatest(length, 0))::BIGINT AS late_ns FROM apart GROUP BY ALL
"""
_NUMBER = "row_number() OVER (PARTITION BY r, network ORDER BY start_ns, id) AS number"
_NUMBERS = f"SELECT r, id, network, {_NUMBER} FROM stored.spans WHERE kind = {SpanKind.INFERENCE}"

SPANS = f"""
    SELECT c.id AS recording,
           CASE s.kind {" ".join(f"WHEN {kind} THEN '{kind.name.lower()}'" for kind in SpanKind)} END AS kind,
           coalesce(l.name, CASE s.kind WHEN {SpanKind.INFERENCE} THEN 'inference' WHEN {SpanKind.LOAD} THEN 'load'
                                        ELSE '(unknown layer)' END) AS name,
           n.name AS network, i.number AS inference, s.start_ns, s.duration_ns,
           s.duration_ns - s.children_ns - coalesce(late_ns, 0) AS self_ns,
           l.backend, l.operator AS op, l.shapes, s.thread, t.text AS task,
           s.failed = 1 AS failed, s.device_time = 1 AS device_time,
           s.id, nullif(s.parent, -1) AS parent_id, nullif(s.inference, -1) AS inference_id,
           coalesce(l.network, nullif(s.network, -1), nullif(i.network, -1)) AS network_id,
           CASE WHEN l.network IS NOT NULL THEN l.id END AS layer_id
    FROM {{spans}} s JOIN stored.recordings c ON c.r = s.r
    LEFT JOIN stored.adoptions a ON a.r = s.r AND a.workload = s.layer
    LEFT JOIN stored.layers l ON l.r = s.r AND l.id = coalesce(a.layer, s.layer)
    LEFT JOIN stored.labels t ON t.r = s.r AND t.id = s.task
    LEFT JOIN stored.late ON late.r = s.r AND late.id = s.id
    LEFT JOIN stored.numbers i ON i.r = s.r AND i.id = s.inference
    LEFT JOIN stored.titles n ON n.r = s.r AND n.id = coalesce(l.network, nullif(s.network, -1), i.network)
"""
"""The view `spans`, for the rows of `stored.spans` that are in the table `{spans}`."""

_VIEWS = f"""
    CREATE VIEW stored.titles AS
    SELECT * REPLACE (coalesce(nullif(name, ''), 'network ' || position) AS name) FROM stored.networks;

    CREATE VIEW recordings AS SELECT * EXCLUDE (r) FROM stored.recordings;

    CREATE VIEW networks AS
    SELECT c.id AS recording, n.id, name, loaded_ns, unloaded_ns
    FROM stored.titles n JOIN stored.recordings c USING (r);

    CREATE VIEW layers AS
    SELECT c.id AS recording, l.id, l.name, n.name AS network, backend, operator AS op, shapes,
           n.id AS network_id, parent AS parent_id, inputs AS input_ids
    FROM stored.layers l JOIN stored.recordings c ON c.r = l.r JOIN stored.titles n ON n.r = l.r AND n.id = l.network;

    CREATE VIEW inferences AS
    SELECT c.id AS recording, n.name AS network, number, start_ns, duration_ns,
           duration_ns - children_ns - coalesce(late_ns, 0) AS self_ns, thread, t.text AS task,
           failed = 1 AS failed, i.id, nullif(i.network, -1) AS network_id
    FROM (SELECT *, {_NUMBER} FROM stored.spans WHERE kind = {SpanKind.INFERENCE}) i
    JOIN stored.recordings c ON c.r = i.r
    LEFT JOIN stored.late ON late.r = i.r AND late.id = i.id
    LEFT JOIN stored.titles n ON n.r = i.r AND n.id = i.network
    LEFT JOIN stored.labels t ON t.r = i.r AND t.id = i.task;

    CREATE VIEW spans AS {SPANS.format(spans="stored.spans")};

    CREATE VIEW counters AS
    SELECT c.id AS recording, coalesce(d.name, 'counter ' || counter) AS name, time_ns,
           value * CASE WHEN isfinite(multiplier) THEN multiplier ELSE 1 END AS value, unit,
           coalesce(d.kind, 'delta') AS kind, ['periodic', 'before_job', 'after_job'][s.kind + 1] AS sampled,
           CASE WHEN s.kind != 0 THEN job END AS job, category, device, core, counter AS id
    FROM stored.samples s JOIN stored.recordings c ON c.r = s.r
    LEFT JOIN stored.counters d ON d.r = s.r AND d.id = s.counter;
"""


@contextlib.contextmanager
def open_catalog(snapshots: Sequence[Snapshot], *, frugal: bool = False) -> Iterator[duckdb.DuckDBPyConnection]:
    """`frugal` is for reading it all in many queries: it bounds the memory, and numbers the inferences only once."""
    limits = {"memory_limit": "400MB", "threads": "2"} if frugal else {}
    with (
        tempfile.TemporaryDirectory(prefix="layerscope-") as scratch,
        duckdb.connect(config={"temp_directory": scratch, "autoinstall_known_extensions": False, **limits}) as database,
        interruptible(database),
    ):
        database.execute(
            "SET enable_progress_bar = false; SET GLOBAL parquet_metadata_cache = true; CREATE SCHEMA stored"
        )
        rows = [_recording(r, snapshot) for r, snapshot in enumerate(snapshots)]
        database.from_arrow(pa.Table.from_pylist(rows, _RECORDINGS)).create("stored.recordings")
        parts = [snapshot.parts for snapshot in snapshots] or [[_empty_part(Path(scratch))]]
        _add_tables(database, _GROWING, "parts", [(r, part) for r, its in enumerate(parts) for part in its])
        _add_tables(database, _DEFINED, "last_parts", [(r, its[-1]) for r, its in enumerate(parts)])
        for name, query in ("late", _LATE), ("numbers", _NUMBERS):
            database.execute(f"CREATE {'TABLE' if frugal else 'VIEW'} stored.{name} AS {query}")
        database.execute(_VIEWS)
        yield database


@contextlib.contextmanager
def open_store(store: Store, warn: Callable[[str], object]) -> Iterator[list[Snapshot]]:
    """Every recording, newest first. One that is damaged is left out, with a warning."""
    found, damaged = store.listing()
    with contextlib.ExitStack() as stack:
        snapshots = []
        for recording, _ in found:
            with contextlib.suppress(FileNotFoundError):  # removed just now
                try:
                    snapshots.append(stack.enter_context(open_snapshot(recording)))
                except InputError as error:
                    damaged.append(error)
        for problem in damaged:
            warn(f"A recording is left out: {problem}")
        yield snapshots


def batches(database: duckdb.DuckDBPyConnection, query: str, size: int) -> pa.RecordBatchReader:
    """The result of a SELECT, worked out as it is read."""
    relation = database.sql(query)
    assert relation is not None
    return relation.to_arrow_reader(size)


def _add_tables(
    database: duckdb.DuckDBPyConnection, names: Sequence[str], files: str, parts: list[tuple[int, Path]]
) -> None:
    owners = {"file": pa.array(range(len(parts)), pa.uint64()), "r": pa.array([r for r, _ in parts], pa.int32())}
    database.from_arrow(pa.table(owners)).create(f"stored.{files}")
    # A view takes no parameters, and DuckDB would read `*` or `[` in a path as a pattern.
    folders = [glob.escape(str(part.absolute())).replace("'", "''") for _, part in parts]
    for name in names:
        paths = ", ".join(f"'{folder}/{name}.parquet'" for folder in folders)
        position = ", file_row_number + 1 AS position" if name == "networks" else ""
        database.execute(_STORED.format(name=name, files=files, paths=paths, position=position))


def _empty_part(folder: Path) -> Path:
    """It gives the views their columns."""
    from layerscope_server.store.parts import write_part
    from layerscope_server.timeline.indexer import Indexer

    write_part(folder, Indexer(), ())
    return folder


def _recording(r: int, snapshot: Snapshot) -> dict[str, object]:
    manifest, report = snapshot.manifest, overview(snapshot)
    return {
        **dataclasses.asdict(report.recording),
        **{name: min(getattr(report.loss, name), (1 << 63) - 1) for name in _LOSS},  # a sender's counts are unsigned
        "r": r,
        "id": printable(snapshot.id),  # a path need not be UTF-8
        "started": manifest.started_unix_ns // 1000 if snapshot.stored else None,
        "host": manifest.host,
        "tags": list(manifest.tags.items()),
        "clock_offset_ns": clock_offset(snapshot),
        "inferences": snapshot.summary.inferences - snapshot.pruned.inferences,
        "pruned_spans": snapshot.pruned.spans,
    }


def clock_offset(snapshot: Snapshot) -> int | None:
    """What turns a time on the runtime's clock into Unix time, where that is known."""
    unix, own = snapshot.manifest.clock_unix_ns, snapshot.manifest.clock_monotonic_ns
    return None if unix is None or own is None or abs(unix - own) >> 63 else unix - own
