"""`layerscope list`"""

import sys
from typing import TYPE_CHECKING, Any

import click

from layerscope_server import text
from layerscope_server.cli.options import store_option
from layerscope_server.cli.service_options import tag_option
from layerscope_server.errors import InputError

if TYPE_CHECKING:
    from layerscope_server.store.folder import Store
    from layerscope_server.store.manifest import Manifest
    from layerscope_server.store.recording import Recording


@click.command("list")
@click.option("--format", "format_", type=click.Choice(["table", "json"]), default="table", show_default=True)
@tag_option("Only recordings with this tag; may be repeated.", envvar=None)
@click.option("--network", metavar="NAME", help="Only recordings with a network of this name.")
@click.option("--host", help="Only recordings from this host.")
@store_option
def command(format_: str, tags: dict[str, str], network: str | None, host: str | None, store: "Store") -> None:
    """List the recordings, newest first."""
    import contextlib
    import json

    found, unreadable = store.listing()
    entries, damaged = [], list(unreadable.values())
    for recording, manifest in found:
        if tags.items() <= manifest.tags.items() and host in (None, manifest.host):
            with contextlib.suppress(FileNotFoundError):  # removed just now
                entries.append(_entry(recording, manifest, damaged))
    entries = [entry for entry in entries if network is None or network in entry["networks"]]
    for problem in damaged:
        click.echo(f"warning: {text.printable(str(problem))}", err=True)
    if format_ == "json":
        click.echo(json.dumps(entries, indent=2))
    elif entries:
        _print_table(entries)
    elif found:
        click.echo(f"None of the {text.plural(len(found), 'recording')} matches.", err=True)
    else:
        click.echo(text.printable(f"There are no recordings in {store.path}. Try: layerscope demo"), err=True)


def _entry(recording: "Recording", manifest: "Manifest", damaged: list[InputError]) -> dict[str, Any]:
    from layerscope_server.store.checking import summary_of
    from layerscope_server.store.missing import losses
    from layerscope_server.store.networks import network_names

    if lost := losses(recording, manifest):
        damaged.append(InputError(lost))
    parts = recording.parts()
    try:
        summary = summary_of(parts[-1]) if parts and manifest.ending and not recording.unindexed(parts) else None
        before = summary_of(base) if (base := recording.base) else None  # summaries count from the stream's start
    except InputError as error:
        damaged.append(error)
        summary = before = None
    inferences = summary and summary.inferences - (before.inferences if before else 0)
    return {
        "id": recording.id,
        "started": manifest.started.isoformat(timespec="seconds"),
        "state": manifest.state,
        **{name: getattr(manifest, name) for name in ("process", "pid", "software", "peer", "host", "tags")},
        "networks": network_names(recording),
        "inferences": None if summary and summary.has_only_means else inferences,
        "spans": summary and summary.spans - (before.spans if before else 0),
        "disk_bytes": recording.disk_size(),
    }


def _print_table(entries: list[dict[str, Any]]) -> None:
    from layerscope_server.render.sections import Section, without_empty_columns
    from layerscope_server.render.table import TextConsole, print_rows

    section = Section("", labels=["Id", "Started", "Host", "Process", "Networks", "Tags", "State"])
    section.figures = ["Inferences", "Spans", "Size"]
    section.needs = {"Spans": 0, "Size": 1, "Host": 2, "Inferences": 3, "Started": 4}
    for entry in entries:
        started = entry["started"][:16].replace("T", " ")
        tags = ",".join(f"{key}={value}" for key, value in entry["tags"].items())
        counts = ("" if entry[name] is None else f"{entry[name]:,}" for name in ("inferences", "spans"))
        labels = map(
            text.printable,
            (
                entry["id"],
                started,
                entry["host"] or "",
                entry["process"],
                text.a_few(entry["networks"], 2),
                tags,
                entry["state"],
            ),
        )
        section.rows.append([*labels, *counts, text.size(entry["disk_bytes"])])
    print_rows(TextConsole(file=sys.stdout), without_empty_columns(section))
