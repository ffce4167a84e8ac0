"""Which network is which, and which layer is which, in two recordings. GUIDs mean nothing across them."""

import re
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import NamedTuple

_UNNAMED_NETWORK = re.compile(r"(undescribed )?network \d+")
_LEAST_LIKENESS = 0.5
_MOST_CANDIDATES = 250_000  # pairs of networks to weigh against each other


class Node(NamedTuple):
    """A layer. `parent` and `inputs` are indexes among its network's nodes."""

    name: str
    op: str | None = None
    parent: int | None = None
    inputs: tuple[int, ...] = ()
    shapes: str | None = None
    path: str | None = None
    is_layer: bool = True
    """False for a named span, or another network."""


class Graph(NamedTuple):
    """A network, as far as matching needs it."""

    name: str
    nodes: tuple[Node, ...]


class _Pairs:
    """Indexes on the left, each with its partner on the right."""

    def __init__(self, left: int, right: int) -> None:
        self.found: dict[int, int] = {}
        self._taken: set[int] = set()
        self._all = range(left), range(right)

    def add(self, left: int, right: int) -> None:
        self.found[left] = right
        self._taken.add(right)

    def free(self, among: Sequence[Iterable[int]] = ()) -> tuple[list[int], list[int]]:
        left, right = among or self._all
        return [i for i in left if i not in self.found], [i for i in right if i not in self._taken]

    def alike(
        self, key: Callable[[int, int], Hashable], among: Sequence[Iterable[int]] = ()
    ) -> list[tuple[list[int], list[int]]]:
        """The free indexes that share a key, which is of a side (0 or 1) and an index."""
        groups: dict[Hashable, tuple[list[int], list[int]]] = defaultdict(lambda: ([], []))
        for side, indexes in enumerate(self.free(among)):
            for index in indexes:
                groups[key(side, index)][side].append(index)
        return [group for group in groups.values() if all(group)]

    def pair_by_position(self, key: Callable[[int, int], Hashable]) -> None:
        """Among those that share a key, the first goes with the first, and so on."""
        for group in self.alike(key):
            for pair in zip(*group, strict=False):
                self.add(*pair)

    def spread(
        self,
        seeds: Iterable[tuple[int, int]],
        key: Callable[[int, int], Hashable],
        neighbours: Sequence[Sequence[tuple[list[int], ...]]],
    ) -> None:
        """Pair the seeds, then outwards from them, wherever a neighbour leaves no choice."""
        queue = deque(seeds)
        for pair in queue:
            self.add(*pair)
        while queue:
            ours, theirs = queue.popleft()
            for among in zip(neighbours[0][ours], neighbours[1][theirs], strict=True):
                for pair in _certain(self.alike(key, among)):
                    self.add(*pair)
                    queue.append(pair)


def match_layers(left: Sequence[Node], right: Sequence[Node]) -> dict[int, int]:
    """Partners have the same name, and the same operator if both have one. Among those, their neighbours decide."""
    if left == right or not right:
        return {index: index for index in range(len(right))}
    left_and_right, pairs = (left, right), _Pairs(len(left), len(right))
    neighbours = _neighbours(left), _neighbours(right)
    typed = {node.name for node in left if node.op} & {node.name for node in right if node.op}

    def kind(side: int, index: int) -> Hashable:
        node = left_and_right[side][index]
        return node.name, node.op if node.name in typed else None

    def place(side: int, index: int) -> Hashable:
        return kind(side, index), *(frozenset(kind(side, i) for i in near) for near in neighbours[side][index])

    pairs.spread(_certain(pairs.alike(kind)), kind, neighbours)
    pairs.spread(_certain(pairs.alike(place)), kind, neighbours)
    for key in place, kind:
        for group in pairs.alike(key):
            ours, theirs = map(deque, group)
            while ours and theirs:
                still = pairs.free(([ours[0]], [theirs[0]]))
                if all(still):
                    pairs.spread([(ours.popleft(), theirs.popleft())], kind, neighbours)
                else:
                    (theirs if still[0] else ours).popleft()
    return pairs.found


def match_across(
    left: Sequence[Node], right: Sequence[Node], places: Sequence[Mapping[int, tuple[str, ...]]], *, rename: bool
) -> dict[int, int]:
    """By name, and then with `rename` by what stands in the same place: in the tree, or between the same partners."""
    left_and_right, pairs = (left, right), _Pairs(len(left), len(right))
    for pair in match_layers(left, right).items():
        pairs.add(*pair)
    if not rename or not all(pairs.free()):
        return pairs.found
    neighbours = _neighbours(_connected(left)), _neighbours(_connected(right))

    def key_of(*, shapes: bool, block: bool) -> Callable[[int, int], Hashable]:
        def key(side: int, index: int) -> Hashable:
            node = left_and_right[side][index]
            around = places[side].get(index, ())[:-1]
            return (node.op, shapes and node.shapes, block and around) if node.is_layer else (side, index)

        return key

    for shapes in True, False:
        in_a_block = key_of(shapes=shapes, block=True)
        for i, j in _certain(pairs.alike(in_a_block)):
            if left[i].op and (places[0].get(i, ())[1:] or (shapes and left[i].shapes)):
                pairs.add(i, j)
        pairs.spread(pairs.found.items(), key_of(shapes=shapes, block=False), neighbours)
    return pairs.found


def _connected(nodes: Sequence[Node]) -> Sequence[Node]:
    """With no connections, the order stands for them."""
    if any(node.inputs for node in nodes):
        return nodes
    return [node._replace(inputs=(index - 1,) * bool(index)) for index, node in enumerate(nodes)]


def _certain(groups: list[tuple[list[int], list[int]]]) -> list[tuple[int, int]]:
    return [(left[0], right[0]) for left, right in groups if len(left) == len(right) == 1]


def _neighbours(nodes: Sequence[Node]) -> list[tuple[list[int], ...]]:
    """Of each node: its inputs, what it feeds, its parent and its children."""
    found: list[tuple[list[int], ...]] = [(list(node.inputs), [], [], []) for node in nodes]
    for index, node in enumerate(nodes):
        for source in node.inputs:
            found[source][1].append(index)
        if node.parent is not None:
            found[index][2].append(node.parent)
            found[node.parent][3].append(index)
    return found


def match_networks(left: Sequence[Graph], right: Sequence[Graph], *, lone: bool = True) -> dict[int, int]:
    """By name, then by the names of their layers. With `lone`, each side's only network is a partner in any case."""
    if lone and len(left) == len(right) == 1:
        return {0: 0}
    left_and_right, pairs = (left, right), _Pairs(len(left), len(right))

    def name(side: int, index: int) -> Hashable:
        given = left_and_right[side][index].name
        return (side, index) if _UNNAMED_NETWORK.fullmatch(given) else given

    def layers(side: int, index: int) -> Hashable:
        return tuple(node.name for node in left_and_right[side][index].nodes)

    pairs.pair_by_position(lambda side, index: (name(side, index), layers(side, index)))
    pairs.pair_by_position(name)
    pairs.pair_by_position(layers)
    ours, theirs = pairs.free()
    if len(ours) * len(theirs) <= _MOST_CANDIDATES:
        bags = [[Counter(node.name for node in graph.nodes) for graph in side] for side in left_and_right]
        for unlike, i, j in sorted((-_likeness(bags[0][i], bags[1][j]), i, j) for i in ours for j in theirs):
            if -unlike >= _LEAST_LIKENESS and all(pairs.free(([i], [j]))):
                pairs.add(i, j)
    return pairs.found


def _likeness(first: Counter[str], second: Counter[str]) -> float:
    return (first & second).total() / max(first.total(), second.total(), 1)


def unite(graphs: Iterable[tuple[Node, ...]]) -> tuple[tuple[Node, ...], list[list[int]]]:
    """One graph with every layer of several runs of a network, and where in it each run's layers are."""
    whole: list[Node] = []
    known: dict[tuple[Node, ...], list[int]] = {}
    places = []
    for nodes in graphs:
        if nodes not in known:
            where = match_layers(nodes, tuple(whole))
            fresh = [index for index in range(len(nodes)) if index not in where]
            where |= {index: place for place, index in enumerate(fresh, len(whole))}
            for node in (nodes[index] for index in fresh):
                parent = None if node.parent is None else where[node.parent]
                whole.append(node._replace(parent=parent, inputs=tuple(where[i] for i in node.inputs)))
            known[nodes] = [where[index] for index in range(len(nodes))]
        places.append(known[nodes])
    return tuple(whole), places
