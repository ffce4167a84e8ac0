"""Judges files that have no checksum by what they hold."""

from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from layerscope_server.errors import InputError
from layerscope_server.store.compression import size_inside
from layerscope_server.store.files import read_json
from layerscope_server.store.recording import CHECKPOINT, SUMMARY

_UNREADABLE = OSError, ValueError, KeyError, InputError, pa.ArrowException


def decodes(table: Path) -> bool:
    try:
        with pq.ParquetFile(table) as file:
            return sum(map(len, file.iter_batches())) == int(file.metadata.num_rows)
    except _UNREADABLE:
        return False


def agrees(old: Path, new: Path) -> bool:
    """`new` is the same file, made just now. It may have columns and fields that an earlier release did not write."""
    try:
        if old.name == CHECKPOINT:
            return bool(size_inside(old))
        if old.name == SUMMARY:
            return read_json(old).items() <= read_json(new).items()
        with pq.ParquetFile(old) as theirs, pq.ParquetFile(new) as ours:
            table = theirs.read(use_threads=False)
            return bool(table.num_columns and table.equals(ours.read(use_threads=False).select(table.column_names)))
    except _UNREADABLE:
        return False
