"""The process's resident memory during a network's inferences, and growth of it that does not stop."""

import math
from collections.abc import Sequence

import numpy as np

from layerscope_protocol.attributes import Key, Phase, Usage
from layerscope_protocol.costs.cost import decode_facts
from layerscope_server.query.durations import Array
from layerscope_server.query.marked import Selected
from layerscope_server.query.work import SIZES, read_work
from layerscope_server.report.model import Finding, ProcessMemory
from layerscope_server.text import duration, plural, size

_STRETCHES, _FEWEST_IN_EACH = 6, 4
_LEAST_GROWTH = 16_000_000
_MANY_SIZES, _SCATTERED = 5, 100_000_000  # With so many sizes of input, an allocator takes long to settle.
_LEAST_STEP = 0.25  # of the mean step from one stretch to the next
_LEAST_PACE = 0.7  # of the last two steps, against the first two
_LARGER = 1.25  # times the size of the early inputs, from which the later ones may simply need more


def process_memory(parts: Sequence[Selected]) -> ProcessMemory | None:
    """`parts` are of one network, in the order of their recordings."""
    peaks, resident = (np.concatenate([_used(x, key) for x in parts]) for key in (Usage.PEAK, Usage.RESIDENT))
    if not len(peaks := np.sort(peaks[peaks > 0])):
        return None
    resident = resident[resident > 0]
    return ProcessMemory(
        inferences=len(peaks),
        peak_bytes=int(peaks[-1]),
        p50_peak_bytes=int(peaks[(len(peaks) - 1) // 2]),
        first_bytes=int(resident[0]) if len(resident) and len(parts) == 1 else None,
        last_bytes=int(resident[-1]) if len(resident) and len(parts) == 1 else None,
    )


def _used(part: Selected, key: Usage) -> Array:
    assert part.work.usage
    return part.work.usage[key][part.places]


def profiled_until(part: Selected) -> float:
    """When the last run began that an ONNX Runtime profiler of its process kept in memory."""
    work, snapshot, until = part.work, part.member.extent.snapshot, -math.inf
    for network in part.member.definitions.networks if snapshot.has_its_start else ():
        runs = decode_facts(network.facts or ()).get("profiled_runs")
        if type(runs) is int and runs > 0:
            starts = np.sort(work.starts[work.is_inference & (work.networks == network.id)])
            until = max([until, *starts[:runs][-1:].tolist()])
    return until


def growth(part: Selected, since_ns: float) -> Finding | None:
    """It goes by the least memory in each stretch of inferences, so what is freed now and then does not count.

    A step that adds to a decoder's cache is passed over, since that is meant to grow until its request ends.
    """
    places, resident = part.places, _used(part, Usage.RESIDENT)
    if (resident > 0).sum() < _STRETCHES * _FEWEST_IN_EACH or np.ptp(resident[resident > 0]) < _LEAST_GROWTH:
        return None
    [work] = read_work([part.member.extent.snapshot], [*SIZES, Key.PHASE, Key.CONTEXT])
    continues = work.column(Key.PHASE).equals(Phase.DECODE) | (work.column(Key.CONTEXT).numbers() > 0)
    counted = (resident > 0) & ~continues[places] & (work.starts[places] > since_ns)
    if counted.sum() < _STRETCHES * _FEWEST_IN_EACH:
        return None
    places, resident = places[counted], resident[counted]
    # The first stretch has the warm-up.
    stretches = np.array_split(np.arange(len(places)), _STRETCHES)[1:]
    lowest = [int(each[resident[each].argmin()]) for each in stretches]
    steps = np.diff(resident[lowest])
    is_steady = steps.min() >= _LEAST_STEP * steps.mean() and steps[-2:].sum() >= _LEAST_PACE * steps[:2].sum()
    goes_on = resident[-1] > resident[lowest[-1]] or lowest[-1] > stretches[-1][0]
    sizes = np.nan_to_num(work.sizes()[places])
    had_more_to_do = sizes[stretches[-1]].mean() > _LARGER * sizes[stretches[0]].mean()
    least = _SCATTERED if len(np.unique(sizes)) >= _MANY_SIZES else _LEAST_GROWTH
    if steps.sum() < least or not is_steady or not goes_on or had_more_to_do:
        return None
    first, last = places[lowest[0]], places[lowest[-1]]
    since, until = work.starts[first], work.starts[last]
    between = work.is_inference & (work.networks == work.networks[first]) & (work.starts > since)
    count = int((between & (work.starts <= until)).sum())
    text = (
        f"The process grew by {size(int(steps.sum()))} over {plural(count, 'inference')} ({duration(until - since)}) "
        f"and did not level off; it reached {size(int(resident[-1]))}. Look for outputs or inputs that are kept, "
        "as in a list or a cache without a limit."
    )
    return Finding(kind="memory_growth", text=text, time_ns=0, layers=[])
