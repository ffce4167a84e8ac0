"""`layerscope report`"""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import click
from click.core import ParameterSource

from layerscope_server.archive.location import Location
from layerscope_server.cli import selecting
from layerscope_server.cli.options import (
    collect_garbage_seldom,
    combined,
    give_way_to,
    output_options,
    source_argument,
    store_option,
)
from layerscope_server.cli.output import check_output, open_text, opened, progress_bar, write_answers
from layerscope_server.cli.selecting import Flags
from layerscope_server.sources.finding import find_sources, is_terms

if TYPE_CHECKING:
    from layerscope_server.store.folder import Store
    from layerscope_server.store.snapshot import Snapshot

report_options = combined(
    output_options("table", "json", "csv", "markdown", "html"),
    selecting.flags_options(*selecting.ALL, *selecting.COSTS),
)


@click.command("report", epilog=selecting.SOURCE_HELP)
@source_argument
@report_options
@selecting.from_option
@store_option
def command(
    source: str, format_: str, output: Path | None, flags: Flags, archive: Location | None, store: "Store"
) -> None:
    """Show time by layer.

    By default, it is of the latest recording. Several sources are added up into one report.
    """
    collect_garbage_seldom()
    sources = find_sources(store, source, archive)
    give_way_to(*sources)
    check_output(output, sources)
    is_needed = is_terms(source) or source == "-" or any(hasattr(each, "beside") for each in sources)
    with opened(sources) as snapshots:
        write_reports([snapshots], flags, format_, output, source if is_needed else None)


def write_reports(
    each: "Sequence[Sequence[Snapshot]]", flags: Flags, format_: str, output: Path | None, source: str | None = None
) -> None:
    """One report on each set of recordings. `source` names them, where their ids would not do as well."""
    asked = [(flags.selection(sources), flags.exact(sources, format_)) for sources in each]
    if format_ == "html":
        from layerscope_server.viewer import offline

        pages = [offline.offline_report(selection, flags.grouping(), exact=exact) for selection, exact in asked]
        with open_text(output) as file:
            offline.write(pages, file)
        return
    from layerscope_server.report.compute import build_report
    from layerscope_server.report.outline import present

    showing = flags.showing()
    for_a_screen = format_ == "table" and showing.fits_a_screen
    costs = True if showing.efficiency or showing.memory else None if format_ == "json" else False
    with progress_bar("Fetching") as progress:
        reports = [
            build_report(
                selection, flags.grouping(), exact=exact, for_a_screen=for_a_screen, costs=costs, progress=progress
            )
            for selection, exact in asked
        ]
    again = [*flags.arguments(), *_where_to_look()]
    answers = [present(report, showing, [source or report.recording.id, *again]) for report in reports]
    write_answers(answers, format_, output)


def _where_to_look() -> list[str]:
    """The store and the archive, if the command line named them."""
    context = click.get_current_context()
    named = (name for name in ("store", "archive") if context.get_parameter_source(name) == ParameterSource.COMMANDLINE)
    values = {name: context.params[name] for name in named}
    flags = [
        ("--store", str(value.path)) if name == "store" else ("--from", str(value)) for name, value in values.items()
    ]
    return [text for flag in flags for text in flag]
