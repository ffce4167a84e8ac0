"""What changed between two sets of runs, layer by layer. Each recording is first reduced to a `Run`."""

import math
import random
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import numpy as np

from layerscope_server.archive.storage import in_parallel
from layerscope_server.diff.gate import judge
from layerscope_server.diff.matching import Graph, match_layers, match_networks, unite
from layerscope_server.diff.model import BlockChange, Change, Diff, NetworkDiff, Source, Unmatched, Verdict
from layerscope_server.diff.runs import BlockKey, Measure, NetworkRun, Run, read_run
from layerscope_server.query.conditions import Piece
from layerscope_server.query.definitions import titles
from layerscope_server.query.estimates import CONFIDENCE, FEWEST_RELATIVE, Estimate, Row, intervals, levelled
from layerscope_server.query.grouping import Grouping
from layerscope_server.query.selection import Selection
from layerscope_server.query.splitting import implied_key, pieces_of
from layerscope_server.query.tree import Block
from layerscope_server.store.captures import Progress, no_progress
from layerscope_server.store.snapshot import Snapshot

MOST_RUNS = 200
"""Of a side that is selected by terms. More would narrow the intervals little, and take minutes."""
_AT_ONCE = 4
_T = TypeVar("_T")
_DISTURBED_RATIO, _DISTURBED_ERROR = 3, 0.01  # of a run's standard error: to that of the median run, and outright
_WIDEST_LOG = 50  # keeps a hopeless interval finite, for JSON
_Measures = list[Measure | None]
"""One for each run of a side."""
_Row = tuple[Change, Row]


@dataclass(slots=True)
class _Side:
    """One network, over the runs of one side."""

    graph: Graph
    titles: list[str]
    backends: list[str | None]
    inference: _Measures
    no_layer: _Measures
    layers: dict[tuple[int, bool], _Measures]
    blocks: dict[BlockKey, _Measures]
    tree: dict[BlockKey, Block]
    """That of the run in which the most blocks ran."""
    disturbed: int
    chosen: bool
    """Whether the selection's network is this one."""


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
        return read_run(side.of(source), grouping, pieces)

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
        base=[Source(id=run.id, process=run.process, loss=run.loss, notes=run.notes) for run in base],
        new=[Source(id=run.id, process=run.process, loss=run.loss, notes=run.notes) for run in new],
    )
    chosen = Selection((), network=network).networks([run.network_names for run in (*base, *new)])
    tables, trees, passed_over = [], [], []
    for piece in dict.fromkeys(network.piece for run in (*base, *new) for network in run.networks):
        found = [[each for each in run.networks if each.piece == piece] for run in (*base, *new)]
        if all(each.is_minor for own in found for each in own):
            passed_over.append(f"Not compared, for being few and brief: the inferences with {piece}.")
            continue
        before, after = (
            _gather(found[side], chosen[side], relative) for side in (np.s_[: len(base)], np.s_[len(base) :])
        )
        for result, rows in _pair_up(diff, before, after, piece):
            rows = [(change, row) for change, row in rows if any(row[0]) and any(row[1])]
            trees.append([row for row in rows if isinstance(row[0], BlockChange)])
            rows = rows[: len(rows) - len(trees[-1])]
            result.relative = relative and len(rows) >= FEWEST_RELATIVE + 2
            if result.relative:  # The whole inference comes first, and stays as it was measured.
                changes, estimates = zip(*rows[1:], strict=True)
                tables += [rows[:1], list(zip(changes, levelled(estimates), strict=True))]
            else:
                tables.append(rows)
    tests = sum(map(len, tables))
    for rows in filter(None, tables + trees):  # The trees hold nothing that the layers do not, so they add no tests.
        for (change, _), (log, margin) in zip(rows, intervals([row for _, row in rows], tests), strict=True):
            ends = log, log - margin, min(log + margin, _WIDEST_LOG)
            change.change_percent, change.low_percent, change.high_percent = (100 * math.expm1(x) for x in ends)
            clear = Verdict.SLOWER if log > 0 else Verdict.FASTER
            change.verdict = clear if abs(log) > margin else Verdict.NO_CLEAR_CHANGE
    judge(diff, relative=relative)
    diff.notes += passed_over
    known = {run.fingerprint for run in base if run.fingerprint}
    if again := next((run.id for run in new if run.fingerprint in known), None):
        diff.notes.append(f"{again} is on both sides, under this name or another.")
    return diff


def _pair_up(
    diff: Diff, before: list[_Side], after: list[_Side], piece: Piece | None
) -> Iterator[tuple[NetworkDiff, list[_Row]]]:
    """Adds each network to the comparison, and gives those that have a partner."""
    partners = match_networks([side.graph for side in before], [side.graph for side in after])
    matched = set(partners.values())
    for side in (*before, *after) if piece else ():
        side.graph = side.graph._replace(name=f"{side.graph.name}, {piece}")
    diff.removed_networks += [side.graph.name for i, side in enumerate(before) if side.chosen and i not in partners]
    diff.added_networks += [side.graph.name for j, side in enumerate(after) if side.chosen and j not in matched]
    for i, j in sorted(partners.items()):
        if before[i].chosen or after[j].chosen:
            result, rows = _lay_out(before[i], after[j])
            result.split = str(piece) if piece else None
            diff.networks.append(result)
            yield result, rows


def _gather(runs: Sequence[list[NetworkRun]], chosen: Sequence[set[int]], relative: bool) -> list[_Side]:
    """`runs` have the networks of each recording, and `chosen` the ids of the selected ones."""
    found: list[list[NetworkRun]] = []
    wanted = set()
    # Two lone networks are taken for the same across the sides, but within a side they have to be alike.
    for networks, ids in zip(runs, chosen, strict=True):
        known = match_networks([each.graph for each in networks], [each[0].graph for each in found], lone=False)
        for index, each in enumerate(networks):
            place = known.get(index, len(found))
            if place == len(found):
                found.append([])
            found[place].append(_steadied(each) if relative else each)
            wanted |= {place} if each.id in ids else set()
    return [_side(each, place in wanted) for place, each in enumerate(found)]


def _steadied(run: NetworkRun) -> NetworkRun:
    def steadied(measure: Measure) -> Measure:
        return measure._replace(estimate=measure.steadied)

    layers = {key: steadied(measure) for key, measure in run.layers.items()}
    return replace(run, no_layer=run.no_layer and steadied(run.no_layer), layers=layers)


def _undisturbed(runs: list[NetworkRun]) -> list[NetworkRun]:
    """Without those that were far less steady than most. How fast a run was plays no part in this."""
    noise = {}
    for index, run in enumerate(runs):
        measures = run.inference, *run.layers.values()
        if found := [(x.estimate.variance, x.estimate.variance * x.inferences) for x in measures if x.estimate]:
            noise[index] = np.sqrt(np.median(found, axis=0))  # the second, so that being short is not enough
    if len(noise) < 3:
        return runs
    limit = np.maximum(_DISTURBED_RATIO * np.median(list(noise.values()), axis=0), (_DISTURBED_ERROR, 0))
    return [run for index, run in enumerate(runs) if index not in noise or not all(noise[index] > limit)]


def _side(everything: list[NetworkRun], chosen: bool) -> _Side:
    runs = _undisturbed(everything)
    nodes, places = unite(run.graph.nodes for run in runs)
    backends: list[set[str]] = [set() for _ in nodes]
    layers: dict[tuple[int, bool], _Measures] = {}
    for number, (run, place) in enumerate(zip(runs, places, strict=True)):
        for index, backend in enumerate(run.backends):
            backends[place[index]].update([backend] if backend else [])
        for (index, device), measure in run.layers.items():
            if (key := (place[index], device)) not in layers:
                layers[key] = [None] * len(runs)
            layers[key][number] = measure
    keys = {key for run in runs for key in run.blocks}
    return _Side(
        Graph(runs[0].graph.name, nodes),
        titles([node.name for node in nodes]),
        [", ".join(sorted(each)) or None for each in backends],
        [run.inference for run in runs],
        [run.no_layer for run in runs],
        layers,
        {key: [run.blocks[key][1] if key in run.blocks else None for run in runs] for key in keys},
        {key: block for key, (block, _) in max((run.blocks for run in runs), key=len).items()},
        len(everything) - len(runs),
        chosen,
    )


def _lay_out(base: _Side, new: _Side) -> tuple[NetworkDiff, list[_Row]]:
    """All of a network's comparison but the intervals, and the rows that need them."""
    rows: list[_Row] = []

    def change(name: str, before: _Measures, after: _Measures, kind: type[Change] = Change, **more: Any) -> Any:
        made = kind(
            **more,
            network=new.graph.name,
            name=name,
            title=name,
            base_count=sum(measure.inferences for measure in before if measure),
            new_count=sum(measure.inferences for measure in after if measure),
            base_ns=_geometric_mean(before),
            new_ns=_geometric_mean(after),
            share=max(_share(before), _share(after)),
        )
        rows.append((made, (_estimates(before), _estimates(after))))
        return made

    runs = [sum(map(bool, _estimates(side.inference))) for side in (base, new)]
    result = NetworkDiff(
        name=new.graph.name,
        base_name=base.graph.name,
        base_runs=runs[0],
        new_runs=runs[1],
        disturbed_runs=base.disturbed + new.disturbed,
        between_runs=all(runs) and sum(runs) > 2,
        inference=change("(inference)", base.inference, new.inference),
    )
    partners = match_layers(new.graph.nodes, base.graph.nodes)
    for j, i in sorted(partners.items()):
        node, backends = new.graph.nodes[j], (base.backends[i], new.backends[j])
        moved = all(backends) and backends[0] != backends[1]
        clocks = [device for device in (False, True) if (i, device) in base.layers or (j, device) in new.layers]
        for device in clocks or [False] * moved:
            layer = change(node.name, base.layers.get((i, device), []), new.layers.get((j, device), []))
            layer.title, layer.op, layer.device_time = new.titles[j], node.op or base.graph.nodes[i].op, device
            layer.base_backend, layer.new_backend = backends
            result.layers.append(layer)
        if moved:
            result.moved.append(result.layers[-max(len(clocks), 1)])
    if any(base.no_layer) and any(new.no_layer):
        result.no_layer = change("(no layer)", base.no_layer, new.no_layer)
    for key, block in new.tree.items():
        place = {"op": block.op, "depth": block.depth, "twins": len(block.members)}
        result.tree.append(change(block.name, base.blocks.get(key, []), new.blocks[key], BlockChange, **place))
        result.tree[-1].title = block.label
    result.added, result.removed = _unmatched(new, set(partners)), _unmatched(base, set(partners.values()))
    return result, rows


def _unmatched(side: _Side, matched: set[int]) -> list[Unmatched]:
    found = []
    for index, node in enumerate(side.graph.nodes):
        if index not in matched:
            measures = max((side.layers.get((index, device), []) for device in (False, True)), key=_share)
            found.append(
                Unmatched(
                    name=node.name,
                    title=side.titles[index],
                    op=node.op,
                    backend=side.backends[index],
                    time_ns=_geometric_mean(measures),
                    share=_share(measures),
                )
            )
    return found


def _estimates(measures: _Measures) -> list[Estimate | None]:
    return [measure.estimate if measure else None for measure in measures]


def _geometric_mean(measures: _Measures) -> int | None:
    logs = [each.log for each in _estimates(measures) if each]
    return round(math.exp(statistics.fmean(logs))) if logs else None


def _share(measures: _Measures) -> float:
    return statistics.median([measure.share for measure in measures if measure] or [0.0])
