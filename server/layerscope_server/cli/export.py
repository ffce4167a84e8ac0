"""`layerscope export`"""

import contextlib
import re
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import click

from layerscope_server.archive.location import Location
from layerscope_server.cli import selecting
from layerscope_server.cli.options import give_way_to, output_option, source_argument, store_option
from layerscope_server.cli.output import check_output, is_file, open_binary, opened, progress_bar, refuse_terminal, say
from layerscope_server.exports import FORMATS, Outcome, export
from layerscope_server.sources.finding import find_one
from layerscope_server.text import plural

if TYPE_CHECKING:
    from layerscope_server.query.conditions import Piece
    from layerscope_server.query.selection import Selection
    from layerscope_server.store.captures import Progress
    from layerscope_server.store.folder import Store

_BINARY = ("perfetto", "otlp", "parquet")
_LONGEST_VALUE = 50  # in a file's name
_WHY_ONE = (
    "an export holds one, as each has its own clock; "
    "for the spans of several, try: layerscope sql 'FROM spans' SOURCE -o spans.parquet"
)


@click.command("export")
@source_argument
@click.option("--format", "format_", type=click.Choice(list(FORMATS)), help="By default, by FILE's extension.")
@output_option
@click.option("--endpoint", metavar="URL", help="Send OTLP to this collector, as in http://localhost:4318.")
@selecting.flags_options(*selecting.SELECTING)
@selecting.from_option
@store_option
def command(
    source: str,
    format_: str | None,
    output: Path | None,
    endpoint: str | None,
    flags: selecting.Flags,
    archive: Location | None,
    store: "Store",
) -> int:
    """Write a recording in the format of another tool.

    SOURCE is a recording's id or the start of it, `latest` (the default), a capture or profile file, or terms
    that match one recording.
    """
    format_ = format_ or ("otlp" if endpoint else _format_of(output))
    if endpoint and (output or format_ != "otlp"):
        raise click.UsageError("--endpoint sends the format otlp, and writes no file.")
    if flags.split and not is_file(output):
        raise click.UsageError("--split writes a file for each value: give -o FILE.")
    if not endpoint and format_ in _BINARY:
        refuse_terminal(output, format_)
    sources = [find_one(store, source, archive, _WHY_ONE)]
    give_way_to(*sources)
    from layerscope_server.query.caveats import warnings
    from layerscope_server.query.splitting import pieces_of

    check_output(output, sources)
    with opened(sources) as [snapshot]:
        for warning in warnings(snapshot):
            say(warning)
        selection = flags.selection([snapshot])
        if not output or not flags.split:
            return _export(selection, format_, output, endpoint)
        for piece, path in _files_for(pieces_of(selection, flags.split), output, FORMATS[format_].extension):
            check_output(path, sources)
            _export(selection.within(piece), format_, path, None)
    return 0


def _files_for(pieces: "list[Piece]", output: Path, extension: str) -> "Iterator[tuple[Piece, Path]]":
    """Each has the value in its name, ahead of the extension, and a number if two would be alike."""
    ending = extension if output.name.endswith(extension) else output.suffix
    values = [re.sub(r"[^\w.+-]+", "_", piece.value or "none")[:_LONGEST_VALUE].strip("_") for piece in pieces]
    folded = [value.lower() for value in values]
    for place, (piece, value) in enumerate(zip(pieces, values, strict=True), 1):
        label = value if value and folded.count(value.lower()) == 1 else f"{value}~{place}"
        yield piece, output.with_name(f"{output.name.removesuffix(ending)}.{label}{ending}")


def _export(selection: "Selection", format_: str, output: Path | None, endpoint: str | None) -> int:
    with progress_bar("Exporting") as progress:
        if endpoint:
            outcome, rejected = _send(selection, endpoint, progress)
        else:
            with open_binary(output) as file:
                outcome, rejected = export(selection, format_, file, progress), 0
    for note in outcome.notes:
        say(note)
    spans = plural(outcome.spans, "span") + ("" if selection.is_whole else f" of {selection.sources[0].spans:,}")
    if endpoint:
        say(f"Sent {spans}." + f" The collector rejected {rejected:,}." * bool(rejected))
    elif is_file(output):
        say(f"Wrote {spans} to {output}." + " Open it at ui.perfetto.dev." * (format_ in ("perfetto", "chrome")))
    return int(rejected > 0)


def _format_of(output: Path | None) -> str:
    name = output.name.lower() if output else ""
    if not (fitting := [key for key, format_ in FORMATS.items() if name.endswith(format_.extension)]):
        raise click.UsageError("Give --format, or a file whose extension tells it, as in -o trace.pftrace.")
    return max(fitting, key=lambda key: len(FORMATS[key].extension))


def _send(selection: "Selection", url: str, progress: "Progress") -> tuple[Outcome, int]:
    from layerscope_server.exports.as_otlp import requests
    from layerscope_server.exports.extract import open_extract
    from layerscope_server.exports.otlp_http import Endpoint
    from layerscope_server.sources.retrying import tries

    with contextlib.closing(Endpoint(url)) as endpoint, open_extract(selection, progress) as extract:
        for request in requests(extract):
            tries().may_repeat = False
            endpoint.post(request)
    extract.outcome.notes += (f"The collector says: {message}" for message in endpoint.messages)
    return extract.outcome, endpoint.rejected
