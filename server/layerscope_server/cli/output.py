"""Progress on standard error, and reports on standard output or in a file."""

import contextlib
import importlib
import sys
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import click

from layerscope_server.cli.answering import opened
from layerscope_server.errors import InputError
from layerscope_server.importers.files import open_file
from layerscope_server.render import FORMATS
from layerscope_server.report.compute import build_report
from layerscope_server.report.model import Report
from layerscope_server.report.outline import describe_coverage, describe_loss
from layerscope_server.store.captures import Progress
from layerscope_server.store.recording import Recording
from layerscope_server.store.snapshot import Snapshot, open_snapshot
from layerscope_server.text import printable

_QUIET_SECONDS = 0.5


def say(message: str) -> None:
    click.echo(printable(message), err=True)


@contextlib.contextmanager
def progress_bar(description: str) -> Iterator[Progress]:
    """Shown only on a terminal, and only once the work has proved long."""
    shown_from = time.monotonic() + _QUIET_SECONDS if sys.stderr.isatty() else float("inf")
    bars: list[tuple[Any, int]] = []
    with contextlib.ExitStack() as stack:

        def update(done: int, total: int | None) -> None:
            if not bars and time.monotonic() >= shown_from:
                import rich.console
                import rich.progress

                bar = rich.progress.Progress(console=rich.console.Console(stderr=True), transient=True)
                bars.append((stack.enter_context(bar), bar.add_task(description)))
            for bar, task in bars:
                bar.update(task, completed=done, total=total)

        yield update


def check_output(output: Path | None, source: Recording | Path | None = None) -> None:
    """Before the work, so that none is wasted."""
    if output and not output.parent.is_dir():
        raise InputError(f"cannot write {output}: there is no folder {output.parent}")
    if output and isinstance(source, Path) and output.is_file() and source.is_file() and output.samefile(source):
        raise InputError(f"{output} is the input itself, and would be overwritten")


@contextlib.contextmanager
def open_source(source: Recording | Path) -> Iterator[Snapshot]:
    """What any command's SOURCE stands for: a recording, a capture file or a profile file."""
    with contextlib.ExitStack() as stack:
        with progress_bar("Indexing") as progress:
            snapshot = stack.enter_context(open_snapshot(source, progress, open_file))
        yield snapshot


def make_report(source: Recording | Path, warmup: int, by: str, format_: str) -> Report:
    with open_source(source) as snapshot:
        if format_ == "html":
            from layerscope_server.viewer.offline import illustrate

            return illustrate(snapshot, warmup=warmup, by=by)
        return build_report(snapshot, warmup=warmup, by=by)


def write_reports(reports: Sequence[Report], format_: str, output: Path | None) -> None:
    writer = importlib.import_module(f"layerscope_server.{FORMATS[format_]}")
    with opened(output) as file:
        writer.write(reports, file)
    if format_ == "csv":  # which has no place for them
        for report in reports:
            loss = describe_loss(report.loss)
            found = [
                line
                for network in report.networks
                for line in (*describe_coverage(network), *(f.text for f in network.findings))
            ]
            for line in found + ([f"Loss: {loss}"] if loss else []) + report.notes:
                say(line)
