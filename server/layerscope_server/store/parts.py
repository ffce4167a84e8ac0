"""Writes a part: the Parquet tables for a stretch of a stream, with a summary."""

import contextlib
import dataclasses
import itertools
import json
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from layerscope_server.timeline.attributes import AttributeRows, columns_of
from layerscope_server.timeline.codes import SPAN_COLUMNS
from layerscope_server.timeline.indexer import Batch, Indexer
from layerscope_server.timeline.samples import SAMPLE_COLUMNS

_INTEGER, _TEXT = pa.int64(), pa.string()
_DEFINITIONS = {
    "networks": {
        "id": _INTEGER,
        "name": _TEXT,
        "process": _TEXT,
        "loaded_ns": _INTEGER,
        "unloaded_ns": _INTEGER,
        "notes": pa.list_(_TEXT),
        "loads": _INTEGER,
        "facts": pa.list_(_TEXT),
    },
    "layers": {
        **dict.fromkeys(("id", "network", "parent"), _INTEGER),
        **dict.fromkeys(("name", "backend", "operator", "shapes"), _TEXT),
        "inputs": pa.list_(_INTEGER),
        "path": _TEXT,
        "facts": pa.list_(_TEXT),
    },
    "counters": {
        **dict.fromkeys(("id", "core"), _INTEGER),
        **dict.fromkeys(("name", "description", "unit", "category", "device", "counter_set"), _TEXT),
        **dict.fromkeys(("kind", "interpolation"), _TEXT),
        "multiplier": pa.float64(),
    },
    "labels": {"id": _INTEGER, "text": _TEXT},
    "adoptions": {"workload": _INTEGER, "layer": _INTEGER},
}

_ATTRIBUTES = pa.schema({"serial": _INTEGER, "span": _INTEGER, "kind": _TEXT, "key": _TEXT, "value": _TEXT})

_ROW_GROUP = 60_000
_DEFINITIONS_AT_ONCE = 5000
_BODIES_AT_ONCE = 100  # packets of attributes, which are Python objects on their way to Arrow
# The columns that queries skip row groups by. Statistics cost time, so the others have none.
_FILTERED = ("kind", "inference", "start_ns", "time_ns")


class _RowGroups:
    """Gathers batches of one kind into row groups, and has another thread encode them meanwhile."""

    def __init__(self, writer: pq.ParquetWriter, thread: ThreadPoolExecutor) -> None:
        self._writer, self._thread = writer, thread
        self._batches: list[pa.RecordBatch] = []
        self._writing: Future[None] | None = None

    def add(self, columns: list[bytes]) -> None:
        if rows := len(columns[0]):
            schema = self._writer.schema
            arrays = [
                pa.Array.from_buffers(kind, rows, [None, pa.py_buffer(column)])
                for kind, column in zip(schema.types, columns, strict=True)
            ]
            self._batches.append(pa.RecordBatch.from_arrays(arrays, schema=schema))
            if sum(map(len, self._batches)) >= _ROW_GROUP:
                self._flush()

    def finish(self) -> None:
        self._flush()
        if self._writing:
            self._writing.result()

    def _flush(self) -> None:
        if self._writing:
            self._writing.result()
        if self._batches:
            self._writing = self._thread.submit(self._writer.write_table, pa.Table.from_batches(self._batches))
            self._batches = []


class _AttributeFile:
    """Most streams have no attributes, and their parts then have no such file."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._writer: pq.ParquetWriter | None = None
        self._batches: list[pa.RecordBatch] = []

    def add(self, rows: AttributeRows) -> None:
        serial = rows.before
        for at in range(0, len(rows.bodies), _BODIES_AT_ONCE):
            kinds, spans, keys, values = columns_of("".join(rows.bodies[at : at + _BODIES_AT_ONCE]))
            serials = range(serial, serial := serial + len(kinds))
            guids = pa.array(list(map(int, spans)), pa.uint64()).view(_INTEGER)
            self._batches.append(pa.record_batch([serials, guids, kinds, keys, values], _ATTRIBUTES))
            if sum(map(len, self._batches)) >= _ROW_GROUP:
                self._flush()

    def close(self) -> None:
        self._flush()
        if self._writer:
            self._writer.close()

    def _flush(self) -> None:
        if batches := [batch for batch in self._batches if len(batch)]:
            self._writer = self._writer or pq.ParquetWriter(
                str(self._path),
                _ATTRIBUTES,
                compression="zstd",
                use_dictionary=["kind", "key", "value"],
                column_encoding=dict.fromkeys(("serial", "span"), "DELTA_BINARY_PACKED"),
                write_statistics=False,
                store_schema=False,
            )
            self._writer.write_table(pa.Table.from_batches(batches))
        self._batches = []


def _open_table(path: Path, columns: dict[str, str]) -> pq.ParquetWriter:
    return pq.ParquetWriter(
        str(path),
        pa.schema(pa.field(name, pa.uint8() if code == "B" else _INTEGER, False) for name, code in columns.items()),
        compression="zstd",
        use_dictionary=False,
        column_encoding="DELTA_BINARY_PACKED",
        write_statistics=[name for name in columns if name in _FILTERED],
        write_batch_size=1 << 13,
        store_schema=False,
    )


def write_part(folder: Path, indexer: Indexer, batches: Iterable[Batch]) -> None:
    """Use up `batches`, which come from `indexer`, into an existing empty folder."""
    with (
        _open_table(folder / "spans.parquet", SPAN_COLUMNS) as spans,
        _open_table(folder / "samples.parquet", SAMPLE_COLUMNS) as samples,
        contextlib.closing(_AttributeFile(folder / "attributes.parquet")) as attributes,
        ThreadPoolExecutor(1) as thread,
    ):
        # Inferences get row groups of their own, so that a query about them reads nothing else.
        groups = [_RowGroups(writer, thread) for writer in (spans, spans, samples)]
        for batch in batches:
            for group, columns in zip(groups, (batch.inferences, batch.other_spans, batch.samples), strict=True):
                group.add(columns)
            attributes.add(batch.attributes)
        for group in groups:
            group.finish()
    for name, rows in indexer.definitions.tables().items():
        schema, batches_of_rows = pa.schema(_DEFINITIONS[name]), []
        while some := list(itertools.islice(rows, _DEFINITIONS_AT_ONCE)):
            batches_of_rows.append(pa.RecordBatch.from_pylist(some, schema))
        table = pa.Table.from_batches(batches_of_rows, schema)
        pq.write_table(table, str(folder / f"{name}.parquet"), compression="zstd", store_schema=False)
    (folder / "summary.json").write_text(json.dumps(dataclasses.asdict(indexer.summary), indent=2) + "\n")
