"""A report's part for a network whose layers have only mean times."""

import dataclasses
from collections.abc import Iterator
from typing import Any, TypeVar

from layerscope_server.query.measurements import MeasuredNetwork
from layerscope_server.report.model import Averages, Breakdown
from layerscope_server.text import Unknown, duration, plural

_TIMES = "total_ns", "self_ns", "device_ns", "least_ns", "most_ns", "other_layers_ns"
_SUMS = *_TIMES, "flops", "bytes", "time_ns", "limit_ns", "saving_ns"
_ON_THE_HOST = {"device_ns": 0, "device_time": False}
_Part = TypeVar("_Part", bound=Breakdown)


def averages_of(measured: MeasuredNetwork) -> Averages | None:
    if not (found := measured.averages):
        return None
    weight = sum(each.weight for each in found)
    return Averages(
        recordings=len(found),
        inferences=weight if all(each.over.inferences for each in found) else None,
        layers_ns=sum(each.mean_ns * each.weight for each in found) // weight,
        on_device=all(layer.times.device for each in found for layer in each.layers),
        whole_inferences=not measured.inferences.averaged,
    )


def describe(averages: Averages) -> Iterator[str]:
    """What stands above a table that `for_one_inference` has made."""
    over = plural(averages.inferences, "inference") if averages.inferences else "an unknown number of inferences"
    among = f" in {averages.recordings:,} recordings" * (averages.recordings > 1)
    whole = f", and add up to {duration(averages.layers_ns)}" * averages.whole_inferences
    yield f"layer times are means{' on the device' * averages.on_device} over {over}{among}{whole}"


def for_one_inference(network: _Part) -> _Part:
    """A total over a number of runs that may be unknown tells a person little. Counts stay only if any is not 1."""
    if not network.averages:
        return network
    runs, on_device = max(network.inferences.with_layers, 1), network.averages.on_device
    repeats = any(layer.count > runs for layer in network.layers)

    def divided(part: Any) -> Any:
        sums: dict[str, int] = {}
        if count := getattr(part, "count", 0):
            calls = max(round(count / runs), 1)
            sums["count"] = calls if repeats or hasattr(part, "layers") else Unknown(calls)
        if on_device:  # which has been said once for all
            sums |= {name: usual for name, usual in _ON_THE_HOST.items() if hasattr(part, name)}
        return _divided(part, runs, **sums)

    parts: dict[str, Any] = {name: list(map(divided, getattr(network, name))) for name in ("layers", "groups", "tree")}
    return dataclasses.replace(network, other=divided(network.other), **parts)


def with_costs_of_one_inference(network: _Part) -> _Part:
    """As `for_one_inference`, for its efficiency."""
    if not (network.averages and (efficiency := network.efficiency)):
        return network
    runs = max(network.inferences.with_layers, 1)
    total, blocks, layers = (
        [_divided(rate, runs) for rate in rates] for rates in ([efficiency.total], efficiency.blocks, efficiency.layers)
    )
    return dataclasses.replace(
        network,
        inferences=dataclasses.replace(network.inferences, with_layers=1),
        efficiency=dataclasses.replace(efficiency, total=total[0], blocks=blocks, layers=layers),
    )


def _divided(part: Any, runs: int, **others: Any) -> Any:
    sums = {name: round(value / runs) for name in _SUMS if (value := getattr(part, name, None))}
    return dataclasses.replace(part, **sums | others)
