"""`layerscope diff`"""

import contextlib
import math
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import click

from layerscope_server.archive.location import Location
from layerscope_server.cli import selecting
from layerscope_server.cli.options import combined, complete_source, give_way_to, output_options, store_option
from layerscope_server.cli.output import check_output, opened, progress_bar, say, write_answers
from layerscope_server.errors import InputError
from layerscope_server.render.answer import Answer
from layerscope_server.sources.finding import find_sources, is_terms

if TYPE_CHECKING:
    from layerscope_server.diff.model import Diff
    from layerscope_server.store.folder import Store


def _percentage(text: str) -> float:
    value = float(str(text).removesuffix("%"))
    if not 0 <= value < math.inf:
        raise ValueError(f"{text!r} is not a percentage of 0 or more.")
    return value


check_options = combined(
    click.option(
        "--fail-above",
        type=_percentage,
        metavar="PERCENT",
        help="Exit with 1 if a layer or the whole inference is slower by more than this, with confidence.",
    ),
    click.option(
        "--min-share",
        type=_percentage,
        default="1",
        metavar="PERCENT",
        help="Layers with less of the inference than this do not fail the check. By default, 1.",
    ),
    click.option("--fail-undecided", is_flag=True, help="Also exit with 1 if the noise leaves the check undecided."),
)


@click.command("diff", epilog=selecting.SOURCE_HELP)
@click.argument("base", shell_complete=complete_source)
@click.argument("new", shell_complete=complete_source)
@check_options
@click.option("--relative", is_flag=True, help="Measure each layer against the median layer, for a noisy machine.")
@selecting.flags_options(*selecting.SELECTING, "by", *selecting.SHOWING)
@output_options("table", "json", "markdown")
@selecting.from_option
@store_option
def command(
    base: str,
    new: str,
    fail_above: float | None,
    min_share: float,
    fail_undecided: bool,
    relative: bool,
    archive: Location | None,
    flags: selecting.Flags,
    format_: str,
    output: Path | None,
    store: "Store",
) -> int:
    """Show what changed, layer by layer.

    BASE and NEW are each a SOURCE. With several on a side, the intervals allow for the variation between runs.
    Unless --warmup says otherwise, a tenth of each network's requests or inferences is left out, from 1 to 100.

    With --fail-above, the exit status is 0 if the check passed, 1 if it failed, and 2 if it could not be made. If
    the noise leaves it undecided, the status is 0, or 1 with --fail-undecided.
    """
    check_flags(fail_above, fail_undecided)
    found = {"BASE": find_sources(store, base, archive), "NEW": find_sources(store, new, archive)}
    give_way_to(*found["BASE"], *found["NEW"])
    from layerscope_server.diff.compute import compare, pieces_to_compare, read_runs, sample_of
    from layerscope_server.diff.outline import present

    check_output(output, found["BASE"] + found["NEW"])
    notes, sides = [], {}
    with contextlib.ExitStack() as stack:
        for (side, sources), text in zip(found.items(), (base, new), strict=True):
            drawn = sample_of(sources) if is_terms(text) else sources
            if len(drawn) < len(sources):
                notes.append(f"Of the {len(sources):,} recordings of {text}, {len(drawn):,} were drawn at random.")
            sides[side] = stack.enter_context(opened(drawn))
        both, grouping, runs = flags.selection(sides["BASE"] + sides["NEW"]), flags.grouping(), []
        pieces = pieces_to_compare(both, grouping)
        for side, snapshots in sides.items():
            with progress_bar(f"Reading {side}") as progress:
                runs.append(read_runs(both.of(*snapshots), grouping, pieces, progress))
    before, after = runs
    diff = compare(
        before, after, fail_above=fail_above, min_share=min_share, network=flags.network, relative=relative, by=flags.by
    )
    declared = [layer for run in (*before, *after) for layer in run.layers]
    grouping.check(declared)
    diff.notes += notes + grouping.caveats(declared)
    return conclude(present(diff, flags.showing()), [diff], format_, output, fail_undecided=fail_undecided)


def check_flags(fail_above: float | None, fail_undecided: bool) -> None:
    if fail_undecided and fail_above is None:
        raise click.UsageError("--fail-undecided needs --fail-above.")


def conclude(
    answer: Answer, diffs: "Sequence[Diff]", format_: str, output: Path | None, *, fail_undecided: bool
) -> int:
    """Write the answer, and give the exit status."""
    from layerscope_server.diff.model import Outcome

    try:
        write_answers([answer], format_, output)
    except BrokenPipeError:  # a reader that has seen enough must not turn a failed check into a pass
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    failed, undecided = ([x for x in diffs if x.outcome == each] for each in (Outcome.FAILED, Outcome.UNDECIDED))
    if not failed and (unmade := next((diff for diff in undecided if diff.undecided), None)):
        raise InputError(f"the check could not be made. {unmade.summary}")
    if (worst := failed or undecided) and (output or format_ != "table" or not sys.stdout.isatty()):
        say(f"layerscope: the check {'failed' if failed else 'is undecided'}. {worst[0].summary}")
    return int(bool(failed or (undecided and fail_undecided)))
