"""`layerscope export`"""

import contextlib
import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import IO, TYPE_CHECKING

import click

from layerscope_server.cli.options import give_way_to, output_option, source_argument, store_option
from layerscope_server.cli.service_options import Quantity
from layerscope_server.errors import InputError
from layerscope_server.exports import FORMATS, WHOLE, Outcome, Selection, export
from layerscope_server.sources.finding import find_source
from layerscope_server.text import plural

if TYPE_CHECKING:
    from layerscope_server.store.captures import Progress
    from layerscope_server.store.folder import Store
    from layerscope_server.store.snapshot import Snapshot

_UNITS = {"ns": 1, "us": 10**3, "ms": 10**6, "s": 10**9, "m": 60 * 10**9, "h": 3600 * 10**9, "d": 86400 * 10**9}
_TIME = Quantity("time", _UNITS | {"": 10**9}, "250ms or 1.5s")
_BINARY = ("perfetto", "otlp", "parquet")


def _numbers(_context: click.Context, _parameter: click.Parameter, text: str | None) -> tuple[int | None, int | None]:
    if text is None:
        return None, None
    found = re.fullmatch(r"([0-9]{1,18})(-([0-9]{0,18}))?", text)
    if not found or not int(found[1]) or int(found[3] or found[1]) < int(found[1]):
        raise click.BadParameter(f"{text!r} is not like 7, 10-20 or 100-, counting from 1.")
    return int(found[1]), None if found[3] == "" else int(found[3] or found[1])


@click.command("export")
@source_argument
@click.option("--format", "format_", type=click.Choice(list(FORMATS)), help="By default, by FILE's extension.")
@output_option
@click.option("--endpoint", metavar="URL", help="Send OTLP to this collector, as in http://localhost:4318.")
@click.option("--since", type=_TIME, help="Only from this long after the first span or sample.")
@click.option("--until", type=_TIME, help="Only up to this long after the first span or sample.")
@click.option("--inferences", metavar="N[-M]", callback=_numbers, help="Only these, counting from 1 in each network.")
@click.option("--network", metavar="NAME", help="Only this network, by name or id.")
@store_option
def command(
    source: str,
    format_: str | None,
    output: Path | None,
    endpoint: str | None,
    since: int | None,
    until: int | None,
    inferences: tuple[int | None, int | None],
    network: str | None,
    store: "Store",
) -> int:
    """Write a recording in the format of another tool.

    SOURCE is a recording's id or the start of it, `latest` (the default), a capture file or a profile file.
    """
    format_ = format_ or ("otlp" if endpoint else _format_of(output))
    if endpoint and (output or format_ != "otlp"):
        raise click.UsageError("--endpoint sends the format otlp, and writes no file.")
    if until is not None and until <= (since or 0):
        raise click.UsageError("--until must be later than --since.")
    if not endpoint and format_ in _BINARY:
        refuse_terminal(output, format_)
    first, last = inferences
    timed = since is not None or until is not None
    selection = Selection(start_ns=since, end_ns=until, relative=timed, network=network, first=first, last=last)
    found = find_source(store, source)
    give_way_to(found)
    from layerscope_server.cli.output import check_output, open_source, progress_bar, say

    check_output(output, found)
    with open_source(found) as snapshot:
        say_loss(snapshot)
        with progress_bar("Exporting") as progress:
            if endpoint:
                outcome, rejected = _send(snapshot, endpoint, selection, progress)
            else:
                with open_output(output) as file:
                    outcome, rejected = export(snapshot, format_, file, selection, progress), 0
    for note in outcome.notes:
        say(note)
    spans = plural(outcome.spans, "span") + f" of {snapshot.summary.spans - snapshot.pruned.spans:,}" * (
        selection != WHOLE
    )
    if endpoint:
        say(f"Sent {spans}." + f" The collector rejected {rejected:,}." * bool(rejected))
    elif _is_file(output):
        say(f"Wrote {spans} to {output}." + " Open it at ui.perfetto.dev." * (format_ in ("perfetto", "chrome")))
    return int(rejected > 0)


def _format_of(output: Path | None) -> str:
    name = output.name.lower() if output else ""
    if not (fitting := [key for key, format_ in FORMATS.items() if name.endswith(format_.extension)]):
        raise click.UsageError("Give --format, or a file whose extension tells it, as in -o trace.pftrace.")
    return max(fitting, key=lambda key: len(FORMATS[key].extension))


def _send(snapshot: "Snapshot", url: str, selection: Selection, progress: "Progress") -> tuple[Outcome, int]:
    from layerscope_server.exports.as_otlp import requests
    from layerscope_server.exports.extract import open_extract
    from layerscope_server.exports.otlp_http import Endpoint

    with contextlib.closing(Endpoint(url)) as endpoint, open_extract(snapshot, selection, progress) as extract:
        for request in requests(extract):
            endpoint.post(request)
    extract.outcome.notes += (f"The collector says: {message}" for message in endpoint.messages)
    return extract.outcome, endpoint.rejected


def say_loss(snapshot: "Snapshot", prefix: str = "") -> None:
    from layerscope_server.cli.output import say
    from layerscope_server.report.outline import describe_loss
    from layerscope_server.report.overview import overview

    report = overview(snapshot)
    for line in ([f"Loss: {loss}"] if (loss := describe_loss(report.loss)) else []) + report.notes:
        say(prefix + line)


def _is_file(output: Path | None) -> bool:
    return output is not None and str(output) != "-"


def refuse_terminal(output: Path | None, format_: str) -> None:
    if not _is_file(output) and sys.stdout.isatty():
        raise click.UsageError(f"The format {format_} is binary: give -o FILE.")


@contextlib.contextmanager
def open_output(output: Path | None) -> Iterator[IO[bytes]]:
    """A file appears whole or not at all. A pipe or a device is written as it is."""
    from layerscope_server.store.files import replacing

    if not output or not _is_file(output):
        yield sys.stdout.buffer
    elif output.exists() and not output.is_file():
        with output.open("wb") as file:
            yield file
    else:
        with contextlib.ExitStack() as stack:
            try:
                draft = stack.enter_context(replacing(Path(os.path.realpath(output)), durably=False))
                file = stack.enter_context(draft.open("wb"))
            except OSError as error:  # which would name the draft
                raise InputError(f"cannot write {output}: {error.strerror}") from None
            yield file
