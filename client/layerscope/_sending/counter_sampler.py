"""One stream's view of the counters: their directory, the collector's selections, and the captures."""

import math
import time
from collections import deque

from layerscope._spans.counters import MAX_VALUE, CaptureKind, CounterTable
from layerscope._spans.kernel import Queue
from layerscope_protocol import counter_directory as wire
from layerscope_protocol.labels import escape_name, escape_text
from layerscope_protocol.packets import (
    CaptureAfterJob,
    CaptureBeforeJob,
    Packet,
    PeriodicCapture,
    PeriodicSelection,
    PerJobSelection,
    Values,
)

MIN_PERIOD_US = 10_000
"""Arm NN's."""
_PAIRS_IN_PACKET = 678
"""With the longest header of a capture, these fill 4096 bytes."""
_MAX_WAITING_VALUES = 1 << 15
"""In per-job captures that the sender has not taken. Past this, jobs go without captures."""
_MAX_LAST_SAMPLES = 1024
"""Bounds the work at closing, when a delta is too large for one sample."""


class CounterSampler:
    """Reads the counters that the collector has selected, at its period or around its jobs."""

    def __init__(self, counters: CounterTable, queue: Queue) -> None:
        self._counters = counters
        self._queue = queue
        self._listed = 0
        self._selected: tuple[int, ...] = ()
        self._period = 0.0
        self.due = math.inf
        """When the next periodic capture is, by `time.monotonic`."""
        self._job_uids: tuple[int, ...] = ()
        self._jobs: deque[Packet] = deque()

    @property
    def has_unlisted(self) -> bool:
        return self._listed < len(self._counters.all)

    def directory(self) -> wire.CounterDirectory:
        definitions = [counter._definition for counter in self._counters.all[:]]
        self._listed = len(definitions)
        devices = _number([definition.device for definition in definitions])
        sets = _number([definition.counter_set for definition in definitions])
        categories: dict[str, list[wire.Counter]] = {}
        for uid, definition in enumerate(definitions):
            level = definition.kind == "level"
            categories.setdefault(escape_name(definition.category), []).append(
                wire.Counter(
                    uid=uid,
                    max_uid=uid,
                    name=escape_text(definition.name),
                    description=escape_text(definition.description),
                    units=escape_name(definition.unit) or None,
                    device=devices.get(definition.device, 0),
                    counter_set=sets.get(definition.counter_set, 0),
                    counter_class=wire.LEVEL if level else wire.DELTA,
                    interpolation=wire.STEP if level else wire.LINEAR,
                    multiplier=definition.multiplier,
                )
            )
        return wire.CounterDirectory(
            tuple(wire.Device(uid, 0, escape_text(name)) for name, uid in devices.items()),
            tuple(
                wire.CounterSet(uid, sum(each.counter_set == name for each in definitions), escape_name(name))
                for name, uid in sets.items()
            ),
            tuple(wire.Category(name, tuple(counters)) for name, counters in categories.items()),
        )

    def select(self, selection: PeriodicSelection) -> PeriodicSelection:
        """Gives the echo."""
        period = max(selection.period_us, MIN_PERIOD_US) if selection.period_us else 0
        uids = self._known(selection.uids)
        self._selected = uids if period else ()
        self._period = period / 1e6
        self.due = time.monotonic() if self._selected else math.inf
        return PeriodicSelection(period, uids)

    def select_all(self, period_us: int) -> None:
        self.select(PeriodicSelection(period_us, tuple(range(self._listed))))

    def select_job(self, selection: PerJobSelection) -> PerJobSelection:
        """Gives the echo."""
        self._queue.on_job = None
        self._job_uids = self._known(selection.uids)
        if selection.object_id is not None and self._job_uids and not self._queue.closed:
            for uid in set(self._job_uids):
                self._counters.all[uid]._start_from_now("job")
            self._queue.job, self._queue.on_job = selection.object_id, self._capture_job
        return PerJobSelection(selection.object_id, self._job_uids)

    def captures(self) -> list[Packet]:
        """The per-job captures that wait, and the periodic one if it is due."""
        packets = [self._jobs.popleft() for _ in range(len(self._jobs))]
        if (now := time.monotonic()) >= self.due:
            missed = (now - self.due) // self._period
            self.due += self._period * (1 + missed)
            packets += self._capture(self._selected)
        return packets

    def last_captures(self, *, of_all: bool) -> list[Packet]:
        """What makes the totals of deltas exact."""
        self.due = math.inf
        packets = self.captures()
        uids = tuple(range(self._listed)) if of_all else self._selected
        for _ in range(_MAX_LAST_SAMPLES):
            captures = self._capture(uids)
            packets += captures
            full = [uid for capture in captures for uid, value in capture.values if value == MAX_VALUE]
            uids = tuple(uid for uid in full if self._counters.all[uid]._definition.kind == "delta")
            if not uids:
                break
        return packets

    def _known(self, uids: tuple[int, ...]) -> tuple[int, ...]:
        return tuple(sorted(uid for uid in uids if uid < self._listed))

    def _capture(self, uids: tuple[int, ...]) -> list[PeriodicCapture]:
        return [PeriodicCapture(time.monotonic_ns(), values) for values in self._read(uids, "periodic")]

    def _capture_job(self, entity: int, after: bool) -> None:
        # This runs on the application's thread.
        if len(self._jobs) * len(self._job_uids) < _MAX_WAITING_VALUES:
            capture = CaptureAfterJob if after else CaptureBeforeJob
            for values in self._read(self._job_uids, "job"):
                self._jobs.append(capture(time.monotonic_ns(), entity, values))

    def _read(self, uids: tuple[int, ...], capture_kind: CaptureKind) -> list[Values]:
        samples = ((uid, self._counters.all[uid]._sample(capture_kind)) for uid in uids)
        pairs = tuple((uid, value) for uid, value in samples if value is not None)
        return [pairs[at : at + _PAIRS_IN_PACKET] for at in range(0, len(pairs), _PAIRS_IN_PACKET)]


def _number(names: list[str]) -> dict[str, int]:
    """A uid from 1 for each name but the empty one, in order of first use."""
    distinct = dict.fromkeys(filter(None, names))
    return {name: uid for uid, name in enumerate(distinct, 1)}
