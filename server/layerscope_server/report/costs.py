"""Gives a network's layers their costs, and says which rows the tables of efficiency and memory have."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from layerscope_server.query.cost_tables import ACTIVATION_BYTES, BYTES, FLOPS, Runs, declared_cost
from layerscope_server.query.durations import Array
from layerscope_server.query.grouping import NO_GROUP, Grouping
from layerscope_server.query.measurements import MeasuredNetwork
from layerscope_server.report.model import Breakdown, Layer


class Members(NamedTuple):
    """The layers of one row."""

    name: str
    op: str | None
    layers: list[int]


class Costed:
    """One network's runs, with each layer known by its place in `layers`."""

    def __init__(self, layers: list[Layer], measured: MeasuredNetwork) -> None:
        """`layers` are all of the network's, in the order of their declaration."""
        self.layers, self.declared = layers, measured.common.layers
        self.place = {layer.id: place for place, layer in enumerate(layers)}
        runs = Runs.joined(measured.runs)
        ids = np.array([*self.place], np.int64)
        places = np.argsort(ids)[np.searchsorted(np.sort(ids), runs.layers)]
        # A layer that is timed both on the host and on a device has each run twice.
        kept = runs.is_device_time == np.array([layer.device_time for layer in layers])[places]
        self.runs, self.places = runs[kept], places[kept]

    def sums(self, values: Array, rows: Array | slice = slice(None)) -> Array:
        """For each layer. One with any NaN among its values gets NaN."""
        return np.bincount(self.places[rows], values[rows], len(self.layers))

    def wholes(self) -> list[int]:
        """For each layer, the one whose cost covers it. That is itself, unless only a layer around it has any."""
        has_own = self.sums(~np.isnan(self.runs.costs[:, FLOPS])) > 0
        is_told = [bool(own or layer.facts) for own, layer in zip(has_own, self.declared, strict=True)]
        wholes = list(range(len(self.layers)))
        for place, layer in enumerate(self.layers):
            parent = place if layer.parent is None else self.place.get(layer.parent, place)
            if not is_told[place] and is_told[wholes[parent]]:
                wholes[place] = wholes[parent]
        return wholes


def add_declared(layers: list[Layer], measured: MeasuredNetwork) -> None:
    for layer, declared in zip(layers, measured.common.layers, strict=True):
        if declared.facts:
            cost = declared_cost(declared)
            layer.parameters, layer.weight_bytes, layer.dtype = cost.parameters, cost.weight_bytes, cost.dtype


def add_totals(costed: Costed) -> None:
    runs = costed.runs
    totals = (costed.sums(runs.costs[:, column]).tolist() for column in (FLOPS, BYTES, ACTIVATION_BYTES))
    for layer, *own in zip(costed.layers, *totals, strict=True):
        if layer.count:
            layer.flops, layer.bytes, layer.activation_bytes = map(whole_number, own)


def whole_number(value: float) -> int | None:
    return None if value != value else round(value)


def known_sum(values: Iterable[int | None]) -> int | None:
    known = [value for value in values if value is not None]
    return sum(known) if known else None


def each_layer(network: Breakdown) -> Iterator[Members]:
    titles = network.titles()
    return (Members(titles[layer.id], layer.op, [layer.id]) for layer in network.layers)


def each_block(network: Breakdown, measured: MeasuredNetwork, grouping: Grouping) -> Iterable[Members]:
    """The groups of `--by`, or else the folded tree's blocks, each with only its own layers."""
    if grouping.by == "layer":
        return (Members(branch.name, branch.op, branch.layers) for branch in network.tree if branch.layers)
    names, groups = grouping.groups(measured.common.layers), dict[str, Members]()
    for layer in network.layers:
        name = names[layer.id] or NO_GROUP
        groups.setdefault(name, Members(name, None, [])).layers.append(layer.id)
    return groups.values()
