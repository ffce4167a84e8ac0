"""One recording's folder, for any process to read while another writes it."""

import contextlib
import os
import re
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from layerscope_server.store import checksums
from layerscope_server.store.files import is_locked
from layerscope_server.store.manifest import Ending, Manifest

# A segment takes these names in turn. Whoever tries them in the same order cannot miss it.
OPEN, SEALED, COMPRESSED = SUFFIXES = ".open", ".bin", ".bin.zst"

_SEGMENT = re.compile(r"(\d{16})(\.open|\.bin|\.bin\.zst)")

# Each derived file has its version in its name. A reader passes over other versions, and the indexer replaces them.
INDEX_VERSION = 1
"""Of a part's tables, counts and checkpoint. The first has no mark."""
LAYER_SUMMARY_VERSION = 1
PART = re.compile(r"(\d{16})-(\d{16})(?:\.v(\d+))?")
CHECKPOINT, SUMMARY = "checkpoint.zst", "summary.json"
_BASE = "pruned-"
_LAYER_SUMMARY = re.compile(r"(\d{16})-(\d{16})\.v(\d+)\.zst")

stand_ins: dict[Path, Path] = {}
"""The folders that this process has rebuilt parts in, for a store that cannot be written."""


class Part(NamedTuple):
    """The index of the stream from byte `start` up to `end`, with the definitions as they stood there."""

    path: Path
    start: int
    end: int

    @property
    def is_base(self) -> bool:
        return self.path.name.startswith(_BASE)

    def is_sound(self, name: str, worth_reading: Callable[[int], bool] = checksums.always) -> bool:
        listed = checksums.read(self.path)
        return self.path not in stand_ins and checksums.is_sound(self.path / name, listed, worth_reading)


@dataclass(frozen=True, slots=True)
class Recording:
    path: Path

    @property
    def id(self) -> str:
        return self.path.name

    @property
    def manifest_path(self) -> Path:
        return self.path / "manifest.json"

    @property
    def capture(self) -> Path:
        return self.path / "capture"

    @property
    def index(self) -> Path:
        return self.path / "index"

    def manifest(self) -> Manifest:
        """Its `ending` is None only while a writer is alive."""
        # A writer notes the ending before it lets go of the lock, so the lock is looked at first.
        written = is_locked(self.path)
        manifest = Manifest.read(self.manifest_path)
        if not written and manifest.ending is None:
            manifest.ending = Ending.INTERRUPTED
        return manifest

    def segment_path(self, offset: int, suffix: str) -> Path:
        return self.capture / f"{offset:016d}{suffix}"

    def segments(self, *suffixes: str) -> list[int]:
        """The offsets of the segments, or of those with one of `suffixes`."""
        names = (_SEGMENT.fullmatch(name) for name in _names_in(self.capture))
        offsets, start = {int(name[1]) for name in names if name and name[2] in (suffixes or SUFFIXES)}, self.start
        return sorted(offset for offset in offsets if offset >= start)

    def base_path(self, end: int) -> Path:
        return self.capture / f"{_BASE}{end:016d}"

    @property
    def base(self) -> Part | None:
        """The summary and checkpoint that stand in for the segments that were pruned."""
        path = max(self.capture.glob(f"{_BASE}*"), default=None)
        return Part(path, 0, int(path.name.removeprefix(_BASE))) if path else None

    @property
    def start(self) -> int:
        """Where the capture starts in the stream."""
        return base.end if (base := self.base) else 0

    def part_path(self, start: int, end: int) -> Path:
        mark = f".v{INDEX_VERSION}" if INDEX_VERSION > 1 else ""
        return self.index / f"{start:016d}-{end:016d}{mark}"

    def parts(self) -> list[Part]:
        """The parts that follow one another from the start of the capture."""
        names = map(PART.fullmatch, _names_in(index := self.index))
        found = {int(name[1]): name for name in names if name and int(name[3] or 1) == INDEX_VERSION}
        parts, start = [], self.start
        while name := found.pop(start, None):
            parts.append(Part(index / name[0], start, start := int(name[2])))
        return parts

    def unindexed(self, parts: list[Part]) -> list[int]:
        """The segments that come after `parts`."""
        return [offset for offset in self.segments() if offset >= (parts[-1].end if parts else 0)]

    def layer_summary_path(self, start: int, end: int) -> Path:
        return self.index / "layers" / f"{start:016d}-{end:016d}.v{LAYER_SUMMARY_VERSION}.zst"

    def layer_summaries(self) -> dict[int, list[int]]:
        """The ends of those that start at each offset, the longest first."""
        found: dict[int, list[int]] = {}
        for name in map(_LAYER_SUMMARY.fullmatch, sorted(_names_in(self.index / "layers"), reverse=True)):
            if name and int(name[3]) == LAYER_SUMMARY_VERSION:
                found.setdefault(int(name[1]), []).append(int(name[2]))
        return found

    def remove_layer_summaries(self, after: int) -> None:
        for start, ends in self.layer_summaries().items():
            for end in (end for end in ends if end > after):
                self.layer_summary_path(start, end).unlink(missing_ok=True)

    def remove_outdated(self) -> None:
        """The derived files that nothing reads: of older versions, or of what was pruned. Hold the capture's lock."""
        start = self.start
        for path in self.index.glob("layers/*"):
            name = _LAYER_SUMMARY.fullmatch(path.name)
            if not name or int(name[1]) < start or int(name[3]) < LAYER_SUMMARY_VERSION:
                path.unlink()
        parts = self.parts()
        replaced_up_to = parts[-1].end if parts else start
        for path in self.index.glob("*"):
            name = PART.fullmatch(path.name)
            if name and int(name[3] or 1) < INDEX_VERSION and int(name[2]) <= replaced_up_to:
                shutil.rmtree(path)

    def oldest_write_ns(self) -> int:
        """It began before this, whatever its manifest says."""
        return min(path.stat().st_mtime_ns for path in (self.path, *self.capture.glob("*")))

    def disk_size(self) -> int:
        total = 0
        for path in self.path.rglob("*.*"):
            with contextlib.suppress(FileNotFoundError):
                total += path.stat().st_size
        return total


def _names_in(folder: Path) -> list[str]:
    """A long recording has thousands, and making a `Path` of each would be most of a refresh."""
    try:
        return os.listdir(folder)
    except FileNotFoundError:
        return []
