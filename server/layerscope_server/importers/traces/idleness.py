"""For how much of each step the GPUs had nothing to do."""

import numpy as np

from layerscope_server.importers.traces.events import Array

_MOST_DEVICES = 64


class Idleness:
    """A GPU is busy while any of its streams runs a kernel, a copy or a fill, whichever step launched that."""

    def __init__(
        self, device_of_track: list[str], track: Array, start: Array, end: Array, step_start: Array, step_end: Array
    ) -> None:
        self.devices = list(dict.fromkeys(device_of_track[each] for each in np.unique(track).tolist()))[:_MOST_DEVICES]
        numbers = {device: number for number, device in enumerate(self.devices)}
        device = np.array([numbers.get(each, -1) for each in device_of_track])[track]
        self._lengths = step_end - step_start
        self._busy = np.zeros((len(self.devices), len(step_start)), np.int64)
        for number, busy in enumerate(self._busy):
            own = device == number
            before, until = _busy_until(start[own], end[own], np.stack([step_start, step_end]))
            busy[:] = until - before

    def of_step(self, step: int) -> tuple[int, int]:
        """Busy and idle, as means over the GPUs that did anything."""
        busy = sum(self._busy[:, step].tolist()) // len(self.devices)
        return busy, int(self._lengths[step]) - busy

    def notes(self) -> list[str]:
        """A report tells only their mean."""
        whole, busy = sum(self._lengths.tolist()) or 1, [sum(each.tolist()) for each in self._busy]
        shares = [f"GPU {name} {1 - own / whole:.1%}" for name, own in zip(self.devices, busy, strict=True)]
        return [f"Idle, over the whole trace: {', '.join(shares)}."] if shares[1:] else []


def _busy_until(start: Array, end: Array, times: Array) -> Array:
    """How much of the time before each of `times` lies in at least one interval."""
    order = np.argsort(start)
    start, reach = start[order], np.maximum.accumulate(end[order])
    new_from = np.maximum(start, np.append(start[0], reach[:-1]))
    before = np.append(0, np.cumsum(reach - new_from))
    latest = np.maximum(np.searchsorted(new_from, times, "right") - 1, 0)
    return before[latest] + np.clip(times, new_from[latest], reach[latest]) - new_from[latest]
