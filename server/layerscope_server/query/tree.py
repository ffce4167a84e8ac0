"""The tree of a network's layers with its repeats folded. Every command and page that shows layers starts here."""

import itertools
import operator
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, NamedTuple

from layerscope_server.query.definitions import DeclaredLayer
from layerscope_server.query.nesting import SEPARATORS, Node, nest, pruned, starred

_FEWEST_LEAVES = 3  # Two layers with nothing in them take no more room apart, and say more.
_MOST_KINDS = 16


class Folding(Enum):
    """Which siblings become one block."""

    NONE = auto()
    TWINS = auto()
    """Those that differ in an index alone, and have the same operator and much the same inside."""
    INDEXES = auto()
    """All that differ in an index alone. Such a block's name depends on nothing else in the network."""


class Member(NamedTuple):
    """One of a block's twins. `Tree.layers[start:end]` are its own layer, if it is one, and then all that is in it."""

    path: str
    start: int
    end: int
    is_layer: bool


@dataclass(frozen=True, slots=True)
class Block:
    name: str
    """The whole path, with `*` for each index that was folded."""
    label: str
    """The part of that beyond its parent's."""
    op: str | None
    depth: int
    members: list[Member]


class Tree:
    """Its `blocks` are in the order of a walk: each comes before those inside it. With `kept`, it has only those."""

    def __init__(
        self, layers: Sequence[DeclaredLayer], kept: Collection[int] | None = None, folding: Folding = Folding.TWINS
    ) -> None:
        root = nest(layers)
        root = root if kept is None or all(layer.id in kept for layer in layers) else pruned(root, kept) or Node("", "")
        self._folding = folding
        self.layers: list[DeclaredLayer] = []
        self._members: dict[Node, Member] = {}
        self._number(root)
        self.blocks = list(self._inside([root], "", 0))

    @property
    def is_flat(self) -> bool:
        return all(not block.depth and len(block.members) == 1 for block in self.blocks)

    def own_layers(self, block: Block) -> list[int]:
        return [self.layers[member.start].id for member in block.members if member.is_layer]

    def running(self, values: Mapping[int, float]) -> list[float]:
        """From a value for each layer, what `total` needs."""
        return list(itertools.accumulate((values.get(layer.id, 0) for layer in self.layers), initial=0))

    def totals(self, values: Mapping[int, float]) -> list[float]:
        """For each block, the sum over its members and all that is in them."""
        running = self.running(values)
        return [sum(total(running, member) for member in block.members) for block in self.blocks]

    def _number(self, node: Node) -> None:
        start = len(self.layers)
        self.layers += [node.layer] if node.layer else []
        for child in node.children:
            self._number(child)
        self._members[node] = Member(node.path, start, len(self.layers), bool(node.layer))

    def _inside(self, holders: list[Node], name: str, depth: int, label: str = "") -> Iterator[Block]:
        """`label` is that of steps that hold nothing else, and so have no block of their own."""
        for step, nodes in self._groups(holders):
            first = nodes[0]
            goes_on = first.path != first.step
            own_name, own_label = name * goes_on + step, label * goes_on + step
            is_a_step = self._folding != Folding.INDEXES and not any(node.layer for node in nodes)
            if is_a_step and len(self._groups(nodes)) == 1:
                yield from self._inside(nodes, own_name, depth, own_label)
                continue
            if not label and goes_on and starred(step).strip(SEPARATORS) == "*":  # A bare index says too little.
                own_label = name.rpartition("/")[2].rpartition(".")[2] + step
            op = first.op if all(node.op == first.op for node in nodes) else None
            members = [self._members[node] for node in nodes]
            yield Block(own_name, own_label.strip(SEPARATORS) or own_label, op, depth, members)
            yield from self._inside(nodes, own_name, depth + 1)

    def _groups(self, holders: list[Node]) -> list[tuple[str, list[Node]]]:
        """Their children that are to be one block, with the step to it."""
        children = [child for holder in holders for child in holder.children]
        if self._folding == Folding.NONE:
            return [(child.step, [child]) for child in children]
        alike: dict[str, list[Node]] = {}
        for child in children:
            alike.setdefault(starred(child.step, suffixes=bool(child.children)), []).append(child)
        if self._folding == Folding.INDEXES:
            return [(step if _differ(nodes, 2) else starred(nodes[0].step), nodes) for step, nodes in alike.items()]
        groups = []
        for step, nodes in alike.items():
            for kind in _kinds(nodes) if nodes[1:] else [nodes]:
                if _differ(kind, 2 if kind[0].children else _FEWEST_LEAVES):
                    groups.append((step, kind))
                else:
                    steps = dict.fromkeys(node.step for node in kind)
                    groups += [(own, [node for node in kind if node.step == own]) for own in steps]
        return groups


def total(running: Sequence[float], member: Member) -> float:
    return running[member.end] - running[member.start]


def with_insides(depths: Sequence[int], own: Sequence[Any], add: Callable[[Any, Any], Any] = operator.add) -> list[Any]:
    """For blocks in the order of a walk: each one's own value together with those of all that is inside it."""
    totals, waiting = list(own), dict[int, Any]()
    for place, depth in reversed(list(enumerate(depths))):
        if depth + 1 in waiting:
            totals[place] = add(totals[place], waiting.pop(depth + 1))
        waiting[depth] = add(waiting[depth], totals[place]) if depth in waiting else totals[place]
    return totals


def _differ(nodes: list[Node], fewest: int) -> bool:
    return len({node.step for node in nodes}) >= fewest


def _kinds(nodes: list[Node]) -> list[list[Node]]:
    """Twins have one operator. Where there is none, as in a path of ONNX, most of their layers' names agree."""
    kinds: dict[object, list[Node]] = {}
    examples: list[set[str]] = []
    for node in nodes:
        key: object = node.op
        if node.children and not node.op:
            inside = {each.path[len(node.path) :] for each in node.walk() if each.layer}
            like = (at for at, other in enumerate(examples) if 2 * len(inside & other) > min(len(inside), len(other)))
            key = next(like, len(examples))
            examples += [inside] if key == len(examples) < _MOST_KINDS else []
        kinds.setdefault(key, []).append(node)
    return list(kinds.values())
