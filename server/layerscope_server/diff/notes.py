"""What a reader must know before trusting a comparison."""

import statistics
from collections.abc import Iterator, Sequence

from layerscope_server.diff.model import Change, Diff, Kind, NetworkDiff, Verdict
from layerscope_server.query.estimates import FEWEST, FEWEST_RELATIVE
from layerscope_server.text import plural

_NAMED = 3
_MOST_LAYERS, _FEWEST_LAYERS = 0.8, 4  # for saying that layers changed together
_WHOLES = {
    Kind.INFERENCE: "the whole inference",
    Kind.EDITS: "the inference from added and removed layers alone",
    Kind.NO_LAYER: "the time in no layer",
    Kind.TOKEN: "the time for each token",
}


def weighs(diff: Diff, change: Change) -> bool:
    return 100 * change.share >= diff.min_share_percent


def listed(diff: Diff, changes: Sequence[Change], *, figures: bool = False) -> str:
    def named(change: Change) -> str:
        own = change.name if change.kind == Kind.BLOCK else change.title + " (device)" * change.device_time
        name = _WHOLES.get(change.kind, own) + (f" of {change.network}" if len(diff.networks) > 1 else "")
        return f"{name} ({change.change_percent:+,.1f}%{_mostly(diff, change)})" if figures else name

    more = f" and {len(changes) - _NAMED:,} more" if len(changes) > _NAMED else ""
    return ", ".join(map(named, changes[:_NAMED])) + more


def _mostly(diff: Diff, edits: Change) -> str:
    """Names the added layer that has most of what the edits cost."""
    added = (x for network in diff.networks if network.edits is edits for x in network.added if not x.compared_in)
    most = max(added, key=lambda layer: layer.time_ns or 0, default=None)
    return f", mostly {most.title}" if most and 0 < edits.added_ns < 2 * (most.time_ns or 0) else ""


def notes(diff: Diff, relative: bool) -> Iterator[str]:
    compared = [network for network in diff.networks if network.inference.verdict != Verdict.TOO_FEW]
    if not all(network.between_runs or network.means == Kind.INFERENCE for network in compared):
        yield (
            "With one run a side, the variation between runs is unknown: the intervals cover only the noise within "
            "each. Give several recordings a side to allow for it."
        )
    for network in compared:
        yield from _about_the_runs(diff, network, relative)
        yield from _about_the_layers(diff, network)
    limit = diff.fail_above_percent
    layers = (x for network in compared for x in (*network.layers, *network.replaced) if network.equal_work)
    if open_ := [x for x in layers if limit and weighs(diff, x) and not x.regressed and (x.high_percent or 0) > limit]:
        largest = listed(diff, [max(open_, key=lambda change: change.share)])
        which = f"{len(open_):,} layers, of which the largest is {largest}" if open_[1:] else largest
        yield f"The intervals are too wide to rule out a slowdown of {limit:g}% in {which}."


def _about_the_runs(diff: Diff, network: NetworkDiff, relative: bool) -> Iterator[str]:
    if short := len(diff.base) + len(diff.new) - network.base_runs - network.new_runs - network.disturbed_runs:
        yield f"{network.name}: left out {plural(short, 'recording')} with too few of its inferences."
    if network.disturbed_runs:
        yield f"{network.name}: left out {plural(network.disturbed_runs, 'run')} far less steady than the rest."
    if network.relative:
        yield (
            f"The layers of {network.name} are scaled so that its median layer is as in the base. A change in most of "
            "them shows only in the whole inference."
        )
    elif relative:
        yield f"{network.name} is compared without --relative, which takes {FEWEST_RELATIVE} layers."


def _about_the_layers(diff: Diff, network: NetworkDiff) -> Iterator[str]:
    layers = [layer for layer in network.layers if weighs(diff, layer)]
    if (few := [x for x in layers if x.verdict == Verdict.TOO_FEW]) and len(few) < len(layers):
        yield f"Not compared, for running in fewer than {FEWEST} inferences of a side: {listed(diff, few)}."
    for verdict in (Verdict.SLOWER, Verdict.FASTER) if network.equal_work and not diff.paired else ():
        changes = [layer.change_percent or 0 for layer in layers if layer.verdict == verdict]
        if len(changes) >= max(_MOST_LAYERS * len(layers), _FEWEST_LAYERS):
            yield (
                f"Nearly all layers of {network.name} are {verdict}, typically {statistics.median(changes):+,.1f}%. "
                "That points to what they share, such as the machine's load or speed. --relative takes it out."
            )
