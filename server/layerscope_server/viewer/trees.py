"""A network's tree for the pages, and its layers' times in stretches of the chart."""

import itertools
import zlib
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from layerscope_server.query.database import Database
from layerscope_server.query.definitions import DeclaredLayer
from layerscope_server.query.grouping import NO_GROUP, Grouping
from layerscope_server.query.measurements import Member
from layerscope_server.query.selection import Selection
from layerscope_server.query.tree import Folding, Tree
from layerscope_server.query.views import EXECUTION
from layerscope_server.report.model import Network, ranking
from layerscope_server.viewer.descriptions import Json
from layerscope_server.viewer.numbering import Run

_MOST_LAYERS = 8000  # With their blocks, these stay under the 20,000 rows that a page takes.
_EXECUTIONS = f"FROM spans JOIN sliced USING (inference) WHERE kind = {EXECUTION}"
_BY_LAYER = f"SELECT slice, layer, device_time, sum(self_ns)::BIGINT, count(*) {_EXECUTIONS} GROUP BY ALL"
_WITH_LAYERS = f"""
    SELECT slice, count(*), sum(took)::BIGINT FROM sliced
    WHERE inference IN (SELECT inference FROM spans WHERE kind = {EXECUTION}) GROUP BY ALL
"""


def tree_rows(network: Network, declared: Sequence[DeclaredLayer]) -> list[Json]:
    """First every node, and then the folded blocks, each of which names its nodes. Both are in the order of a walk."""
    connected = {id_ for layer in declared for id_ in (*layer.inputs, *[layer.id] * bool(layer.inputs))}
    layers = (row.layer for row in ranking(network) if row.layer)
    shown = (layer.id for layer in layers if layer.count or layer.parent is None or layer.id in connected)
    kept = set(itertools.islice(shown, _MOST_LAYERS))
    nodes, folded = (Tree(declared, kept, folding) for folding in (Folding.NONE, Folding.TWINS))
    seen, rows, keys = Counter[str](), [], {}

    def key_for(text: str) -> str:
        """It is in URLs, so it must outlast the arrival of other layers."""
        seen[key := f"k{zlib.crc32(text.encode(errors='replace')):x}"] += 1
        return key if seen[key] == 1 else f"{key}x{seen[key]}"

    for tree in nodes, folded:
        for block in tree.blocks:
            row: Json = {"name": block.name, "label": block.label, "op": block.op, "depth": block.depth}
            if tree is nodes:
                own = next(iter(tree.own_layers(block)), None)
                keys[block.members[0][1:3]] = key = key_for(block.name) if own is None else str(own)
                rows.append(row | {"key": key, "layer": own})
            else:
                members = [keys[member[1:3]] for member in block.members]
                key = key_for(f"{block.name} {block.op}") if members[1:] else members[0]
                rows.append(row | {"key": key, "members": members})
    return rows


def sliced_times(
    asked: Selection,
    runs: Sequence[Run],
    members: Sequence[Member],
    database_of: Callable[[int], Database],
    window: tuple[int, int],
    count: int,
) -> tuple[list[Json], dict[int, Json]]:
    """The inferences that start in the window, in `count` slices of equal size; and each layer's figures in those."""
    charted = [run.charted(asked, layered=False) for run in runs]
    charted = [each.take((each.starts >= window[0]) & (each.starts <= window[1])) for each in charted]
    starts = np.concatenate([np.zeros(0, np.int64), *(each.starts for each in charted)])
    places = np.arange(len(starts)) * min(count, len(starts)) // max(len(starts), 1)
    edges = np.flatnonzero(np.diff(places, prepend=-1, append=-1)).tolist()
    slices = [
        {"start_ns": int(starts[first]), "end_ns": int(starts[end - 1]), "count": 0, "total_ns": 0}
        for first, end in itertools.pairwise(edges)
    ]
    layers = defaultdict[int, Json](lambda: {name: [0] * len(slices) for name in ("self_ns", "device_ns", "count")})
    for run, own, at in zip(runs, charted, np.split(places, np.cumsum([len(x.starts) for x in charted])), strict=False):
        if not len(at):
            continue
        database, common = database_of(run.member), members[run.member].ids.layers
        ids = run.series.ids[own.numbers - run.numbers_before - 1]
        database.attach("sliced", inference=ids, slice=at, took=own.durations)
        for place, inferences, total_ns in database.tuples(_WITH_LAYERS):
            slices[place]["count"] += inferences
            slices[place]["total_ns"] += total_ns
        for place, layer, device_time, self_ns, executions in database.tuples(_BY_LAYER):
            if layer in common:
                layers[common[layer]]["device_ns" if device_time else "self_ns"][place] += self_ns
                layers[common[layer]]["count"][place] += executions
    return slices, layers


def sliced_rows(network: Network, declared: Sequence[DeclaredLayer], times: dict[int, Json], by: str) -> Iterator[Json]:
    """As a report has them: a layer with only device times has those as its own, and a kernel's are its layer's too."""
    rows, names = dict[object, Json](), Grouping(by).groups(declared) if by != "layer" else {}

    def add(id_: int, name: str, values: list[int]) -> None:
        field, label = ("id", id_) if by == "layer" else ("name", names[id_] or NO_GROUP)
        row = rows.setdefault(label, {field: label})
        row[name] = [sum(pair) for pair in zip(row.get(name, itertools.repeat(0)), values, strict=False)]

    for layer in (layer for layer in network.layers if layer.id in times):
        own = times[layer.id]
        if layer.kernel and layer.parent is not None:
            add(layer.parent, "device_ns", own["device_ns"])
        if by == "layer" or not layer.kernel:
            add(layer.id, "self_ns", own["device_ns" if layer.device_time else "self_ns"])
            add(layer.id, "count", own["count"])
            if layer.device_ns:
                add(layer.id, "device_ns", own["device_ns"])
    return iter(rows.values())
