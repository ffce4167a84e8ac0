"""`layerscope sql`"""

import contextlib
import dataclasses
import sys
from pathlib import Path
from typing import TYPE_CHECKING

import click

from layerscope_server.cli.export import refuse_terminal, say_loss
from layerscope_server.cli.options import complete_recording, give_way_to, output_options, store_option
from layerscope_server.sources.finding import find_source
from layerscope_server.text import plural

if TYPE_CHECKING:
    from layerscope_server.store.folder import Store
    from layerscope_server.store.snapshot import Snapshot


@click.command("sql")
@click.argument("query")
@click.argument("sources", metavar="[SOURCE]...", nargs=-1, shell_complete=complete_recording)
@output_options("table", "json", "csv", "parquet")
@store_option
def command(query: str, sources: tuple[str, ...], format_: str, output: Path | None, store: "Store") -> None:
    """Run a query in DuckDB's SQL.

    The views are recordings, networks, layers, inferences, spans and counters; `DESCRIBE spans` lists one's columns.
    They cover the whole store, or each SOURCE: a recording's id or the start of it, `latest`, or a file.
    A QUERY of `-` is read from standard input.
    """
    if query == "-":
        if "-" in sources:
            raise click.UsageError("Standard input cannot hold both the query and a source.")
        query = sys.stdin.buffer.read().decode("utf-8-sig", "surrogateescape")
    if format_ == "parquet":
        refuse_terminal(output, format_)
    found = list(dict.fromkeys(find_source(store, source) for source in sources))
    for source in found or [recording for recording, manifest in store.listing()[0] if not manifest.ending]:
        give_way_to(source)
    from layerscope_server.cli.output import check_output, open_source, say
    from layerscope_server.cli.query import answer
    from layerscope_server.query.public_views import open_store

    check_output(output)
    for source in found:
        check_output(output, source)
    with contextlib.ExitStack() as stack:
        snapshots = [stack.enter_context(open_source(source)) for source in found]
        for snapshot in snapshots:
            say_loss(snapshot, f"{snapshot.id}: " * (len(found) > 1))
        if not found:
            snapshots = stack.enter_context(open_store(store, say))
            _say_store(store, snapshots)
        answer(snapshots, query, format_, output)


def _say_store(store: "Store", snapshots: "list[Snapshot]") -> None:
    from layerscope_server.cli.output import say
    from layerscope_server.report.overview import overview

    if not snapshots:
        say(f"There are no recordings in {store.path}. Try: layerscope demo")
    elif lossy := sum(any(dataclasses.astuple(overview(each).loss)) or each.pruned.spans > 0 for each in snapshots):
        say(f"Spans are missing from {lossy:,} of {plural(len(snapshots), 'recording')}: see the view `recordings`.")
