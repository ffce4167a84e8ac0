"""What a stream has declared so far: labels, networks, layers, span names and counters."""

import dataclasses
import itertools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from layerscope_protocol.attributes import REQUEST_NAMES
from layerscope_protocol.counter_directory import DELTA, STEP, CounterDirectory
from layerscope_protocol.fields import decode_text
from layerscope_protocol.labels import UNNAMED, unescape_name, unescape_text
from layerscope_server.timeline.codes import Fact, Role

Row = dict[str, Any]

# Far above any real stream. They bound the indexer's memory, whatever a peer sends.
MAX_LABELS = 250_000
MAX_LABEL_TEXT = 32_000_000
MAX_ENTITIES = 250_000
MAX_LINKS = 1_000_000
MAX_COUNTERS = 4096
_MAX_NOTES = 32  # of one network

_TAGS: dict[int, str] = {
    Role.NAME: "name",
    Role.OPERATOR: "operator",
    Role.SHAPES: "shapes",
    Role.PATH: "path",
    Role.PROCESS_ID: "process",
    Role.BACKEND_ID: "backend",
}


@dataclass(slots=True)
class Entity:
    """A network, a layer, or a workload that names spans."""

    type: int = Role.NONE
    name: str | None = None
    operator: str | None = None
    shapes: str | None = None
    path: str | None = None
    process: str | None = None
    backend: str | None = None
    network: int | None = None
    parent: int | None = None
    inputs: dict[int, None] = field(default_factory=dict)
    """In order. Activation sends the links again, and each counts once."""
    notes: list[str] = field(default_factory=list)
    loaded_ns: int | None = None
    unloaded_ns: int | None = None


def signed(guid: int) -> int:
    """Tables hold a GUID as a signed integer, which makes the kernel's "none" -1."""
    return guid - (guid >> 63 << 64)


class Definitions:
    """Gathers the kernel's facts and the counter directories, and gives them as tables."""

    def __init__(self) -> None:
        self.escaped = False
        """Whether the sender escapes names, as layerscope's client does."""
        self.names_requests = False
        self._labels: dict[int, str] = {}
        self._entities: dict[int, Entity] = {}
        self._adoptions: dict[int, int] = {}
        self._counters: dict[int, Row] = {}
        self._label_text = self._links = 0

    def learn(self, fact: int, first: int, second: int, third: int, data: memoryview) -> None:
        """Take in one of the kernel's facts about `data`. `Fact` says what its three words are."""
        if fact == Fact.LABEL:
            self._label(guid=first, encoded=data[second : second + third])
        elif fact == Fact.ENTITY:
            self._entity(guid=first).type = second
        elif fact == Fact.TAG:
            self._tag(guid=first, label=second, role=third)
        elif fact == Fact.LINK:
            self._link(guid=first, layer=self._entity(second), role=third)
        elif fact == Fact.MARK:
            self._mark(network=self._entity(first), time=second, role=third)
        elif fact == Fact.ADOPTION:
            self._adopt(workload=first, layer=second)

    def over_limit(self) -> str | None:
        sizes = {
            "labels": (len(self._labels), MAX_LABELS),
            "characters of labels": (self._label_text, MAX_LABEL_TEXT),
            "networks, layers and span names": (len(self._entities), MAX_ENTITIES),
            "links between layers and workloads": (self._links + len(self._adoptions), MAX_LINKS),
            "counters": (len(self._counters), MAX_COUNTERS),
        }
        return next((f"more than {limit:,} {what}" for what, (size, limit) in sizes.items() if size > limit), None)

    def _entity(self, guid: int) -> Entity:
        if guid not in self._entities:
            self._entities[guid] = Entity()
        return self._entities[guid]

    def _label(self, guid: int, encoded: memoryview) -> None:
        text = decode_text(bytes(encoded))
        if self.escaped:
            text = unescape_text(text)
        if text != self._labels.get(guid):  # then the old text may live on in an entity
            self._labels[guid] = text
            self._label_text += len(text)

    def _tag(self, guid: int, label: int, role: int) -> None:
        # The text is taken now, as two texts whose hashes collide share a GUID.
        text = self._labels.get(label)
        if role == Role.NOTE:
            notes = self._entity(guid).notes
            if text and text not in notes and len(notes) < _MAX_NOTES:
                notes.append(text)
        elif text is not None:
            setattr(self._entity(guid), _TAGS[role], text)
            self.names_requests |= role == Role.NAME and text in REQUEST_NAMES

    def _mark(self, network: Entity, time: int, role: int) -> None:
        if role == Role.START_OF_LIFE:
            network.loaded_ns = time
        else:
            network.unloaded_ns = time

    def _adopt(self, workload: int, layer: int) -> None:
        self._adoptions[workload] = layer

    def _link(self, guid: int, layer: Entity, role: int) -> None:
        head = self._entity(guid)
        if head.type == Role.NETWORK or (role == Role.CHILD and not head.type and layer.network is None):
            # A lost packet can take a network's own declaration and leave its layers.
            head.type, layer.network = Role.NETWORK, guid
        elif role == Role.CHILD:
            layer.parent = guid
        else:
            self._links += guid not in layer.inputs
            layer.inputs[guid] = None

    def add_counters(self, directory: CounterDirectory) -> None:
        text: Callable[[str], str] = unescape_text if self.escaped else str
        name: Callable[[str], str] = unescape_name if self.escaped else str
        devices = {device.uid: text(device.name) for device in directory.devices}
        counter_sets = {counter_set.uid: name(counter_set.name) for counter_set in directory.counter_sets}
        shared: dict[int, Row] = {}
        for uid, category, counter in itertools.islice(directory.by_uid(), MAX_COUNTERS + 1):
            if counter.uid not in shared:
                shared[counter.uid] = {
                    "name": text(counter.name),
                    "description": text(counter.description),
                    "unit": counter.units and name(counter.units),
                    "category": name(category.name),
                    "device": devices.get(counter.device),
                    "counter_set": counter_sets.get(counter.counter_set),
                    "kind": "delta" if counter.counter_class == DELTA else "level",
                    "interpolation": "step" if counter.interpolation == STEP else "linear",
                    "multiplier": counter.multiplier,
                }
            core = uid - counter.uid if counter.max_uid > counter.uid else None
            self._counters[uid] = shared[counter.uid] | {"id": uid, "core": core}

    def tables(self) -> dict[str, list[Row]]:
        networks: list[Row] = []
        layers: list[Row] = []
        for guid, entity in sorted(self._entities.items()):
            if entity.type == Role.NETWORK:
                row = {key: getattr(entity, key) for key in ("name", "process", "loaded_ns", "unloaded_ns", "notes")}
                networks.append(row | {"id": signed(guid)})
            elif entity.type == Role.WORKLOAD or (entity.type == Role.LAYER and entity.network is not None):
                row = {key: getattr(entity, key) for key in ("backend", "operator", "shapes", "path")}
                row["network"] = None if entity.network is None else signed(entity.network)
                row["parent"] = None if entity.parent is None else signed(entity.parent)
                row["inputs"] = [signed(source) for source in entity.inputs]
                layers.append(row | {"id": signed(guid), "name": entity.name or UNNAMED})
        return {
            "networks": networks,
            "layers": layers,
            "counters": [row for _, row in sorted(self._counters.items())],
            "labels": [{"id": signed(guid), "text": text} for guid, text in self._labels.items()],
            "adoptions": [{"workload": signed(w), "layer": signed(layer)} for w, layer in self._adoptions.items()],
        }

    def to_json(self) -> dict[str, Any]:
        names = [member.name for member in dataclasses.fields(Entity)]
        return {
            "escaped": self.escaped,
            "sizes": [self._label_text, self._links],
            "labels": list(self._labels.items()),
            "entities": [
                (guid, {name: getattr(entity, name) for name in names} | {"inputs": list(entity.inputs)})
                for guid, entity in self._entities.items()
            ],
            "adoptions": list(self._adoptions.items()),
            "counters": list(self._counters.items()),
        }

    @classmethod
    def from_json(cls, saved: dict[str, Any]) -> "Definitions":
        self = cls()
        self.escaped = saved["escaped"]
        self._label_text, self._links = saved["sizes"]
        self._labels, self._adoptions = dict(saved["labels"]), dict(saved["adoptions"])
        self._counters = dict(saved["counters"])
        for guid, members in saved["entities"]:
            self._entities[guid] = Entity(**members | {"inputs": dict.fromkeys(members["inputs"])})
        return self
