"""One network's table, from its measurements."""

import functools
from collections import Counter
from collections.abc import Mapping, Sequence

from layerscope_server.query.definitions import DeclaredLayer
from layerscope_server.query.durations import Times
from layerscope_server.query.grouping import Grouping
from layerscope_server.query.machine import settings_of
from layerscope_server.query.measurements import MeasuredNetwork
from layerscope_server.query.structures import Placement
from layerscope_server.query.tally import Use
from layerscope_server.query.tree import Folding, Tree, total
from layerscope_server.report import model
from layerscope_server.report.averages import averages_of, for_one_inference
from layerscope_server.report.costs import Costed, add_declared, add_totals
from layerscope_server.report.efficiency import efficiency_of
from layerscope_server.report.findings import findings
from layerscope_server.report.memory import memory_of
from layerscope_server.report.twins import standing_out
from layerscope_server.text import UNKNOWN_NS


def fill_network(
    network: model.Network,
    measured: MeasuredNetwork,
    names: Mapping[int, str],
    grouping: Grouping,
    *,
    judge_first: bool,
) -> None:
    """`names` are of all networks. `first_ns` and `load_ns` are means over the recordings that have them."""
    firsts = max(len(measured.firsts), 1)
    network.load_ns = sum(measured.loads) // max(len(measured.loads), 1)
    network.inferences, network.averages = inferences_of(measured), averages_of(measured)
    network.environments = settings_of(measured)
    network.layers = _layers(measured, firsts)
    _mark_kernels(network)
    add_declared(network.layers, measured)
    if costed := Costed(network.layers, measured) if measured.runs else None:
        add_totals(costed)
    _add_other(network, measured.shares, names)
    declared = measured.common.layers
    ran, chosen = {layer.id for layer in network.layers if layer.count}, grouping.chosen(declared)
    tree = grouping.tree(declared, ran)
    network.tree = _branches(network, tree)
    # Findings are of the whole network, and those that concern none of the chosen layers are then dropped.
    found = findings(for_one_inference(network), measured.first_self_ns if judge_first else None)
    found += standing_out(network, Tree(declared, ran) if grouping.layers or not grouping.folds else tree)
    network.findings = [each for each in found if not each.layers or chosen.intersection(each.layers)]
    network.other.other_layers_ns = sum(x.self_ns for x in network.layers if x.id not in chosen and not x.kernel)
    network.layers = [layer for layer in network.layers if layer.id in chosen]
    network.groups = [] if grouping.by == "layer" else _groups(network, declared, ran & chosen, grouping)
    if costed:
        network.efficiency = efficiency_of(network, costed, measured, grouping)
        network.memory = memory_of(network, costed, measured, grouping)


def inferences_of(measured: MeasuredNetwork) -> model.Inferences:
    first_ns = sum(first.total_ns for first in measured.firsts) // max(len(measured.firsts), 1)
    return model.Inferences(
        **measured.inferences.times(),
        first_ns=UNKNOWN_NS if measured.inferences.averaged else first_ns,
        rest=Times(**measured.later_inferences.times()),
        with_layers=measured.shares[1, Use.COUNT, -1],
    )


def _layers(measured: MeasuredNetwork, firsts: int) -> list[model.Layer]:
    layers = []
    for declared, *placements in zip(measured.common.layers, *measured.placements, strict=True):
        backend, shapes = _placed(tuple(placements))
        on_host, on_device = measured.layers.get((declared.id, 0)), measured.layers.get((declared.id, 1))
        only_on_device = bool(on_device and on_device.count) and not (on_host and on_host.count)
        timed = on_device if only_on_device else on_host
        first_ns = measured.first_total_ns[declared.id, only_on_device] // firsts
        layers.append(
            model.Layer(
                **(timed.times() if timed else {}),  # type: ignore[arg-type]
                id=declared.id,
                name=declared.name,
                backend=backend,
                op=declared.op,
                shapes=shapes,
                parent=declared.parent,
                inputs=declared.inputs,
                first_ns=UNKNOWN_NS if measured.averages else first_ns,
                device_ns=on_device.total_ns if on_device else 0,
                device_time=only_on_device,
                kernel=False,
            )
        )
    return layers


@functools.lru_cache(1000)
def _placed(placements: Placement) -> tuple[str | None, str | None]:
    """From one layer's in each recording: all its backends, and its shapes if they agree."""
    backends, shapes = map(set, zip(*placements, strict=True))
    return ", ".join(sorted(filter(None, backends))) or None, shapes.pop() if len(shapes) == 1 else None


def _mark_kernels(network: model.Network) -> None:
    on_host = {layer.id: layer for layer in network.layers if layer.count and not layer.device_time}
    for layer in network.layers:
        if layer.device_time and layer.parent in on_host:
            layer.kernel = True
            on_host[layer.parent].device_ns += layer.device_ns


def _add_other(network: model.Network, shares: Counter[tuple[int, int, int]], names: Mapping[int, str]) -> None:
    """If only some inferences have layer times, the table is of those."""
    shown = int(network.inferences.with_layers > 0)
    network.inner_networks = [
        model.InnerNetwork(id=other if other in names else None, name=names.get(other, "unknown"), time_ns=time_ns)
        for (layered, use, other), time_ns in sorted(shares.items(), key=lambda item: (-item[1], item[0]))
        if layered == shown and use == Use.OTHER_NETWORK and time_ns
    ]
    network.other = model.Other(
        named_spans_ns=shares[shown, Use.NAMED_SPAN, -1],
        unknown_layers_ns=shares[1, Use.UNKNOWN_LAYER, -1],
        inner_networks_ns=sum(inner.time_ns for inner in network.inner_networks),
        unattributed_ns=shares[shown, Use.ITSELF, -1],
        without_layers_ns=shares[0, Use.DURATION, -1] if shown else 0,
    )


def _self_times(network: model.Network) -> dict[int, int]:
    return {layer.id: layer.self_ns for layer in network.layers if not layer.kernel}


def _branches(network: model.Network, tree: Tree) -> list[model.Branch]:
    self_times, kernels = _self_times(network), {layer.id: layer.device_ns for layer in network.layers if layer.kernel}
    running = tree.running(self_times)
    device_times = tree.totals({layer.id: layer.device_ns for layer in network.layers if not layer.kernel})
    branches = []
    for block, device_ns in zip(tree.blocks, device_times, strict=True):
        own, totals = tree.own_layers(block), [int(total(running, member)) for member in block.members]
        is_kernel = bool(own) and not any(totals) and all(id_ in kernels for id_ in own)
        branches.append(
            model.Branch(
                name=block.name,
                label=block.label,
                depth=block.depth,
                op=block.op,
                twins=len(block.members),
                layers=own,
                total_ns=sum(totals),
                self_ns=sum(self_times.get(id_, 0) for id_ in own),
                device_ns=sum(kernels[id_] for id_ in own) if is_kernel else int(device_ns),
                least_ns=min(totals),
                most_ns=max(totals),
                is_kernel=is_kernel,
            )
        )
    return branches


def _groups(
    network: model.Network, declared: Sequence[DeclaredLayer], shown: set[int], grouping: Grouping
) -> list[model.Group]:
    """A block that is only a step of a path has no layers of its own, and still a total."""
    names, self_times = grouping.groups(declared), _self_times(network)
    groups: dict[str | None, model.Group] = {}
    for layer in network.layers:
        if layer.count and not layer.kernel:
            group = groups.setdefault(names[layer.id], model.Group(name=names[layer.id]))
            group.layers += 1
            group.count += layer.count
            group.self_ns += layer.self_ns
            group.device_ns += layer.device_ns
    tree = Tree(declared, folding=Folding.INDEXES)
    running = tree.running(self_times)
    members = [(member, block) for block in tree.blocks for member in block.members]
    counted_to: dict[str | None, int] = {}
    for member, block in sorted(members, key=lambda pair: (pair[0].start, -pair[0].end)):
        id_ = tree.layers[member.start].id
        if member.is_layer and id_ in shown and id_ in self_times:
            name = names[id_]
        elif not member.is_layer and grouping.by == "block" and not grouping.layers and total(running, member):
            name = block.name
        else:
            continue
        if member.start >= counted_to.get(name, 0):
            groups.setdefault(name, model.Group(name=name)).total_ns += int(total(running, member))
            counted_to[name] = member.end
    return sorted(groups.values(), key=lambda group: (model.weight(group), group.total_ns), reverse=True)
