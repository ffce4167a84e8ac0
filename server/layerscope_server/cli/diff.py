"""`layerscope diff`"""

import math
import os
import re
import sys
from pathlib import Path
from typing import TYPE_CHECKING

import click

from layerscope_server.archive.location import Location
from layerscope_server.cli.answering import answer_options, opened
from layerscope_server.cli.options import archive_option, complete_source, give_way_to, store_option
from layerscope_server.errors import InputError
from layerscope_server.sources.finding import find_source

if TYPE_CHECKING:
    from layerscope_server.store.folder import Store
    from layerscope_server.store.recording import Recording


def _percentage(text: str) -> float:
    value = float(str(text).removesuffix("%"))
    if not 0 <= value < math.inf:
        raise ValueError(f"{text!r} is not a percentage of 0 or more.")
    return value


def find_side(store: "Store", side: str) -> "list[Recording | Path]":
    """The sources that BASE or NEW stands for."""
    sources: list[Recording | Path] = []
    for name in [side] if os.path.exists(side) else side.split(","):
        if not name:
            raise InputError(f"a source in {side!r} is empty")
        if os.path.isdir(name):
            files = sorted(path for path in Path(name).iterdir() if path.is_file() and not path.name.startswith("."))
            if not files:
                raise InputError(f"there are no files in {name}")
            sources += files
        else:
            sources.append(find_source(store, name))
    # One run counted twice would look like two that agree perfectly.
    if len({os.path.realpath(each if isinstance(each, Path) else each.path) for each in sources}) < len(sources):
        raise InputError(f"{side} names a recording more than once")
    return sources


def is_selection(side: str, archive: Location | None) -> bool:
    """A file of that name wins."""
    if not re.match(r"[\w.-]+=", side) or os.path.exists(side) or os.path.exists(side.partition(",")[0]):
        return False
    if not archive:
        raise InputError(f"there is no file {side}; to select recordings from an archive, give --from")
    return True


@click.command("diff")
@click.argument("base", shell_complete=complete_source)
@click.argument("new", shell_complete=complete_source)
@click.option(
    "--fail-above",
    type=_percentage,
    metavar="PERCENT",
    help="Exit with 1 if a layer or the whole inference is slower by more than this, with confidence.",
)
@click.option(
    "--min-share",
    type=_percentage,
    default="1",
    metavar="PERCENT",
    help="Layers with less of the inference than this do not fail the check. By default, 1.",
)
@click.option(
    "--warmup",
    type=click.IntRange(0),
    metavar="N",
    help="Leave out each network's first N inferences. By default, a tenth of them, from 1 to 100.",
)
@click.option("--relative", is_flag=True, help="Measure each layer against the median layer, for a noisy machine.")
@click.option("--all", "everything", is_flag=True, help="Show every layer, not only the changed and the largest.")
@archive_option("--from", "The archive that selections are made from.")
@answer_options
@store_option
def command(
    base: str,
    new: str,
    fail_above: float | None,
    min_share: float,
    warmup: int | None,
    relative: bool,
    everything: bool,
    archive: Location | None,
    network: str | None,
    format_: str,
    output: Path | None,
    store: "Store",
) -> int:
    """Show what changed, layer by layer.

    BASE and NEW are each a recording's id, `latest`, a capture or profile file, a folder of such files, or several
    of those with commas between. With several, the intervals allow for the variation between runs.

    With --from, either may be a selection of archived recordings, as for `fleet`: model=v3,board=a53.

    With --fail-above, the exit status is 0 if the check passed, 1 if it failed, and 2 if it could not be made.
    """
    sides = [[] if is_selection(side, archive) else find_side(store, side) for side in (base, new)]
    for source in (*sides[0], *sides[1]):
        give_way_to(source)
    from layerscope_server.cli.output import check_output, open_source, progress_bar, say
    from layerscope_server.diff import outline as diff_outline
    from layerscope_server.diff.compute import Run, compare, summarise
    from layerscope_server.diff.model import Outcome
    from layerscope_server.render import answer as answers

    def run(source: "Recording | Path") -> Run:
        with open_source(source) as snapshot:
            return summarise(snapshot, warmup=warmup)

    def selected(side: str) -> list[Run]:
        from layerscope_server.fleet.sides import selected_runs

        assert archive
        with progress_bar(f"Reading {'BASE' if side is base else 'NEW'}") as progress:
            runs, count = selected_runs(archive, side, warmup, progress)
        if len(runs) < count:
            notes.append(f"Of the {count:,} recordings of {side}, {len(runs):,} were drawn at random.")
        return runs

    check_output(output)
    for source in (*sides[0], *sides[1]):
        check_output(output, source)
    notes: list[str] = []
    before, after = (list(map(run, own)) or selected(side) for own, side in zip(sides, (base, new), strict=True))
    diff = compare(before, after, fail_above=fail_above, min_share=min_share, network=network, relative=relative)
    diff.notes += notes
    try:
        with opened(output) as file:
            answers.write(diff, diff_outline.outline(diff, everything=everything), format_, file)
    except BrokenPipeError:  # a reader that has seen enough must not turn a failed check into a pass
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    if diff.outcome == Outcome.UNDECIDED:
        raise InputError(f"the check could not be made. {diff.summary}")
    if diff.outcome == Outcome.FAILED and (output or format_ != "table" or not sys.stdout.isatty()):
        say(f"layerscope: the check failed. {diff.summary}")
    return int(diff.outcome == Outcome.FAILED)
