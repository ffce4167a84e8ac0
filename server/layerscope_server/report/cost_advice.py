"""What follows from how near some inferences came to the limit."""

from collections.abc import Iterator

from layerscope_server.query.machine import Peaks
from layerscope_server.report.cost_model import Bound, Efficiency, Rate
from layerscope_server.report.costs import known_sum
from layerscope_server.report.efficiency import USUAL_DTYPE, peak_rate
from layerscope_server.report.model import Breakdown

_NEAR, _BEYOND = 0.6, 1.25  # of the limit
_WORTH_SAVING, _MOST_OF_IT, _ALL_OF_IT = 0.15, 0.5, 0.95  # of the time
_FASTER, _CROWDED = 1.5, 1.2
_LITTLE_MADE, _AS_A_PRODUCT = 0.05, 1 / 3  # for each byte moved: bytes of new tensors, and operations


def verdict(part: Breakdown, efficiency: Efficiency) -> Iterator[str]:
    """Sentences."""
    total, peaks = efficiency.total, efficiency.peaks
    if not peaks or total.saving_ns is None:
        return
    saved = total.saving_ns / max(total.time_ns, 1)
    yield f"At the limit it would save an estimated {saved:.0%}{' of that time' * (efficiency.coverage < _ALL_OF_IT)}."
    if efficiency.at_once >= _CROWDED:
        yield f"On average {efficiency.at_once:.1f} inferences ran at once, so their times may include waiting."
    if of_limit(total) > _BEYOND:
        yield "It beats the limit, so its data stay in the caches, or the peaks are too low."
    elif saved >= 1 - _NEAR:
        for first in (first for first in efficiency.blocks[:1] if first.saving_ns):
            if (first.saving_ns or 0) > _WORTH_SAVING * total.time_ns:
                yield f"{first.name} has most to gain. {_remedy(part, first, peaks)}"
    elif total.bound != Bound.OVERHEAD and efficiency.coverage >= _MOST_OF_IT:
        yield f"It is bound by {total.bound}. {_less_work(total, peaks)}"


def of_limit(rate: Rate) -> float:
    return (rate.limit_ns or 0) / max(rate.time_ns, 1)


def _remedy(part: Breakdown, rate: Rate, peaks: Peaks) -> str:
    if rate.bound == Bound.OVERHEAD:
        return "Its calls have little to do, so try a larger batch, or compiling or exporting the model."
    if of_limit(rate) >= _NEAR or (rate.bound == Bound.COMPUTE and _faster_type(rate, peaks) == USUAL_DTYPE):
        return _less_work(rate, peaks)
    if rate.bound == Bound.COMPUTE:
        return "Try another layout, thread count or runtime, or a larger batch."
    members, moved = set(rate.layers), rate.bytes or 0
    made = known_sum(layer.activation_bytes for layer in part.layers if layer.id in members)
    if made is not None and made < _LITTLE_MADE * moved and rate.flops > _AS_A_PRODUCT * moved:
        return "It mostly reads weights or a cache, so try narrower ones, a larger batch or another runtime."
    return "Try fusing it with its neighbours, by compiling or exporting the model, or another layout."


def _less_work(rate: Rate, peaks: Peaks) -> str:
    if rate.bound == Bound.MEMORY:
        return "Only fewer bytes, as with narrower weights, or a larger batch would make it much faster."
    if not (dtype := _faster_type(rate, peaks)):
        return "Only fewer operations would make it much faster."
    if dtype == USUAL_DTYPE:
        return f"This machine is slow in {rate.dtype}, so try {dtype}."
    return f"Only fewer operations or a narrower type, such as {dtype}, would make it much faster."


def _faster_type(rate: Rate, peaks: Peaks) -> str | None:
    """Where no rate says otherwise, int8 is taken for one."""
    rates, own = peaks.flops_per_second, peak_rate(peaks, rate.dtype)
    faster = [dtype for dtype in rates if rates[dtype] >= _FASTER * own]
    if USUAL_DTYPE in faster:
        return USUAL_DTYPE
    may_narrow = "int8" not in rates and "int" not in (rate.dtype or "")
    return max(faster, key=rates.__getitem__, default="int8" if may_narrow else None)
