"""`layerscope report`"""

from pathlib import Path
from typing import TYPE_CHECKING

import click

from layerscope_server.cli.options import give_way_to, report_options, source_argument, store_option
from layerscope_server.sources.finding import find_source

if TYPE_CHECKING:
    from layerscope_server.store.folder import Store


@click.command("report")
@source_argument
@report_options
@store_option
def command(source: str, format_: str, output: Path | None, warmup: int, by: str, store: "Store") -> None:
    """Show time by layer.

    SOURCE is a recording's id or the start of it, `latest` (the default), a capture file or a profile file.
    """
    found = find_source(store, source)
    give_way_to(found)
    from layerscope_server.cli.output import check_output, make_report, write_reports

    check_output(output, found)
    write_reports([make_report(found, warmup, by, format_)], format_, output)
