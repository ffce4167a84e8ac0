"""Which of a runtime's counters to have sampled."""

import itertools

from layerscope_protocol.counter_directory import CounterDirectory
from layerscope_protocol.errors import RemoteProtocolError
from layerscope_protocol.framing import RawPacket
from layerscope_protocol.handshake import MAX_SELECTED
from layerscope_protocol.messages import Layout
from layerscope_protocol.packets import PeriodicSelection, decode

# Arm NN has 15 buffers. If its sampler finds none free, the exception is on a thread where nobody can catch
# it, and the application aborts. At this rate they fill while its sending thread waits 5 ms for a core.
MAX_SAFE_PACKETS_A_SECOND = 3000
_RATE_SECONDS = 0.05
SAMPLING_STOPPED = (
    "Counter sampling was stopped early: with a timeline this busy, a sample can find Arm NN's buffers full, "
    "which aborts the application."
)


class CounterChoice:
    """Selects all of a runtime's counters, until the user chooses or sampling becomes a risk."""

    def __init__(self, period_us: int) -> None:
        self._period_us = period_us
        self._selected: tuple[int, ...] = ()
        self._counted_at, self._packets = 0.0, 0

    @property
    def sampling(self) -> bool:
        return bool(self._period_us and self._selected)

    def leave_to_user(self) -> None:
        self._period_us = 0

    def for_directory(self, raw: RawPacket, layout: Layout) -> PeriodicSelection | None:
        """The selection to send, if this directory changes it."""
        if not self._period_us:
            return None
        try:
            directory = decode(raw, layout)
        except RemoteProtocolError:
            return None  # the indexer reports it
        assert isinstance(directory, CounterDirectory)
        uids = tuple(uid for uid, _, _ in itertools.islice(directory.by_uid(), MAX_SELECTED))
        if uids == self._selected:
            return None
        self._selected = uids
        return PeriodicSelection(self._period_us, uids)

    def must_stop(self, now: float, packets: int) -> bool:
        """True once, when Arm NN's count of packets has risen too fast for sampling to be safe."""
        if not self.sampling or now - self._counted_at < _RATE_SECONDS:
            return False
        rate = (packets - self._packets) / (now - self._counted_at)
        self._counted_at, self._packets = now, packets
        if rate > MAX_SAFE_PACKETS_A_SECOND:
            self._period_us = 0
        return not self._period_us
