"""The devices on which a network runs unlike it does on the rest."""

import math
import statistics
from collections.abc import Iterator

from layerscope_server.fleet import queries
from layerscope_server.fleet.culprits import culprit, typical_times
from layerscope_server.fleet.model import Network, Outlier
from layerscope_server.fleet.scope import Scope
from layerscope_server.report.model import Times

ByDevice = dict[tuple[int, int], dict[int, Times]]
"""By cohort and slot, the times of each device's inferences."""

LEAST_DEVICES = 3
LEAST_INFERENCES = 3  # with fewer, a cold first one could be the median
_LEAST_SCORE = 3.5  # the usual limit for a z-score that is made from medians
_MAD_OF_A_NORMAL = 0.6745
_LEAST_RATIO = 1.2  # where devices agree closely, a score alone would name differences that nobody cares about


def add_outliers(scope: Scope, networks: dict[tuple[int, int], Network], devices: ByDevice) -> None:
    """`networks` are by cohort and slot, and have their times."""
    found: list[tuple[tuple[int, int], int, Outlier]] = []
    for key, every in devices.items():
        own = {device: times for device, times in every.items() if times.count >= LEAST_INFERENCES}
        if len(own) >= LEAST_DEVICES:
            networks[key].devices_compared = len(own)
            usual = statistics.median_low(times.p50_ns for times in own.values())
            for device in unusual({device: times.p50_ns for device, times in own.items()}):
                times = own[device]
                outlier = Outlier(
                    device=scope.devices[device], inferences=times.count, p50_ns=times.p50_ns, usual_p50_ns=usual
                )
                networks[key].outliers.append(outlier)
                found.append((key, device, outlier))
    _explain(scope, networks, found)


def unusual(medians: dict[int, int]) -> Iterator[int]:
    """The furthest first. On a logarithmic scale, where half as fast is as far off as twice as fast."""
    logarithms = {device: math.log(max(median, 1)) for device, median in sorted(medians.items())}
    middle = statistics.median(logarithms.values())
    distances = {device: abs(value - middle) for device, value in logarithms.items()}
    limit = max(_LEAST_SCORE * statistics.median(distances.values()) / _MAD_OF_A_NORMAL, math.log(_LEAST_RATIO))
    return (device for device in sorted(distances, key=lambda d: -distances[d]) if distances[device] > limit)


def _explain(
    scope: Scope, networks: dict[tuple[int, int], Network], found: list[tuple[tuple[int, int], int, Outlier]]
) -> None:
    """Name a recording to open, and the layer whose share of the difference is the greatest."""
    recordings: dict[tuple[int, int], set[int]] = {}
    for place in scope.places.values():
        recordings.setdefault((place.cohort, place.device), set()).add(place.recording)
    wanted = {number for (cohort, _), device, _ in found for number in recordings[cohort, device]}
    medians = {tuple(row[:4]): row[4] for row in scope.rows(queries.MEDIANS_BY_DEVICE, wanted)}
    for (cohort, slot), device, outlier in found:
        ran = [scope.entries[n] for n in recordings[cohort, device] if slot in scope.structures.dialect_of[n].networks]
        latest = max(ran, key=lambda entry: (entry.head.manifest.started_unix_ns, entry.id))
        outlier.recording = f"{scope.catalog.storage.location}/{latest.name}"
        network = networks[cohort, slot]
        keys = {layer.id: (cohort, device, layer.id, layer.device_time) for layer in network.layers}
        own = typical_times(network, {layer: medians[key] for layer, key in keys.items() if key in medians})
        slower = outlier.p50_ns > outlier.usual_p50_ns
        outlier.layer, outlier.layer_ns = culprit(typical_times(network), own, slower=slower)
