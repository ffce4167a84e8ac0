"""A snapshot's parts as DuckDB views."""

import contextlib
import glob
import tempfile
from collections.abc import Iterator
from typing import Any

import duckdb

from layerscope_server.errors import InputError
from layerscope_server.store.snapshot import Snapshot

_GROWING = ("spans", "samples")
_DEFINED = ("networks", "layers", "counters", "labels", "adoptions")

_SPANS = "CREATE VIEW spans AS SELECT *, duration_ns - children_ns AS self_ns FROM stored_spans"
# For a workload that ran before it was described, a span holds the workload in place of its layer.
_ADOPTED_SPANS = """
    CREATE VIEW spans AS
    SELECT s.* REPLACE (coalesce(a.layer, s.layer) AS layer), duration_ns - children_ns AS self_ns
    FROM stored_spans s LEFT JOIN adoptions a ON a.workload = s.layer
"""


class Database:
    def __init__(self, connection: duckdb.DuckDBPyConnection) -> None:
        self._connection = connection

    def rows(self, sql: str, **values: object) -> list[dict[str, Any]]:
        cursor = self._connection.execute(sql, values or None)
        names = [column[0] for column in cursor.description]
        return [dict(zip(names, row, strict=True)) for row in cursor.fetchall()]

    def columns(self, sql: str, **values: object) -> dict[str, Any]:
        """The result as NumPy arrays, by name."""
        return dict(self._connection.execute(sql, values or None).fetchnumpy())

    def attach(self, name: str, **columns: Any) -> None:
        """Let queries read NumPy arrays as the table `name`."""
        self._connection.register(name, columns)


@contextlib.contextmanager
def interruptible(database: duckdb.DuckDBPyConnection) -> Iterator[None]:
    """DuckDB turns Ctrl-C into a `RuntimeError`, and goes on with the query."""
    try:
        yield
    except BaseException as error:
        with contextlib.suppress(duckdb.ConnectionException):  # it is closed already
            database.interrupt()
        if isinstance(error, RuntimeError) and str(error) == "Query interrupted":
            raise KeyboardInterrupt from None
        raise


@contextlib.contextmanager
def open_database(snapshot: Snapshot) -> Iterator[Database]:
    with (
        tempfile.TemporaryDirectory(prefix="layerscope-") as spill,
        duckdb.connect(config={"temp_directory": spill, "autoinstall_known_extensions": False}) as connection,
        interruptible(connection),
    ):
        try:
            connection.execute("SET enable_progress_bar = false; SET parquet_metadata_cache = true")
            for name in (*_GROWING, *_DEFINED):
                parts = snapshot.parts if name in _GROWING else snapshot.parts[-1:]
                # DuckDB would read `*` or `[` in a path as a pattern, and `key=value` as a column.
                files = [glob.escape(str((part / f"{name}.parquet").absolute())) for part in parts]
                table = connection.read_parquet(files, hive_partitioning=False)
                table.create_view("stored_spans" if name == "spans" else name)
            database = Database(connection)
            database.rows(_ADOPTED_SPANS if database.rows("FROM adoptions LIMIT 1") else _SPANS)
            yield database
        except (duckdb.IOException, duckdb.InvalidInputException) as error:
            cause = str(error).splitlines()[0]
            raise InputError(f"cannot read the index of {snapshot.id}: {cause}; delete it to have it rebuilt") from None
