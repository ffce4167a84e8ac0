"""Merges the networks of many recordings by name and structure, and numbers all that spans can belong to."""

import hashlib
import json
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from layerscope_protocol.labels import NODES_AWAITED
from layerscope_server.archive.inventory import Entry
from layerscope_server.archive.storage import Storage, in_parallel
from layerscope_server.errors import InputError
from layerscope_server.report.model import network_names
from layerscope_server.timeline.codes import SpanKind

Row = dict[str, Any]
_TABLES = ("networks", "layers", "adoptions")


@dataclass(frozen=True, slots=True)
class MergedLayer:
    slot: int
    name: str
    op: str | None
    parent: int | None
    inputs: list[int]


@dataclass(frozen=True, slots=True)
class MergedNetwork:
    slot: int
    name: str
    structure: str
    layers: list[MergedLayer]


@dataclass(slots=True)
class Dialect:
    """One recording's ids, as slots. Recordings of the same program mostly share one."""

    number: int
    slots: dict[int, tuple[SpanKind, int]] = field(default_factory=dict)
    """Each with the kind of span that it takes."""
    networks: set[int] = field(default_factory=set)
    layers: list[tuple[int, Row]] = field(default_factory=list)
    """Each with its slot. A backend and shapes may differ between recordings."""


class Structures:
    """A slot is a merged network, a merged layer or a span's name. Slot 0 is whatever was never described."""

    def __init__(self, storage: Storage, entries: list[Entry]) -> None:
        self.slots = 1
        self.networks: dict[str, MergedNetwork] = {}
        self.span_names: dict[str, int] = {}
        self.notes: dict[str, None] = {}
        self.dialects: dict[object, Dialect] = {}
        self.dialect_of: list[Dialect] = []
        """By each entry's position."""
        self._storage, self._adoptions = storage, dict[str, list[Row]]()
        keys = {
            (name, digest := entry.head.definitions[name]): entry.pieces[-1].definitions(name, digest)
            for entry in entries
            for name in _TABLES
        }
        self._files = {
            table: (key, content)
            for (table, key), content in zip(keys.items(), in_parallel(storage.get, keys.values()), strict=True)
        }
        for entry in entries:
            self.dialect_of.append(self._dialect(entry.head.definitions))
        self._files.clear()

    def _read(self, name: str, digests: dict[str, str]) -> list[Row]:
        key, content = self._files[name, digests[name]]
        try:
            return list(pq.ParquetFile(pa.BufferReader(content)).read(use_threads=False).to_pylist())
        except (pa.ArrowException, OSError) as error:
            raise InputError(f"{self._storage.location}/{key} is damaged: {error}") from None

    def _dialect(self, digests: dict[str, str]) -> Dialect:
        networks = self._read("networks", digests)
        names = network_names(networks)
        for row in networks:  # Whether node times came shows in how many inferences have layers.
            self.notes |= dict.fromkeys(f"{names[row['id']]}: {note}" for note in row["notes"] if note != NODES_AWAITED)
        key = (*((row["id"], row["name"]) for row in networks), digests["layers"], digests["adoptions"])
        if key in self.dialects:
            return self.dialects[key]
        dialect = self.dialects[key] = Dialect(len(self.dialects))
        layers: dict[int | None, list[Row]] = {}
        for row in self._read("layers", digests):
            layers.setdefault(row["network"], []).append(row)
        for network in networks:
            self._add_network(dialect, network, names[network["id"]], layers.get(network["id"], []))
        for row in layers.get(None, ()):
            if row["name"] not in self.span_names:
                self.span_names[row["name"]] = self._new_slots(1)
            dialect.slots[row["id"]] = SpanKind.NAMED, self.span_names[row["name"]]
        if digests["adoptions"] not in self._adoptions:
            self._adoptions[digests["adoptions"]] = self._read("adoptions", digests)
        for row in self._adoptions[digests["adoptions"]]:
            if slot := dialect.slots.get(row["layer"]):
                dialect.slots[row["workload"]] = slot
        return dialect

    def _add_network(self, dialect: Dialect, network: Row, title: str, layers: list[Row]) -> None:
        structure, places = _structure(network["name"], layers)
        if structure not in self.networks:
            slot = self._new_slots(1 + len(layers))
            slots = {layer: slot + 1 + place for layer, place in places.items()}
            merged = [
                MergedLayer(
                    slots[row["id"]],
                    row["name"],
                    row["operator"],
                    slots.get(row["parent"]),
                    [slots[source] for source in row["inputs"] if source in slots],
                )
                for row in layers
            ]
            self.networks[structure] = MergedNetwork(slot, title, structure, merged)
        slot = self.networks[structure].slot
        dialect.networks.add(slot)
        dialect.slots[network["id"]] = SpanKind.INFERENCE, slot
        for row in layers:
            dialect.slots[row["id"]] = SpanKind.EXECUTION, slot + 1 + places[row["id"]]
            dialect.layers.append((slot + 1 + places[row["id"]], row))

    def _new_slots(self, count: int) -> int:
        self.slots += count
        return self.slots - count


def _structure(name: str | None, layers: list[Row]) -> tuple[str, dict[int, int]]:
    """A digest of the names, operators, nesting and connections, and each layer's place in it.

    Neither depends on ids. The order of declaration only tells apart layers that share a name and a parent's name.
    """
    names, seen, keys = {row["id"]: row["name"] for row in layers}, Counter[tuple[str, str]](), {}
    for row in layers:
        key = row["name"], names.get(row["parent"], "")
        seen[key] += 1
        keys[row["id"]] = *key, seen[key]
    places = {layer: place for place, layer in enumerate(sorted(keys, key=keys.__getitem__))}
    described = sorted(
        (
            places[row["id"]],
            row["name"],
            row["operator"],
            places.get(row["parent"]),
            sorted(places[source] for source in row["inputs"] if source in places),
        )
        for row in layers
    )
    return hashlib.sha256(json.dumps([name, described]).encode()).hexdigest()[:16], places
