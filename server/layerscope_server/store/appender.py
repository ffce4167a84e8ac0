"""Writes a recording: appends packets to segments, seals them, and makes them durable."""

import contextlib
import fcntl
import io
import shutil
import time
from collections.abc import Callable
from pathlib import Path

from layerscope_server.store.files import append_whole, locked, sync
from layerscope_server.store.folder import Store
from layerscope_server.store.manifest import COMPACT_FORMAT, Ending, Manifest
from layerscope_server.store.recording import OPEN, SUFFIXES, Recording
from layerscope_server.store.repair import repair, seal, stream_size

# A report indexes the open segment itself, so these bound its work; smaller ones make more files.
SEGMENT_BYTES = 64 << 20
SEGMENT_SECONDS = 300.0
_COMPACT_SHARE = 8  # An eighth of the bytes is about a million spans, against a quarter of that in plain packets.
_LOCK_TRIES = 20  # a process that only looks at the lock holds it for an instant


class CannotResumeError(Exception):
    """The stream cannot go on in this recording."""


class Appender:
    """Holds the recording's lock until `finish`, which is how other processes know it is live.

    Appending never waits for the disk to sync. Opening, `save_manifest`, `sync` and `finish` may.
    """

    def __init__(
        self,
        store: Store,
        manifest: Manifest,
        on_seal: Callable[[Recording], None] = lambda _: None,
        segment_bytes: int = SEGMENT_BYTES,
        *,
        confirmed: int = 0,
    ) -> None:
        """A manifest with a `stream_digest` goes on in that stream's recording, if it has `confirmed` bytes."""
        self.manifest = manifest
        self.manifest_changed = False
        self.size = 0
        self._on_seal = on_seal
        self._segment_bytes = segment_bytes // _COMPACT_SHARE if manifest.format == COMPACT_FORMAT else segment_bytes
        self._file: io.FileIO | None = None
        self._segment_start = 0
        self._segment_deadline = 0.0
        self._unsynced: list[int] = []
        self._newest_synced = -1
        self.recording = store.recording_for(manifest.stream_digest)
        with contextlib.ExitStack() as undo:
            if not confirmed:
                self.recording.capture.mkdir(parents=True, exist_ok=True)
            elif not self.recording.manifest_path.exists():
                raise CannotResumeError("this collector does not have the stream's recording")
            self._lock = undo.enter_context(_take_lock(self.recording.path))
            if self.recording.manifest_path.exists():
                self._reopen(confirmed)
            else:
                undo.callback(shutil.rmtree, self.recording.path, ignore_errors=True)
                # A sync here would hold up the handshake, so the caller saves it again later.
                manifest.write(self.recording.manifest_path, durably=False)
                self.manifest_changed = True
            undo.pop_all()

    @property
    def id(self) -> str:
        return self.recording.id

    def _reopen(self, confirmed: int) -> None:
        recording = self.recording
        with locked(recording.capture):
            manifest = Manifest.read(recording.manifest_path)
            if manifest.stream_digest is None or manifest.stream_digest != self.manifest.stream_digest:
                raise CannotResumeError("another stream has this recording's id")
            if manifest.ending == Ending.FAULT:
                raise CannotResumeError(f"the stream's recording ended in a fault: {manifest.fault}")
            repair(recording, manifest)
            self.size = self._segment_start = stream_size(recording)
            if self.size < confirmed:
                raise CannotResumeError(f"this collector has {self.size} bytes of the {confirmed} that were confirmed")
            manifest.peer, manifest.ending, manifest.resumes = self.manifest.peer, None, manifest.resumes + 1
            manifest.stream_bytes = None
            self.manifest, self._unsynced = manifest, recording.segments(*SUFFIXES[:2])
            self.save_manifest()
        self.sync()

    def append(self, packets: bytes | memoryview) -> None:
        """All of them or, if it raises, none."""
        if not packets:
            return
        if not self._file:
            self._file = io.FileIO(self.recording.segment_path(self.size, OPEN), "x")
            self._segment_start, self._segment_deadline = self.size, time.monotonic() + SEGMENT_SECONDS
            self._unsynced.append(self.size)
        append_whole(self._file, packets)
        self.size += len(packets)
        self.seal_if_due()

    def seal_if_due(self) -> None:
        full = self.size - self._segment_start >= self._segment_bytes
        if self._file and (full or time.monotonic() >= self._segment_deadline):
            self._seal()
            self._on_seal(self.recording)

    def save_manifest(self) -> None:
        self.manifest_changed = False
        self.manifest.write(self.recording.manifest_path)

    def sync(self) -> int:
        """Gives the size up to which a power cut loses nothing. One thread may call it while another appends."""
        size, offsets = self.size, self._unsynced[:]
        if self.manifest_changed:
            self.save_manifest()
        for offset in offsets:
            for suffix in SUFFIXES:
                with contextlib.suppress(FileNotFoundError):
                    sync(self.recording.segment_path(offset, suffix))
                    break
        if offsets and offsets[-1] != self._newest_synced:
            for folder in self.recording.capture, self.recording.path, self.recording.path.parent:
                sync(folder)
            self._newest_synced = offsets[-1]
        del self._unsynced[: max(0, len(offsets) - 1)]
        return size

    def finish(self, ending: Ending, fault: str | None = None) -> None:
        with self._lock:
            self._seal()
            self.manifest.ending, self.manifest.fault, self.manifest.stream_bytes = ending, fault, self.size
            self.save_manifest()

    def close(self) -> None:
        """Let go. Without `finish`, that leaves the recording interrupted."""
        with self._lock:
            if self._file:
                self._file.close()

    def _seal(self) -> None:
        if self._file:
            file, self._file = self._file, None
            file.close()
            seal(self.recording, self._segment_start)


def _take_lock(folder: Path) -> contextlib.ExitStack:
    """Raises `BlockingIOError` if another collector is writing there."""
    lock = contextlib.ExitStack()
    for _ in range(_LOCK_TRIES):
        with contextlib.suppress(BlockingIOError):
            lock.enter_context(locked(folder, fcntl.LOCK_EX | fcntl.LOCK_NB))
            return lock
        time.sleep(0.01)
    raise BlockingIOError("another collector is recording this stream")
