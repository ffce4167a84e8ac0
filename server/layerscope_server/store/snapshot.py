"""A source as it stands now, as parts that can be queried."""

import contextlib
import functools
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

from layerscope_protocol.attributes import Key
from layerscope_server.errors import InputError
from layerscope_server.store.captures import Opener, Progress, no_progress, open_capture_file
from layerscope_server.store.checking import has_file, sound_file, sound_folder, summary_of
from layerscope_server.store.manifest import Ending, Manifest
from layerscope_server.store.missing import lost_files
from layerscope_server.store.recording import Part, Recording
from layerscope_server.store.verifying import verify, verify_some
from layerscope_server.timeline.summary import Summary

_ALWAYS_CHECKED = 8 << 20
"""Bytes of one snapshot's files. Beyond that, a checksum is worked out only if a file's size or date has changed."""


class Range(Protocol):
    """Offsets in a stream."""

    @property
    def start(self) -> int: ...

    @property
    def end(self) -> int: ...


class Index(Protocol):
    """A snapshot's derived files, wherever they are kept. A part goes by its position in `parts`."""

    @property
    def parts(self) -> Sequence[Range]: ...

    @property
    def remote(self) -> bool:
        """Whether each file takes a request, so that many are best asked for at once."""

    def table(self, name: str, part: int) -> Path:
        """The spans or the samples of a part."""

    def attributes(self, part: int) -> Path | None:
        """None if the part has none."""

    def definitions(self, name: str) -> Path:
        """A table of what the stream has declared, as it stood at the end."""

    def layer_summaries(self, part: int) -> Iterator[bytes]:
        """Those that may begin with this part, the longest first."""

    def mend(self) -> bool:
        """Search its files thoroughly. True if any was rebuilt. Raises `UnreadableError` for one that cannot be."""


@dataclass
class LocalIndex:
    """The parts of a recording in a store, or those that were just made for a file."""

    parts: Sequence[Part] = ()
    recording: Recording | None = None
    remote = False
    _checked_bytes = 0

    def table(self, name: str, part: int) -> Path:
        own, file = self.parts[part], f"{name}.parquet"
        return sound_file(own, file, self._is_worth_reading) if self._is_stored(own) else own.path / file

    def _is_stored(self, part: Part) -> bool:
        return bool(self.recording and part.path.parent == self.recording.index)

    def _is_worth_reading(self, size: int) -> bool:
        self._checked_bytes += size
        return self._checked_bytes <= _ALWAYS_CHECKED

    def check(self) -> None:
        """Rebuild now whatever has been changed, or raise."""
        for part in filter(self._is_stored, self.parts):
            sound_folder(part, lambda _: False)

    def attributes(self, part: int) -> Path | None:
        return self.table("attributes", part) if has_file(self.parts[part], "attributes.parquet") else None

    def definitions(self, name: str) -> Path:
        return self.table(name, -1)

    def layer_summaries(self, part: int) -> Iterator[bytes]:
        for end in self._layer_summaries.get(start := self.parts[part].start, ()):
            assert self.recording
            with contextlib.suppress(FileNotFoundError):  # pruned just now
                yield self.recording.layer_summary_path(start, end).read_bytes()

    @functools.cached_property
    def _layer_summaries(self) -> dict[int, list[int]]:
        return self.recording.layer_summaries() if self.recording else {}

    def mend(self) -> bool:
        if not self.recording:
            return False
        from layerscope_server.store.making import rebuild_what_cannot_be_read

        parts = list(filter(self._is_stored, self.parts))
        return verify(parts) | rebuild_what_cannot_be_read(parts)


@dataclass(frozen=True, slots=True)
class Snapshot:
    """A recording or a file at one moment, which no later writing changes."""

    id: str
    index: Index
    summary: Summary
    manifest: Manifest
    stored: bool
    pruned: Summary = field(default_factory=Summary)
    """Of the start of the stream, which `summary` counts but the parts do not hold."""
    missing_spans: int = 0
    """In pieces that an archive lacks, between others that it has."""
    url: str | None = None
    """Where it is, if that is an archive."""
    cut_by_date: bool = False
    """Only some of its days were asked for."""
    memo: dict[str, Any] = field(default_factory=dict, compare=False, repr=False)
    """For what the query core has worked out of it."""

    @property
    def live(self) -> bool:
        return self.manifest.ending is None

    @property
    def state(self) -> str:
        return self.manifest.state if self.stored else "file"

    @property
    def shortfall(self) -> str | None:
        return self.manifest.shortfall(self.summary.bytes)

    @property
    def has_its_start(self) -> bool:
        return not self.pruned.bytes

    @property
    def spans(self) -> int:
        return self.summary.spans - self.pruned.spans - self.missing_spans

    @property
    def inferences(self) -> int:
        return self.summary.inferences - self.pruned.inferences

    @property
    def has_attributes(self) -> bool:
        return self.summary.attributes > self.pruned.attributes

    @property
    def has_requests(self) -> bool:
        """Whether it may have. A stream with no attributes has none, whatever its spans are called."""
        marked = self.summary.names_requests or self.has_key(Key.REQUEST) or self.has_key(Key.PHASE)
        return self.has_attributes and marked

    def has_key(self, key: str) -> bool:
        """For one of the attributes that the stream's summary counts."""
        return self.summary.known_keys.get(key, 0) > self.pruned.known_keys.get(key, 0)

    @property
    def clock_offset_ns(self) -> int | None:
        """What turns a time on the runtime's clock into Unix time, where that is known."""
        unix, own = self.manifest.clock_unix_ns, self.manifest.clock_monotonic_ns
        if unix is None or own is None or abs(unix - own) >= 1 << 63:
            return None
        return unix - own


@contextlib.contextmanager
def open_snapshot(
    source: Recording | Path,
    progress: Progress = no_progress,
    opener: Opener = open_capture_file,
    *,
    verifying: bool = True,
) -> Iterator[Snapshot]:
    """Whatever has no part yet is indexed here, into a temporary one.

    Without `verifying`, the caller has seen to the parts that have no checksums.
    """
    with tempfile.TemporaryDirectory(prefix="layerscope-") as scratch:
        if isinstance(source, Path):
            yield _of_file(source, Path(scratch), progress, opener)
        else:
            verify_some([source] if verifying else [])
            yield _of_recording(source, Path(scratch), progress)


def indexed_snapshot(recording: Recording, parts: list[Part]) -> Snapshot:
    """Of `parts` alone, of which there is at least one."""
    return _stored(recording, recording.manifest(), parts, summary_of(parts[-1]))


def _stored(recording: Recording, manifest: Manifest, parts: list[Part], summary: Summary) -> Snapshot:
    pruned = summary_of(base) if (base := recording.base) else Summary()
    return Snapshot(recording.id, LocalIndex(parts, recording), summary, manifest, stored=True, pruned=pruned)


# These import the indexer late: with PyArrow it takes longer to load than most reports take to run.


def _of_recording(recording: Recording, scratch: Path, progress: Progress) -> Snapshot:
    manifest, parts = recording.manifest(), recording.parts()
    tail = recording.unindexed(parts)
    if parts and not tail:
        return _stored(recording, manifest, parts, summary_of(parts[-1]))
    if not parts and (lost := lost_files(recording)):
        raise InputError(lost)
    from layerscope_server.store.making import index_segments

    summary = index_segments(recording, parts, tail, scratch, progress).summary
    temporary = Part(scratch, parts[-1].end if parts else recording.start, summary.bytes)
    return _stored(recording, manifest, [*parts, temporary], summary)


def _of_file(path: Path, scratch: Path, progress: Progress, opener: Opener) -> Snapshot:
    with opener(path, progress) as capture:
        from layerscope_server.store.parts import write_part
        from layerscope_server.timeline.indexer import Indexer

        indexer = Indexer()
        write_part(scratch, indexer, indexer.read(capture.readinto))
    manifest = Manifest.for_stream(capture.metadata, capture.name)
    manifest.ending, manifest.fault, manifest.notes = Ending.IMPORTED, capture.fault, capture.notes
    index = LocalIndex([Part(scratch, 0, indexer.summary.bytes)])
    return Snapshot(capture.name, index, indexer.summary, manifest, stored=False)
