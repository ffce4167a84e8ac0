"""An archived recording's derived files, fetched when they are wanted, and checked as far as that is cheap."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from layerscope_server.archive.inventory import Inventory
from layerscope_server.archive.layout import Commit, Piece, digest_of
from layerscope_server.archive.storage import MissingError, Storage, lacks
from layerscope_server.errors import UnreadableError
from layerscope_server.store.checksums import crc32_of


@dataclass(frozen=True, slots=True)
class Downloads:
    """What has been fetched for one question. Recordings share the definitions that have the same digest."""

    folder: Path
    definitions: dict[str, Path] = field(default_factory=dict)


@dataclass(frozen=True, slots=True)
class ArchivedIndex:
    """The derived files of some pieces. Without `head` and `downloads`, it serves only their summaries."""

    storage: Storage
    parts: Sequence[Piece]
    head: Commit | None = None
    downloads: Downloads = field(default_factory=lambda: Downloads(Path()))
    _tables: dict[tuple[str, Piece], Path] = field(default_factory=dict)
    _without_attributes: set[Piece] = field(default_factory=set)
    _damage: list[UnreadableError] = field(default_factory=list)

    @property
    def remote(self) -> bool:
        return self.storage.remote

    def table(self, name: str, part: int) -> Path:
        with self._noting_damage():
            return self._table(name, self.parts[part])

    def attributes(self, part: int) -> Path | None:
        with self._noting_damage(), contextlib.suppress(MissingError):
            return self._table("attributes", self.parts[part])
        self._without_attributes.add(self.parts[part])
        return None

    def _table(self, name: str, piece: Piece) -> Path:
        """Only the last piece's checksums are at hand. The others would each take a request."""
        if not (path := self._tables.get((name, piece))):
            path = self.storage.local_file(piece.table(name), self.downloads.folder)
            expected = self.head.checksums.get(name) if self.head and piece == self.parts[-1] else None
            if expected is not None and expected != crc32_of(path):
                raise self._damaged(piece.table(name))
            self._tables[name, piece] = path
        return path

    def definitions(self, name: str) -> Path:
        assert self.head
        digest, known = self.head.definitions[name], self.downloads.definitions
        if digest not in known:
            with self._noting_damage():
                path = self.storage.local_file(key := self.parts[-1].definitions(name, digest), self.downloads.folder)
                if digest_of(path.read_bytes()) != digest:
                    raise self._damaged(key)
            known[digest] = path
        return known[digest]

    def layer_summaries(self, part: int) -> Iterator[bytes]:
        piece = self.parts[part]
        opens_a_day = part == 0 or self.parts[part - 1].date != piece.date
        has_company = part + 1 < len(self.parts) and self.parts[part + 1].date == piece.date
        for key in [piece.day_summary, piece.layer_summary] if opens_a_day and has_company else [piece.layer_summary]:
            try:
                yield self.storage.get(key)
            except MissingError:
                continue

    def mend(self) -> bool:
        """A reader changes nothing in an archive, so this only searches, among the tables that were fetched."""
        from layerscope_server.store.comparing import decodes

        if self._damage:
            raise self._damage[0]
        for (name, piece), path in self._tables.items():
            expected = self._checksums(piece).get(name)
            if not (decodes(path) if expected is None else expected == crc32_of(path)):
                raise self._damaged(piece.table(name))
        for piece in self._without_attributes:
            if "attributes" in self._checksums(piece):
                raise lacks(self.storage.location, piece.table("attributes"))
        return False

    def _checksums(self, piece: Piece) -> dict[str, int]:
        return (self.head if self.head and piece == self.parts[-1] else Inventory(self.storage).commit(piece)).checksums

    def _damaged(self, key: str) -> UnreadableError:
        return UnreadableError(f"cannot read {self.storage.location}/{key}: it is damaged")

    @contextlib.contextmanager
    def _noting_damage(self) -> Iterator[None]:
        try:
            yield
        except UnreadableError as error:
            self._damage.append(error)
            raise
