"""What changed between two sets of runs, layer by layer. Each recording is first reduced to a `Run`."""

import random
from collections.abc import Iterator, Sequence
from typing import TypeVar

from layerscope_server.archive.storage import in_parallel
from layerscope_server.diff.gate import judge
from layerscope_server.diff.matching import match_networks
from layerscope_server.diff.model import Diff, Source
from layerscope_server.diff.network import Compared, compare_network
from layerscope_server.diff.runs import read_run
from layerscope_server.diff.sample import Run
from layerscope_server.diff.settings import differences, in_words
from layerscope_server.diff.sides import Side, gather
from layerscope_server.query.conditions import Piece
from layerscope_server.query.estimates import CONFIDENCE
from layerscope_server.query.grouping import Grouping
from layerscope_server.query.selection import Selection
from layerscope_server.query.splitting import implied_key, pieces_of
from layerscope_server.store.captures import Progress, no_progress
from layerscope_server.store.snapshot import Snapshot

MOST_RUNS = 200
"""Of a side that is selected by terms. More would narrow the intervals little, and take minutes."""
_AT_ONCE = 4
_T = TypeVar("_T")


def sample_of(sources: Sequence[_T]) -> list[_T]:
    """At most `MOST_RUNS` of them, always the same, in their order."""
    drawn = random.Random(0).sample(range(len(sources)), min(len(sources), MOST_RUNS))
    return [sources[place] for place in sorted(drawn)]


def pieces_to_compare(both: Selection, grouping: Grouping) -> list[Piece]:
    """Unasked, phases are compared apart: among decode steps, an encoder's runs would be trimmed off as stalls."""
    key = grouping.split or implied_key(both.sources)
    pieces = pieces_of(both, key) if key else []
    return pieces if grouping.split or pieces[1:] else []


def read_runs(
    side: Selection, grouping: Grouping, pieces: Sequence[Piece] = (), progress: Progress = no_progress
) -> list[Run]:
    def read(source: Snapshot) -> Run:
        return read_run(side.of(source), grouping, pieces, among=len(side.sources))

    runs = []
    for run in in_parallel(read, side.sources, _AT_ONCE, remote=len(side.sources) > 1):
        runs.append(run)
        progress(len(runs), len(side.sources))
    return runs


def compare(
    base: Sequence[Run],
    new: Sequence[Run],
    *,
    fail_above: float | None = None,
    min_share: float = 1.0,
    network: int | str | None = None,
    relative: bool = False,
    by: str = "layer",
) -> Diff:
    """`fail_above` and `min_share` are in percent. `network` is a `Selection`'s, and may be on either side.

    With `relative`, each layer's change is measured against that of its network's median layer.
    """
    diff = Diff(
        by=by,
        fail_above_percent=fail_above,
        min_share_percent=min_share,
        confidence=CONFIDENCE,
        paired=_took_turns(base, new),
        warmup=next((run.warmup for run in new), None),
        base=[Source(id=run.id, process=run.process, loss=run.loss, notes=run.notes) for run in base],
        new=[Source(id=run.id, process=run.process, loss=run.loss, notes=run.notes) for run in new],
    )
    chosen = Selection((), network=network).networks([run.network_names for run in (*base, *new)])
    compared, passed_over, rounds = list[Compared](), [], [run.round for run in (*base, *new)]
    for piece in dict.fromkeys(network.piece for run in (*base, *new) for network in run.networks):
        found = [[each for each in run.networks if each.piece == piece] for run in (*base, *new)]
        if all(each.is_minor for own in found for each in own):
            passed_over.append(f"Not compared, for being few and brief: the inferences with {piece}.")
            continue
        of_base, of_new = (gather(found[x], rounds[x], chosen[x]) for x in (slice(len(base)), slice(len(base), None)))
        for before, after in _pair_up(diff, of_base, of_new, piece):
            compared.append(
                compare_network(before, after, paired=diff.paired, relative=relative, by_layer=by == "layer")
            )
            compared[-1].result.split = str(piece) if piece else None
    diff.networks = [each.result for each in compared]
    judge(diff, compared, relative=relative)
    diff.differences = differences(base, new, chosen)
    diff.notes = [*in_words(diff.differences), *diff.notes, *passed_over]
    known = {run.fingerprint for run in base if run.fingerprint}
    if again := next((run.id for run in new if run.fingerprint in known), None):
        diff.notes.append(f"{again} is on both sides, under this name or another.")
    return diff


def _took_turns(base: Sequence[Run], new: Sequence[Run]) -> bool:
    ours, theirs = ({run.round for run in side} for side in (base, new))
    return None not in ours and ours == theirs and len(base) == len(ours) == len(new) > 1


def _pair_up(diff: Diff, before: list[Side], after: list[Side], piece: Piece | None) -> Iterator[tuple[Side, Side]]:
    """Notes the networks that have no partner, and gives those that have one."""
    partners = match_networks([side.graph for side in before], [side.graph for side in after])
    matched = set(partners.values())
    for side in (*before, *after) if piece else ():
        side.graph = side.graph._replace(name=f"{side.graph.name}, {piece}")
    diff.removed_networks += [side.graph.name for i, side in enumerate(before) if side.chosen and i not in partners]
    diff.added_networks += [side.graph.name for j, side in enumerate(after) if side.chosen and j not in matched]
    return ((before[i], after[j]) for i, j in sorted(partners.items()) if before[i].chosen or after[j].chosen)
