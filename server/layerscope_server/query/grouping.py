"""How an answer's rows and tables are divided. Every command and page says so in this one way."""

import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase

from layerscope_server.errors import InputError
from layerscope_server.query.definitions import DeclaredLayer
from layerscope_server.query.nesting import Node, nest, starred
from layerscope_server.query.tree import Folding, Tree
from layerscope_server.sources.terms import DATE, date_of_part, value_of
from layerscope_server.store.snapshot import Snapshot

NO_GROUP = "(none)"
CohortKey = tuple[str | None, ...]
"""A value for each of a grouping's keys."""


@dataclass(frozen=True, slots=True)
class Grouping:
    """What an answer's rows stand for, and which recordings share a table."""

    by: str = "layer"
    """What a row stands for: a `layer`, or all the layers of one `op`, `backend` or `block`."""
    keys: Sequence[str] = ()
    """Recordings that differ in any of these, such as a tag, are in different cohorts, each with its own tables."""
    split: str | None = None
    """An attribute. The inferences that differ in it are also shown apart."""
    layers: Sequence[str] = ()
    """Globs. With any, only the layers that match one are shown, with what is inside them."""
    folds: bool = True
    """Whether a tree has one block for twins."""
    peak_flops: tuple[tuple[str, float], ...] = ()
    peak_bandwidth: float | None = None
    """What the user says that the device can do in a second: operations by data type, and bytes."""

    def chosen(self, layers: Iterable[DeclaredLayer]) -> set[int]:
        """The ids of those that are to be shown. Like the other methods, it takes those of any number of networks."""
        if not self.layers:
            return {layer.id for layer in layers}
        return {id_ for own in _by_network(layers) for id_ in _matching(nest(own), self.layers)}

    def check(self, layers: Sequence[DeclaredLayer]) -> None:
        """A slip of the pen must not pass for an answer in which nothing took any time."""
        for glob in self.layers:
            if not Grouping(layers=[glob]).chosen(layers):
                advice = f"try {wider!r}" if Grouping(layers=[wider := f"*{glob}*"]).chosen(layers) else "see --tree"
                raise InputError(f"no layer or block matches {glob!r}; {advice}")

    def tree(self, layers: Sequence[DeclaredLayer], ran: Collection[int]) -> Tree:
        """Of one network's layers that ran and are chosen."""
        return Tree(layers, self.chosen(layers) & set(ran), Folding.TWINS if self.folds else Folding.NONE)

    def groups(self, layers: Iterable[DeclaredLayer]) -> dict[int, str | None]:
        """Each layer's group, by id. A part of a layer, with no operator or backend of its own, goes with the layer."""
        names: dict[int, str | None] = {}
        if self.by == "block":
            for tree in (Tree(own, folding=Folding.INDEXES) for own in _by_network(layers)):
                names |= {id_: block.name for block in tree.blocks for id_ in tree.own_layers(block)}
            return names
        for layer in layers:
            inherited = None if layer.parent is None else names.get(layer.parent)
            names[layer.id] = getattr(layer, self.by) or inherited
        return names

    def caveats(self, layers: Sequence[DeclaredLayer]) -> list[str]:
        """Of the layers of the networks that are shown."""
        what = {"op": "operator", "backend": "backend"}.get(self.by)
        if not what or not layers or any(getattr(layer, self.by) for layer in layers):
            return []
        return [f"This source names no {what}s, so --by {self.by} has all its layers in one row, {NO_GROUP}."]

    def cohorts(self, snapshot: Snapshot) -> list[tuple[CohortKey, range]]:
        """Its parts, by cohort. Only the date can differ between them."""
        count = len(snapshot.index.parts)
        dates = [date_of_part(snapshot, part) for part in range(count)] if DATE in self.keys else [""]
        starts = [part for part, date in enumerate(dates) if not part or date != dates[part - 1]]
        found = []
        for start, end in zip(starts, [*starts[1:], count], strict=True):
            key = tuple(dates[start] if key == DATE else value_of(snapshot, key) for key in self.keys)
            found.append((key, range(start, end)))
        return found


BY_LAYER = Grouping()


def _by_network(layers: Iterable[DeclaredLayer]) -> Iterable[list[DeclaredLayer]]:
    found: dict[int | None, list[DeclaredLayer]] = {}
    for layer in layers:
        found.setdefault(layer.network, []).append(layer)
    return found.values()


def _matching(root: Node, globs: Sequence[str]) -> Iterator[int]:
    """A name may have brackets of its own, so it also matches itself. A path's leading slash may be left out."""
    waiting = list(root.children)
    while waiting:
        node = waiting.pop()
        names = {node.path, node.path.lstrip("/"), starred(node.path), node.layer.name if node.layer else node.path}
        if any(name == glob or fnmatchcase(name, glob) for name in names for glob in globs):
            yield from (each.layer.id for each in node.walk() if each.layer)
        else:
            waiting += node.children


def natural_order(key: CohortKey) -> list[tuple[bool, list[tuple[int, str]]]]:
    """So that v10 comes after v9, and recordings that have no value come last."""
    order = []
    for value in key:
        runs = re.split(r"([0-9]+)", value or "")
        order.append((value is None, [(len(run.lstrip("0")) if at % 2 else 0, run) for at, run in enumerate(runs)]))
    return order
