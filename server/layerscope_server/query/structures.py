"""Finds which networks of several recordings are the same, by name and structure, and gives them common ids."""

import hashlib
import itertools
import json
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from layerscope_server.query.definitions import DeclaredLayer, Definitions

Placement = tuple[tuple[str | None, str | None], ...]
"""The backend and the shapes of each layer of a network, which may differ between recordings."""


@dataclass(frozen=True, slots=True)
class CommonNetwork:
    """A network, under the ids that all the selected recordings share."""

    id: int
    name: str
    structure: str
    """A digest, which is empty if networks are not being merged."""
    layers: Sequence[DeclaredLayer]
    described: bool = True


@dataclass(slots=True)
class CommonIds:
    """By one recording's own ids."""

    networks: dict[int, CommonNetwork] = field(default_factory=dict)
    placements: dict[int, Placement] = field(default_factory=dict)
    layers: dict[int, int] = field(default_factory=dict)


class Structures:
    """A network and its layers keep the ids of the first recording that has them, unless those are taken."""

    def __init__(self, *, merge: bool) -> None:
        """Without `merge` there is one recording, and even two loads of one model stay apart."""
        self.networks: dict[object, CommonNetwork] = {}
        self._merge, self._taken = merge, set[int]()
        self._fresh = (id_ for id_ in itertools.count() if id_ not in self._taken)
        self._digests: dict[object, tuple[str, list[int]]] = {}
        self._ids_by_place: dict[str, dict[int, int]] = {}

    def add(self, definitions: Definitions, ran: Iterable[int]) -> CommonIds:
        """`ran` are the networks that have inferences, which may include some that were never described."""
        found, names = CommonIds(), definitions.network_names(ran)
        for network in definitions.networks:
            layers = definitions.layers_of(network.id)
            if self._merge:
                common, ids = self._merged(network.id, network.name, names[network.id], layers)
            else:
                common = self.networks.setdefault(network.id, CommonNetwork(network.id, names[network.id], "", layers))
                ids = [layer.id for layer in layers]
            placed = {id_: (layer.backend, layer.shapes) for id_, layer in zip(ids, layers, strict=True)}
            found.networks[network.id] = common
            found.placements[network.id] = tuple(placed[layer.id] for layer in common.layers)
            found.layers.update(zip((layer.id for layer in layers), ids, strict=True))
        for id_ in sorted(names.keys() - found.networks.keys()):
            if names[id_] not in self.networks:
                self.networks[names[id_]] = CommonNetwork(self._take(id_), names[id_], "", (), described=False)
            found.networks[id_] = self.networks[names[id_]]
        return found

    def _merged(
        self, id_: int, name: str | None, title: str, layers: Sequence[DeclaredLayer]
    ) -> tuple[CommonNetwork, list[int]]:
        """Also gives the common id of each of `layers`."""
        positions: dict[int | None, int] = {layer.id: position for position, layer in enumerate(layers)}
        outline = tuple(
            (layer.name, layer.op, positions.get(layer.parent), *map(positions.get, layer.inputs)) for layer in layers
        )
        if (name, outline) not in self._digests:
            self._digests[name, outline] = _structure(name, layers)
        structure, places = self._digests[name, outline]
        if structure not in self.networks:
            network, ids = self._take(id_), {layer.id: self._take(layer.id) for layer in layers}
            common = [
                layer._replace(
                    id=ids[layer.id],
                    network=network,
                    parent=None if layer.parent is None else ids.get(layer.parent),
                    inputs=[ids[source] for source in layer.inputs if source in ids],
                )
                for layer in layers
            ]
            self.networks[structure] = CommonNetwork(network, title, structure, common)
            self._ids_by_place[structure] = dict(zip(places, ids.values(), strict=True))
        return self.networks[structure], [self._ids_by_place[structure][place] for place in places]

    def _take(self, wanted: int) -> int:
        id_ = next(self._fresh) if wanted in self._taken else wanted
        self._taken.add(id_)
        return id_


def _structure(name: str | None, layers: Sequence[DeclaredLayer]) -> tuple[str, list[int]]:
    """A digest of the names, operators, nesting and connections, and each layer's place in it.

    Neither depends on ids. The order of declaration only tells apart layers that share a name and a parent's name.
    The connections of a layer that its name and operator identify do not count: PyTorch's depend on the first input.
    """
    names: dict[int | None, str] = {layer.id: layer.name for layer in layers}
    seen, keys = Counter[tuple[str, str]](), {}
    for layer in layers:
        key = layer.name, names.get(layer.parent, "")
        seen[key] += 1
        keys[layer.id] = *key, seen[key]
    places: dict[int | None, int] = {id_: place for place, id_ in enumerate(sorted(keys, key=keys.__getitem__))}
    described = sorted(
        (
            places[layer.id],
            layer.name,
            layer.op,
            places.get(layer.parent),
            []
            if layer.op and seen[keys[layer.id][:2]] == 1
            else sorted(places[source] for source in layer.inputs if source in places),
        )
        for layer in layers
    )
    digest = hashlib.sha256(json.dumps([name, described]).encode()).hexdigest()[:16]
    return digest, [places[layer.id] for layer in layers]
