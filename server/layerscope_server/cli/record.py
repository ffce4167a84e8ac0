"""`layerscope record`"""

import signal
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import click

from layerscope_server.cli.options import collector_options, require_server_extra
from layerscope_server.cli.output import check_output, opened, say
from layerscope_server.cli.report import report_options, write_reports
from layerscope_server.cli.selecting import Flags
from layerscope_server.text import ARMNN_OPTIONS

if TYPE_CHECKING:
    from layerscope_server.store.folder import Store
    from layerscope_server.store.recording import Recording
    from layerscope_server.store.snapshot import Snapshot


@click.command("record", context_settings={"allow_interspersed_args": False})
@click.argument("program", metavar="-- COMMAND...", nargs=-1, required=True, type=click.UNPROCESSED)
@click.option("--auto", is_flag=True, help="Instrument a program's PyTorch, ONNX Runtime and llama.cpp models.")
@click.option("--operators", is_flag=True, help="Show the operators inside PyTorch's modules, for a few inferences.")
@report_options
@collector_options("a free port on 127.0.0.1")
def command(
    program: Sequence[str],
    auto: bool,
    operators: bool,
    format_: str,
    output: Path | None,
    flags: Flags,
    listen: Sequence[str],
    armnn: bool,
    counter_period: int,
    store: "Store",
) -> int:
    """Run a command, and report on what it sent.

    The command finds the collector through LAYERSCOPE_ADDRESS, or on Arm NN's socket. The exit status is
    the command's.
    """
    require_server_extra()
    from layerscope.auto import auto_environment, why_not_profiled
    from layerscope_server.collector.running import record
    from layerscope_server.collector.settings import Admission, Settings
    from layerscope_server.logs import logging_to_stderr

    check_output(output)
    environment = auto_environment(program[0]) if auto else {}
    environment |= {"LAYERSCOPE_OPERATORS": "1"} if operators else {}
    with logging_to_stderr():
        settings = Settings(store, Admission(counter_period_us=counter_period * 1000))
        outcome = record(program, listen, settings, armnn=armnn, environment=environment)
    if outcome.forced:
        return 128 + signal.SIGINT
    recordings = sorted(outcome.recordings, key=lambda recording: recording.manifest().started_unix_ns)
    if recordings:
        _report_on(recordings, flags, format_, output)
    elif auto and (reason := why_not_profiled(program[0])):
        say(f"This build of llama.cpp was not profiled: {reason}.")
    elif auto:
        say("No PyTorch model was called, and no ONNX Runtime session was made. Python's -E, -I and -S defeat --auto.")
        say("Nor did llama.cpp evaluate anything, unless it was linked statically or said why it was not profiled.")
    else:
        say("No runtime connected.")
        say(ARMNN_OPTIONS if outcome.had_armnn_socket else f"Arm NN's socket was not ours. {ARMNN_OPTIONS}")
        say("A Python program calls layerscope.connect(), with no address. For PyTorch or ONNX Runtime, add --auto.")
    return outcome.status


def _report_on(recordings: "list[Recording]", flags: Flags, format_: str, output: Path | None) -> None:
    """With `--network` or a condition on attributes, all are added up, as not all need have what is asked for."""
    with opened(recordings) as snapshots:
        runs = [snapshots] if flags.network or flags.where or flags.split else _runs(snapshots)
        write_reports(runs, flags, format_, output)
    largest = max(runs, key=lambda run: sum(snapshot.spans for snapshot in run))
    say(f"See {'the largest' if runs[1:] else 'it'} again with: layerscope report {_ids(largest)}")
    if runs[1:]:
        say(f"See them all in one with: layerscope report {_ids(snapshots)}")


def _ids(snapshots: "list[Snapshot]") -> str:
    return ",".join(each.id for each in snapshots)


def _runs(snapshots: "list[Snapshot]") -> "list[list[Snapshot]]":
    if not snapshots[1:]:
        return [snapshots]
    from layerscope_server.query.workers import group_workers

    return group_workers(snapshots)
