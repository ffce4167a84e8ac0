"""Whether a comparison passes its check."""

import math
from collections.abc import Iterator, Sequence

from layerscope_server.diff import means
from layerscope_server.diff.folding import folded
from layerscope_server.diff.model import BlockChange, Change, Diff, Kind, NetworkDiff, Outcome, Verdict
from layerscope_server.diff.network import Compared
from layerscope_server.diff.notes import listed, notes, weighs
from layerscope_server.diff.turns import FEWEST_TURNS
from layerscope_server.query.estimates import FEWEST

_HAVE_TO_PASS = Kind.INFERENCE, Kind.TOKEN  # A layer has only to show no strong signs.
_MOST_TIMES = 100  # as many runs. Beyond that, more is no advice.


def judge(diff: Diff, compared: Sequence[Compared], *, relative: bool) -> None:
    """Fill in the intervals, and all that follows from them."""
    limit, tests = diff.fail_above_percent or 0, sum(each.tests() for each in compared)
    for each in compared:
        alone, network = each.settle(max(tests, 1), len(compared)), each.result
        if network.edits and abs(network.edits.change_percent or 0) < diff.min_share_percent:
            network.edits = None
        if network.token and 100 * abs(each.added_pause_ns) < diff.min_share_percent * (
            network.token.base_ns or math.inf
        ):
            network.token = None
        for change in (line.change for line in each.lines if _is_checked(diff, network, line.change)):
            assert change.low_percent is not None
            change.regressed = change.low_percent > limit
            has_signs = alone[id(change)] > limit or (change.low_percent > 0 and (change.change_percent or 0) > limit)
            is_open = (change.high_percent or 0) > limit if change.kind in _HAVE_TO_PASS else has_signs
            change.suspect = bool(limit) and is_open and not change.regressed
        network.changed = folded(each.lines, edits_fail=bool(network.edits and network.edits.regressed))
    diff.regressions = [layer for network in diff.networks for layer in network.layers if layer.regressed]
    diff.regressions.sort(key=lambda change: -change.added_ns)
    diff.undecided, diff.notes = list(_undecided(diff)), list(notes(diff, relative))
    slower = [change for network in diff.networks for change in headline(network) if change.regressed]
    diff.unsettled = [] if slower else list(_unsettled(diff, limit))

    by = f" by more than {limit:g}%" if limit else ""
    if slower:
        outcome, diff.summary = Outcome.FAILED, f"Slower{by}: {listed(diff, slower, figures=True)}."
    elif diff.undecided or diff.unsettled:
        outcome, diff.summary = Outcome.UNDECIDED, (diff.undecided or diff.unsettled)[0]
    else:
        outcome, diff.summary = Outcome.PASSED, f"Nothing is clearly slower{by}."
        if any(change.verdict == Verdict.SLOWER for network in diff.networks for change in network.changed) and not by:
            diff.summary = f"Nothing with {diff.min_share_percent:g}% of the time or more is clearly slower."
    seen = [x.inference for x in diff.networks if x.outlook and x.outlook.seen_low_percent > limit]
    if seen and not slower:
        diff.summary += f" These runs do show {listed(diff, seen, figures=True)} slower{by}, but a rerun need not."
    rests = [x.no_layer for x in diff.networks if x.no_layer and x.no_layer.verdict == Verdict.SLOWER]
    if not slower and (rests := [x for x in rests if weighs(diff, x) and (x.low_percent or 0) > limit]):
        diff.summary += f" Slower, but not checked: {listed(diff, rests, figures=True)}."
    if faster := [x for network in diff.networks for x in headline(network) if x.verdict == Verdict.FASTER]:
        diff.summary += f" Faster: {listed(diff, faster, figures=True)}."
    if diff.fail_above_percent is not None:
        diff.outcome = outcome


def headline(network: NetworkDiff) -> list[Change]:
    """The rows that a summary counts."""
    return [*network.wholes, *(network.changed if network.equal_work else ())]


def _is_checked(diff: Diff, network: NetworkDiff, change: Change) -> bool:
    if change.low_percent is None or change.kind == Kind.NO_LAYER:
        return False
    if change.kind == Kind.INFERENCE:
        return True
    if change.kind == Kind.TOKEN:
        return change is network.token
    if change.kind == Kind.EDITS:  # They may have taken work off other layers.
        is_open = (network.inference.high_percent or 0) > (diff.fail_above_percent or 0)
        return change is network.edits and network.equal_work and is_open
    return network.equal_work and weighs(diff, change) and (not isinstance(change, BlockChange) or change.twins > 1)


def _undecided(diff: Diff) -> Iterator[str]:
    if not diff.networks and not (diff.added_networks and diff.removed_networks):
        side = "the new side has" if diff.removed_networks else "the base has" if diff.added_networks else "there are"
        yield f"Nothing was compared: {side} no inferences to match."
    elif not diff.networks:
        yield "Nothing was compared: no network of the base has the name or the layers of a new one."
    else:
        yield from (f"{name} ran only in the base." for name in diff.removed_networks)
    for network in diff.networks:
        whole = network.inference
        before = any(x.base_ns for x in network.layers) or any(x.time_ns for x in network.removed)
        after = any(x.new_ns for x in network.layers) or any(x.time_ns for x in network.added)
        yield from means.undecided(network)
        if whole.verdict == Verdict.TOO_FEW:
            yield (
                f"{network.name} has too few inferences to compare: {whole.base_count:,} in the base and "
                f"{whole.new_count:,} in the new, after warm-up. A recording needs "
                f"{FEWEST_TURNS if diff.paired else FEWEST}."
            )
        elif (before or after) and all(x.verdict == Verdict.TOO_FEW for x in (*network.layers, *network.replaced)):
            lacking = f"the {'new side' if before else 'base'} has too few layer times"
            yield f"No layer of {network.name} was compared: {'none matches' if before and after else lacking}."


def _unsettled(diff: Diff, limit: float) -> Iterator[str]:
    rows = (x for n in diff.networks for x in (*n.wholes, *n.layers, *n.replaced, *n.tree))
    if not (suspects := [change for change in rows if change.suspect]):
        return
    suspects.sort(key=lambda change: -change.share)
    which = listed(diff, suspects, figures=True)
    yield f"A slowdown of more than {limit:g}% is neither shown nor ruled out for {which}."
    times = max(_times_as_much(change, limit) for change in suspects)
    if times > _MOST_TIMES:
        more = "More data is unlikely to settle it, as the change is too near the limit for this much noise."
    elif diff.paired:
        more = f"About {times:,} times the --time-limit should settle it."
    else:
        what = "runs" if all(network.between_runs or network.means for network in diff.networks) else "inferences"
        more = f"About {times:,} times as many {what} should settle it."
    yield more if diff.paired else f"{more} Letting the two take turns, with `layerscope run`, takes far less."


def _times_as_much(change: Change, limit: float) -> int:
    """If the change stays as it is, the margin has to shrink to its distance from the limit."""
    middle, high, bound = (
        math.log1p(max(x or 0, -99.9) / 100) for x in (change.change_percent, change.high_percent, limit)
    )
    return max(math.ceil(min((high - middle) / max(abs(middle - bound), 1e-9), 1e3) ** 2), 2)
