"""How near each layer comes to the machine's limit, by the roofline model, and what it could save there."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np

from layerscope_server.query.cost_tables import BYTES, FLOPS
from layerscope_server.query.grouping import Grouping
from layerscope_server.query.machine import Peaks, peaks_of
from layerscope_server.query.measurements import MeasuredNetwork
from layerscope_server.report.cost_model import Bound, Efficiency, Rate
from layerscope_server.report.costs import Costed, Members, each_block, each_layer, whole_number
from layerscope_server.report.model import Breakdown

USUAL_DTYPE = "float32"
_OVERHEAD = (10_000, 1 / 3), (100_000, 1 / 50)
"""A run is mostly overhead if its limit is under so many nanoseconds, and under this share of its time."""
_ON_THE_HOST = ("", "cpu", "cpuref", "cpuacc", "cpuexecutionprovider", "xnnpackexecutionprovider")
_ASYNCHRONOUS = ("cuda", "mps", "xpu", "xla", "hip", "rocm", "tensorrt", "dml", "gpuacc", "gpufsa")
_WITHOUT_WORK = "meta", "lazy"


def _as_stated(grouping: Grouping, measured: Peaks | None) -> Peaks | None:
    """What the user says of the device comes before any calibration."""
    flops, bandwidth = dict(grouping.peak_flops), grouping.peak_bandwidth
    if flops and bandwidth:
        return Peaks(flops, bandwidth, None, "as stated")
    if measured and (flops or bandwidth):
        flops = flops if USUAL_DTYPE in flops else measured.flops_per_second | flops
        return Peaks(flops, bandwidth or measured.bytes_per_second, measured.threads, "partly as stated")
    return measured


def peak_rate(peaks: Peaks, dtype: str | None) -> float:
    rates = peaks.flops_per_second
    return rates.get(dtype or USUAL_DTYPE) or rates.get(USUAL_DTYPE) or max(rates.values())


class _Figures(NamedTuple):
    """Of one layer's runs whose costs are known."""

    time_ns: float
    flops: float
    bytes: float
    estimated: float
    runs: float
    compute_ns: float
    memory_ns: float
    """The limit of those runs that compute bounds, and of those that memory does."""

    @property
    def limit_ns(self) -> float:
        return self.compute_ns + self.memory_ns

    @property
    def bound(self) -> Bound:
        if any(self.limit_ns <= min(most * self.runs, share * self.time_ns) for most, share in _OVERHEAD):
            return Bound.OVERHEAD
        return Bound.COMPUTE if self.compute_ns >= self.memory_ns else Bound.MEMORY


def efficiency_of(
    network: Breakdown, costed: Costed, measured: MeasuredNetwork, grouping: Grouping
) -> Efficiency | None:
    """`network` has only the chosen layers by now. None if nothing is known, or if only launches were timed."""
    on_device = any(layer.device_ns for layer in costed.layers)
    backends = {(layer.backend or "").lower() for layer in costed.layers if layer.count}
    if not on_device and launches_only(backends):
        return None
    is_elsewhere = on_device or not backends.intersection(_ON_THE_HOST)
    peaks = _as_stated(grouping, peaks_of(measured, device=is_elsewhere))
    figures, whole_ns = _figures(costed, peaks, on_device, {layer.id for layer in network.layers})
    if not figures:
        return None
    dtypes = {layer.id: layer.dtype for layer in costed.layers}

    def rates(rows: Iterable[Members]) -> list[Rate]:
        found = (_rate(row, figures, dtypes, bool(peaks)) for row in rows if not figures.keys().isdisjoint(row.layers))
        return sorted(found, key=lambda rate: (rate.saving_ns or 0, rate.time_ns), reverse=True)

    [total] = rates([Members("", None, [*figures])])
    total.layers = []
    if not (on_device or grouping.layers):
        other = network.other
        whole_ns += other.unattributed_ns + other.named_spans_ns + other.unknown_layers_ns
    is_timed = measured.busy_ns and not measured.averages
    return Efficiency(
        total=total,
        coverage=min(total.time_ns / max(whole_ns, 1), 1.0),
        device_time=on_device,
        peaks=peaks,
        at_once=max(round(measured.inferences.total_ns / measured.busy_ns, 2), 1.0) if is_timed else 1.0,
        blocks=rates(each_block(network, measured, grouping)),
        layers=rates(each_layer(network)),
    )


def launches_only(backends: Iterable[str]) -> bool:
    """Whether the host's times on any of these backends leave out the work itself."""
    return any(name.startswith(_ASYNCHRONOUS) or name in _WITHOUT_WORK for name in map(str.lower, backends))


def _figures(
    costed: Costed, peaks: Peaks | None, on_device: bool, chosen: set[int]
) -> tuple[dict[int, _Figures], float]:
    """By id, and the time of all the chosen layers, whether or not their costs are known."""
    runs, layers = costed.runs, costed.layers
    counted = runs.beside_device if on_device else np.ones(len(runs.counts), bool)
    known = counted & ~np.isnan(runs.costs[:, FLOPS])
    flops, moved = runs.costs[:, FLOPS], runs.costs[:, BYTES]
    compute = memory = np.zeros(len(flops))
    if peaks:
        compute = 1e9 * flops / np.array([peak_rate(peaks, layer.dtype) for layer in layers])[costed.places]
        memory = 1e9 * np.nan_to_num(moved) / peaks.bytes_per_second
    own_ns = [_own_time(costed, place, on_device) for place in range(len(layers))]
    weights = np.maximum(runs.self_ns, 1)
    times = np.bincount(costed.wholes(), own_ns, len(layers)) * costed.sums(weights, known)
    times /= np.maximum(costed.sums(weights, counted), 1)
    limits = np.where(compute >= memory, compute, 0), np.where(compute < memory, memory, 0)
    columns = [times, *(costed.sums(each, known) for each in (flops, moved, runs.estimated, runs.counts, *limits))]
    each = zip(layers, map(_Figures._make, np.column_stack(columns).tolist()), strict=True)
    found = {layer.id: own for layer, own in each if own.runs and own.time_ns and layer.id in chosen}
    return found, sum(time for layer, time in zip(layers, own_ns, strict=True) if layer.id in chosen)


def _own_time(costed: Costed, place: int, on_device: bool) -> int:
    """A kernel's time is in its parent's `device_ns` already."""
    layer = costed.layers[place]
    return 0 if layer.kernel else layer.device_ns if on_device else layer.self_ns


def _rate(row: Members, figures: Mapping[int, _Figures], dtypes: Mapping[int, str | None], has_peaks: bool) -> Rate:
    own = {id_: figures[id_] for id_ in row.layers if id_ in figures}
    total = _Figures._make(map(sum, zip(*own.values(), strict=True)))
    rate = Rate(
        name=row.name,
        op=row.op,
        layers=[*own],
        dtype=dtypes[max(own, key=lambda id_: own[id_].flops)],
        time_ns=round(total.time_ns),
        flops=round(total.flops),
        bytes=whole_number(total.bytes),
        estimated=bool(total.estimated),
    )
    if has_peaks:
        # A layer that works from the caches can beat the memory's limit, and that makes up for no other.
        rate.saving_ns = round(sum(max(each.time_ns - each.limit_ns, 0) for each in own.values()))
        rate.limit_ns, times = round(total.limit_ns), dict.fromkeys(Bound, 0.0)
        for each in own.values():
            times[each.bound] += each.time_ns
        rate.bound = max(times, key=times.__getitem__).value
    return rate
