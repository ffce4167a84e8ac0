"""`layerscope fleet`"""

import contextlib
from pathlib import Path

import click

from layerscope_server.archive.location import Location
from layerscope_server.cli import selecting
from layerscope_server.cli.options import archive_option, collect_garbage_seldom, output_options
from layerscope_server.cli.output import check_output, opened, progress_bar, write_answers


@click.command("fleet")
@click.argument("selection", nargs=-1)
@archive_option("--from", "The archive.", required=True)
@click.option("--group-by", multiple=True, metavar="KEY,...", help="Show each value of these keys apart.")
@output_options("table", "json", "csv", "markdown")
@selecting.flags_options(*selecting.ALL)
@click.option("--engine", metavar="URL", help="Run the queries in ClickHouse: http[s]://USER@HOST:PORT, or chdb://.")
@click.option("--cluster", metavar="NAME", help="Have this ClickHouse cluster's nodes read the files.")
def command(
    selection: tuple[str, ...],
    archive: Location,
    group_by: tuple[str, ...],
    format_: str,
    output: Path | None,
    flags: selecting.Flags,
    engine: str | None,
    cluster: str | None,
) -> None:
    """Show time by layer over many archived recordings.

    SELECTION is KEY=VALUE terms. A KEY is a tag's name, host, software, hardware, process, recording or date.

    \b
      layerscope fleet --from s3://bucket/prefix model=v3 'host=cam-*'
      layerscope fleet --from s3://bucket/prefix date=2026-03-01.. --group-by board,release
    """
    if cluster and not engine:
        raise click.UsageError("--cluster needs --engine.")
    collect_garbage_seldom()
    from layerscope_server.fleet.compute import build_fleet_report
    from layerscope_server.fleet.outline import present
    from layerscope_server.query.clickhouse_engine import open_clickhouse
    from layerscope_server.sources.terms import Terms, check_key

    terms = Terms.parse(*selection)
    keys = list(dict.fromkeys(check_key(key.strip()) for keys in group_by for key in keys.split(",")))
    check_output(output)
    sources = terms.in_archive(archive)
    with opened(sources) as snapshots, progress_bar("Fetching") as progress, contextlib.ExitStack() as stack:
        storage = sources[0].inventory.storage
        clickhouse = stack.enter_context(open_clickhouse(storage, engine, cluster)) if engine else None
        report = build_fleet_report(
            flags.selection(snapshots),
            flags.grouping(keys),
            archive=str(archive),
            terms=terms.text,
            exact=flags.exact(snapshots, format_),
            engine=clickhouse,
            progress=progress,
        )
    write_answers([present(report, flags.showing())], format_, output)
