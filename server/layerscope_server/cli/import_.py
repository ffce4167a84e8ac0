"""`layerscope import`"""

import functools
from pathlib import Path
from typing import TYPE_CHECKING

import click

from layerscope_server.cli.options import store_option

if TYPE_CHECKING:
    from layerscope_server.store.folder import Store


@click.command("import")
@click.argument("file", nargs=-1, required=True, type=click.Path(allow_dash=True, path_type=Path))
@store_option
def command(file: tuple[Path, ...], store: "Store") -> None:
    """Add capture or profile files to the store, and print their ids.

    A FILE may be compressed, or - for standard input. Files that are parts of one run, such as TensorRT's profile
    and its layer information, become one recording.
    """
    from layerscope_server.importers.companions import joined

    paths = list(dict.fromkeys(file))
    for path in joined(paths).values() if paths[1:] else paths:
        _import(path, store)


def _import(file: Path, store: "Store") -> None:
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
    for warning in filter(None, (manifest.fault, summary.cut_off, undecoded)):
        say(f"warning: {warning}")
    for note in manifest.notes:
        say(f"note: {note}")
    click.echo(recording.id)
    found = [plural(summary.spans, "span")] * bool(summary.spans or not summary.has_averages)
    found += ["the layers' means"] * summary.has_averages
    say(f"Imported {' and '.join(found)}. Next: layerscope report {recording.id}")
