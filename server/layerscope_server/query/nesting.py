"""A network's layers as a tree: by their declared parents, or else by the paths in their names."""

import functools
import itertools
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from layerscope_server.query.definitions import DeclaredLayer, titles

SEPARATORS = "./"
# A step is a word with the indexes after it, as in `.h.0`. What follows `<`, `(` or `;` is no path: it is a kernel's
# signature, or the names of further layers that were fused in.
_STEP = re.compile(r"[./]*(?:[^./<(;]+(?:[./][0-9]+(?![^./]))*)?(?:[<(;].*|[./]+\Z)?", re.DOTALL)
_INDEX = re.compile(r"(?<![^./])[0-9]+(?![^./])")
_SUFFIX = re.compile(r"(?<=[_-])[0-9]+(?![^./])")
DEEPEST = 40  # of parents, and of a path's steps. It also ends a circle of parents, which only a damaged stream has.


@dataclass(slots=True, eq=False)
class Node:
    """A layer, or a step of a path that is no layer itself."""

    step: str
    """What it adds to its parent's path."""
    path: str
    layer: DeclaredLayer | None = None
    op: str | None = None
    children: list["Node"] = field(default_factory=list)

    def walk(self) -> Iterator["Node"]:
        waiting = [self]
        while waiting:
            yield (node := waiting.pop())
            waiting += reversed(node.children)


@functools.lru_cache(4096)
def starred(path: str, *, suffixes: bool = False) -> str:
    """With its indexes as `*`. With `suffixes`, that of `layer_3` is one too."""
    path = _INDEX.sub("*", path)
    return _SUFFIX.sub("*", path) if suffixes else path


def nest(layers: Sequence[DeclaredLayer]) -> Node:
    """Of one network. The root stands for the network, and children are in the order of their first layers."""
    known, inside = {layer.id for layer in layers}, defaultdict[int | None, list[DeclaredLayer]](list)
    for layer in layers:
        inside[layer.parent if layer.parent in known else None].append(layer)
    root, placed = Node("", ""), set[int]()
    # A PyTorch model is the parent of all its modules, and is in none of their names.
    is_whole_model = len(inside[None]) == 1
    for outermost in inside[None], layers:  # The second has what a circle of parents would hide.
        waiting = [(root, [layer for layer in outermost if layer.id not in placed], 0)]
        placed.update(layer.id for layer in outermost)
        while waiting:
            holder, own, depth = waiting.pop()
            for node, layer in _fill(holder, own, is_whole_model and depth == 1, depth):
                if children := [child for child in inside.get(layer.id, ()) if child.id not in placed]:
                    placed.update(child.id for child in children)
                    waiting.append((node if depth < DEEPEST else holder, children, min(depth + 1, DEEPEST)))
    return root


def pruned(node: Node, kept: Collection[int]) -> Node | None:
    """With only these layers. What lies around them stays, as mere steps."""
    children = [child for each in node.children if (child := pruned(each, kept))]
    layer = node.layer if node.layer and node.layer.id in kept else None
    return Node(node.step, node.path, layer, node.op, children) if layer or children else None


def _fill(
    holder: Node, layers: Sequence[DeclaredLayer], anew: bool, depth: int
) -> Iterator[tuple[Node, DeclaredLayer]]:
    """Give the holder its own layers. With `anew`, their paths need not go on from its own."""
    paths = {layer.id: _within(holder, layer.path or layer.name, anew) for layer in layers}
    steps = {id_: _steps(path, depth) for id_, (path, _) in paths.items()}
    joined = _join_neighbours(layers, steps)
    nodes: dict[tuple[str, ...], Node] = {(): holder}
    numbered = titles([layer.name for layer in layers])
    for layer, title in zip(layers, numbered, strict=True):
        own = joined.get(layer.id) or steps[layer.id]
        start = paths[layer.id][1]
        for end in range(1, len(own) + 1):
            is_taken = end == len(own) and own in nodes and nodes[own].layer is not None
            if own[:end] not in nodes or is_taken:
                nodes[own[:end]] = node = Node(own[end - 1], start + "".join(own[:end]))
                nodes[own[: end - 1]].children.append(node)
        node = nodes[own]
        node.layer, node.op = layer, layer.op
        if title is not layer.name and layer.id not in joined and not layer.path:
            node.step, node.path = (text + title[len(layer.name) :] for text in (node.step, node.path))
        yield node, layer


def _within(holder: Node, name: str, anew: bool) -> tuple[str, str]:
    """What the name adds to the holder's path, and that path."""
    if not holder.layer:
        return name, ""
    rest = name.removeprefix(holder.layer.name)
    if rest != name and rest.strip(SEPARATORS) and rest[0] in SEPARATORS:
        return rest, holder.path
    return (name, "") if anew else (name if name.startswith("/") else f"/{name}", holder.path)


def _steps(path: str, depth: int) -> tuple[str, ...]:
    steps = [step for step in _STEP.findall(path) if step] or [path]
    most = max(DEEPEST - 4 * depth, 1)
    return tuple(steps) if len(steps) <= most else (*steps[: most - 1], "".join(steps[most - 1 :]))


def _join_neighbours(
    layers: Sequence[DeclaredLayer], steps: Mapping[int, tuple[str, ...]]
) -> dict[int, tuple[str, ...]]:
    """An optimiser names the nodes that it makes with no path. Where most others have one, those join their neighbours.

    The neighbours are what feeds it and what it feeds, or with no connections, what ran before and after it.
    """
    homeless = [layer for layer in layers if "/" not in "".join(steps[layer.id])]
    if not homeless or 3 * len(homeless) > 2 * len(layers):
        return {}
    homes = {id_: own[:-1] for id_, own in steps.items() if any("/" in step for step in own)}
    before = {layer.id: layer.inputs for layer in layers}
    if not any(before.values()):
        before = {later.id: [earlier.id] for earlier, later in itertools.pairwise(layers)}
    after = defaultdict[int, list[int]](list)
    for id_, sources in before.items():
        for source in sources:
            after[source].append(id_)
    earlier, later = _nearest(homeless, before, homes), _nearest(reversed(homeless), after, homes)
    joined = {}
    for layer in homeless:
        sides = earlier.get(layer.id), later.get(layer.id)
        is_an_optimisers = (layer.backend or "").endswith("ExecutionProvider")
        # Such a node as `ReorderInput` was put there for one neighbour's sake.
        serves = sides[1] if "input" in layer.name.lower() else sides[0] if "output" in layer.name.lower() else None
        if home := serves if serves and is_an_optimisers else _between(*sides, one_will_do=is_an_optimisers):
            joined[layer.id] = *home, f"/{layer.op or layer.name}"
    return joined


def _nearest(
    homeless: Iterable[DeclaredLayer], neighbours: Mapping[int, list[int]], homes: Mapping[int, tuple[str, ...]]
) -> dict[int, tuple[str, ...]]:
    """Of several, that of the latest, as a block's output is declared after the input that goes round it."""
    found = dict(homes)
    for layer in homeless:
        if near := [id_ for id_ in neighbours.get(layer.id, ()) if id_ in found]:
            found[layer.id] = found[min(near, key=lambda id_: abs(id_ - layer.id))]
    return found


def _between(earlier: tuple[str, ...] | None, later: tuple[str, ...] | None, *, one_will_do: bool) -> tuple[str, ...]:
    """The innermost block that holds both. Between two twins, it ends the first."""
    if earlier is None or later is None:
        return (earlier or later or ())[:-1] if one_will_do else ()
    shared = sum(1 for _ in itertools.takewhile(lambda pair: pair[0] == pair[1], zip(earlier, later, strict=False)))
    leaves_a_twin = shared < len(earlier) and starred(earlier[shared]) != earlier[shared]
    return earlier[: shared + leaves_a_twin]
