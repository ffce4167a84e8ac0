"""Finds the members of a block that are much slower than their twins."""

import statistics
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from layerscope_server.query.durations import Times
from layerscope_server.query.tree import Block, Member, Tree, total
from layerscope_server.report.model import Finding, Network, holders, median_self_times
from layerscope_server.text import Unknown, duration

_FEWEST, _FEWEST_INFERENCES = 3, 10  # the first is of twins
_MANY_INFERENCES = 200  # among which a twin need not be slow in every one
_LEAST_RATIO, _LEAST_SHARE = 1.5, 0.02
_AGREES = 1.3  # the least ratio by the other measures
_EXPLAINS = 0.7  # of a member's excess. A part of it that has as much is named in its place.
_MOST_FINDINGS = 2


class _Odd(NamedTuple):
    excess: float
    usual: float
    twins: int
    member: Member


def standing_out(network: Network, tree: Tree) -> Iterator[Finding]:
    """It goes by medians, which a stall does not move.

    On a busy machine, a layer loses its core in some runs, and its median jumps if those are half. Its quickest run
    and its mean do not, so they have to agree.
    """
    if (inferences := network.inferences.with_layers) < _FEWEST_INFERENCES:
        return
    if any(type(layer.p50_ns) is Unknown for layer in network.layers):  # One stall is enough to move a mean.
        return
    running = tree.running(median_self_times(network))
    ran = [layer for layer in network.layers if layer.count]
    checks = [{x.id: (x.total_ns - x.max_ns) // (x.count - 1) if x.count > 1 else x.total_ns for x in ran}]
    checks += [{x.id: x.min_ns for x in ran}] * (inferences < _MANY_INFERENCES)
    others = ({x.id: Times(count=x.count, self_ns=x.self_ns, p50_ns=each[x.id]) for x in ran} for each in checks)
    by_other_measures = [tree.running(median_self_times(network, times)) for times in others]
    counts = {layer.id: layer.count for layer in ran}
    containers = set(holders(network).values())
    work = {layer.id: (layer.shapes, layer.count) for layer in network.layers if layer.id not in containers}

    def odd_ones(block: Block) -> Iterator[_Odd]:
        # A ResNet's stages are twins by name, but only those of the same sizes should take the same time.
        alike = defaultdict[object, list[Member]](list)
        for member in block.members:
            alike[tuple(work.get(layer.id) for layer in tree.layers[member.start : member.end])].append(member)
        for members in (each for each in alike.values() if len(each) >= _FEWEST):
            *others, slowest = sorted(members, key=lambda member: total(running, member))
            usual, took = statistics.median(total(running, member) for member in others), total(running, slowest)
            if took < _LEAST_RATIO * usual or not usual or took - usual < _LEAST_SHARE * running[-1]:
                continue
            if all(
                total(times, slowest) >= _AGREES * statistics.median(total(times, member) for member in others)
                for times in by_other_measures
            ):
                yield _Odd(took - usual, usual, len(others), slowest)

    found = [odd for block in tree.blocks if len(block.members) >= _FEWEST for odd in odd_ones(block)]
    for _ in range(_MOST_FINDINGS):
        if not found:
            return
        worst = max(found, key=lambda odd: odd.excess)
        related = [odd for odd in found if odd.member.start < worst.member.end and worst.member.start < odd.member.end]
        found = [odd for odd in found if odd not in related]
        telling = (odd for odd in related if odd.excess >= _EXPLAINS * worst.excess)
        excess, usual, twins, member = min(telling, key=lambda odd: odd.member.end - odd.member.start)
        name = tree.layers[member.start].name if member.is_layer else member.path
        layers = [layer.id for layer in tree.layers[member.start : member.end]]
        runs = min(max(counts.get(id_, 0) for id_ in layers), inferences)  # An encoder runs in few of them.
        took, theirs = (duration(time * inferences / runs) for time in (usual + excess, usual))
        yield Finding(
            kind="stands_out",
            text=f"{name} takes {(usual + excess) / usual:,.1f} times as long as its {twins:,} twins: "
            f"{took} {'in an inference' if runs == inferences else 'each time it runs'}, against {theirs}.",
            time_ns=round(excess * inferences),
            layers=layers,
        )
