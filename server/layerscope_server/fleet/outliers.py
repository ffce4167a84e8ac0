"""The devices on which a network runs unlike it does on the rest."""

import math
import statistics
from collections.abc import Callable, Iterator, Sequence

from layerscope_server.fleet.culprits import culprit
from layerscope_server.fleet.model import Network, Outlier
from layerscope_server.query.durations import Times
from layerscope_server.query.measurements import MeasuredNetwork, Measurements
from layerscope_server.report.model import median_self_times

LEAST_DEVICES = 3
LEAST_INFERENCES = 3  # with fewer, a cold first one could be the median
_LEAST_SCORE = 3.5  # the usual limit for a z-score that is made from medians
_MAD_OF_A_NORMAL = 0.6745
_LEAST_RATIO = 1.2  # where devices agree closely, a score alone would name differences that nobody cares about


def add_outliers(
    networks: Sequence[tuple[Network, MeasuredNetwork]], by_device: Callable[[set[str]], Measurements]
) -> None:
    """`by_device` measures some devices again, each as a cohort whose last value is the device."""
    for network, measured in networks:
        times = {name: pool.times() for name, pool in measured.by_device.items() if pool.count >= LEAST_INFERENCES}
        times = {name: own for name, own in times.items() if not measured.by_device[name].averaged}
        if len(times) < LEAST_DEVICES:
            continue
        medians = {device: own["p50_ns"] for device, own in times.items()}
        network.devices_compared, usual = len(times), statistics.median_low(medians.values())
        network.outliers = [
            Outlier(device=device, inferences=times[device]["count"], p50_ns=medians[device], usual_p50_ns=usual)
            for device in unusual(medians)
        ]
    found = [(network, outlier) for network, _ in networks for outlier in network.outliers]
    if found:
        apart = by_device({outlier.device for _, outlier in found})
        cohorts = {tuple(cohort.values.values()): cohort for cohort in apart.cohorts}
        for network, outlier in found:
            _explain(outlier, network, cohorts[*network.group.values(), outlier.device].networks[network.id])


def unusual(medians: dict[str, int]) -> Iterator[str]:
    """The furthest first. On a logarithmic scale, where half as fast is as far off as twice as fast."""
    logarithms = {device: math.log(max(median, 1)) for device, median in sorted(medians.items())}
    middle = statistics.median(logarithms.values())
    distances = {device: abs(value - middle) for device, value in logarithms.items()}
    limit = max(_LEAST_SCORE * statistics.median(distances.values()) / _MAD_OF_A_NORMAL, math.log(_LEAST_RATIO))
    return (device for device in sorted(distances, key=lambda d: -distances[d]) if distances[device] > limit)


def _explain(outlier: Outlier, network: Network, on_device: MeasuredNetwork) -> None:
    """Name a recording to open, and the layer whose share of the difference is the greatest."""
    snapshots = (member.extent.snapshot for member in on_device.members)
    outlier.recording = max(snapshots, key=lambda each: (each.manifest.started_unix_ns, each.id)).url or ""
    pools = {layer.id: on_device.layers.get((layer.id, layer.device_time)) for layer in network.layers}
    times = {layer: Times(**pool.times()) for layer, pool in pools.items() if pool and pool.count}
    slower = outlier.p50_ns > outlier.usual_p50_ns
    outlier.layer, outlier.layer_ns = culprit(
        median_self_times(network), median_self_times(network, times), slower=slower
    )
