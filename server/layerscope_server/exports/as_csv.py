"""The view `spans` as CSV."""

from typing import IO

from layerscope_server.exports.extract import Extract
from layerscope_server.exports.tables import write_csv


def write(extract: Extract, file: IO[bytes]) -> None:
    write_csv(extract.schema(flat=True), extract.rows(flat=True), file)
