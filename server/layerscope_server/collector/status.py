"""What a collector has done since it started, for `/healthz` and `/metrics`."""

import time
from collections import Counter, deque
from typing import Any, NamedTuple

from layerscope_server.store.manifest import Manifest

_LOSSES = ("dropped", "sampled_out", "gap_bytes")
_STORE_FAILING_SECONDS = 30.0


class _SealedSegment(NamedTuple):
    end: int  # its offset in the stream
    size: int
    sealed_at: float


class CollectorStatus:
    """Counts events, the senders' losses, and the segments that wait for the indexer."""

    def __init__(self) -> None:
        self._counts = Counter[str]()
        self._store_failed_at = -_STORE_FAILING_SECONDS
        self._losses: dict[str, tuple[Manifest, dict[str, int]]] = {}
        """For each live recording, its manifest, and how much of each loss there has been counted."""
        self._sealed_to: dict[str, int] = {}
        self._unindexed: dict[str, deque[_SealedSegment]] = {}

    def count(self, event: str, amount: int = 1) -> None:
        self._counts[event] += amount
        if event == "store_error":
            self._store_failed_at = time.monotonic()

    def opened(self, recording: str, manifest: Manifest, size: int) -> None:
        self._losses[recording] = manifest, {name: getattr(manifest, name) for name in _LOSSES}
        self._sealed_to[recording] = size

    def sealed(self, recording: str, size: int) -> None:
        if added := size - self._sealed_to[recording]:
            self._sealed_to[recording] = size
            segment = _SealedSegment(end=size, size=added, sealed_at=time.monotonic())
            self._unindexed.setdefault(recording, deque()).append(segment)

    def closed(self, recording: str) -> None:
        self._count_losses(*self._losses.pop(recording))
        del self._sealed_to[recording]

    def indexed(self, recording: str, end: int | None) -> None:
        """None means that the indexer found nothing more to do there."""
        waiting = self._unindexed.pop(recording, deque())
        while waiting and (end is None or waiting[0].end <= end):
            waiting.popleft()
        if waiting:
            self._unindexed[recording] = waiting

    def _count_losses(self, manifest: Manifest, counted: dict[str, int]) -> None:
        for name in _LOSSES:
            if (more := getattr(manifest, name) - counted[name]) > 0:
                self._counts[name] += more
                counted[name] += more

    def figures(self) -> dict[str, Any]:
        now = time.monotonic()
        for losses in self._losses.values():
            self._count_losses(*losses)
        waiting = [segment for segments in self._unindexed.values() for segment in segments]
        return {
            **self._counts,
            "recordings": len(self._losses),
            "index_lag_bytes": sum(segment.size for segment in waiting),
            "index_lag_seconds": now - min((segment.sealed_at for segment in waiting), default=now),
            "store_failing": now - self._store_failed_at < _STORE_FAILING_SECONDS,
        }
