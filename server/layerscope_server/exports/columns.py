"""Writes columns of text or bytes row by row, with no Python for each row."""

from collections.abc import Mapping
from typing import IO

import pyarrow as pa
import pyarrow.compute as pc


def joined(*pieces: pa.Array | bytes) -> pa.Array:
    """Bytes stand for the same in every row."""
    columns = (piece if isinstance(piece, bytes) else piece.cast(pa.binary()) for piece in pieces)
    return pc.binary_join_element_wise(*columns, b"")


def sparse(count: int, pieces: Mapping[int, bytes]) -> pa.Array | bytes:
    """A column of so many rows, which is empty but at the positions of `pieces`."""
    return pa.array([pieces.get(row, b"") for row in range(count)], pa.binary()) if pieces else b""


def write_rows(file: IO[bytes], *pieces: pa.Array | bytes) -> None:
    rows = joined(*pieces)
    file.write(rows.buffers()[2].slice(0, rows.total_values_length).to_pybytes())


def microseconds(nanoseconds: pa.Array) -> pa.Array:
    """Exact decimals, of times that are not negative."""
    digits = pc.ascii_lpad(nanoseconds.cast(pa.string()), 4, "0")
    return pc.binary_replace_slice(digits, -3, -3, ".")
