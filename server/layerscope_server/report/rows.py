"""The report as CSV: a row for each network's inferences, each layer or group, and each named span, in nanoseconds."""

import dataclasses
import itertools
from collections.abc import Iterator

from layerscope_server.query.durations import Times
from layerscope_server.render.answer import Row
from layerscope_server.report.model import Breakdown, NamedSpan, Network, Report, Undescribed, ranking

_TIMES = [field.name for field in dataclasses.fields(Times)]
COLUMNS = ["kind", "network", "name", "backend", "op", "share", *_TIMES, "recording", "device_ns", "shapes"]
_COSTS = ["flops", "bytes", "activation_bytes", "parameters", "weight_bytes", "dtype"]
_LIMITS = ["bound", "limit_ns", "saving_ns"]
COST_COLUMNS = [*_COSTS, *_LIMITS]
"""Only --efficiency and --memory add these."""


def rows(report: Report, costs: bool = False) -> Iterator[Row]:
    networks = (row for network in report.networks for row in _with_splits(network, report, costs))
    for row in itertools.chain(networks, map(span_row, report.spans), undescribed_rows(report.undescribed)):
        yield row | {"recording": report.recording.id}


def _with_splits(network: Network, report: Report, costs: bool) -> Iterator[Row]:
    """The rows of its splits stand in place of its own, so that a column still adds up."""
    if not network.splits:
        yield from network_rows(network.name, network, report.by, costs)
    for split in network.splits:
        yield from (row | {"split": split.value} for row in network_rows(network.name, split, report.by, costs))


def network_rows(title: str, network: Breakdown, by: str, costs: bool = False) -> Iterator[Row]:
    by_name = _costs_by_name(network, by) if costs else {}
    titles = network.titles() if costs else {}
    yield {"kind": "inference", "network": title, **_times(network.inferences)}
    for name, self_ns, fraction, layer, group in ranking(network):
        share = "" if fraction is None else f"{fraction:.6f}"
        row: Row = {"kind": "other", "network": title, "name": name, "share": share}
        row |= by_name.get(titles.get(layer.id, "") if layer else name, {}) if not (layer and layer.kernel) else {}
        if layer:
            row |= {"kind": "kernel" if layer.kernel else "layer", "backend": layer.backend, "op": layer.op}
            yield row | _times(layer) | {"device_ns": layer.device_ns, "shapes": layer.shapes}
        elif group:
            times = {"self_ns": self_ns, "total_ns": group.total_ns, "device_ns": group.device_ns}
            yield row | {"kind": by, "count": group.count, **times}
        else:
            yield row | {"self_ns": self_ns}


def _costs_by_name(network: Breakdown, by: str) -> dict[str, Row]:
    """Of its groups, or else of its layers."""
    found: dict[str, Row] = {}
    for table in (each for each in (network.efficiency, network.memory) if each):
        for each in table.layers if by == "layer" else table.blocks:
            found.setdefault(each.name, {}).update(
                (key, getattr(each, key)) for key in COST_COLUMNS if hasattr(each, key)
            )
    titles = network.titles()
    for layer in (layer for layer in network.layers if by == "layer" and not layer.kernel):
        found.setdefault(titles[layer.id], {}).update((key, getattr(layer, key)) for key in _COSTS)
    return found


def span_row(span: NamedSpan) -> Row:
    return {"kind": "span", "name": span.name, **_times(span)}


def undescribed_rows(undescribed: Undescribed) -> Iterator[Row]:
    for name, times in ("inferences", undescribed.inferences), ("executions", undescribed.executions):
        if times.count:
            yield {"kind": "undescribed", "name": name, **_times(times)}


def _times(times: Times) -> Row:
    return {name: getattr(times, name) for name in _TIMES}
