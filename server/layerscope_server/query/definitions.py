"""What a stream has declared: its networks, their layers, and the names of its spans."""

import functools
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from layerscope_server.query.database import Database
from layerscope_server.store.snapshot import Snapshot


class DeclaredNetwork(NamedTuple):
    id: int
    name: str | None
    notes: list[str]
    loads: int = 1
    """How many loads of one model share it."""
    facts: Sequence[str] | None = None
    """What it ran on, for `decode_facts`."""


class DeclaredLayer(NamedTuple):
    """With no network, it is the name of a named span."""

    id: int
    network: int | None
    parent: int | None
    name: str
    backend: str | None
    op: str | None
    shapes: str | None
    inputs: list[int]
    path: str | None = None
    """Where it stands in the model, if its name does not say."""
    facts: Sequence[str] | None = None
    """Each is an encoded `Cost`."""


_COLUMNS = {
    "networks": "id, name, notes, loads, facts",
    "layers": "id, network, parent, name, backend, operator, shapes, inputs, path, facts",
    "adoptions": "workload, layer",
}
# The first release's files lack these columns.
_WITH_EVERY_COLUMN = """
    SELECT * REPLACE (coalesce(loads, 1) AS loads)
    FROM (
        FROM definitions UNION ALL BY NAME
        SELECT NULL::VARCHAR AS path, NULL::BIGINT AS loads, NULL::VARCHAR[] AS facts WHERE false
    )
"""


@dataclass(frozen=True)
class Definitions:
    """All that one stream has declared, up to some point."""

    networks: Sequence[DeclaredNetwork]
    layers: Mapping[int, DeclaredLayer]
    adoptions: Mapping[int, int]
    """The layer of each workload that ran before it was described. Its spans hold the workload's id."""

    @classmethod
    def of(cls, networks: Iterable[Any], layers: Iterable[Any], adoptions: Iterable[Any]) -> "Definitions":
        """From rows with the `_COLUMNS`."""
        by_id = {row[0]: DeclaredLayer._make(row) for row in layers}
        return cls([DeclaredNetwork._make(row) for row in networks], by_id, dict(adoptions))

    @classmethod
    def from_tables(cls, tables: Mapping[str, Iterable[dict[str, Any]]]) -> "Definitions":
        """From an indexer that is still running."""
        columns = {name: names.split(", ") for name, names in _COLUMNS.items()}
        return cls.of(*([[row[key] for key in keys] for row in tables[name]] for name, keys in columns.items()))

    @property
    def size(self) -> int:
        """Definitions are only ever added, so this changes whenever an unknown layer may have become known."""
        return len(self.layers) + len(self.adoptions)

    def network_names(self, ran: Iterable[int] = ()) -> dict[int, str]:
        """By id. One with no name goes by its place, and so does one among `ran` that was never described."""
        names = {each.id: each.name or f"network {place}" for place, each in enumerate(self.networks, 1)}
        unknown = sorted(set(ran) - names.keys())
        return names | {id_: f"undescribed network {place}" for place, id_ in enumerate(unknown, 1)}

    def layers_of(self, network: int | None) -> list[DeclaredLayer]:
        return self._by_network.get(network, [])

    @functools.cached_property
    def repeated(self) -> dict[int, int]:
        """How often each network was loaded, if more than once."""
        return {each.id: each.loads for each in self.networks if each.loads > 1}

    @functools.cached_property
    def span_names(self) -> dict[int, str]:
        return {layer.id: layer.name for layer in self.layers_of(None)}

    @functools.cached_property
    def _by_network(self) -> dict[int | None, list[DeclaredLayer]]:
        found: dict[int | None, list[DeclaredLayer]] = {}
        for layer in self.layers.values():
            found.setdefault(layer.network, []).append(layer)
        return found


def read_definitions(database: Database, snapshots: Sequence[Snapshot]) -> list[Definitions]:
    """A file that several snapshots share is read once."""
    files = {name: database.definition_files(name, [each.index for each in snapshots]) for name in _COLUMNS}
    rows = {name: _rows_by_file(database, paths, _COLUMNS[name]) for name, paths in files.items()}

    @functools.cache
    def layers_in(layers: Path, adoptions: Path) -> Definitions:
        return Definitions.of((), rows["layers"][layers], rows["adoptions"][adoptions])

    found = []
    for networks, layers, adoptions in zip(*files.values(), strict=True):
        shared = layers_in(layers, adoptions)
        declared = [DeclaredNetwork._make(row) for row in rows["networks"][networks]]
        found.append(Definitions(declared, shared.layers, shared.adoptions))
    return found


def read_span_names(database: Database, snapshots: Sequence[Snapshot]) -> list[dict[int, str]]:
    """The `span_names` of each one's definitions, without reading its layers."""
    paths = database.definition_files("layers", [each.index for each in snapshots])
    rows = _rows_by_file(database, paths, "id, name", "network IS NULL")
    return [dict(rows[path]) for path in paths]


def read_counters(database: Database, snapshot: Snapshot) -> dict[int, dict[str, Any]]:
    """The counter directory, by id."""
    database.read_files("definitions", database.definition_files("counters", [snapshot.index]), [0])
    return {row["id"]: row for row in database.rows("FROM definitions")}


def _rows_by_file(
    database: Database, paths: list[Path], columns: str, condition: str = "true"
) -> dict[Path, list[tuple[Any, ...]]]:
    found: dict[Path, list[tuple[Any, ...]]] = {path: [] for path in paths}
    if found:
        database.read_files("definitions", list(found), range(len(found)), by_name=True)
        lists = list(found.values())
        for row in database.tuples(f"SELECT r, {columns} FROM ({_WITH_EVERY_COLUMN}) WHERE {condition}"):
            lists[row[0]].append(row[1:])
    return found


def titles(names: Sequence[str]) -> list[str]:
    """The names, with those that repeat numbered in order, as in `conv #2`."""
    counts, seen, numbered = Counter(names), Counter[str](), []
    for name in names:
        seen[name] += 1
        numbered.append(f"{name} #{seen[name]}" if counts[name] > 1 else name)
    return numbered
