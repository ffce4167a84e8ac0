"""Where one connection's stream is written: a recording in a collector, a spool in a relay."""

from typing import Protocol

import trio

from layerscope_server.store.manifest import Ending, Manifest

_SYNC_THREADS = 8
_syncing = trio.lowlevel.RunVar[trio.CapacityLimiter]("syncing")


class Sink(Protocol):
    """Takes one stream's packets. `save_manifest` and `finish` wait for the disk, and are called on a thread."""

    manifest: Manifest
    manifest_changed: bool
    size: int

    @property
    def id(self) -> str: ...
    def append(self, packets: bytes | memoryview) -> None: ...
    def seal_if_due(self) -> None: ...
    def save_manifest(self) -> None: ...
    def finish(self, ending: Ending, fault: str | None = None) -> None: ...
    def close(self) -> None: ...


def sync_limiter() -> trio.CapacityLimiter:
    """Syncs get few threads, and their own, so that a handshake never queues behind them."""
    try:
        return _syncing.get()
    except LookupError:
        _syncing.set(trio.CapacityLimiter(_SYNC_THREADS))
        return _syncing.get()
