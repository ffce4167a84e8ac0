"""Folds the repeated loads of one model into its first, so that they share its ids and meet no limit.

A network is judged once, with the first batch that has any of its spans, as those have yet to be written. It is a
repeat if an earlier one has the same name and the same origin, or with no origin the same layers, and was unloaded
before it last ran. So twins that work side by side stay apart.
"""

import functools
import hashlib
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from layerscope_server.timeline.codes import SPAN_COLUMNS
from layerscope_server.timeline.entities import Entities

_NETWORK, _LAYER, _START = map(list(SPAN_COLUMNS).index, ("network", "layer", "start_ns"))
_GRACE = 10_000
"""The ids of the latest unloaded repeats are kept, up to so many, for inferences that were under way."""

Columns = list[bytes]


class Reloads:
    """Everything here goes by GUID."""

    def __init__(self, entities: Entities) -> None:
        self._entities = entities
        self.enabled = True
        self.firsts: dict[int, int] = {}
        """For each repeat that is remembered, the load that it is folded into."""
        self.layers: dict[int, int] = {}
        """For a repeat's layers, their counterparts there."""
        self._unjudged: dict[int, None] = {}
        self._unloaded: list[int] = []
        """Those that have yet to go into `_by_identity` or `_retired`."""
        self._retired: dict[int, None] = {}
        self._by_identity: dict[bytes, int] = {}

    def declared(self, network: int) -> None:
        if self.enabled:
            self._unjudged[network] = None

    def unloaded(self, network: int) -> None:
        if self.enabled:
            self._unloaded.append(network)

    def fold(self, inferences: Columns, others: Columns) -> None:
        """Judge the networks that these spans are of, and give each repeat's spans the ids of its first load."""
        if not (self._unjudged or self.firsts or self._unloaded):
            return
        ran = _Ran(inferences, others)
        self._judge(ran)
        unloaded, self._unloaded = dict.fromkeys(self._unloaded), []
        for network in self.firsts:
            self._match_layers(network, ran, is_over=network in unloaded)
        for network in filter(self.firsts.__contains__, unloaded):
            self._retire(network)
        _replace(inferences, _NETWORK, self.firsts)
        _replace(others, _NETWORK, self.firsts)
        _replace(others, _LAYER, self.firsts | self.layers)  # a load's own span has its network there

    def forget(self) -> list[int]:
        """Drop the repeats that were unloaded long enough ago. Gives their ids, and their layers'."""
        sizes = {network: 1 + len(self._layers_of(network)) for network in self._retired}
        kept, forgotten = sum(sizes.values()), []
        for network, size in list(sizes.items())[:-1]:
            if kept <= _GRACE:
                break
            kept -= size
            forgotten += self._entities.remove_network(network)
            del self._retired[network], self.firsts[network]
        for guid in forgotten:
            self.layers.pop(guid, None)
        return forgotten

    def still_loaded(self) -> set[int]:
        """The first loads that have a repeat which is."""
        return {first for network, first in self.firsts.items() if self._entities[network].unloaded_ns is None}

    def _layers_of(self, network: int) -> Sequence[int]:
        return self._entities.layers_of.get(network, ())

    def _judge(self, ran: "_Ran") -> None:
        entities = self._entities
        for network in self._unloaded:
            if network not in self._unjudged and network not in self.firsts:
                self._by_identity.setdefault(self._identity(network), network)
        for network in list(self._unjudged):
            gone = entities[network].unloaded_ns is not None
            if not (gone or ran.has_network(network) or ran.has_any(self._layers_of(network))):
                continue
            del self._unjudged[network]
            if not (gone or self._by_identity):
                continue
            first = self._by_identity.get(identity := self._identity(network))
            if first is None:
                self._by_identity |= {identity: network} if gone else {}
            elif entities[first].loads > 1 or ran.since(network, entities[first].unloaded_ns or 0):
                self.firsts[network] = first
                entities[first].loads += 1

    def _identity(self, network: int) -> bytes:
        entity, layers = self._entities[network], self._layers_of(network)
        digest = hashlib.sha256(repr((entity.name, entity.path)).encode())
        if entity.path is None:
            places: dict[int | None, int] = {guid: place for place, guid in enumerate(layers)}
            for layer in map(self._entities.__getitem__, layers):
                links = [places.get(guid) for guid in (layer.parent, *layer.inputs)]
                digest.update(repr((layer.name, layer.operator, layer.backend, layer.shapes, links)).encode())
        return digest.digest()

    def _keys(self, network: int) -> dict[tuple[object, ...], int]:
        """What finds a layer in another load, where it may have been declared in another order."""
        keys, seen = dict[tuple[object, ...], int](), Counter[tuple[object, ...]]()
        for guid in self._layers_of(network):
            layer = self._entities[guid]
            around = self._entities.get(layer.parent) if layer.parent is not None else None
            seen[key := (layer.name, layer.operator, around and around.name)] += 1
            keys[*key, seen[key]] = guid
        return keys

    def _match_layers(self, network: int, ran: "_Ran", *, is_over: bool) -> None:
        """Until one of its new layers has run, the last may be described only in part."""
        new = [guid for guid in self._layers_of(network) if guid not in self.layers]
        if not new or not (is_over or ran.has_any(new)):
            return
        entities, first = self._entities, self.firsts[network]
        theirs, extra = self._keys(first), []
        for key, guid in self._keys(network).items():
            if guid not in self.layers:
                self.layers[guid] = theirs.get(key, guid)
                extra += [] if key in theirs else [guid]
        for guid in extra:  # The first load never ran these, so it takes them over.
            layer = entities[guid]
            layer.parent = None if layer.parent is None else self.layers.get(layer.parent, layer.parent)
            layer.inputs = tuple(self.layers.get(source, source) for source in layer.inputs)
            entities.place(guid, first)
            del self.layers[guid]
        entities.layers_of[network] = list(filter(self.layers.__contains__, self._layers_of(network)))
        self._share_what_is_known(network)

    def _share_what_is_known(self, network: int) -> None:
        first = self._entities[self.firsts[network]]
        for note in self._entities[network].notes:
            first.add_note(note)
        for text in self._entities[network].facts:
            first.add_facts(text)
        for guid in self._layers_of(network):
            ours, theirs = self._entities[guid], self._entities[self.layers[guid]]
            theirs.backend, theirs.shapes = theirs.backend or ours.backend, theirs.shapes or ours.shapes
            for text in ours.facts:
                theirs.add_facts(text)

    def _retire(self, network: int) -> None:
        self._share_what_is_known(network)
        first = self._entities[self.firsts[network]]
        first.unloaded_ns = max(first.unloaded_ns or 0, self._entities[network].unloaded_ns or 0)
        self._retired[network] = None

    def to_json(self) -> dict[str, Any]:
        return {
            "enabled": self.enabled,
            "firsts": list(self.firsts.items()),
            "layers": list(self.layers.items()),
            "unjudged": list(self._unjudged),
            "retired": list(self._retired),
            "identities": [(identity.hex(), network) for identity, network in self._by_identity.items()],
        }

    def restore(self, saved: dict[str, Any]) -> None:
        self.enabled = saved.get("enabled", True)
        self.firsts, self.layers = dict(saved["firsts"]), dict(saved["layers"])
        self._unjudged, self._retired = dict.fromkeys(saved["unjudged"]), dict.fromkeys(saved["retired"])
        self._by_identity = {bytes.fromhex(identity): network for identity, network in saved["identities"]}


class _Ran:
    """What a batch has spans of. Most batches are asked nothing, so each answer is worked out when it is wanted."""

    def __init__(self, inferences: Columns, others: Columns) -> None:
        self._inferences, self._others = inferences, others

    def has_network(self, network: int) -> bool:
        return network in self._last_starts or network in self._in_others

    def has_any(self, layers: Iterable[int]) -> bool:
        return not self._in_others.isdisjoint(layers)

    def since(self, network: int, time_ns: int) -> bool:
        """False if all of its inferences began before then."""
        return self._last_starts.get(network, time_ns) >= time_ns

    @functools.cached_property
    def _last_starts(self) -> dict[int, int]:
        networks, places = np.unique(_words(self._inferences[_NETWORK]), return_inverse=True)
        starts = np.zeros(len(networks), np.uint64)
        np.maximum.at(starts, places, _words(self._inferences[_START]))
        return dict(zip(networks.tolist(), starts.tolist(), strict=True))

    @functools.cached_property
    def _in_others(self) -> set[int]:
        return {guid for column in (_NETWORK, _LAYER) for guid in np.unique(_words(self._others[column])).tolist()}


def _words(column: bytes) -> Any:
    return np.frombuffer(column, np.uint64)


def _replace(columns: Columns, number: int, new_ids: Mapping[int, int]) -> None:
    if new_ids and columns[number]:
        old, ids = sorted(new_ids), _words(columns[number])
        known, new = np.array(old, np.uint64), np.array([new_ids[guid] for guid in old], np.uint64)
        places = np.minimum(np.searchsorted(known, ids), len(old) - 1)
        columns[number] = np.where(known[places] == ids, new[places], ids).tobytes()
