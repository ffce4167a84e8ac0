"""What the counters did during some inferences, against what they did during others."""

import math
from collections.abc import Iterator

import numpy as np

from layerscope_server.explain.model import Reading
from layerscope_server.explain.shifts import spread
from layerscope_server.query.database import Database
from layerscope_server.query.durations import Array
from layerscope_server.query.inferences import groups

_LEAST_LEVEL_CHANGE, _LEAST_RATE_CHANGE, _LEAST_SPREADS = 0.03, 0.2, 4
_COUNTERS = "SELECT id, name, unit, kind, core, multiplier FROM counters"


class Counters:
    """Each counter's value during each picked inference, or NaN if no sample is near."""

    def __init__(self, database: Database, since: Array, until: Array) -> None:
        found = database.columns("SELECT counter, time_ns, value FROM samples WHERE kind = 0")
        order = np.lexsort((found["time_ns"], found["counter"]))
        described = {row["id"]: row for row in database.rows(_COUNTERS)}
        self._since, self._until, self._counters = since, until, []
        for id_, rows in groups(found["counter"][order]):
            about = described.get(id_, {"name": f"counter {id_}", "unit": None, "kind": "delta", "multiplier": 1})
            name = about["name"] + ("" if about.get("core") is None else f" (core {about['core']})")
            times, values = found["time_ns"][order[rows]], found["value"][order[rows]].astype(float)
            period = float(np.median(np.diff(times))) if len(times) > 1 else 0
            if about["kind"] == "delta":
                during = _rates(times, values, since, until)
            else:
                during = _levels(times, values, since, until, period)
            scale = about["multiplier"] if abs(about["multiplier"]) < 1e200 else 1  # JSON has no infinity
            self._counters.append((id_, name, about["unit"], about["kind"], period, during * scale))

    def readings(self, ours: Array, theirs: Array) -> Iterator[Reading]:
        since, until = self._since, self._until
        distances = np.maximum(since[theirs] - until[ours].max(), since[ours].min() - until[theirs])
        for id_, name, unit, kind, period, during in self._counters:
            apart = theirs[distances > period]  # the others share a sample with ours
            values, usuals = during[ours], during[apart if len(apart) else theirs]
            values, usuals = values[np.isfinite(values)], usuals[np.isfinite(usuals)]
            if not len(values) or not len(usuals):
                continue
            value, usual = float(np.median(values)), float(np.median(usuals))
            least = (_LEAST_RATE_CHANGE if kind == "delta" else _LEAST_LEVEL_CHANGE) * abs(usual)
            # One inference has to be out of the ordinary. The middle of many needs only to have moved clearly.
            spreads = max(_LEAST_SPREADS / math.sqrt(len(values)), 2)
            low, high = np.quantile(usuals, [0.05, 0.95])
            unusual = abs(value - usual) > max(least, spreads * spread(usuals)) and not low <= value <= high
            yield Reading(id=id_, name=name, unit=unit, kind=kind, value=value, usual=usual, unusual=bool(unusual))


def _rates(times: Array, values: Array, since: Array, until: Array) -> Array:
    """Over the sampling periods that each inference touches. A delta is of the period before its sample."""
    first, last = np.searchsorted(times, since, "right") - 1, np.searchsorted(times, until)
    covered = (first >= 0) & (last < len(times)) & (last > first)
    first, last = first * covered, last * covered
    totals = values.cumsum()
    return np.where(covered, (totals[last] - totals[first]) * 1e9 / np.maximum(times[last] - times[first], 1), np.nan)


def _levels(times: Array, values: Array, since: Array, until: Array, period: float) -> Array:
    """The mean of the samples in each inference, or else the nearest, if that is within two sampling periods."""
    first, last = np.searchsorted(times, since), np.searchsorted(times, until, "right")
    totals = np.concatenate([[0], values.cumsum()])
    before, after = np.maximum(first - 1, 0), np.minimum(last, len(times) - 1)
    away = np.abs(since - times[before]), np.abs(times[after] - until)
    nearest = np.where(np.minimum(*away) <= 2 * period, values[np.where(away[0] <= away[1], before, after)], np.nan)
    return np.where(last > first, (totals[last] - totals[first]) / np.maximum(last - first, 1), nearest)
