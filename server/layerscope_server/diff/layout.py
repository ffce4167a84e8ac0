"""The rows of one network's comparison: which times of the base stand beside which of the new."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from layerscope_server.diff.matching import match_across
from layerscope_server.diff.model import BlockChange, Change, Kind, NetworkDiff, Unmatched
from layerscope_server.diff.places import Group, Place, aligned, as_layers, place_of, places_of, regroup
from layerscope_server.diff.sides import Gauge, Measures, Side
from layerscope_server.query.estimates import Row
from layerscope_server.query.tree import Block, Tree

_MOST_EDITED = 0.5  # of the time. Beyond that, too little is left to measure the edits against.
_MOST_CUT = 0.1  # of a block's time, in layers whose counterparts lie partly outside it


class Line(NamedTuple):
    """A row that waits for its interval."""

    change: Change
    estimates: Row
    members: list[list[Change]] = []  # noqa: RUF012 - never changed
    """Of a block: for each twin, the rows of the layers in it."""
    added_ns: Sequence[int] = ()
    """Of a block: for each twin, the time of its new layers that have no such row."""


class Layout:
    """`gauges` measure the base's runs and the new side's."""

    def __init__(self, base: Side, new: Side, gauges: tuple[Gauge, Gauge], *, by_layer: bool) -> None:
        self.lines: list[Line] = []
        self._sides, self._gauges, self._by_layer = (base, new), gauges, by_layer
        self._keys = base.keys(), new.keys()
        self._layers = [as_layers(side.graph.nodes, side.backends) for side in (base, new)]
        self._places = aligned(*map(places_of, self._layers))
        self._partners = match_across(new.graph.nodes, base.graph.nodes, self._places[::-1], rename=by_layer)
        self._rows_of: dict[int, Change] = {}
        """By the new side's index, the row that has its time on the host."""
        self._groups: list[Group] = []

    def add(self, kind: Kind, name: str, before: Measures, after: Measures, **more: Any) -> Any:
        change = (BlockChange if kind == Kind.BLOCK else Change)(
            **{"title": name, **more},
            network=self._sides[1].graph.name,
            name=name,
            kind=kind,
            base_count=before.inferences,
            new_count=after.inferences,
            share=max(before.share, after.share),
        )
        self.lines.append(Line(change, (before.estimates, after.estimates)))
        return change

    def fill(self, result: NetworkDiff) -> None:
        self._add_layers(result)
        self._add_unmatched(result)
        before, after = (gauge.no_layer() for gauge in self._gauges)
        if before and after:
            result.no_layer = self.add(Kind.NO_LAYER, "(no layer)", before, after)
        ran = {index for index, device in self._keys[1] if not device}
        if self._by_layer and not (tree := Tree(self._layers[1], ran)).is_flat:
            self._add_tree(result, tree)

    def _host(self, side: int, indexes: Iterable[int]) -> Measures:
        return self._gauges[side].layers([(index, False) for index in indexes])

    def _add_layers(self, result: NetworkDiff) -> None:
        base, new = self._sides
        for j, i in sorted(self._partners.items()):
            before, after, backends = base.graph.nodes[i], new.graph.nodes[j], (base.backends[i], new.backends[j])
            moved = all(backends) and backends[0] != backends[1]
            clocks = [
                device for device in (False, True) if (i, device) in self._keys[0] or (j, device) in self._keys[1]
            ]
            for device in clocks or [False] * moved:
                measures = self._gauges[0].layers([(i, device)]), self._gauges[1].layers([(j, device)])
                layer = self.add(Kind.LAYER, after.name, *measures, title=new.titles[j], device_time=device)
                layer.op, layer.base_name = after.op or before.op, None if before.name == after.name else before.name
                layer.base_backend, layer.new_backend = backends
                result.layers.append(layer)
                self._rows_of |= {} if device else {j: layer}
            if moved:
                result.moved.append(result.layers[-max(len(clocks), 1)])

    def _add_unmatched(self, result: NetworkDiff) -> None:
        found = self._unmatched(0, set(self._partners.values())), self._unmatched(1, set(self._partners))
        result.removed, result.added = (list(each.values()) for each in found)
        # What the machine's speed does to a named span or another network is anybody's guess, so they are left out.
        times = [
            {
                index: each.share
                for index, each in own.items()
                if (index, False) in keys and side.graph.nodes[index].is_layer
            }
            for own, keys, side in zip(found, self._keys, self._sides, strict=True)
        ]
        self._groups = regroup(self._places, times) if self._by_layer else []
        for group in (group for group in self._groups if group.base and group.new):
            name = ".".join(group.place) or "(replaced layers)"
            result.replaced.append(self.add(Kind.REPLACED, name, self._host(0, group.base), self._host(1, group.new)))
            self._rows_of |= dict.fromkeys(group.new, result.replaced[-1])
            for each in (*map(found[0].__getitem__, group.base), *map(found[1].__getitem__, group.new)):
                each.compared_in = name
        keys = [
            [(index, False) for index in own if (index, False) in ran]
            for own, ran in zip(found, self._keys, strict=True)
        ]
        before, after = (gauge.stretch(own) for gauge, own in zip(self._gauges, keys, strict=True))
        if any(keys) and all(self._keys) and max(before.share, after.share) < _MOST_EDITED:
            result.edits = self.add(Kind.EDITS, "(from added and removed layers)", before, after)

    def _unmatched(self, number: int, matched: set[int]) -> dict[int, Unmatched]:
        side, found = self._sides[number], {}
        ours, theirs = (
            {place[:end] for place in self._places[x].values() for end in range(len(place))} for x in (0, 1)
        )
        shared = ours & theirs
        for index, node in enumerate(side.graph.nodes):
            if index not in matched:
                measures = max(
                    (self._gauges[number].layers([(index, x)]) for x in (False, True)), key=lambda x: x.share
                )
                found[index] = Unmatched(
                    name=node.name,
                    title=side.titles[index],
                    op=node.op,
                    backend=side.backends[index],
                    time_ns=measures.time_ns,
                    share=measures.share,
                    is_shared_block=self._places[number].get(index) in shared,
                )
        return found

    def _add_tree(self, result: NetworkDiff, tree: Tree) -> None:
        group_of = {index: at for at, group in enumerate(self._groups) if group.base for index in group.new}
        removed = defaultdict[Place, list[int]](list)
        for index in (index for group in self._groups if not group.new for index in group.base):
            for end in range(len(place := self._places[0].get(index, ())) + 1):
                removed[place[:end]].append(index)
        for block in tree.blocks:
            twins = [[layer.id for layer in tree.layers[each.start : each.end]] for each in block.members]
            inside = [index for twin in twins for index in twin]
            theirs = {self._partners[index] for index in inside if index in self._partners}
            theirs |= {index for place in self._places_of(tree, block) for index in removed.get(place, ())}
            cut: list[int] = []
            for at, count in Counter(group_of[index] for index in inside if index in group_of).items():
                if count == len(self._groups[at].new):
                    theirs.update(self._groups[at].base)
                else:
                    cut += set(self._groups[at].new).intersection(inside)
            after = self._host(1, inside)
            before = self._host(0, () if cut and self._host(1, cut).share > _MOST_CUT * after.share else theirs)
            more = {"op": block.op, "depth": block.depth, "twins": len(twins), "title": block.label}
            result.tree.append(self.add(Kind.BLOCK, block.name, before, after, **more))
            rows = [{id(row): row for index in twin if (row := self._rows_of.get(index))} for twin in twins]
            added = [self._host(1, [x for x in twin if x not in self._rows_of]).time_ns or 0 for twin in twins]
            self.lines[-1] = self.lines[-1]._replace(members=[list(each.values()) for each in rows], added_ns=added)

    def _places_of(self, tree: Tree, block: Block) -> list[Place]:
        """Of its twins. A path lacks any step that `aligned` has put before it."""
        places = []
        for member in block.members:
            first = tree.layers[member.start]
            own = self._places[1][first.id]
            path = place_of(member.path)
            starts = (at for at in range(len(own)) if own[at : at + len(path)] == path)
            places.append(own if member.is_layer else own[: next(starts, len(own)) + len(path)])
        return places
