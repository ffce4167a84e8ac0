"""Where layers stand in their model, in a form that runtimes agree on, and which of them replace which."""

import itertools
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from layerscope_server.diff.matching import Node
from layerscope_server.query.definitions import DeclaredLayer
from layerscope_server.query.nesting import nest

Place = tuple[str, ...]
_MOST_WRAPPERS = 2
_LEAST_FUSED = 0.1
"""A block's own leftovers on one side pull in the rows below them, if they have this much of those rows' time."""


class Group(NamedTuple):
    """Indexes of layers with no partner."""

    place: Place
    base: list[int]
    new: list[int]


def as_layers(nodes: Sequence[Node], backends: Sequence[str | None]) -> list[DeclaredLayer]:
    """A node's index is its id. Named spans and other networks are left out."""
    return [
        DeclaredLayer(index, 0, node.parent, node.name, backend, node.op, node.shapes, list(node.inputs), node.path)
        for index, (node, backend) in enumerate(zip(nodes, backends, strict=True))
        if node.is_layer
    ]


def place_of(path: str) -> Place:
    """An ONNX exporter repeats a list's name before its index, as in `/layer/layer.0/`."""
    steps = list(filter(None, re.split(r"[./]", path)))
    return tuple(
        step for before, step in zip([None, *steps], steps, strict=False) if step != before or step.isdecimal()
    )


def places_of(layers: Sequence[DeclaredLayer]) -> dict[int, Place]:
    root = nest(layers)
    found = {node.layer.id: place_of(node.path) for node in root.walk() if node.layer}
    if len(root.children) == 1 and (model := root.children[0]).layer and model.children:
        own = found[model.layer.id]
        if not all(found[node.layer.id][: len(own)] == own for node in model.walk() if node.layer):
            found[model.layer.id] = ()  # A PyTorch model is in none of its modules' names.
    return found


def aligned(base: dict[int, Place], new: dict[int, Place]) -> tuple[dict[int, Place], dict[int, Place]]:
    """One side may have been wrapped in a further module for its export. The other then gets that step too."""

    def wrappers(places: Mapping[int, Place]) -> list[Place]:
        starts = [
            [place[:length] for place in places.values() if place[length:]] for length in range(1, _MOST_WRAPPERS + 1)
        ]
        return [max(set(own), key=own.count) for own in starts if own and len(set(own)) < 20]

    def wrapped(places: dict[int, Place], around: Place) -> dict[int, Place]:
        return {index: around + place for index, place in places.items()}

    choices = [(base, new), *((wrapped(base, each), new) for each in wrappers(new))]
    choices += [(base, wrapped(new, each)) for each in wrappers(base)]
    return max(choices, key=lambda pair: len(_holders(pair[0].values()) & _holders(pair[1].values())))


def _holders(places: Iterable[Place]) -> set[Place]:
    return {place[:length] for place in places for length in range(len(place) + 1)}


def regroup(places: Sequence[Mapping[int, Place]], times: Sequence[Mapping[int, float]]) -> list[Group]:
    """`times` are of the layers with no partner, for each side. A group that has both sides can be compared.

    Each layer goes to the innermost block that both sides have. What a runtime has fused stands in one side's block and
    nowhere on the other, so a block with such leftovers takes in the groups below it.
    """
    shared = _holders(places[0].values()) & _holders(places[1].values()) | {()}
    groups = defaultdict[Place, tuple[list[int], list[int]]](lambda: ([], []))
    for side in 0, 1:
        for index in times[side]:
            place = places[side].get(index, ())
            groups[next(place[:end] for end in range(len(place), -1, -1) if place[:end] in shared)][side].append(index)

    def time_of(place: Place, side: int) -> float:
        return sum(times[side][index] for index in groups[place][side])

    below = defaultdict[Place, list[Place]](list)
    for place in groups:
        for end in range(len(place)):
            below[place[:end]].append(place)
    for place in sorted(groups, key=len, reverse=True):
        if place and place in groups and not all(groups[place]):
            side, inside = int(bool(groups[place][1])), [each for each in below[place] if each in groups]
            others = any(groups[each][1 - side] for each in inside)
            if others and time_of(place, side) >= _LEAST_FUSED * sum(time_of(each, side) for each in inside):
                for each, own in itertools.product(inside, (0, 1)):
                    groups[place][own].extend(groups[each][own])
                for each in inside:
                    del groups[each]
    return [Group(place, *members) for place, members in groups.items()]
