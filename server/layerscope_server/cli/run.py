"""`layerscope run`"""

import functools
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click
from click.core import ParameterSource

from layerscope_server.cli.diff import check_flags, check_options, conclude
from layerscope_server.cli.options import require_server_extra, store_option
from layerscope_server.cli.output import check_output, opened, progress_bar, say
from layerscope_server.cli.report import report_options, write_reports
from layerscope_server.cli.selecting import TIME, Flags
from layerscope_server.errors import InputError
from layerscope_server.runtimes import RUNTIMES, Setup, recorded

if TYPE_CHECKING:
    from layerscope_server.store.folder import Store
    from layerscope_server.store.recording import Recording

_WARMUP, _MOST_CANDIDATES = 5, 16
_MOST_WITH_NODES = 500  # runs after the warm-up; ONNX Runtime holds their events in memory
_SECONDS_FOR_MODELS, _SECONDS_FOR_COMMANDS = 50, 300
_OF_MODELS = "dim", "shape", "files", "runtime", "provider", "threads", "vary", "runs"
_OF_COMPARING = "fail_above", "min_share", "fail_undecided", "time_limit", "wall_clock"


def _assignments(_: click.Context, parameter: click.Parameter, values: Sequence[str]) -> dict[str, str]:
    for value in values:
        if "=" not in value:
            raise click.BadParameter(f"{value!r} is not {parameter.metavar}.")
    return {name: setting for name, _, setting in (value.partition("=") for value in values)}


@dataclass(frozen=True, slots=True)
class _Asked:
    """The command line."""

    model: Sequence[Path]
    commands: Sequence[str]
    auto: bool
    runs: int
    dim: dict[str, str]
    shape: dict[str, str]
    files: dict[str, str]
    runtime: str | None
    provider: Sequence[str]
    threads: int | None
    vary: dict[str, str]
    fail_above: float | None
    min_share: float
    fail_undecided: bool
    time_limit: int | None
    wall_clock: bool
    format_: str
    output: Path | None
    flags: Flags
    store: "Store"


@click.command("run")
@click.argument("model", nargs=-1, type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.option("--runs", type=click.IntRange(1), default=50, show_default=True, help="How many runs to count.")
@click.option("--dim", multiple=True, metavar="NAME=SIZE", callback=_assignments, help="Size a named dimension.")
@click.option("--shape", multiple=True, metavar="INPUT=1x3x224x224", callback=_assignments, help="Shape an input.")
@click.option("--input", "files", multiple=True, metavar="INPUT=FILE.npy", callback=_assignments, help="Give an input.")
@click.option("--runtime", type=click.Choice(RUNTIMES), help="By default, openvino for a .xml, and else onnxruntime.")
@click.option(
    "--provider",
    multiple=True,
    metavar="NAME",
    help="An execution provider, such as cuda, or OpenVINO's device. By default, cpu.",
)
@click.option(
    "--threads",
    type=click.IntRange(1, 1024),
    help="Threads for one node. By default, one for each core, or just 1 in a comparison.",
)
@click.option(
    "--vary",
    multiple=True,
    metavar="KEY=A,B",
    callback=_assignments,
    help="Compare these values of threads, runtime, provider, batch or a named dimension.",
)
@click.option(
    "--command", "commands", multiple=True, help="Compare commands in place of models. Give it twice or more."
)
@click.option("--auto", is_flag=True, help="Instrument the commands' PyTorch models and ONNX Runtime sessions.")
@check_options
@click.option("--time-limit", type=TIME, help="For a comparison. By default, 50s for models and 5m for commands.")
@click.option("--wall-clock", is_flag=True, help="In a comparison, keep the time in which other work had the CPU.")
@report_options
@store_option
def command(**given: Any) -> int:
    """Run an ONNX or OpenVINO model on made-up inputs, and report on it. Or compare several, by turns.

    One model runs 5 more times first, unless --warmup says otherwise. --dim, --shape, --input, --provider and --vary
    may be repeated.

    Several models, values of --vary or commands take turns until the answer is clear, and the first is the base. The
    exit status is then as for `diff`.
    """
    require_server_extra()
    asked = _Asked(**given)
    if bool(asked.model) == bool(asked.commands) or len(asked.commands) == 1:
        raise click.UsageError("Give one or more models, or else --command twice or more.")
    _refuse(
        _OF_MODELS if asked.commands else ["auto"], "does not go with " + ("--command" if asked.commands else "a model")
    )
    check_output(asked.output, asked.model)
    try:
        if asked.commands or asked.vary or asked.model[1:]:
            return _compare(asked)
        _refuse(_OF_COMPARING, "needs something to compare: give two models, or --vary")
        _report(asked)
    except ModuleNotFoundError as error:
        package = "openvino" if error.name == "openvino" else "onnxruntime"
        raise InputError(f"this command needs {error.name}: `pip install {package}`") from None
    return 0


def _refuse(names: Sequence[str], why: str) -> None:
    context = click.get_current_context()
    for each in context.command.params:
        if each.name in names and context.get_parameter_source(each.name) == ParameterSource.COMMANDLINE:
            raise click.UsageError(f"{each.opts[0]} {why}.")


def _report(asked: _Asked) -> None:
    from layerscope_server.store.importing import import_capture
    from layerscope_server.upkeep.summaries import summarise

    [model], warmup = asked.model, _WARMUP if asked.flags.warmup is None else asked.flags.warmup
    asked.store.create()
    with tempfile.TemporaryDirectory(prefix="layerscope-") as scratch:
        capture = Path(scratch, "capture.bin")
        setup = Setup(path=model, runtime=asked.runtime, providers=asked.provider, threads=asked.threads)
        with_nodes = min(asked.runs, _MOST_WITH_NODES)
        with recorded(setup, capture, warmup, with_nodes) as loaded, progress_bar("Running") as progress:
            feed = loaded.make_inputs(asked.dim, asked.shape, asked.files, say)
            for number in range(warmup + asked.runs):
                loaded.run(feed)
                progress(number + 1, warmup + asked.runs)
            loaded.end_node_times()
        recording = import_capture(asked.store, capture, made_here=model.name)
    summarise(recording)
    with opened([recording]) as snapshots:
        write_reports([snapshots], replace(asked.flags, warmup=warmup), asked.format_, asked.output)
    say(f"See it again with: layerscope report {recording.id} --warmup {warmup}")


@dataclass(frozen=True, slots=True)
class _Players:
    play: "Callable[[int], list[Recording]]"
    names: Sequence[str]
    batches: Sequence[int | None]
    warmup: int | None
    on_cpu: bool
    seconds: float


def _players(asked: _Asked) -> _Players:
    warmup = asked.flags.warmup
    if commands := asked.commands:
        from layerscope_server.paired.commands import CommandRounds, words_of

        list(map(words_of, commands))
        play = CommandRounds(asked.store, commands, asked.auto)
        return _Players(play, commands, [None] * len(commands), warmup, True, _SECONDS_FOR_COMMANDS)
    from layerscope_server.paired import models

    first = models.Candidate(
        path=asked.model[0], runtime=asked.runtime, providers=asked.provider, threads=asked.threads or 1, dims=asked.dim
    )
    found = models.candidates(first, asked.model, {key: text.split(",") for key, text in asked.vary.items()})
    if not 2 <= len(found) <= _MOST_CANDIDATES:
        raise click.UsageError(f"A comparison takes 2 to {_MOST_CANDIDATES} candidates, and these are {len(found):,}.")
    warmup = models.WARMUP if warmup is None else warmup
    return _Players(
        models.ModelRounds(asked.store, found, asked.shape, asked.files, warmup, say),
        [each.name for each in found],
        [each.batch for each in found],
        warmup,
        all(each.stays_on_its_thread for each in found),
        _SECONDS_FOR_MODELS,
    )


def _compare(asked: _Asked) -> int:
    from layerscope_server.diff import outline, runs
    from layerscope_server.diff.compute import compare
    from layerscope_server.paired import table
    from layerscope_server.paired.rounds import Match

    _refuse(["runs", "percentiles"], "does not go with a comparison")
    check_flags(asked.fail_above, asked.fail_undecided)
    if asked.format_ in ("csv", "html"):
        raise click.UsageError("A comparison is a table, JSON or Markdown.")
    flags, players = asked.flags, _players(asked)
    tags = {runs.CLOCK: runs.ON_CPU} if players.on_cpu and not asked.wall_clock else {}
    tags |= {} if players.warmup is None else {runs.WARMUP: str(players.warmup)}
    judge = functools.partial(
        compare, network=flags.network, by=flags.by, fail_above=asked.fail_above, min_share=asked.min_share
    )
    match = Match(players.play, players.names, flags.selection, flags.grouping(), judge, tags)
    asked.store.create()
    with progress_bar("Taking turns") as progress:
        diffs = match.settle(players.seconds if asked.time_limit is None else asked.time_limit / 1e9, progress)
    flags.grouping().check([layer for run in match.rounds[0] for layer in run.layers])
    sources = [match.terms(side) for side in range(len(players.names))]
    if diffs[1:] or asked.vary:
        answer = table.present(table.standings(players.names, sources, players.batches, diffs))
    else:
        answer = outline.present(diffs[0], flags.showing())
        say(f"See it again with: layerscope diff {' '.join(sources)}")
    return conclude(answer, diffs, asked.format_, asked.output, fail_undecided=asked.fail_undecided)
