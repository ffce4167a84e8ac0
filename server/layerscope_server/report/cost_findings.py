"""What a report concludes from costs, whether or not it shows them."""

from collections.abc import Iterator

from layerscope_protocol.attributes import Phase
from layerscope_server.query.measurements import Measurements
from layerscope_server.report.cost_model import Bound
from layerscope_server.report.model import Finding, Network
from layerscope_server.text import amount, duration, plural, size

_MOST_COVERED, _OF_THE_BANDWIDTH = 0.5, 0.1
# Without a calibration: every machine has more operations than this for each byte, and smaller caches.
_FEW_OPERATIONS, _BEYOND_CACHES, _LEAST_BANDWIDTH = 2, 100e6, 3e9
_NOTABLE_COUNTING = 0.02  # of the time


def memory_bound_decoding(network: Network) -> Iterator[Finding]:
    phases = network.generation.phases if network.generation else []
    for phase in (each for each in phases if each.value == Phase.DECODE):
        if not (efficiency := phase.efficiency) or efficiency.coverage < _MOST_COVERED:
            continue
        if phase.other.other_layers_ns:  # Some layers say nothing of a whole step.
            continue
        total, steps = efficiency.total, max(phase.inferences.with_layers, 1)
        moved, rate = total.bytes or 0, total.bytes_per_second
        if peaks := efficiency.peaks:
            share = rate / peaks.bytes_per_second
            is_bound = total.bound == Bound.MEMORY and share >= _OF_THE_BANDWIDTH
            verdict, against = "is", f", {share:.0%} of the limit"
        else:
            is_large = moved / steps >= _BEYOND_CACHES and rate >= _LEAST_BANDWIDTH and not efficiency.device_time
            is_bound, verdict, against = is_large and total.flops < _FEW_OPERATIONS * moved, "is probably", ""
        if is_bound:
            text = f"Decoding {verdict} bound by memory: a step moves {size(moved // steps)} at {amount(rate, 'B/s')}"
            text += f"{against}. Use narrower weights, or decode several sequences at once."
            yield Finding(kind="memory_bound", text=text, time_ns=total.time_ns, layers=[])


def counting_notes(measured: Measurements) -> Iterator[str]:
    for each in measured.cohorts[0].networks.values():
        if each.counting_ns > _NOTABLE_COUNTING * each.inferences.total_ns:
            yield (
                f"{each.common.name}: Counting operations slowed {plural(each.counted, 'inference')}, by at least "
                f"{duration(each.counting_ns)} in all. --where counting_ns= leaves them out."
            )
