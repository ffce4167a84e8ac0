"""The networks, layers and span names that a stream has declared, and the links between them."""

import dataclasses
import itertools
import json
import operator
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from layerscope_protocol.costs.cost import MOST_FACTS
from layerscope_server.timeline.codes import Role

_MAX_NOTES = 32  # of one network


@dataclass(slots=True)
class Entity:
    """A network, a layer, or a workload that names spans."""

    type: int = Role.NONE
    name: str | None = None
    operator: str | None = None
    shapes: str | None = None
    path: str | None = None
    """Where a layer stands in its model. A network's is its origin, which is the same for each load of a model."""
    process: str | None = None
    backend: str | None = None
    network: int | None = None
    parent: int | None = None
    inputs: tuple[int, ...] | dict[int, None] = ()
    """In order. Activation sends the links again, and each counts once. A dict is quicker, but a tuple far smaller."""
    notes: tuple[str, ...] = ()
    loaded_ns: int | None = None
    unloaded_ns: int | None = None
    loads: int = 1
    facts: tuple[str, ...] = ()
    """JSON objects: a layer's costs, or what a network ran on."""

    def add_note(self, text: str) -> None:
        if text not in self.notes and len(self.notes) < _MAX_NOTES:
            self.notes += (text,)

    def add_facts(self, text: str) -> None:
        if text not in self.facts and len(self.facts) < MOST_FACTS:
            self.facts += (text,)

    def add_input(self, source: int) -> None:
        if isinstance(self.inputs, dict):
            self.inputs[source] = None
        elif source not in self.inputs:
            more = *self.inputs, source
            self.inputs = more if len(more) < 64 else dict.fromkeys(more)


_NAMES = [member.name for member in dataclasses.fields(Entity)]
_values = operator.attrgetter(*_NAMES)


def _members(entity: Entity) -> dict[str, Any]:
    pairs = zip(_NAMES, _values(entity), strict=True)
    return {name: value for name, value in pairs if value is not None and value != ()} | {"inputs": list(entity.inputs)}


class Entities(dict[int, Entity]):
    """By GUID. Looking one up makes it."""

    def __init__(self) -> None:
        super().__init__()
        self.links = 0
        self.layers_of: dict[int, list[int]] = {}
        """Of each network, in the order of their declaration."""

    def __missing__(self, guid: int) -> Entity:
        entity = self[guid] = Entity()
        return entity

    def link(self, guid: int, layer_guid: int, role: int) -> None:
        layer, head = self[layer_guid], self[guid]
        if head.type == Role.NETWORK or (role == Role.CHILD and not head.type and layer.network is None):
            # A lost packet can take a network's own declaration and leave its layers.
            head.type = Role.NETWORK
            if layer.network is None:
                self.place(layer_guid, guid)
        elif role == Role.CHILD:
            layer.parent = guid
        else:
            before = len(layer.inputs)
            layer.add_input(guid)
            self.links += len(layer.inputs) - before

    def place(self, layer: int, network: int) -> None:
        self[layer].network = network
        self.layers_of.setdefault(network, []).append(layer)

    def remove_network(self, network: int) -> list[int]:
        """With its layers. Gives the GUIDs of them all."""
        guids = [network, *self.layers_of.pop(network, ())]
        self.links -= sum(len(entity.inputs) for guid in guids if (entity := self.pop(guid, None)))
        return guids

    def to_json(self) -> Iterator[str]:
        """An array's elements, a few at a time, as objects for them all would take several times the memory."""
        pairs, comma = iter(self.items()), ""
        while some := [(guid, _members(entity)) for guid, entity in itertools.islice(pairs, 1000)]:
            yield comma + json.dumps(some)[1:-1]
            comma = ","

    @staticmethod
    def decode(members: dict[str, Any]) -> Any:
        """The `object_hook` for a checkpoint."""
        if "inputs" not in members:
            return members
        sources, notes = members.pop("inputs"), tuple(members.pop("notes", ()))
        facts = tuple(map(sys.intern, members.pop("facts", ())))
        entity = Entity(**members, notes=notes, facts=facts)
        entity.operator, entity.backend = (text and sys.intern(text) for text in (entity.operator, entity.backend))
        for source in sources:
            entity.add_input(source)
        return entity

    def restore(self, saved: list[tuple[int, Entity]]) -> None:
        for guid, entity in saved:
            self[guid] = entity
            self.links += len(entity.inputs)
            if entity.network is not None:
                self.place(guid, entity.network)
