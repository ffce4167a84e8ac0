"""Runs a user's SQL, and writes its result."""

import json
import re
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path
from typing import IO

import duckdb
import pyarrow as pa
from rich.cells import cell_len

from layerscope_server.cli.output import is_file, open_binary, say
from layerscope_server.errors import InputError, UnreadableError
from layerscope_server.exports.tables import write_csv, write_parquet
from layerscope_server.query.public_views import open_public_views
from layerscope_server.store.snapshot import Snapshot
from layerscope_server.text import printable

_BATCH = 1 << 15
_TABLE_ROWS = 1000
_WIDEST = 72  # a longer cell sticks out, and does not push the other rows' columns away
_NUMBER = re.compile(r"U?(TINY|SMALL|BIG|HUGE)INT|U?INTEGER|FLOAT|DOUBLE|DECIMAL\(.*\)")
_PLAIN = re.compile(f"BOOLEAN|{_NUMBER.pattern}")
_OF_THE_QUERY = duckdb.ParserException, duckdb.CatalogException, duckdb.BinderException, duckdb.ConversionException
_NOT_ASCII = re.compile(r"[^\0-~]+")


def answer(snapshots: list[Snapshot], query: str, format_: str, output: Path | None) -> None:
    def work() -> None:
        if (result := _run(database, query)) is not None:
            _write(result, format_, file, "utf-8" if is_file(output) else sys.stdout.encoding)
        elif output:
            raise InputError(f"the last statement gives no rows, so {output} is not written")

    try:
        # A thread that DuckDB keeps busy does not see Ctrl-C, so the main one only waits.
        with open_public_views(snapshots) as database, open_binary(output) as file, ThreadPoolExecutor(1) as thread:
            running = thread.submit(work)
            try:
                running.result()
            finally:
                while wait([running], 0.05).not_done:  # an interrupt between two statements is lost
                    database.interrupt()
    except (duckdb.Error, pa.ArrowException) as error:  # in one line, without DuckDB's copy of the query
        kind = InputError if isinstance(error, _OF_THE_QUERY) else UnreadableError
        raise kind(" ".join(re.split(r"\n+LINE \d+:", str(error))[0].split())) from None


def _run(database: duckdb.DuckDBPyConnection, query: str) -> duckdb.DuckDBPyRelation | None:
    """Of several statements, the last gives the result."""
    if query != query.encode(errors="replace").decode():
        raise InputError("the query is not valid UTF-8")
    if not (statements := database.extract_statements(query)):
        raise InputError("the query is empty")
    if any(re.search("LOAD|EXTENSION", statement.type.name) for statement in statements):  # INSTALL is a LOAD
        raise InputError("layerscope does not install or load DuckDB's extensions")
    return database.sql(query)


def _write(result: duckdb.DuckDBPyRelation, format_: str, file: IO[bytes], encoding: str) -> None:
    # Columns are taken by position, as their names may repeat.
    types = {f"#{position}": str(type_) for position, type_ in enumerate(result.types, 1)}
    names = ['"' + name.replace('"', '""') + '"' for name in _distinct(result.columns)]
    if format_ == "table":
        _write_table(result, types, file, encoding)
    elif format_ == "json":
        values = (f"if(isfinite({c}), {c}, NULL)" if t in ("FLOAT", "DOUBLE") else c for c, t in types.items())
        fields = ", ".join(f"{name} := {value}" for name, value in zip(names, values, strict=True))
        _write_json(result.project(f"to_json(struct_pack({fields}))::VARCHAR"), file)
    else:
        kept = (c if format_ == "parquet" or _PLAIN.fullmatch(t) else f"{c}::VARCHAR" for c, t in types.items())
        columns = ", ".join(f"{value} AS {name}" for name, value in zip(names, kept, strict=True))
        reader = result.project(columns).to_arrow_reader(_BATCH)
        (write_csv if format_ == "csv" else write_parquet)(reader.schema, reader, file)


def _distinct(names: list[str]) -> Iterator[str]:
    seen = set()
    for name in names:
        while name.lower() in seen:
            name += "_"
        seen.add(name.lower())
        yield name


def _write_json(rows: duckdb.DuckDBPyRelation, file: IO[bytes]) -> None:
    """DuckDB leaves some control characters as they are, so all but ASCII is escaped here."""
    before = "["
    for batch in rows.to_arrow_reader(_BATCH):
        text = before + "\n" + ",\n".join(batch[0].to_pylist())
        file.write(_NOT_ASCII.sub(lambda found: json.dumps(found[0])[1:-1], text).encode())
        before = ","
    file.write(b"\n]\n" if before == "," else b"[]\n")


def _write_table(result: duckdb.DuckDBPyRelation, types: dict[str, str], file: IO[bytes], encoding: str) -> None:
    rows = result.project(", ".join(f"{column}::VARCHAR" for column in types)).limit(_TABLE_ROWS + 1).fetchall()
    lines = [["NULL" if cell is None else printable(cell) for cell in row] for row in [result.columns, *rows]]
    del lines[1 + _TABLE_ROWS :]
    for place, type_ in enumerate(types.values()):
        width = min(max(cell_len(line[place]) for line in lines), _WIDEST)
        for line in lines:
            padding = " " * (width - cell_len(line[place]))
            line[place] = padding + line[place] if _NUMBER.fullmatch(type_) else line[place] + padding
    text = "".join("  ".join(line).rstrip() + "\n" for line in lines)
    file.write(text.encode(encoding, "backslashreplace"))
    if len(rows) > _TABLE_ROWS:
        file.flush()
        say(f"These are the first {_TABLE_ROWS:,} rows. The other formats give them all.")
