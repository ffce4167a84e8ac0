"""Whether a comparison passes its check, and what a reader must know before trusting that."""

import statistics
from collections.abc import Iterator

from layerscope_server.diff.model import Change, Diff, NetworkDiff, Outcome, Verdict
from layerscope_server.query.estimates import FEWEST, FEWEST_RELATIVE
from layerscope_server.text import plural

_NAMED = 3
_MOST_LAYERS, _FEWEST_LAYERS = 0.8, 4  # for saying that layers changed together


def judge(diff: Diff, *, relative: bool) -> None:
    """Fill in `regressions`, `undecided`, `outcome`, `summary` and `notes`."""
    limit = diff.fail_above_percent or 0
    checked = [(network, change) for network in diff.networks for change in _checked(diff, network)]
    for network, change in checked:
        change.regressed = change.low_percent is not None and change.low_percent > limit
        if change.regressed and change is not network.inference:
            diff.regressions.append(change)
    diff.regressions.sort(key=lambda change: (change.base_ns or 0) - (change.new_ns or 0))
    slower = diff.regressions + [network.inference for network in diff.networks if network.inference.regressed]
    diff.undecided = list(_undecided(diff))
    diff.notes = list(_notes(diff, relative))

    by = f" by more than {limit:g}%" if limit else ""
    if slower:
        outcome, diff.summary = Outcome.FAILED, f"Slower{by}: {_listed(diff, slower, figures=True)}."
    elif diff.undecided:
        outcome, diff.summary = Outcome.UNDECIDED, diff.undecided[0]
    else:
        outcome, diff.summary = Outcome.PASSED, f"Nothing is clearly slower{by}."
        if any(change.verdict == Verdict.SLOWER for network in diff.networks for change in network.layers) and not by:
            diff.summary = f"Nothing with {diff.min_share_percent:g}% of the time or more is clearly slower."
    if diff.fail_above_percent is not None:
        diff.outcome = outcome
        open_ = [change for _, change in checked if not change.regressed and (change.high_percent or 0) > limit]
        if open_ and limit:
            open_.sort(key=lambda change: -change.share)
            diff.notes.append(
                f"A slowdown of more than {limit:g}% is neither shown nor ruled out for {_listed(diff, open_)}. "
                f"More runs or inferences{'' if relative else ', --relative'} or a quieter machine "
                "would narrow the intervals."
            )


def _checked(diff: Diff, network: NetworkDiff) -> list[Change]:
    return [network.inference, *(layer for layer in network.layers if 100 * layer.share >= diff.min_share_percent)]


def _listed(diff: Diff, changes: list[Change], *, figures: bool = False) -> str:
    wholes = {id(network.inference) for network in diff.networks}

    def named(change: Change) -> str:
        name = "the whole inference" if id(change) in wholes else change.title + " (device)" * change.device_time
        name += f" of {change.network}" if len(diff.networks) > 1 else ""
        return f"{name} ({change.change_percent:+,.1f}%)" if figures else name

    more = f" and {len(changes) - _NAMED:,} more" if len(changes) > _NAMED else ""
    return ", ".join(map(named, changes[:_NAMED])) + more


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
        if whole.verdict == Verdict.TOO_FEW:
            yield (
                f"{network.name} has too few inferences to compare: {whole.base_count:,} in the base and "
                f"{whole.new_count:,} in the new, after warm-up. A recording needs {FEWEST}."
            )
        elif (before or after) and all(layer.verdict == Verdict.TOO_FEW for layer in network.layers):
            lacking = f"the {'new side' if before else 'base'} has too few layer times"
            yield f"No layer of {network.name} was compared: {'none matches' if before and after else lacking}."


def _notes(diff: Diff, relative: bool) -> Iterator[str]:
    compared = [network for network in diff.networks if network.inference.verdict != Verdict.TOO_FEW]
    if not all(network.between_runs for network in compared):
        yield (
            "With one run a side, the variation between runs is unknown: the intervals cover only the noise within "
            "each. Give several recordings a side to allow for it."
        )
    for network in compared:
        if short := len(diff.base) + len(diff.new) - network.base_runs - network.new_runs - network.disturbed_runs:
            yield f"{network.name}: left out {plural(short, 'recording')} with too few of its inferences."
        if network.disturbed_runs:
            yield f"{network.name}: left out {plural(network.disturbed_runs, 'run')} far less steady than the rest."
        if network.relative:
            yield (
                f"The layers of {network.name} are measured against its median layer. A change in most of them "
                "shows only in the whole inference."
            )
        elif relative:
            yield f"{network.name} is compared without --relative, which takes {FEWEST_RELATIVE} layers."
        layers = _checked(diff, network)[1:]
        if (few := [x for x in layers if x.verdict == Verdict.TOO_FEW]) and len(few) < len(layers):
            yield f"Not compared, for running in fewer than {FEWEST} inferences of a side: {_listed(diff, few)}."
        for verdict in Verdict.SLOWER, Verdict.FASTER:
            changes = [layer.change_percent or 0 for layer in layers if layer.verdict == verdict]
            if len(changes) >= max(_MOST_LAYERS * len(layers), _FEWEST_LAYERS):
                typically = statistics.median(changes)
                yield (
                    f"Nearly all layers of {network.name} are {verdict}, typically {typically:+,.1f}%. "
                    "That points to what they share, such as the machine's load or speed. --relative takes it out."
                )
