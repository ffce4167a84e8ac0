"""What a stream has declared so far: labels, networks, layers, span names and counters."""

import itertools
import json
from collections.abc import Callable, Iterator
from typing import Any

from layerscope_protocol import averages
from layerscope_protocol.attributes import REQUEST_NAMES
from layerscope_protocol.counter_directory import DELTA, STEP, CounterDirectory
from layerscope_protocol.fields import decode_text
from layerscope_protocol.labels import UNNAMED, unescape_name, unescape_text
from layerscope_protocol.limits import Declared
from layerscope_server.timeline.codes import Fact, Role
from layerscope_server.timeline.entities import Entities
from layerscope_server.timeline.reloads import Reloads

Row = dict[str, Any]

MAX_COUNTERS = 4096

_TAGS: dict[int, str] = {
    Role.NAME: "name",
    Role.OPERATOR: "operator",
    Role.SHAPES: "shapes",
    Role.PATH: "path",
    Role.PROCESS_ID: "process",
    Role.BACKEND_ID: "backend",
}


def signed(guid: int) -> int:
    """Tables hold a GUID as a signed integer, which makes the kernel's "none" -1."""
    return guid - (guid >> 63 << 64)


class Definitions:
    """Gathers the kernel's facts and the counter directories, and gives them as tables."""

    def __init__(self) -> None:
        self.escaped = False
        """Whether the sender escapes names, as layerscope's client does."""
        self.names_requests = self.has_averages = False
        self._labels: dict[int, str] = {}
        self._entities = Entities()
        self.reloads = Reloads(self._entities)
        self._adoptions: dict[int, int] = {}
        self._counters: dict[int, Row] = {}
        self._label_text = 0

    def learn(self, fact: int, first: int, second: int, third: int, data: memoryview) -> None:
        """Take in one of the kernel's facts about `data`. `Fact` says what its three words are."""
        if fact == Fact.LABEL:
            self._label(guid=first, encoded=data[second : second + third])
        elif fact == Fact.ENTITY:
            self._declare(guid=first, kind=second)
        elif fact == Fact.TAG:
            self._tag(guid=first, label=second, role=third)
        elif fact == Fact.LINK:
            self._entities.link(guid=first, layer_guid=second, role=third)
        elif fact == Fact.MARK:
            self._mark(network=first, time=second, role=third)
        elif fact == Fact.ADOPTION:
            self._adopt(workload=first, layer=second)

    def over_limit(self) -> str | None:
        links = self._entities.links + len(self._adoptions)
        excess = Declared(len(self._labels), self._label_text, len(self._entities), links).excess()
        return f"more than {MAX_COUNTERS:,} counters" if len(self._counters) > MAX_COUNTERS else excess

    def fold_reloads(self, inferences: list[bytes], other_spans: list[bytes]) -> list[int]:
        """Before a batch is written. Gives the GUIDs that are no longer needed."""
        self.reloads.fold(inferences, other_spans)
        if counterparts := self.reloads.layers:
            self._adoptions = {workload: counterparts.get(layer, layer) for workload, layer in self._adoptions.items()}
        return self.reloads.forget()

    def _declare(self, guid: int, kind: int) -> None:
        if kind == Role.NETWORK and not self._entities[guid].type:
            self.reloads.declared(guid)
        self._entities[guid].type = kind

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
            if text:
                self._entities[guid].add_note(text)
        elif role == Role.FACTS:
            if text:
                self._entities[guid].add_facts(text)
                self.has_averages |= averages.MARK in text
        elif text is not None:
            setattr(self._entities[guid], _TAGS[role], text)
            self.names_requests |= role == Role.NAME and text in REQUEST_NAMES

    def _mark(self, network: int, time: int, role: int) -> None:
        if role == Role.START_OF_LIFE:
            self._entities[network].loaded_ns = time
        else:
            self._entities[network].unloaded_ns = time
            self.reloads.unloaded(network)

    def _adopt(self, workload: int, layer: int) -> None:
        self._adoptions[workload] = layer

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

    def tables(self) -> dict[str, Iterator[Row]]:
        return {
            "networks": self._networks(),
            "layers": self._layers(),
            "counters": (row for _, row in sorted(self._counters.items())),
            "labels": ({"id": signed(guid), "text": text} for guid, text in self._labels.items()),
            "adoptions": ({"workload": signed(w), "layer": signed(layer)} for w, layer in self._adoptions.items()),
        }

    def _networks(self) -> Iterator[Row]:
        still_loaded = self.reloads.still_loaded()
        for guid in sorted(self._entities):
            if (entity := self._entities[guid]).type == Role.NETWORK and guid not in self.reloads.firsts:
                row = {key: getattr(entity, key) for key in ("name", "process", "loaded_ns", "loads")}
                unloaded_ns = None if guid in still_loaded else entity.unloaded_ns
                row |= {"notes": list(entity.notes), "facts": list(entity.facts)}
                yield row | {"id": signed(guid), "unloaded_ns": unloaded_ns}

    def _layers(self) -> Iterator[Row]:
        for guid in sorted(self._entities):
            entity = self._entities[guid]
            is_layer = entity.type == Role.LAYER and entity.network is not None
            if entity.type == Role.WORKLOAD or (is_layer and entity.network not in self.reloads.firsts):
                row = {key: getattr(entity, key) for key in ("backend", "operator", "shapes", "path")}
                row["network"] = None if entity.network is None else signed(entity.network)
                row["parent"] = None if entity.parent is None else signed(entity.parent)
                row["inputs"], row["facts"] = [signed(source) for source in entity.inputs], list(entity.facts) or None
                yield row | {"id": signed(guid), "name": entity.name or UNNAMED}

    def to_json(self) -> Iterator[str]:
        """In pieces. It is read with `Entities.decode` as the hook for objects."""
        saved = {
            "escaped": self.escaped,
            "sizes": [self._label_text, self._entities.links],
            "labels": list(self._labels.items()),
            "adoptions": list(self._adoptions.items()),
            "counters": list(self._counters.items()),
            "reloads": self.reloads.to_json(),
        }
        yield json.dumps(saved).removesuffix("}") + ', "entities": ['
        yield from self._entities.to_json()
        yield "]}"

    @classmethod
    def from_json(cls, saved: dict[str, Any]) -> "Definitions":
        self = cls()
        self.escaped, self._label_text = saved["escaped"], saved["sizes"][0]
        self._labels, self._adoptions = dict(saved["labels"]), dict(saved["adoptions"])
        self._counters = dict(saved["counters"])
        self._entities.restore(saved["entities"])
        if "reloads" in saved:
            self.reloads.restore(saved["reloads"])
        else:  # The first release folded none, and the rest of its stream must keep to the same ids.
            self.reloads.enabled = False
        return self
