"""The indexer's process: `python -m layerscope_server.upkeep.indexer`.

Its first line of input is JSON settings. It catches up on the whole store, then on each recording whose id
follows. When its input closes, as it also does if the collector is killed, it finishes its work and exits.
It tells the collector of its progress in lines of JSON.
"""

import contextlib
import json
import os
import queue
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from layerscope_server.child import child_process
from layerscope_server.errors import InputError
from layerscope_server.logs import log
from layerscope_server.store import pruning
from layerscope_server.store.folder import Store
from layerscope_server.store.indexing import compress_next, index_next, note_a_limit, recover
from layerscope_server.store.recording import Recording
from layerscope_server.store.verifying import verify_next
from layerscope_server.timeline.summary import Summary
from layerscope_server.upkeep.summaries import summarise_next

_PRUNE_SECONDS = 10.0
_RETRY_SECONDS = 10.0


class Worker:
    """Recordings take turns, a segment at a time. Compression waits until nothing is left to index, and summaries
    until nothing is left to compress.
    """

    def __init__(
        self,
        store: Store,
        tell: Callable[[dict[str, Any]], None] = lambda _: None,
        max_bytes: int | None = None,
        max_seconds: float | None = None,
    ) -> None:
        self._store, self._tell, self._limits = store, tell, (max_bytes, max_seconds)
        self._to_index: dict[Recording, None] = {}
        self._to_compress: dict[Recording, None] = {}
        self._to_summarise: dict[Recording, None] = {}
        self._failed: dict[Recording, str] = {}
        self._listening, self._noticed = True, set[Recording]()
        self._prune_at = self._retry_at = 0.0

    def run(self, notices: "queue.SimpleQueue[str | None]") -> None:
        self._to_index = dict.fromkeys(r for r in self._store.recordings() if self._attempt(_recover, r))
        while self._listening or self._is_busy:
            self._do_chores()
            try:
                notice = notices.get(self._listening and not self._is_busy, timeout=1)
            except queue.Empty:
                self._step()
                continue
            if notice:
                self._noticed.add(recording := self._store.recording(notice))
                self._to_index[recording] = None
            self._listening = notice is not None

    @property
    def _is_busy(self) -> bool:
        return bool(self._to_index or self._to_compress or self._to_summarise)

    def _step(self) -> None:
        """A recording goes from each queue to the next."""
        steps: list[tuple[dict[Recording, None], Callable[[Recording], bool], dict[Recording, None]]] = [
            (self._to_index, self._index, self._to_compress),
            (self._to_compress, compress_next, self._to_summarise),
            (self._to_summarise, self._summarise, {}),
        ]
        for waiting, step, following in steps:
            if recording := next(iter(waiting), None):
                del waiting[recording]
                (waiting if self._attempt(step, recording) else following)[recording] = None
                return

    def _index(self, recording: Recording) -> bool:
        def indexed(before: Summary, after: Summary) -> None:
            evicted = (s.evicted_inferences + s.evicted_executions for s in (after, before))
            progress = {"spans": after.spans - before.spans, "evicted": next(evicted) - next(evicted)}
            self._tell({"id": recording.id, "end": after.bytes, "over_limit": after.over_limit, **progress})

        if recording.manifest_path.exists() and index_next(recording, indexed):
            return True
        if recording in self._noticed and recording.manifest_path.exists():
            note_a_limit(recording)
        self._tell({"id": recording.id, "end": None})
        return False

    def _summarise(self, recording: Recording) -> bool:
        """An older recording's checksums and summaries can wait for the next collector, and must not hold up this
        one's exit.
        """
        wanted = self._listening or recording in self._noticed
        return wanted and (verify_next(recording) or summarise_next(recording))

    def _do_chores(self) -> None:
        now = time.monotonic()
        if now >= self._retry_at:  # a full disk may have room again
            self._retry_at = now + _RETRY_SECONDS
            self._to_index |= dict.fromkeys(recording for recording in self._failed if recording.path.exists())
        if now >= self._prune_at and self._limits != (None, None):
            for cut in pruning.plan(self._store, *self._limits):
                if self._attempt(lambda _: pruning.carry_out(self._store, cut), cut.recording):  # noqa: B023
                    log.info("pruned %s", cut)
            # In a large store a round takes long, and must leave most of the time for indexing.
            self._prune_at = now + max(_PRUNE_SECONDS, 10 * (time.monotonic() - now))

    def _attempt(self, step: Callable[[Recording], bool], recording: Recording) -> bool:
        try:
            if done := step(recording):
                self._failed.pop(recording, None)
            return done
        except Exception as error:
            # Arrow's errors for a full disk are OSErrors too.
            cause = os.strerror(error.errno) if isinstance(error, OSError) and error.errno else str(error)
            if recording.manifest_path.exists() and self._failed.get(recording) != cause:
                self._failed[recording] = cause
                expected = isinstance(error, InputError | OSError)
                log.error("%s: cannot index it: %s", recording.id, error, exc_info=not expected)
            return False


def _recover(recording: Recording) -> bool:
    recover(recording)
    return True


def tell_collector(progress: dict[str, Any]) -> None:
    with contextlib.suppress(BrokenPipeError):
        os.write(1, json.dumps(progress).encode() + b"\n")


if __name__ == "__main__":
    with child_process() as (settings, lines):
        limits = settings["max_bytes"], settings["max_seconds"]
        Worker(Store(Path(settings["store"])), tell_collector, *limits).run(lines)
