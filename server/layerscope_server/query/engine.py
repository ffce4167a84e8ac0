"""What a query needs of an engine, and DuckDB as one."""

import contextlib
import glob
import os
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import duckdb
import pyarrow as pa

from layerscope_server.archive.storage import Storage, in_parallel
from layerscope_server.errors import InputError
from layerscope_server.query.database import interruptible
from layerscope_server.store.captures import Progress, no_progress

COLUMNS = {
    **dict.fromkeys(("kind", "failed", "device_time"), "UInt8"),
    **dict.fromkeys(("id", "network", "layer", "inference", "parent"), "Int64"),
    **dict.fromkeys(("start_ns", "duration_ns", "children_ns"), "Int64"),
}
_MEGABYTES_A_CORE, _LEAST_MEGABYTES = 256, 1200  # past that, DuckDB spills to disk

Rows = list[tuple[Any, ...]]


class Table(NamedTuple):
    """A small one of integers, which goes to the engine with a query."""

    columns: str
    """Their names, with spaces between."""
    rows: Sequence[Sequence[int]]

    def by_column(self) -> dict[str, list[int]]:
        return {name: [row[at] for row in self.rows] for at, name in enumerate(self.columns.split())}


class Engine(Protocol):
    def rows(self, query: str, keys: Sequence[str], places: Table, tables: Mapping[str, Table]) -> Rows:
        """`query` goes on from a WITH clause that has `tables` and `spans`.

        That has the `COLUMNS` of the archive's objects at `keys`, and those of each one's row in `places`.
        `wide(x)` is an integer whose sum cannot overflow, and `medianExactLow` is ClickHouse's.
        """


@contextlib.contextmanager
def open_engine(
    storage: Storage, url: str | None, cluster: str | None = None, progress: Progress = no_progress
) -> Iterator[Engine]:
    if url:
        from layerscope_server.query.clickhouse_engine import open_clickhouse

        with open_clickhouse(storage, url, cluster) as engine:
            yield engine
        return
    settings: dict[str, Any] = {
        "autoinstall_known_extensions": False,
        "autoload_known_extensions": False,
        "memory_limit": f"{max(_LEAST_MEGABYTES, _MEGABYTES_A_CORE * (os.cpu_count() or 1))}MB",
    }
    with (
        tempfile.TemporaryDirectory(prefix="layerscope-") as scratch,
        duckdb.connect(config=settings | {"temp_directory": f"{scratch}/spill"}) as connection,
        interruptible(connection),
    ):
        yield DuckDB(connection, storage, Path(scratch), progress)


class DuckDB:
    """Reading S3 would take an extension, and every pass would fetch again. So each object is fetched once, to disk."""

    def __init__(self, connection: duckdb.DuckDBPyConnection, storage: Storage, scratch: Path, progress: Progress):
        self._connection, self._storage, self._scratch, self._progress = connection, storage, scratch, progress
        self._paths: dict[str, Path] = {}
        connection.execute(
            # Each query has the spans on the left, and what is small on the right. The estimates can get that wrong.
            "SET disabled_optimizers = 'join_order,build_side_probe_side';"
            "SET enable_progress_bar = false; SET parquet_metadata_cache = true;"
            "SET enable_external_file_cache = false; CREATE MACRO wide(x) AS x;"
            "CREATE MACRO medianExactLow(x) AS quantile_disc(x, 0.5)"
        )

    def rows(self, query: str, keys: Sequence[str], places: Table, tables: Mapping[str, Table]) -> Rows:
        self._fetch([key for key in keys if key not in self._paths])
        for name, table in tables.items():
            columns = {column: pa.array(cells, pa.int64()) for column, cells in table.by_column().items()}
            self._connection.register(name, pa.table(columns))
        # A look-up by file is made once for each batch of rows, where a join would be for each row.
        own = (f"('{cells}'::BIGINT[])[file_index::BIGINT + 1] AS {name}" for name, cells in places.by_column().items())
        spans = f"SELECT {', '.join(own)}, * FROM read_parquet($files, hive_partitioning = false)"
        files = [glob.escape(str(self._paths[key])) for key in keys]
        try:
            sql = f"WITH spans AS NOT MATERIALIZED ({spans}), {query.replace(' AS (', ' AS NOT MATERIALIZED (')}"
            return self._connection.execute(sql, {"files": files}).fetchall()
        except duckdb.InterruptException:
            raise KeyboardInterrupt from None
        except (duckdb.ParserException, duckdb.BinderException):
            raise
        except duckdb.Error as error:
            cause = str(error).splitlines()[0]
            for key in keys:
                cause = cause.replace(str(self._paths[key]), key)
            raise InputError(f"cannot read {self._storage.location}: {cause}") from None

    def _fetch(self, keys: list[str]) -> None:
        for key in keys:
            self._paths[key] = self._scratch / f"{len(self._paths)}.parquet"
        for done, _ in enumerate(in_parallel(lambda key: self._storage.fetch(key, self._paths[key]), keys), 1):
            self._progress(done, len(keys))
