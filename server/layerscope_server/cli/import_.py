"""`layerscope import`"""

import functools
from pathlib import Path
from typing import TYPE_CHECKING

import click

from layerscope_server.cli.options import store_option

if TYPE_CHECKING:
    from layerscope_server.store.folder import Store


@click.command("import")
@click.argument("file", type=click.Path(allow_dash=True, path_type=Path))
@store_option
def command(file: Path, store: "Store") -> None:
    """Add a capture or profile file to the store, and print its id.

    FILE may be compressed, or - for standard input.
    """
    from layerscope_server.cli.output import progress_bar, say
    from layerscope_server.importers.files import open_file
    from layerscope_server.logs import logging_to_stderr
    from layerscope_server.store.checking import summary_of
    from layerscope_server.store.importing import import_capture
    from layerscope_server.text import plural
    from layerscope_server.upkeep.summaries import summarise

    with logging_to_stderr(), progress_bar("Importing") as progress:
        recording = import_capture(store, file, progress, functools.partial(open_file, keep_original=True))
    summarise(recording)
    summary = summary_of(recording.parts()[-1])
    undecoded = summary.undecoded and f"the timeline of {summary.undecoded} is not decoded"
    manifest = recording.manifest()
    for warning in filter(None, (manifest.fault, *manifest.notes, summary.cut_off, undecoded)):
        say(f"warning: {warning}")
    click.echo(recording.id)
    say(f"Imported {plural(summary.spans, 'span')}. Next: layerscope report {recording.id}")
