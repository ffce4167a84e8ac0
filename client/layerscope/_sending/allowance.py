"""Keeps a stream within what a collector takes. Past that, the collector would index none of the rest."""

from layerscope._spans.declarations import NetworkDefinition
from layerscope_protocol.limits import Declared
from layerscope_protocol.packing import PATH

_SHARE = 0.9  # The rest is for span names, and for the repeated loads that a collector has not folded.


class Allowance:
    """Counts as the collector does: a text once, and a network not at all once it has proved to be a repeat."""

    def __init__(self) -> None:
        self.limit_met: str | None = None
        self._total = Declared()
        self._texts: set[int] = set()
        self._structures: set[int] = set()
        self._counted: dict[int, tuple[int, int, int]] = {}
        """For each network, how many of its layers, tags and connections."""

    def admits(self, network: NetworkDefinition) -> bool:
        """Whether all that it has by now may be described. If so, that is counted."""
        is_new, (layers_before, tags_before, links_before) = (
            network.guid not in self._counted,
            self._counted.get(network.guid, (0, 0, 0)),
        )
        counts = len(network.layers), len(network.tags), len(network.connections)
        layers, tags = network.layers[layers_before : counts[0]], network.tags[tags_before : counts[1]]
        texts = [network.name, *(text for _, text, _ in tags)]
        texts += (text for layer in layers for text in (layer.name, layer.backend, layer.operator, layer.shapes))
        fresh = {hash(text): len(text) for text in texts if hash(text) not in self._texts}
        links = counts[2] - links_before + sum(len(layer.inputs) for layer in layers)
        total = self._plus(len(fresh), sum(fresh.values()), is_new + len(layers), links)
        if excess := total.excess(_SHARE):
            self.limit_met = excess
            return False
        self._total, self._counted[network.guid] = total, counts
        self._texts.update(fresh)
        return True

    def retire(self, network: NetworkDefinition) -> None:
        if counts := self._counted.pop(network.guid, None):
            layers = network.layers[: counts[0]]
            origin = [text for entity, text, role in network.tags if (entity, role) == (network.guid, PATH)]
            structure = hash((network.name, *(origin[-1:] or (layer[2:6] for layer in layers))))
            if structure in self._structures:
                self._total = self._plus(0, 0, -1 - len(layers), -counts[2] - sum(len(x.inputs) for x in layers))
            self._structures.add(structure)

    def _plus(self, *more: int) -> Declared:
        return Declared(*map(sum, zip(self._total, more, strict=True)))
