"""`layerscope sql`"""

import functools
import sys
from pathlib import Path
from typing import TYPE_CHECKING

import click

from layerscope_server.archive.location import Location
from layerscope_server.cli import selecting
from layerscope_server.cli.options import complete_recording, give_way_to, output_options, store_option
from layerscope_server.cli.output import check_output, opened, refuse_terminal, say
from layerscope_server.sources.finding import find_sources
from layerscope_server.text import plural

if TYPE_CHECKING:
    from layerscope_server.store.folder import Store

_MOST_NAMED = 20  # recordings whose loss is spelled out


@click.command("sql", epilog=selecting.SOURCE_HELP)
@click.argument("query")
@click.argument("sources", metavar="[SOURCE]...", nargs=-1, shell_complete=complete_recording)
@output_options("table", "json", "csv", "parquet")
@selecting.from_option
@store_option
def command(
    query: str, sources: tuple[str, ...], format_: str, output: Path | None, archive: Location | None, store: "Store"
) -> None:
    """Run a query in DuckDB's SQL.

    The views are recordings, networks, layers, inferences, spans, averages and counters; `DESCRIBE spans` lists one's
    columns. They cover the whole store, or each SOURCE. A QUERY of `-` is read from standard input.
    """
    if query == "-":
        if "-" in sources:
            raise click.UsageError("Standard input cannot hold both the query and a source.")
        query = _standard_input()
    if format_ == "parquet":
        refuse_terminal(output, format_)
    found = list(dict.fromkeys(each for source in sources for each in find_sources(store, source, archive)))
    give_way_to(*found or [recording for recording, manifest in store.listing()[0] if not manifest.ending])
    from layerscope_server.cli.query import answer
    from layerscope_server.query import caveats
    from layerscope_server.sources.opening import open_store

    check_output(output, found)
    with opened(found) if found else open_store(store, say) as snapshots:
        if not snapshots:
            say(f"There are no recordings in {store.path}. Try: layerscope demo")
        elif 0 < len(found) <= _MOST_NAMED:
            for warning in caveats.of_each(snapshots, caveats.warnings):
                say(warning)
        elif lossy := sum(caveats.Loss.of([each]).count > 0 or each.spans < each.summary.spans for each in snapshots):
            say(
                f"Spans are missing from {lossy:,} of {plural(len(snapshots), 'recording')}: see the view `recordings`."
            )
        for each in () if 0 < len(found) <= _MOST_NAMED else snapshots:
            if each.shortfall:
                say(f"Recording {each.id} is short: {each.shortfall}.")
        if found and "averages" not in query.lower() and any(each.summary.has_averages for each in snapshots):
            say("Means are no spans: the view `averages` has them.")
        answer(snapshots, query, format_, output)


@functools.cache
def _standard_input() -> str:
    """Kept for another try."""
    return sys.stdin.buffer.read().decode("utf-8-sig", "surrogateescape")
