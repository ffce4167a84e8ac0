"""The recordings that viewers have open. All viewers of one recording share its snapshot, and the work done on it."""

import contextlib
import dataclasses
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from layerscope_server.errors import InputError
from layerscope_server.store.folder import LATEST, Store
from layerscope_server.store.recording import Recording
from layerscope_server.store.snapshot import Snapshot, open_snapshot
from layerscope_server.viewer.pages import Pages, open_pages

FILE = "file"
_MOST_OPEN = 4
# A page first asks whether a recording has changed, then asks the rest. Those should share the snapshot it got.
_FRESH_SECONDS, _RECENT_SECONDS = 0.4, 3.0


class NotFoundError(InputError):
    pass


@dataclass
class _Opened:
    pages: Pages
    stack: contextlib.ExitStack
    version: object
    opened_at: float = field(default_factory=time.monotonic)
    holders: int = 1
    """The shelf itself, and each question in progress."""


class Shelf:
    """Holds a store's recordings, or else one snapshot that the caller keeps open."""

    def __init__(self, source: Store | Snapshot) -> None:
        if isinstance(source, Snapshot):  # a file's id is its path, which is not for browsers
            source = dataclasses.replace(source, id=Path(source.id).name)
        self.source = source
        self._opened: dict[str, _Opened] = {}
        self._opening: dict[str, threading.Lock] = {}
        self._counting = threading.RLock()

    def recording(self, name: str) -> Recording:
        if isinstance(self.source, Store):
            try:
                return self.source.find(name)
            except InputError:
                if any(name == LATEST or each.id.startswith(name) for each in self.source.recordings()):
                    raise  # it is there, but cannot be told from others
        raise NotFoundError(f"there is no recording {name!r}; it may have been removed")

    @contextlib.contextmanager
    def pages(self, name: str, *, fresh: bool = False) -> Iterator[Pages]:
        source: Recording | Snapshot
        if isinstance(self.source, Snapshot) and name in (FILE, self.source.id):
            source = self.source
        else:
            source = self.recording(name)
        with self._opening.setdefault(source.id, threading.Lock()):
            opened = self._hold(source, _FRESH_SECONDS if fresh else _RECENT_SECONDS) or self._open(source)
        try:
            yield opened.pages
        finally:
            self._release(opened)

    def _hold(self, source: Recording | Snapshot, oldest: float) -> _Opened | None:
        version = version_of(source)
        with self._counting:
            if not (opened := self._opened.pop(source.id, None)):
                return None
            if opened.version != version and time.monotonic() - opened.opened_at > oldest:
                self._release(opened)
                return None
            self._opened[source.id] = opened  # now the most recently used
            opened.holders += 1
            return opened

    def _open(self, source: Recording | Snapshot) -> _Opened:
        version = version_of(source)
        with contextlib.ExitStack() as stack:
            snapshot = source if isinstance(source, Snapshot) else stack.enter_context(open_snapshot(source))
            opened = _Opened(stack.enter_context(open_pages(snapshot)), stack.pop_all(), version, holders=2)
        with self._counting:
            self._opened[source.id] = opened
            if len(self._opened) > _MOST_OPEN:
                self._release(self._opened.pop(next(iter(self._opened))))
        return opened

    def _release(self, opened: _Opened) -> None:
        with self._counting:
            opened.holders -= 1
            if not opened.holders:
                opened.stack.close()


def version_of(source: Recording | Snapshot) -> object:
    """Changes whenever a snapshot would."""
    if isinstance(source, Snapshot):
        return None
    try:
        sizes = {path.name: path.stat().st_size for path in source.capture.iterdir()}
    except FileNotFoundError:  # a segment was sealed just now
        return object()
    return source.manifest(), sizes, source.parts()
