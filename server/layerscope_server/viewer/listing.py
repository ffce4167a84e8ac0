"""The list of recordings, with each one's counts, rate and loss."""

import contextlib
import math
import threading
import time
from collections import deque
from dataclasses import dataclass, field
from typing import Any

from layerscope_server.errors import InputError
from layerscope_server.query.selection import Selection
from layerscope_server.store.manifest import Manifest
from layerscope_server.store.networks import names_in, network_names
from layerscope_server.store.recording import Recording
from layerscope_server.store.snapshot import open_snapshot
from layerscope_server.viewer.descriptions import counted, described, is_paused, listed
from layerscope_server.viewer.list_order import COUNTED, in_order
from layerscope_server.viewer.open_recordings import OpenRecordings, version_of
from layerscope_server.viewer.page_json import PAGE_BYTES, fitting, page

_PAGE = 100
# Counting a live recording means indexing its open segment. Those that have waited longest go first.
_COUNTING_SECONDS = 0.4
_FRESH_SECONDS = 0.5
_RATE_SECONDS = _NAMES_SECONDS = 5.0


@dataclass
class _Count:
    """What was last counted of one recording."""

    version: object = None
    manifest: Manifest | None = None
    figures: dict[str, Any] = field(default_factory=dict)
    at: float = 0.0
    history: deque[tuple[float, int]] = field(default_factory=deque)
    """Recent times, with the number of inferences by then."""


class Listing:
    """Answers for the list of recordings, and remembers what it has counted."""

    def __init__(self, recordings: OpenRecordings) -> None:
        self._store, self._selections = recordings.store, recordings.selections
        self._counts: dict[str, _Count] = {}
        self._names: dict[str, tuple[str | None, float, list[str]]] = {}
        """Of each recording's networks, after its ending and the time when they were read."""
        self._counting = threading.Lock()

    def recordings(self, q: str = "", offset: int = 0, sort: str = "") -> dict[str, Any]:
        """Unless sorted, live ones first, then the newest. Each word of `q` must be somewhere in a recording's text."""
        if not self._store:
            rows = [frozen(name, selection) for name, selection in self._selections.items()]
            rows = in_order([row for row in rows if _matches(q, row)], sort)
            return page(rows, offset) | {"damaged": 0, "live": 0, "uncounted": 0}
        found, damaged = self._store.listing()
        self._names = {each.id: self._names[each.id] for each, _ in found if each.id in self._names}
        matches = [pair for pair in found if not q or _matches(q, self._described(*pair))]
        matches.sort(key=lambda pair: pair[1].ending is not None)
        with self._counting:
            self._counts = {r.id: self._counts.get(r.id) or _Count() for r, _ in found}
            by_count = sort.lstrip("-") in COUNTED
            if by_count:
                self._count_some(matches)
            if sort:
                by_id = {pair[0].id: pair for pair in matches}
                matches = [by_id[row["id"]] for row in in_order([self._row(*pair) for pair in matches], sort)]
            shown = matches[offset : offset + _PAGE]
            if not by_count:
                self._count_some(shown)
            rows = fitting((self._row(*pair) for pair in shown), PAGE_BYTES)
            uncounted = sum(not self._counts[recording.id].at for recording, _ in (matches if by_count else shown))
        end = offset + max(1, len(rows))
        return {
            "rows": rows,
            "total": len(matches),
            "next": end if end < len(matches) else None,
            "damaged": len(damaged),
            "live": sum(manifest.ending is None for _, manifest in matches),
            "uncounted": uncounted,
        }

    def _count_some(self, among: list[tuple[Recording, Manifest]]) -> None:
        def turn(pair: tuple[Recording, Manifest]) -> tuple[bool, float]:
            """Those that were counted after they had ended come last, as only pruning changes them."""
            count = self._counts[pair[0].id]
            return pair[1].ending is not None and count.manifest == pair[1], count.at

        deadline = time.monotonic() + _COUNTING_SECONDS
        for recording, manifest in sorted(among, key=turn):
            if time.monotonic() < deadline:
                with contextlib.suppress(InputError, FileNotFoundError):  # its own page gives the cause
                    _count(recording, manifest, self._counts[recording.id])

    def _row(self, recording: Recording, manifest: Manifest) -> dict[str, Any]:
        return self._described(recording, manifest) | self._counts[recording.id].figures

    def _described(self, recording: Recording, manifest: Manifest) -> dict[str, Any]:
        ending, read_at, names = self._names.get(recording.id, (None, -math.inf, []))
        if ending != manifest.ending or (time.monotonic() - read_at > _NAMES_SECONDS and not (ending and names)):
            names = network_names(recording)
            self._names[recording.id] = manifest.ending, time.monotonic(), names
        return described(recording.id, manifest) | {
            "network_names": names,
            "paused": is_paused(recording, manifest.state),
        }


def frozen(name: str, selection: Selection) -> dict[str, Any]:
    """The row of a snapshot that is not followed, even if its recording goes on."""
    row = listed(name, selection.sources) | {"network_names": names_in(selection.sources)}
    return row | {"state": "unfinished"} if row["state"] == "live" else row


def _matches(q: str, row: dict[str, Any]) -> bool:
    tags = (f"{key}={value}" for key, value in row["tags"].items())
    state = row["state"] + " paused" * row["paused"]
    text = " ".join(
        [row["id"], state, row["host"] or "", row["process"], row["software"], *row["network_names"], *tags]
    ).lower()
    return all(word in text for word in q.lower().split())


def _count(recording: Recording, manifest: Manifest, count: _Count) -> None:
    if (now := time.monotonic()) - count.at < _FRESH_SECONDS:
        return
    count.at, count.manifest = now, manifest
    if (version := version_of(recording)) != count.version:
        with open_snapshot(recording) as snapshot:
            count.version, count.figures = version, counted([snapshot])
    if recording.manifest().ending is None:
        history = count.history
        history.append((now, count.figures["inferences"] or 0))
        while len(history) > 1 and now - history[0][0] > _RATE_SECONDS:
            history.popleft()
        (then, before), (_, after) = history[0], history[-1]
        count.figures["rate"] = max(0, after - before) / (now - then) if now > then else None
