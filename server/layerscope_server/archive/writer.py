"""Copies recordings to an archive, a segment at a time, and knows how much of each is safe there."""

import dataclasses
import io
import math
import os
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import UTC, datetime

from layerscope_server.archive import layout
from layerscope_server.archive.inventory import Inventory, chain
from layerscope_server.archive.layout import Commit, Piece
from layerscope_server.archive.storage import Storage
from layerscope_server.errors import InputError
from layerscope_server.store.checking import sound_folder, summary_of
from layerscope_server.store.checksums import crc32_of
from layerscope_server.store.compression import size_inside
from layerscope_server.store.importing import ORIGINAL
from layerscope_server.store.indexing import compress_next
from layerscope_server.store.manifest import Manifest
from layerscope_server.store.recording import COMPRESSED, Part, Recording
from layerscope_server.store.verifying import verify
from layerscope_server.text import plural, size
from layerscope_server.timeline.summary import Summary

_CONNECTION = re.compile(r"local .*|.*:\d+")  # any other peer is a file


@dataclass(slots=True)
class Sent:
    """How much went to the archive."""

    pieces: int = 0
    bytes: int = 0

    def __str__(self) -> str:
        return f"{plural(self.pieces, 'piece')} ({size(self.bytes)})" if self.pieces else "its ending"


@dataclass(slots=True)
class _Held:
    """What the archive is known to have of one recording."""

    name: str
    pieces: dict[tuple[int, int], Piece] = field(default_factory=dict)
    definitions: set[str] = field(default_factory=set)

    def has(self, start: int, end: int) -> bool:
        return (start, end) in self.pieces

    def has_ending(self, end: int, manifest: Manifest) -> bool:
        """Also true if the stream went on at another collector, or if none of it is there to be marked."""
        last = chain(self.pieces.values())[-1:]
        return not last or last[0].end != end or last[0].revision >= layout.revision_of(manifest)


class Archiver:
    """Threads may use it at once, each on its own recording. It keeps nothing on disk, so trusts no earlier run."""

    def __init__(self, storage: Storage) -> None:
        self._storage, self.inventory = storage, Inventory(storage)
        self._there: dict[Recording, _Held] = {}

    def look_up(self, recording: Recording) -> None:
        """Ask the archive what it has."""
        if not layout.ID.fullmatch(recording.id):
            raise InputError(f"{recording.path} is not named by an id of 12 hex digits")
        manifest = recording.manifest()
        there, first = _Held(layout.name_of(recording.id, manifest)), _date(manifest.started_unix_ns / 1e9)
        dates = [first]
        if recording.segments() not in ([], [0]) or recording.start:
            dates += [date for date in self.inventory.dates() if date > first]
        there.pieces = {(p.start, p.end): p for p in sorted(self.inventory.pieces(dates, there.name))}
        self._there[recording] = there

    def held(self, recording: Recording) -> list[Piece]:
        """The pieces that the archive is known to have of it. This makes no request."""
        there = self._there.get(recording)
        return chain(there.pieces.values()) if there else []

    def keep_only(self, recordings: list[Recording]) -> None:
        self._there = {recording: self._there[recording] for recording in recordings if recording in self._there}

    def confirmed(self, recording: Recording) -> float:
        """The offset up to which the archive is known to have it, or infinity for all of it. This makes no request."""
        if not (there := self._there.get(recording)):
            return 0
        try:
            manifest, parts = recording.manifest(), recording.parts()
            ended = manifest.ending and not recording.unindexed(parts)
        except (FileNotFoundError, InputError):  # it is gone, or damaged
            return 0
        for part in parts:
            if not there.has(part.start, part.end):
                return part.start
        end = parts[-1].end if parts else recording.start
        return math.inf if ended and there.has_ending(end, manifest) else end

    def send(
        self,
        recording: Recording,
        most: float = math.inf,
        summarise_next: Callable[[Recording], bool] = lambda _: False,
    ) -> Sent:
        """Up to `most` of the indexed segments that are not there yet, and then how the recording ended.

        A piece goes with its summary by layer, if that exists or `summarise_next` comes to make it.
        """
        # The manifest is read first: if it has an ending, no segment can follow without a higher revision.
        manifest, sent = recording.manifest(), Sent()
        if manifest.ending is None and not _CONNECTION.fullmatch(manifest.peer):
            return sent  # an import that fails leaves no recording
        if recording not in self._there:
            self.look_up(recording)
        there, parts = self._there[recording], recording.parts()
        ended = manifest.ending is not None and not recording.unindexed(parts)
        running, damage = dataclasses.replace(manifest, ending=None, fault=None, stream_bytes=None), None
        for previous, part in zip([recording.base, *parts], parts, strict=False):
            if not there.has(part.start, part.end):
                if sent.pieces >= most:
                    return sent
                try:
                    _check(recording, part)
                except InputError as error:  # The pieces after it can still be saved.
                    damage = damage or error
                    continue
                while not recording.layer_summary_path(part.start, part.end).exists() and summarise_next(recording):
                    pass
                state = manifest if ended and part is parts[-1] else running
                sent.bytes += self._send_piece(recording, part, previous, state)
                sent.pieces += 1
        if damage:
            raise damage
        if ended and not there.has_ending(parts[-1].end if parts else recording.start, manifest):
            last = chain(there.pieces.values())[-1]
            commit = dataclasses.replace(self.inventory.commit(last), manifest=manifest)
            sent.bytes += self._commit(there, last._replace(revision=layout.revision_of(manifest)), commit)
        return sent

    def _send_piece(self, recording: Recording, part: Part, previous: Part | None, manifest: Manifest) -> int:
        there, capture = self._there[recording], recording.segment_path(part.start, COMPRESSED)
        folder = sound_folder(part)
        # Most recordings are one piece, and its date survives any copying of the store. Compression keeps the others'.
        started = manifest.started_unix_ns / 1e9
        date = _date(max(started, capture.stat().st_mtime) if part.start else started)
        piece = Piece(there.name, part.start, part.end, layout.revision_of(manifest), date)
        tables = {name: folder / f"{name}.parquet" for name in layout.GROWING}
        if (attributes := folder / "attributes.parquet").exists():
            tables["attributes"] = attributes
        files = {piece.capture: capture} | {piece.table(name): path for name, path in tables.items()}
        if not part.start and (recording.path / ORIGINAL).exists():
            files[piece.original] = recording.path / ORIGINAL
        if (layer_summary := recording.layer_summary_path(part.start, part.end)).exists():
            files[piece.layer_summary] = layer_summary
        digests = {}
        for name in layout.DEFINED:
            path = folder / f"{name}.parquet"
            digests[name] = layout.digest_of(path.read_bytes())
            if (key := piece.definitions(name, digests[name])) not in there.definitions:
                files[key] = path
        before = summary_of(previous) if previous else Summary()
        sums, total = {name: crc32_of(path) for name, path in tables.items()}, 0
        commit = Commit(manifest=manifest, before=before, summary=summary_of(part), definitions=digests, checksums=sums)
        for key, path in files.items():
            with path.open("rb") as file:
                total += os.fstat(file.fileno()).st_size
                self._storage.put(key, file)
        there.definitions = {piece.definitions(name, digest) for name, digest in digests.items()}
        return total + self._commit(there, piece, commit)

    def _commit(self, there: _Held, piece: Piece, commit: Commit) -> int:
        content = commit.encode()
        self._storage.put(piece.commit, io.BytesIO(content))
        there.pieces[piece.start, piece.end] = piece
        return len(content)


def _check(recording: Recording, part: Part) -> None:
    """What the archive has may be pruned, so it must be sound. Raises if it cannot be made so."""
    capture = recording.segment_path(part.start, COMPRESSED)
    while not capture.exists() and compress_next(recording):
        pass
    if not capture.exists():
        raise InputError(f"{capture} is missing")
    if (held := size_inside(capture)) != part.end - part.start:
        raise InputError(f"{capture} is damaged: it holds {held:,} of {part.end - part.start:,} bytes")
    if not part.start and (recording.path / ORIGINAL).exists():
        size_inside(recording.path / ORIGINAL)
    verify([part])
    sound_folder(part)


def _date(unix_seconds: float) -> str:
    return datetime.fromtimestamp(unix_seconds, UTC).date().isoformat()
