"""What a network's weights and activations take, and where an inference holds the most at once."""

import itertools
from collections.abc import Iterable

import numpy as np

from layerscope_server.query.cost_tables import ACTIVATION_BYTES, LIVE_BYTES
from layerscope_server.query.grouping import Grouping
from layerscope_server.query.measurements import MeasuredNetwork
from layerscope_server.report.cost_model import Holding, Memory
from layerscope_server.report.costs import Costed, Members, each_block, each_layer, known_sum
from layerscope_server.report.model import Breakdown


def memory_of(network: Breakdown, costed: Costed, measured: MeasuredNetwork, grouping: Grouping) -> Memory | None:
    """`network` has only the chosen layers by now. The peak is the whole network's."""
    layers, inferences = {layer.id: layer for layer in network.layers}, max(network.inferences.with_layers, 1)

    def holding(row: Members) -> Holding:
        own = [layers[id_] for id_ in row.layers]
        made = known_sum(layer.activation_bytes for layer in own)
        return Holding(
            **row._asdict(),
            parameters=known_sum(layer.parameters for layer in own),
            weight_bytes=known_sum(layer.weight_bytes for layer in own),
            activation_bytes=made and made // inferences,
        )

    def ranked(rows: Iterable[Members]) -> list[Holding]:
        return sorted(
            (each for each in map(holding, rows) if size_of(each) or each.parameters), key=size_of, reverse=True
        )

    total = holding(Members("", None, [*layers]))
    total.layers = []
    peak, place, estimated = _measured_peak(costed) or _peak_by_connections(costed) or (None, None, False)
    if {total.parameters, total.weight_bytes, total.activation_bytes, peak, measured.cache_bytes} == {None}:
        return None
    return Memory(
        total=total,
        peak_bytes=peak,
        peak_layer=None if place is None else costed.layers[place].id,
        peak_name=None if place is None else Breakdown(layers=costed.layers).titles()[costed.layers[place].id],
        peak_estimated=estimated,
        cache_bytes=measured.cache_bytes,
        cache_bytes_per_token=measured.cache_growth,
        blocks=ranked(_with_the_idle(list(each_block(network, measured, grouping)), network, measured)),
        layers=ranked(each_layer(network)),
    )


def _with_the_idle(blocks: list[Members], network: Breakdown, measured: MeasuredNetwork) -> list[Members]:
    """The tree has only layers that ran, and one that did not may still hold weights."""
    shown, idle = {id_ for block in blocks for id_ in block.layers}, dict[str, Members]()
    if layers := [layer for layer in network.layers if layer.weight_bytes and layer.id not in shown]:
        names = Grouping(by="block").groups(measured.common.layers)
        for layer in layers:
            name = names.get(layer.id) or layer.name
            idle.setdefault(name, Members(name, layer.op, [])).layers.append(layer.id)
    return [*blocks, *idle.values()]


def size_of(holding: Holding) -> int:
    return (holding.weight_bytes or 0) + (holding.activation_bytes or 0)


def _measured_peak(costed: Costed) -> tuple[int, int, bool] | None:
    """Of those that saw the peak, the one that makes the most has brought it about."""
    live, made = (np.nan_to_num(costed.runs.most[:, column]) for column in (LIVE_BYTES, ACTIVATION_BYTES))
    if not live.any():
        return None
    row = np.lexsort((made, live))[-1]
    return int(live[row]), int(costed.places[row]), bool(costed.runs.estimated[row])


def _peak_by_connections(costed: Costed) -> tuple[int, int, bool] | None:
    """As if layers ran in the order of their declaration, and each output were freed after its last use."""
    layers, sizes = costed.layers, np.zeros(len(costed.layers))
    np.maximum.at(sizes, costed.places, np.nan_to_num(costed.runs.most[:, ACTIVATION_BYTES]))
    if not sizes.any() or not any(layer.inputs for layer in layers):
        return None
    last_use: dict[int, int] = {}
    for place, layer in reversed(list(enumerate(layers))):
        last_use.setdefault(place, len(layers) - 1)  # Nothing reads it, so it is an output.
        until = place if sizes[place] else last_use[place]  # A view keeps its source alive.
        for source in (costed.place[id_] for id_ in layer.inputs if id_ in costed.place):
            last_use[source] = max(last_use.get(source, 0), until)
    changes = [0.0] * (len(layers) + 1)
    for place, size in enumerate(sizes.tolist()):
        changes[place] += size
        changes[max(last_use[place], place) + 1] -= size
    live = list(itertools.accumulate(changes))
    return int(max(live)), live.index(max(live)), True
