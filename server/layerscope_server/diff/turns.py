"""Takes the machine out of runs that took turns, by what the two sides' turns have in common."""

from dataclasses import replace

import numpy as np

from layerscope_server.diff.sample import NetworkRun, added

FEWEST_TURNS = 5
_MOSTLY = 0.5


def on_the_cpu(sides: list[list[NetworkRun]]) -> list[list[NetworkRun]] | None:
    """Without the time that other work held each inference up. None if the threads also wait by themselves."""
    held_up = [run.held_up for side in sides for run in side]
    if any(each is None or np.isnan(each).sum() > _MOSTLY * len(each) for each in held_up):
        return None
    return [list(map(_less_held_up, side)) for side in sides]


def _less_held_up(run: NetworkRun) -> NetworkRun:
    """It is taken from the parts that were slower than usual in that inference, each by its share of the excess.

    A long inference is always held up, and so is the usual one. What is left is then taken from all parts alike.
    """
    assert run.held_up is not None
    lost = np.nan_to_num(run.held_up)
    on_host = {key: row for key, row in run.layers.items() if not key[1] and len(row[0])}
    timed = np.flatnonzero(run.timed)
    rest = added([(timed, run.durations[timed]), *((places, -times) for places, times in on_host.values())])
    parts = [*on_host.values(), rest] if on_host else []
    excesses = [(times - np.quantile(times, 0.25)).clip(0) for _, times in parts]
    total = np.zeros(len(lost))
    for (places, _), excess in zip(parts, excesses, strict=True):
        total[places] += excess
    rates, durations = np.minimum(lost / total.clip(1), 1), (run.durations - lost).clip(1)
    scales = np.minimum(durations / (run.durations - total * rates).clip(1), 1)
    layers = {
        key: (places, (times - excess * rates[places]) * scales[places])
        for (key, (places, times)), excess in zip(on_host.items(), excesses, strict=False)
    }
    return replace(run, durations=durations, layers=run.layers | layers)


def side_by_side(base: NetworkRun, new: NetworkRun) -> tuple[NetworkRun, NetworkRun]:
    """Of one round. Inferences of one number ran within moments, so both are scaled to the round's usual speed."""
    common = np.intersect1d(base.numbers, new.numbers)
    if len(common) < FEWEST_TURNS:
        return base, new
    base, new = (run.only(np.isin(run.numbers, common)) for run in (base, new))
    speeds = np.sqrt(base.durations.clip(1) * new.durations.clip(1))
    for group in base.timed, ~base.timed:  # Timing the layers takes time too.
        speeds[group] /= np.median(speeds[group]) if group.any() else 1
    return base.divided(speeds), new.divided(speeds)
