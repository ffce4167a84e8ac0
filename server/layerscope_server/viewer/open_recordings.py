"""The recordings that viewers have open. All viewers of one recording share its snapshot, and the work done on it."""

import contextlib
import dataclasses
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from layerscope_server.errors import InputError
from layerscope_server.query.selection import Selection
from layerscope_server.store.folder import LATEST, Store
from layerscope_server.store.recording import OPEN, Recording
from layerscope_server.store.snapshot import open_snapshot
from layerscope_server.text import a_few
from layerscope_server.viewer.messages import FILE, MERGED
from layerscope_server.viewer.pages import Pages, open_pages

_MOST_OPEN = 4
# A page first asks whether a recording has changed, then asks the rest. Those should share the snapshot it got.
_FRESH_SECONDS, _RECENT_SECONDS = 0.4, 3.0


class NotFoundError(InputError):
    pass


@dataclass
class _Opened:
    """A snapshot's pages, and who is using them."""

    pages: Pages
    stack: contextlib.ExitStack
    version: object
    opened_at: float = field(default_factory=time.monotonic)
    holders: int = 1
    """The list of open recordings, and each question in progress."""


class OpenRecordings:
    """Those of a store, which may change, or else those of a selection, which the caller keeps open."""

    def __init__(self, source: Store | Selection) -> None:
        self.store = source if isinstance(source, Store) else None
        self.selections = {} if isinstance(source, Store) else _by_name(without_folders(source))
        self._opened: dict[str, _Opened] = {}
        self._opening: dict[str, threading.Lock] = {}
        self._counting = threading.RLock()

    def recording(self, name: str) -> Recording:
        if self.store:
            try:
                return self.store.find(name)
            except InputError:
                if any(name == LATEST or each.id.startswith(name) for each in self.store.recordings()):
                    raise  # it is there, but cannot be told from others
            raise NotFoundError(f"there is no recording {name!r}; it may have been removed")
        raise NotFoundError(f"there is no recording {name!r} here; this viewer has {a_few(list(self.selections))}")

    @contextlib.contextmanager
    def pages(self, name: str, *, fresh: bool = False) -> Iterator[Pages]:
        if FILE in self.selections and name == self.selections[FILE].sources[0].id:
            name = FILE
        source = self.selections.get(name) or self.recording(name)
        key = source.id if isinstance(source, Recording) else name
        with self._opening.setdefault(key, threading.Lock()):
            version = version_of(source) if isinstance(source, Recording) else None
            opened = self._hold(key, version, _FRESH_SECONDS if fresh else _RECENT_SECONDS)
            opened = opened or self._open(key, version, source)
        try:
            yield opened.pages
        finally:
            self._release(opened)

    def _hold(self, key: str, version: object, oldest: float) -> _Opened | None:
        with self._counting:
            if not (opened := self._opened.pop(key, None)):
                return None
            if opened.version != version and time.monotonic() - opened.opened_at > oldest:
                self._release(opened)
                return None
            self._opened[key] = opened  # now the most recently used
            opened.holders += 1
            return opened

    def _open(self, key: str, version: object, source: Recording | Selection) -> _Opened:
        with contextlib.ExitStack() as stack:
            if isinstance(source, Recording):
                source = Selection([stack.enter_context(open_snapshot(source))])
            opened = _Opened(stack.enter_context(open_pages(source)), stack.pop_all(), version, holders=2)
        with self._counting:
            self._opened[key] = opened
            if len(self._opened) > _MOST_OPEN:
                self._release(self._opened.pop(next(iter(self._opened))))
        return opened

    def _release(self, opened: _Opened) -> None:
        with self._counting:
            opened.holders -= 1
            if not opened.holders:
                opened.stack.close()


def without_folders(selection: Selection) -> Selection:
    """A file's id is its path, which is not for browsers."""
    return selection.of(*(dataclasses.replace(each, id=Path(each.id).name) for each in selection.sources))


def _by_name(selection: Selection) -> dict[str, Selection]:
    """All the recordings together, and then each alone."""
    if len(selection.sources) == 1:
        return {FILE: selection}
    names = (each.id if each.stored else f"{FILE}-{place}" for place, each in enumerate(selection.sources, 1))
    return {MERGED: selection} | dict(zip(names, map(selection.of, selection.sources), strict=True))


def version_of(recording: Recording) -> object:
    """Changes whenever a snapshot would."""
    try:
        growing = [recording.segment_path(offset, OPEN).stat().st_size for offset in recording.segments(OPEN)]
        folders = [path.stat().st_mtime_ns for path in (recording.capture, recording.index) if path.exists()]
    except FileNotFoundError:  # a segment was sealed just now
        return object()
    return recording.manifest(), growing, folders
