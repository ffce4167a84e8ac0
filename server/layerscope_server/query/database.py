"""DuckDB as an engine, in this process. It reads local files, so what is in a bucket is fetched once, to disk."""

import contextlib
import functools
import glob
import os
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar

import duckdb

from layerscope_server.archive.storage import in_parallel
from layerscope_server.errors import UnreadableError
from layerscope_server.query.engine import Extent
from layerscope_server.sources.retrying import ask_again
from layerscope_server.store.captures import Progress, no_progress
from layerscope_server.store.snapshot import Index

_File = TypeVar("_File", Path, Path | None)
_MEGABYTES_A_CORE, _LEAST_MEGABYTES = 256, 1200  # past that, DuckDB spills to disk
_SETUP = """
    SET enable_progress_bar = false;
    SET GLOBAL parquet_metadata_cache = true;
    CREATE SCHEMA stored;
    SET schema = 'stored';
    CREATE MACRO wide(x) AS x;
    CREATE MACRO bitShiftRight(x, bits) AS x >> bits;
    CREATE MACRO groupArray(x) AS list(x)
"""


class Database:
    """Everything that it defines is in the schema `stored`, which leaves `main` to the views of `docs/sql.md`."""

    def __init__(self, connection: duckdb.DuckDBPyConnection, progress: Progress = no_progress) -> None:
        self.connection, self._progress = connection, progress
        self._owners: dict[str, Index] = {}

    def read(self, name: str, table: str, extents: Sequence[Extent]) -> None:
        wanted = [(r, extent.snapshot.index, part) for r, extent in enumerate(extents) for part in extent.parts]
        paths = self._fetch([(index, functools.partial(index.table, table, part)) for _, index, part in wanted])
        self.read_files(name, paths, [r for r, _, _ in wanted])

    def definition_files(self, table: str, indexes: Sequence[Index]) -> list[Path]:
        return self._fetch([(index, functools.partial(index.definitions, table)) for index in indexes])

    def attribute_files(self, parts: Sequence[tuple[Index, int]]) -> list[Path | None]:
        return self._fetch([(index, functools.partial(index.attributes, part)) for index, part in parts])

    def read_files(self, name: str, paths: Sequence[Path], numbers: Sequence[int], *, by_name: bool = False) -> None:
        """Define a view of Parquet files, in which `r` is each file's number. `by_name` lets their columns differ."""
        # DuckDB would read `*` or `[` in a path as a pattern, and `key=value` as a column.
        files = ", ".join(_text(glob.escape(os.path.abspath(path))) for path in paths)
        # A look-up by file is made once for each batch of rows, where a join would be for each row.
        r = f"{_integers(numbers)}[file_index::BIGINT + 1]" if any(numbers) else "0::BIGINT"
        options = f"hive_partitioning = false, union_by_name = {by_name}"
        self.define(name, f"SELECT {r} AS r, * FROM read_parquet([{files}], {options})")

    def define(self, name: str, query: str) -> None:
        self.execute(f"CREATE OR REPLACE VIEW {name} AS {query}")

    def keep(self, name: str, query: str) -> None:
        self.execute(f"CREATE OR REPLACE TABLE {name} AS {query}")

    reuse = keep

    def give(self, name: str, columns: Sequence[str], rows: Sequence[Sequence[int]]) -> None:
        if hasattr(rows, "T"):  # an array, which may have millions
            self.attach("given", **{column: values.copy() for column, values in zip(columns, rows.T, strict=True)})
            self.keep(name, "FROM given")
            self.connection.unregister("given")
            return
        lists = (f"unnest({_integers([row[at] for row in rows])}) AS {column}" for at, column in enumerate(columns))
        self.keep(name, f"SELECT {', '.join(lists)}")

    def attach(self, name: str, **columns: Any) -> None:
        """Let queries read NumPy arrays as the table `name`."""
        self.connection.register(name, columns)

    def execute(self, query: str, **values: object) -> None:
        with self._naming_damage():
            self.connection.execute(query, values or None)

    def tuples(self, query: str, **values: object) -> list[tuple[Any, ...]]:
        with self._naming_damage():
            return self.connection.execute(query, values or None).fetchall()

    def rows(self, query: str, **values: object) -> list[dict[str, Any]]:
        found = self.tuples(query, **values)
        names = [column[0] for column in self.connection.description]
        return [dict(zip(names, row, strict=True)) for row in found]

    def columns(self, query: str, **values: object) -> dict[str, Any]:
        """The result as NumPy arrays, by name."""
        with self._naming_damage():
            return dict(self.connection.execute(query, values or None).fetchnumpy())

    def batches(self, query: str, size: int) -> Iterator[dict[str, Any]]:
        """Like `columns`, for so many rows at a time. Ask nothing else meanwhile."""
        with self._naming_damage():
            for batch in self.connection.sql(query).to_arrow_reader(size):
                yield {name: batch[name].to_numpy(zero_copy_only=False) for name in batch.schema.names}

    def _fetch(self, wanted: Sequence[tuple[Index, Callable[[], _File]]]) -> list[_File]:
        paths, remote = [], any(index.remote for index, _ in wanted)
        for path in in_parallel(lambda pair: pair[1](), wanted, remote=remote):
            paths.append(path)
            if remote:
                self._progress(len(paths), len(wanted))
        self._owners |= {str(path): index for path, (index, _) in zip(paths, wanted, strict=True) if path}
        return paths

    @contextlib.contextmanager
    def _naming_damage(self) -> Iterator[None]:
        try:
            yield
        except (duckdb.ParserException, duckdb.CatalogException, duckdb.InterruptException):
            raise
        except (duckdb.Error, UnicodeDecodeError) as error:
            cause = str(error).splitlines()[0]
            named = [index for path, index in self._owners.items() if path in cause]
            is_about_a_file = bool(named) or isinstance(error, duckdb.IOException | duckdb.InvalidInputException)
            # Not every complaint names its file, and one about zeroed bytes can be of any kind.
            for index in {id(each): each for each in named or self._owners.values()}.values():
                if index.mend():
                    raise ask_again() from None
            if is_about_a_file:
                raise UnreadableError(f"cannot read the spans: {cause}") from None
            raise


@contextlib.contextmanager
def open_database(progress: Progress = no_progress, **settings: str) -> Iterator[Database]:
    """With nothing in it yet. `settings` are DuckDB's own."""
    with (
        tempfile.TemporaryDirectory(prefix="layerscope-") as spill,
        duckdb.connect(config={"temp_directory": spill, "autoinstall_known_extensions": False, **settings}) as opened,
        interruptible(opened),
    ):
        opened.execute(_SETUP)
        yield Database(opened, progress)


def open_engine(progress: Progress = no_progress) -> contextlib.AbstractContextManager[Database]:
    """For the shared views, whose joins have the spans on the left. DuckDB's estimates can get that wrong."""
    megabytes = max(_LEAST_MEGABYTES, _MEGABYTES_A_CORE * (os.cpu_count() or 1))
    return open_database(
        progress,
        memory_limit=f"{megabytes}MB",
        disabled_optimizers="join_order,build_side_probe_side",
        enable_external_file_cache="false",
    )


@contextlib.contextmanager
def interruptible(connection: duckdb.DuckDBPyConnection) -> Iterator[None]:
    """DuckDB turns Ctrl-C into a `RuntimeError`, and goes on with the query."""
    try:
        yield
    except BaseException as error:
        with contextlib.suppress(duckdb.ConnectionException):  # it is closed already
            connection.interrupt()
        if isinstance(error, RuntimeError) and str(error) == "Query interrupted":
            raise KeyboardInterrupt from None
        raise


def _text(value: str) -> str:
    return "'" + value.replace("'", "''") + "'"


def _integers(values: Sequence[int]) -> str:
    """In one string, which is parsed far faster than as many literals."""
    return f"('[{','.join(map(str, values))}]'::BIGINT[])"
