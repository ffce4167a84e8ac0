"""A recording in the formats of other tools.

A format is a module here with `write(extract, file)`, and a line in `FORMATS`.
"""

import importlib
from dataclasses import dataclass, field
from typing import IO, TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from layerscope_server.query.selection import Selection
    from layerscope_server.store.captures import Progress


class Format(NamedTuple):
    """A format to export to, and the module that writes it."""

    title: str
    extension: str
    media_type: str
    module: str


FORMATS = {
    "perfetto": Format("Perfetto", ".pftrace", "application/octet-stream", "as_perfetto"),
    "chrome": Format("Chrome JSON", ".json", "application/json", "as_chrome"),
    "otlp": Format("OTLP", ".otlp", "application/x-protobuf", "as_otlp"),
    "otlp-json": Format("OTLP JSON", ".otlp.jsonl", "application/jsonl", "as_otlp_json"),
    "armnn-json": Format("Arm NN JSON", ".armnn.json", "application/json", "as_armnn_json"),
    "parquet": Format("Parquet", ".parquet", "application/vnd.apache.parquet", "as_parquet"),
    "csv": Format("CSV", ".csv", "text/csv; charset=utf-8", "as_csv"),
}


@dataclass(slots=True)
class Outcome:
    """What an export wrote."""

    spans: int = 0
    notes: list[str] = field(default_factory=list)
    """What the format could not hold, or had to assume."""


def export(selection: "Selection", format_: str, file: IO[bytes], progress: "Progress | None" = None) -> Outcome:
    """Of one source. Calls only `file.write`, with bytes. An empty selection raises `InputError` before the first."""
    from layerscope_server.exports.extract import open_extract

    with open_extract(selection, progress) as extract:
        importlib.import_module(f"{__name__}.{FORMATS[format_].module}").write(extract, file)
        return extract.outcome
