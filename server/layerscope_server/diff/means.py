"""Compares runs that have only means. A mean has no spread, so only the runs together can tell the noise."""

import math
from collections.abc import Iterator, Sequence

from layerscope_server.diff.model import Change, NetworkDiff, Verdict
from layerscope_server.query.estimates import Estimate, Row
from layerscope_server.text import duration, signed

_LEAST_NOISE, _TICK_NS = 0.005, 1000
"""Runs that happen to agree are still taken to differ by this share, and by their rounding to microseconds."""
_ADVICE = "With one file of means a side, a change cannot be told from noise: give several, as in a1,a2,a3 b1,b2,b3."


class Mean(Estimate):
    """Its variance is only a floor."""

    __slots__ = ()


def mean_of(nanoseconds: float) -> Mean:
    nanoseconds = max(nanoseconds, 1)
    return Mean(math.log(nanoseconds), _LEAST_NOISE**2 + min(_TICK_NS / nanoseconds, 10) ** 2 / 12, 1)


def lacks_an_interval(row: Row) -> bool:
    found = [each for side in row for each in side if each]
    return all(map(any, row)) and len(found) == 2 and any(isinstance(each, Mean) for each in found)


def state(change: Change, row: Row) -> None:
    """Give the change as it stands."""
    base, new = (next(filter(None, side)) for side in row)
    change.change_percent, change.verdict = 100 * math.expm1(new.log - base.log), Verdict.NO_INTERVAL


def undecided(network: NetworkDiff) -> Iterator[str]:
    whole, layers = network.inference, [*network.layers, *network.replaced]
    if network.partial:
        yield f"A file of {network.name} is cut off, so its layers do not add up to an inference."
    elif network.partly_summed:
        yield f"Only some runs of {network.name} have whole inferences, which a sum of layers cannot be set against."
    elif whole.verdict == Verdict.NO_INTERVAL:
        times = f"from {duration(whole.base_ns or 0)} to {duration(whole.new_ns or 0)} ({whole.change_percent:+,.1f}%)"
        yield f"{network.name} went {times}.{_largest(layers)} {_ADVICE}"
    elif any(layer.verdict == Verdict.NO_INTERVAL for layer in layers):
        yield f"The layers of {network.name} were not checked.{_largest(layers)} {_ADVICE}"


def _largest(layers: Sequence[Change]) -> str:
    most = max(layers, key=lambda layer: abs(layer.added_ns), default=None)
    return f" {most.title} changed most, by {signed(most.added_ns)}." if most and most.added_ns else ""
