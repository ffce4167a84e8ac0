"""The archiver's process: `python -m layerscope_server.upkeep.archiver`.

It is a child like the indexer, and is told of each recording that has a new part. It also prunes in the indexer's
place, as only it knows what is safe to remove. When its input closes, it sends what is left, and exits.
"""

import itertools
import math
import queue
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from layerscope_server.archive.location import Location, parse_location
from layerscope_server.archive.opening import open_storage
from layerscope_server.archive.retention import prune
from layerscope_server.archive.storage import REQUESTS, StorageError, in_parallel
from layerscope_server.archive.writer import Archiver, Sent
from layerscope_server.child import child_process
from layerscope_server.errors import InputError
from layerscope_server.logs import log
from layerscope_server.store.folder import Store
from layerscope_server.store.recording import Recording
from layerscope_server.upkeep import archiving
from layerscope_server.upkeep.indexer import tell_collector

_ROUND_SECONDS = 10.0  # between looks at the whole store, which also find what other processes have added
_FIRST_RETRY_SECONDS, _LAST_RETRY_SECONDS = 1.0, 30.0
_PIECES_A_TURN = 8  # so that one long backlog holds up neither the others nor pruning


class Worker:
    """Recordings take turns, a few pieces at a time."""

    def __init__(
        self,
        store: Store,
        location: Location,
        tell: Callable[[dict[str, Any]], None] = lambda _: None,
        max_bytes: int | None = None,
        max_seconds: float | None = None,
    ) -> None:
        self._store, self._location, self._tell, self._limits = store, location, tell, (max_bytes, max_seconds)
        self._archiver: Archiver | None = None
        self._waiting: dict[Recording, None] = {}
        self._failed: dict[Recording, str] = {}
        self._outage: str | None = None
        self._round_at = self._retry_at = self._retry_seconds = 0.0

    def run(self, notices: "queue.SimpleQueue[str | None]") -> None:
        while True:
            if time.monotonic() >= self._round_at:
                self._make_round()
            ready = bool(self._waiting) and time.monotonic() >= self._retry_at
            try:
                notice = notices.get(not ready, timeout=0.5)
            except queue.Empty:
                if ready:
                    self._step()
                continue
            if notice is None:
                break
            self._waiting[self._store.recording(notice)] = None
        self._find_work()
        while self._waiting and self._step():
            pass
        self._prune()
        if self._waiting:
            log.warning("not all is archived; the next collector, or `layerscope archive`, will send the rest")

    def _make_round(self) -> None:
        began = time.monotonic()
        self._find_work()
        self._prune()
        self._round_at = began + max(_ROUND_SECONDS, 10 * (time.monotonic() - began))

    def _prune(self) -> None:
        if self._archiver and self._limits != (None, None):
            try:
                for cut in prune(self._store, self._archiver, *self._limits, reachable=not self._outage):
                    log.info("pruned %s", cut)
            except OSError as error:
                log.error("cannot prune: %s", error)

    def _find_work(self) -> None:
        recordings = self._store.recordings()
        if self._archiver:
            self._archiver.keep_only(recordings)
            recordings = [recording for recording in recordings if self._archiver.confirmed(recording) != math.inf]
        self._waiting |= dict.fromkeys(recordings)

    def _step(self) -> bool:
        """False if the archive is down. The recording that found so stays first, and is the one to try again."""
        batch = list(itertools.islice(self._waiting, 1 if self._outage else REQUESTS))
        try:
            self._archiver = self._archiver or Archiver(open_storage(self._location))
            for recording, sent in zip(batch, in_parallel(self._send, batch), strict=True):
                del self._waiting[recording]
                if sent.pieces == _PIECES_A_TURN:
                    self._waiting[recording] = None
                if sent.bytes:
                    log.info("%s: archived %s", recording.id, sent)
                    self._tell({"bytes": sent.bytes})
        except StorageError as error:
            self._set_outage(str(error))
            self._retry_seconds = min(max(2 * self._retry_seconds, _FIRST_RETRY_SECONDS), _LAST_RETRY_SECONDS)
            self._retry_at = time.monotonic() + self._retry_seconds
            return False
        self._set_outage(None)
        self._retry_seconds = 0
        return True

    def _set_outage(self, cause: str | None) -> None:
        if cause and cause != self._outage:
            log.warning("%s; collecting goes on, and what is not archived is kept", cause)
        elif self._outage and not cause:
            log.info("the archive answers again")
        if cause or self._outage:
            self._tell({"failing": bool(cause)})
        self._outage = cause

    def _send(self, recording: Recording) -> Sent:
        assert self._archiver
        try:
            sent = archiving.send(self._archiver, recording, _PIECES_A_TURN)
        except StorageError:
            raise
        except Exception as error:  # one damaged recording must not keep the others out
            if recording.manifest_path.exists() and self._failed.get(recording) != str(error):
                self._failed[recording] = str(error)
                expected = isinstance(error, InputError | OSError)
                log.error("%s: cannot archive it: %s", recording.id, error, exc_info=not expected)
            return Sent()
        self._failed.pop(recording, None)
        return sent


if __name__ == "__main__":
    with child_process() as (settings, lines):
        where = Store(Path(settings["store"])), parse_location(settings["archive"])
        Worker(*where, tell_collector, settings["max_bytes"], settings["max_seconds"]).run(lines)
