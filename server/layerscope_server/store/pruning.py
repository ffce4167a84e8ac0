"""Keeps a store within a size and an age, by removing its oldest segments."""

import contextlib
import math
import shutil
import time
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from layerscope_server.errors import InputError
from layerscope_server.store.checking import sound_file
from layerscope_server.store.files import is_locked, locked, sync
from layerscope_server.store.folder import Store
from layerscope_server.store.indexing import index_next
from layerscope_server.store.making import resume_indexer
from layerscope_server.store.manifest import OtherFormatError
from layerscope_server.store.missing import lost_files
from layerscope_server.store.recording import CHECKPOINT, OPEN, SUMMARY, Recording
from layerscope_server.text import plural, size

Released = Callable[[Recording], float]
"""Up to which offset a recording may be removed. Infinity allows its manifest to go too."""


def everything(_: Recording) -> float:
    return math.inf


@dataclass(frozen=True, slots=True)
class Cut:
    """The oldest segments of a recording, or all of it."""

    recording: Recording
    segments: int
    whole: bool
    bytes: int

    def __str__(self) -> str:
        part = "" if self.whole else f"the first {plural(self.segments, 'segment')} of "
        return f"{part}{self.recording.id} ({size(self.bytes)})"


def plan(store: Store, max_bytes: int | None, max_seconds: float | None, released: Released = everything) -> list[Cut]:
    """A segment is as old as its last byte. The one that a live recording is writing always stays.

    A recording with a damaged manifest is treated like any other. One of a later format counts, but stays.
    """
    found, damaged = store.listing()
    live = {recording: manifest.ending is None for recording, manifest in found}
    sizes = {recording: recording.disk_size() for recording in (*live, *damaged)}
    live |= {r: is_locked(r.path) for r, error in damaged.items() if not isinstance(error, OtherFormatError)}
    limits = {recording: released(recording) for recording in live}
    segments = {recording: list(_segments(recording, live[recording], limits[recording])) for recording in live}
    may_go_whole = {recording for recording in live if not live[recording] and limits[recording] == math.inf}
    for recording in filter(lost_files, may_go_whole):  # It may be impossible to cut, so it goes with its last segment.
        segments[recording] = segments[recording][-1:]
    excess = 0 if max_bytes is None else sum(sizes.values()) - max_bytes
    oldest_kept = -1.0 if max_seconds is None else time.time() - max_seconds
    counts, freed = Counter[Recording](), Counter[Recording]()
    ages = ((written, held, recording) for recording, own in segments.items() for written, held in own)
    for written, held, recording in sorted(ages, key=lambda age: age[0]):
        if excess <= 0 and written >= oldest_kept:
            break
        counts[recording] += 1
        if counts[recording] == len(segments[recording]) and recording in may_go_whole:
            held = sizes[recording] - freed[recording]
        freed[recording] += held
        excess -= held
    return [Cut(r, count, count == len(segments[r]) and r in may_go_whole, freed[r]) for r, count in counts.items()]


def _segments(recording: Recording, live: bool, limit: float) -> Iterator[tuple[float, int]]:
    """When each that may go was last written, never earlier than the one before, and its size with its part's."""
    written, found = 0.0, False
    with contextlib.suppress(FileNotFoundError):  # it is being compressed or removed, and waits for the next round
        parts = {part.start: part for part in recording.parts()}
        for path in sorted(recording.capture.glob("[0-9]*")):
            if not (live and path.suffix == OPEN) and int(path.name[:16]) < limit:
                stat, part = path.stat(), parts.get(int(path.name[:16]))
                written, found = max(written, stat.st_mtime), True
                yield written, stat.st_size + (sum(file.stat().st_size for file in part.path.iterdir()) if part else 0)
        if not found and not live and limit == math.inf:
            yield (recording.manifest_path if recording.manifest_path.exists() else recording.path).stat().st_mtime, 0


def carry_out(store: Store, cut: Cut, released: Released = everything) -> bool:
    """False if the recording has meanwhile been resumed or removed. Raises if it is too damaged to be cut."""
    try:
        if cut.whole:
            with contextlib.suppress(InputError):
                store.remove([cut.recording], lambda recording: released(recording) == math.inf)
            return not cut.recording.path.exists()
        limit = released(cut.recording)
        return all(_drop_first_segment(cut.recording, limit) for _ in range(cut.segments))
    except FileNotFoundError:
        return False


def _drop_first_segment(recording: Recording, limit: float) -> bool:
    """Its part becomes the recording's base, whose checkpoint stands in for all that came before."""
    if not recording.parts():
        index_next(recording)
    with locked(recording.capture):
        if not (parts := recording.parts()) or parts[0].end > limit:
            return False
        for name in SUMMARY, CHECKPOINT:
            sound_file(parts[0], name)  # This is the last chance to rebuild them.
        resume_indexer(parts[0])  # which rebuilds a damaged checkpoint that has no checksum
        for path in parts[0].path.iterdir():
            sync(path)
        base = parts[0].path.rename(recording.base_path(parts[0].end))
        sync(recording.capture)
        for path in base.glob("*.parquet"):
            path.unlink()
        for path in recording.capture.iterdir():
            if path.is_dir() and path != base:
                shutil.rmtree(path)
            elif path.name[:16].isdigit() and int(path.name[:16]) < parts[0].end:
                path.unlink()
        recording.remove_outdated()
    return True
