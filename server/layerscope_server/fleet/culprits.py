"""Which layer accounts for a difference between medians. A mean would blame whichever layer had stalled."""

from collections import defaultdict
from collections.abc import Mapping

from layerscope_server.report.model import Network


def median_self_times(network: Network, medians: Mapping[int, int] | None = None) -> dict[int, float]:
    """What each layer costs an inference: its median less its children's, or else its kernels' if that is more.

    `medians` stand in for the layers' own `p50_ns`, and a layer that they lack is left out.
    """
    if medians is None:
        medians = {layer.id: layer.p50_ns for layer in network.layers if layer.count}
    layers = [layer for layer in network.layers if layer.id in medians and network.inferences.with_layers]
    whole = {layer.id: medians[layer.id] * layer.count / network.inferences.with_layers for layer in layers}
    inside = defaultdict[tuple[int | None, bool], float](float)
    for layer in layers:
        inside[layer.parent, layer.kernel] += whole[layer.id]
    return {
        layer.id: max(whole[layer.id] - inside[layer.id, False], inside[layer.id, True])
        for layer in layers
        if not layer.kernel
    }


def culprit(before: Mapping[int, float], after: Mapping[int, float], *, slower: bool) -> tuple[int | None, int]:
    """The layer that moved furthest in the whole's direction, if any did, and by how much."""
    sign = 1 if slower else -1
    changes = {layer: round(time - before[layer]) for layer, time in after.items() if layer in before}
    along = (pair for pair in changes.items() if sign * pair[1] > 0)
    return max(along, key=lambda pair: abs(pair[1]), default=(None, 0))
