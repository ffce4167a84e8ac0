"""`layerscope fleet`"""

from pathlib import Path
from typing import Any

import click

from layerscope_server.archive.location import Location
from layerscope_server.cli.options import archive_option, breakdown_options, output_options


@click.command("fleet")
@click.argument("selection", nargs=-1)
@archive_option("--from", "The archive.", required=True)
@click.option("--group-by", multiple=True, metavar="KEY,...", help="Show each value of these keys apart.")
@output_options("table", "json", "csv", "markdown")
@breakdown_options
@click.option("--engine", metavar="URL", help="Run the queries in ClickHouse: http[s]://USER@HOST:PORT, or chdb://.")
@click.option("--cluster", metavar="NAME", help="Have this ClickHouse cluster's nodes read the files.")
def command(
    selection: tuple[str, ...], archive: Location, format_: str, output: Path | None, by: str, **given: Any
) -> None:
    """Show time by layer over many archived recordings.

    SELECTION is KEY=VALUE terms. A KEY is a tag's name, host, software, hardware, process, recording or date.

    \b
      layerscope fleet --from s3://bucket/prefix model=v3 'host=cam-*'
      layerscope fleet --from s3://bucket/prefix date=2026-03-01.. --group-by board,release
    """
    if given["cluster"] and not given["engine"]:
        raise click.UsageError("--cluster needs --engine.")
    from layerscope_server.archive.inventory import Inventory
    from layerscope_server.archive.storage import open_storage
    from layerscope_server.cli.answering import opened
    from layerscope_server.cli.output import check_output, progress_bar, say
    from layerscope_server.fleet import rows as as_csv
    from layerscope_server.fleet.compute import build_report
    from layerscope_server.fleet.outline import outline
    from layerscope_server.fleet.scope import Scope
    from layerscope_server.query.engine import open_engine
    from layerscope_server.render import answer as answers
    from layerscope_server.sources.terms import Selection, check_key

    wanted = Selection.parse(*selection)
    keys = list(dict.fromkeys(check_key(key.strip()) for keys in given["group_by"] for key in keys.split(",")))
    check_output(output)
    catalog = Inventory(open_storage(archive))
    entries = wanted.find(catalog)
    with (
        progress_bar("Fetching") as progress,
        open_engine(catalog.storage, given["engine"], given["cluster"], progress) as engine,
    ):
        report: Any = build_report(Scope(catalog, engine, entries, keys, given["warmup"]), wanted, by)
    with opened(output) as file:
        if format_ == "csv":
            as_csv.write(report, file)
        else:
            answers.write(report, outline(report), format_, file)
    if format_ == "csv":  # which has no place for them
        for line in [f"Loss: {loss}" for loss in answers.lost(report.loss)] + report.notes:
            say(line)
