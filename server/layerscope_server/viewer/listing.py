"""The list of recordings, with each one's counts, rate and loss."""

import contextlib
import threading
import time
from collections import deque
from dataclasses import dataclass, field
from typing import Any

from layerscope_server.errors import InputError
from layerscope_server.store.folder import Store
from layerscope_server.store.manifest import Manifest
from layerscope_server.store.recording import Recording
from layerscope_server.store.snapshot import Snapshot, open_snapshot
from layerscope_server.viewer.open_recordings import FILE, version_of
from layerscope_server.viewer.page_json import PAGE_BYTES, fitting
from layerscope_server.viewer.pages import counted, described, listed

_PAGE = 100
# Counting a live recording means indexing its open segment. Those that have waited longest go first.
_COUNTING_SECONDS = 0.4
_FRESH_SECONDS = 0.5
_RATE_SECONDS = 5.0


@dataclass
class _Count:
    version: object = None
    figures: dict[str, Any] = field(default_factory=dict)
    at: float = 0.0
    history: deque[tuple[float, int]] = field(default_factory=deque)
    """Recent times, with the number of inferences by then."""


class Listing:
    def __init__(self, source: Store | Snapshot) -> None:
        self._source = source
        self._counts: dict[str, _Count] = {}
        self._counting = threading.Lock()

    def recordings(self, q: str = "", offset: int = 0) -> dict[str, Any]:
        """Live ones first, then the newest. Each word of `q` must be somewhere in a recording's text."""
        if isinstance(source := self._source, Snapshot):
            return {"rows": [listed(FILE, source)], "total": 1, "next": None, "damaged": 0}
        found, damaged = source.listing()
        words = q.lower().split()
        matches = [pair for pair in found if all(word in _text(*pair) for word in words)]
        matches.sort(key=lambda pair: pair[1].ending is not None)
        shown = matches[offset : offset + _PAGE]
        with self._counting:
            self._counts = {r.id: self._counts.get(r.id) or _Count() for r, _ in found}
            deadline = time.monotonic() + _COUNTING_SECONDS
            for recording, _ in sorted(shown, key=lambda pair: self._counts[pair[0].id].at):
                if time.monotonic() < deadline:
                    with contextlib.suppress(InputError, FileNotFoundError):  # its own page gives the cause
                        _count(recording, self._counts[recording.id])
            rows = fitting((described(r.id, m) | self._counts[r.id].figures for r, m in shown), PAGE_BYTES)
        end = offset + max(1, len(rows))
        following = end if end < len(matches) else None
        return {"rows": rows, "total": len(matches), "next": following, "damaged": len(damaged)}


def _text(recording: Recording, manifest: Manifest) -> str:
    tags = (f"{key}={value}" for key, value in manifest.tags.items())
    parts = (recording.id, manifest.state, manifest.host or "", manifest.process, manifest.software, *tags)
    return " ".join(parts).lower()


def _count(recording: Recording, count: _Count) -> None:
    if (now := time.monotonic()) - count.at < _FRESH_SECONDS:
        return
    count.at = now
    if (version := version_of(recording)) != count.version:
        with open_snapshot(recording) as snapshot:
            count.version, count.figures = version, counted(snapshot)
    if recording.manifest().ending is None:
        history = count.history
        history.append((now, count.figures["inferences"]))
        while len(history) > 1 and now - history[0][0] > _RATE_SECONDS:
            history.popleft()
        (then, before), (_, after) = history[0], history[-1]
        count.figures["rate"] = max(0, after - before) / (now - then) if now > then else None
