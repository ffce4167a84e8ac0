"""`layerscope explain`"""

from pathlib import Path
from typing import TYPE_CHECKING

import click

from layerscope_server.archive.location import Location
from layerscope_server.cli import selecting
from layerscope_server.cli.options import give_way_to, output_options, source_argument, store_option
from layerscope_server.cli.output import check_output, opened, write_answers
from layerscope_server.sources.finding import find_sources

if TYPE_CHECKING:
    from layerscope_server.store.folder import Store


@click.command("explain", epilog=selecting.SOURCE_HELP)
@source_argument
@click.option(
    "--slowest", type=click.IntRange(1, 100), default=3, metavar="N", help="Explain this many. By default, 3."
)
@click.option("--inference", type=int, metavar="NUMBER", help="Explain this one instead. A network's first is 1.")
@selecting.flags_options(*selecting.SELECTING, "by", *selecting.SHOWING)
@output_options("table", "json", "markdown")
@selecting.from_option
@store_option
def command(
    source: str,
    slowest: int,
    inference: int | None,
    flags: selecting.Flags,
    format_: str,
    output: Path | None,
    archive: Location | None,
    store: "Store",
) -> None:
    """Show why the slow inferences were slow.

    By default, it is of the latest recording. Of several, it explains the slowest among them all.
    """
    sources = find_sources(store, source, archive)
    give_way_to(*sources)
    from layerscope_server.explain.compute import explain
    from layerscope_server.explain.outline import present

    check_output(output, sources)
    with opened(sources) as snapshots:
        explanation = explain(flags.selection(snapshots), flags.grouping(), inference=inference, slowest=slowest)
    write_answers([present(explanation, flags.showing())], format_, output)
