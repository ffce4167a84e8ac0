"""Reads an archived recording: as a snapshot, which fetches only the files that a question needs, or as a capture."""

import dataclasses
import io
from dataclasses import dataclass, field

from layerscope_server.archive.index import ArchivedIndex, Downloads
from layerscope_server.archive.inventory import Entry, Inventory
from layerscope_server.archive.location import parse_location
from layerscope_server.archive.opening import open_storage
from layerscope_server.errors import InputError
from layerscope_server.store.captures import Capture
from layerscope_server.store.compression import zstd
from layerscope_server.store.folder import LATEST
from layerscope_server.store.snapshot import Snapshot
from layerscope_server.timeline.summary import Summary


@dataclass(frozen=True, slots=True)
class Archived:
    """A recording in an archive, or some days of it."""

    url: str
    dates: tuple[str, str] | None
    """Its first and last day, if it was selected by date."""
    inventory: Inventory = field(compare=False)
    entry: Entry = field(compare=False)

    @classmethod
    def of(cls, inventory: Inventory, entry: Entry, *, by_date: bool = False) -> "Archived":
        dates = (entry.pieces[0].date, entry.pieces[-1].date) if by_date else None
        return cls(f"{inventory.storage.location}/{entry.name}", dates, inventory, entry)


def find_archived(url: str) -> Archived:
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
    entries, damaged = inventory.entries(found)
    if damaged:
        raise damaged[0]
    return Archived.of(inventory, entries[0])


def _latest(inventory: Inventory, dates: list[str]) -> str:
    """Of those that ran on the last day, the one that started last."""
    for date in reversed(dates):
        entries, damaged = inventory.entries(inventory.pieces([date]))
        if damaged:
            raise InputError(f"cannot tell which recording is the latest: {damaged[0]}")
        if entries:
            return max(entries, key=lambda entry: entry.head.manifest.started_unix_ns).name
    raise InputError(f"there are no recordings in {inventory.storage.location}")


def archived_snapshot(source: Archived, downloads: Downloads) -> Snapshot:
    inventory, entry = source.inventory, source.entry
    before = inventory.commit(entry.pieces[0]).before if entry.pieces[0].start else Summary()
    snapshot = Snapshot(
        entry.id,
        ArchivedIndex(inventory.storage, entry.pieces, entry.head, downloads),
        entry.head.summary,
        entry.head.manifest,
        stored=True,
        pruned=before,
        url=source.url,
        cut_by_date=source.dates is not None,
    )
    if entry.is_unbroken:
        return snapshot
    return dataclasses.replace(snapshot, missing_spans=snapshot.spans - inventory.spans_in(entry))


class ArchivedCapture(Capture):
    """The pieces' segments, as one stream."""

    def __init__(self, source: Archived) -> None:
        self._storage, self._id = source.inventory.storage, source.entry.id
        self._pieces, self._position = iter(source.entry.pieces), 0
        self._segment = io.BytesIO()
        if start := source.entry.pieces[0].start:
            raise InputError(f"the first {start} bytes of {self._id} were pruned, and a capture cannot do without them")

    def readinto(self, buffer: memoryview) -> int:
        while not (count := self._segment.readinto(buffer)):
            if not (piece := next(self._pieces, None)):
                return 0
            if piece.start != self._position:
                raise InputError(f"recording {self._id} lacks the segment at byte {self._position}")
            try:
                self._segment = io.BytesIO(zstd.decompress(self._storage.get(piece.capture)))
            except zstd.ZstdError as error:
                raise InputError(f"{self._storage.location}/{piece.capture} is damaged: {error}") from None
        self._position += count
        return count
