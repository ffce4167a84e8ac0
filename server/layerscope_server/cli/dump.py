"""`layerscope dump`"""

import sys
from typing import TYPE_CHECKING

import click

from layerscope_server.archive.location import Location
from layerscope_server.cli import selecting
from layerscope_server.cli.options import give_way_to, source_argument, store_option
from layerscope_server.sources.finding import find_one

if TYPE_CHECKING:
    from layerscope_server.store.folder import Store


@click.command("dump")
@source_argument
@click.option(
    "--format",
    "format_",
    type=click.Choice(["text", "json", "raw"]),
    default="text",
    show_default=True,
    help="json is one object a line; raw is the capture, as plain Arm NN packets.",
)
@selecting.from_option
@store_option
def command(source: str, format_: str, archive: Location | None, store: "Store") -> None:
    """Show every packet and message, decoded.

    SOURCE is a recording's id or the start of it, `latest` (the default), a capture or profile file, or terms
    that match one recording.
    """
    found = find_one(store, source, archive, "a dump is of one stream")
    give_way_to(found)
    from layerscope_server.render.packets import as_plain, json_lines, text_lines
    from layerscope_server.sources.opening import open_stream

    if format_ == "raw" and sys.stdout.isatty():
        raise click.UsageError("The raw format is binary: redirect it to a file.")
    with open_stream(found) as capture:
        if format_ == "raw":
            sys.stdout.buffer.writelines(as_plain(capture.chunks()))
        else:
            sys.stdout.writelines((json_lines if format_ == "json" else text_lines)(capture.chunks()))
