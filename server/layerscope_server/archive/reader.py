"""Opens an archived recording as if it were in a store."""

import atexit
import dataclasses
import shutil
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

from layerscope_server.archive import layout
from layerscope_server.archive.inventory import Entry, Inventory
from layerscope_server.archive.location import parse_location
from layerscope_server.archive.storage import in_parallel, open_storage
from layerscope_server.errors import InputError
from layerscope_server.store.files import write_json
from layerscope_server.store.folder import LATEST
from layerscope_server.store.manifest import Manifest
from layerscope_server.store.recording import COMPRESSED, Part, Recording
from layerscope_server.text import plural
from layerscope_server.timeline.summary import Summary

_opened: dict[object, Recording] = {}
"""So that a command which is given one recording twice can tell."""


@dataclass(frozen=True, slots=True)
class ArchivedRecording(Recording):
    """A temporary folder that fills as it is read: a report fetches no capture, and `dump` no table."""

    _inventory: Inventory = field(compare=False)
    _entry: Entry = field(compare=False)

    def manifest(self) -> Manifest:
        return Manifest.read(self.manifest_path)

    def segments(self, *suffixes: str) -> list[int]:
        return [piece.start for piece in self._entry.pieces if COMPRESSED in (suffixes or [COMPRESSED])]

    def segment_path(self, offset: int, suffix: str) -> Path:
        path = Recording.segment_path(self, offset, suffix)
        for piece in self._entry.pieces if suffix == COMPRESSED and not path.exists() else ():
            if piece.start == offset:
                self._inventory.storage.fetch(piece.capture, path)
        return path

    def parts(self) -> list[Part]:
        pieces, wanted = self._entry.pieces, dict[Path, str]()
        parts = [Part(self.part_path(piece.start, piece.end), piece.start, piece.end) for piece in pieces]
        for piece, part in zip(pieces, parts, strict=True):
            part.path.mkdir(parents=True, exist_ok=True)
            wanted |= {part.path / f"{name}.parquet": piece.table(name) for name in layout.GROWING}
        for name, digest in self._entry.head.definitions.items():
            wanted[parts[-1].path / f"{name}.parquet"] = pieces[-1].definitions(name, digest)
        absent = [path for path in wanted if not path.exists()]
        list(in_parallel(lambda path: self._inventory.storage.fetch(wanted[path], path), absent))
        return parts


def find_archived(url: str) -> Recording:
    """`url` is an archive's, then a slash, then an id, the start of one, or `latest`."""
    archive, _, name = url.rpartition("/")
    if name != LATEST and (not name or name.strip("0123456789abcdef-") or archive.endswith("/")):
        raise InputError("an archived recording is the archive's URL, a slash and an id, as in s3://BUCKET/PREFIX/ID")
    location = parse_location(archive)
    inventory = Inventory(open_storage(location))
    inventory.check()
    dates = inventory.dates()
    found = inventory.pieces(dates, _latest(inventory, dates) if name == LATEST else name)
    names = sorted({piece.recording for piece in found})
    if not names:
        raise InputError(f"no recording in {location} has an id that starts with {name!r}")
    if len(names) > 1:
        raise InputError(f"{name!r} starts {len(names)} ids ({', '.join(names[:4])}); give more of the one you mean")
    [entry] = inventory.entries(found)
    if (key := (location, *entry.pieces)) not in _opened:
        scratch = Path(tempfile.mkdtemp(prefix="layerscope-"))
        atexit.register(shutil.rmtree, scratch, ignore_errors=True)
        _opened[key] = open_archived(inventory, entry, scratch)
    return _opened[key]


def _latest(inventory: Inventory, dates: list[str]) -> str:
    """Of those that ran on the last day, the one that started last."""
    for date in reversed(dates):
        if entries := inventory.entries(inventory.pieces([date])):
            return max(entries, key=lambda entry: entry.head.manifest.started_unix_ns).name
    raise InputError(f"there are no recordings in {inventory.storage.location}")


def open_archived(inventory: Inventory, entry: Entry, scratch: Path) -> Recording:
    recording = ArchivedRecording(scratch / entry.id, inventory, entry)
    first, last = entry.pieces[0], entry.pieces[-1]
    held, summary, notes = inventory.spans_in(entry), entry.head.summary, list(entry.head.manifest.notes)
    recording.capture.mkdir(parents=True)
    if first.start:
        before = inventory.commit(first).before
        _write_summary(recording.base_path(first.start), before)
        held += before.spans
    if held != summary.spans:
        notes.append(f"The archive lacks pieces from the middle, with {plural(summary.spans - held, 'span')}.")
    if entry.head.manifest.ending is None:
        notes.append("The recording was still running when its last piece was archived.")
    _write_summary(recording.part_path(last.start, last.end), dataclasses.replace(summary, spans=held))
    dataclasses.replace(entry.head.manifest, notes=notes).write(recording.manifest_path, durably=False)
    return recording


def _write_summary(folder: Path, summary: Summary) -> None:
    folder.mkdir(parents=True)
    write_json(folder / "summary.json", dataclasses.asdict(summary), durably=False)
