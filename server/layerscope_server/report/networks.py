"""One network's table, from its measurements."""

from collections import Counter
from collections.abc import Mapping

from layerscope_server.query.durations import Times
from layerscope_server.query.grouping import Grouping
from layerscope_server.query.measurements import MeasuredNetwork
from layerscope_server.query.tally import Use
from layerscope_server.report import model
from layerscope_server.report.findings import findings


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
    network.inferences = model.Inferences(
        **measured.inferences.times(),
        first_ns=sum(first.total_ns for first in measured.firsts) // firsts,
        rest=Times(**measured.later_inferences.times()),
        with_layers=measured.shares[1, Use.COUNT, -1],
    )
    network.layers = _layers(measured, firsts)
    _mark_kernels(network)
    _add_other(network, measured.shares, names)
    network.findings = findings(network, measured.first_self_ns if judge_first else None)
    network.groups = [] if grouping.by == "layer" else _groups(network, grouping)


def _layers(measured: MeasuredNetwork, firsts: int) -> list[model.Layer]:
    layers = []
    for declared, *placements in zip(measured.common.layers, *measured.placements, strict=True):
        backends, shapes = ({placement[at] for placement in placements} for at in (0, 1))
        on_host, on_device = (measured.layers.get((declared.id, device_time)) for device_time in (0, 1))
        only_on_device = bool(on_device and on_device.count) and not (on_host and on_host.count)
        timed = on_device if only_on_device else on_host
        layers.append(
            model.Layer(
                **(timed.times() if timed else {}),
                id=declared.id,
                name=declared.name,
                backend=", ".join(sorted(filter(None, backends))) or None,
                op=declared.op,
                shapes=shapes.pop() if len(shapes) == 1 else None,
                parent=declared.parent,
                inputs=declared.inputs,
                first_ns=measured.first_total_ns[declared.id, only_on_device] // firsts,
                device_ns=on_device.total_ns if on_device else 0,
                device_time=only_on_device,
                kernel=False,
            )
        )
    return layers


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


def _groups(network: model.Network, grouping: Grouping) -> list[model.Group]:
    names = grouping.groups(network.layers)
    groups: dict[str | None, model.Group] = {}
    for layer in network.layers:
        if layer.count and not layer.kernel:
            group = groups.setdefault(names[layer.id], model.Group(name=names[layer.id]))
            group.layers += 1
            group.count += layer.count
            group.self_ns += layer.self_ns
            group.device_ns += layer.device_ns
    return sorted(groups.values(), key=model.weight, reverse=True)
