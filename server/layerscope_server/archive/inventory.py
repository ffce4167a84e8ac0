"""What an archive holds, from its commits alone."""

import bisect
import itertools
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from layerscope_server.archive.layout import COMMITS, FORMAT, ROOT, Commit, Piece
from layerscope_server.archive.storage import Storage, in_parallel
from layerscope_server.errors import InputError, UnreadableError
from layerscope_server.store.manifest import Manifest
from layerscope_server.timeline.summary import Summary


@dataclass(frozen=True, slots=True)
class Entry:
    """A recording, or some days of it."""

    pieces: list[Piece]
    """In order, and never overlapping."""
    head: Commit
    """The last piece's, which has the latest manifest and definitions."""

    @property
    def name(self) -> str:
        return self.pieces[0].recording

    @property
    def id(self) -> str:
        return self.pieces[0].id

    @property
    def manifest(self) -> Manifest:
        return self.head.manifest

    @property
    def summary(self) -> Summary:
        return self.head.summary

    @property
    def is_unbroken(self) -> bool:
        return sum(piece.end - piece.start for piece in self.pieces) == self.pieces[-1].end - self.pieces[0].start


class Inventory:
    """Lists an archive's days, pieces and recordings."""

    def __init__(self, storage: Storage) -> None:
        self.storage = storage

    def check(self) -> None:
        """For readers. One that passed over a later format would show part of a fleet as the whole."""
        location = self.storage.location
        formats = {name for name in self.storage.folders("") if re.fullmatch(r"v\d+", name)}
        if later := sorted(name for name in formats - {ROOT} if "commits" in self.storage.folders(f"{name}/")):
            raise InputError(f"{location} has archive format {later[0][1:]}, not only {FORMAT}: upgrade layerscope")
        if not formats:
            raise InputError(f"there is no archive at {location}; `layerscope archive --to` makes one")

    def dates(self) -> list[str]:
        return sorted(name.removeprefix("date=") for name in self.storage.folders(COMMITS) if name.startswith("date="))

    def pieces(self, dates: Iterable[str], start_of_name: str = "") -> list[Piece]:
        prefixes = (f"{COMMITS}date={date}/recording={start_of_name}" for date in dates)
        keys = (
            key for listed in in_parallel(self.storage.keys, prefixes, remote=self.storage.remote) for key in listed
        )
        return [piece for piece in map(Piece.parse, keys) if piece]

    def commit(self, piece: Piece) -> Commit:
        return Commit.decode(self.storage.get(piece.commit), f"{self.storage.location}/{piece.commit}")

    def entries(
        self, pieces: Iterable[Piece], wanted: Callable[[str], bool] = lambda _: True
    ) -> tuple[list[Entry], list[UnreadableError]]:
        """One request for each recording whose name is `wanted`. Also gives what is wrong with any that is damaged."""
        by_name: dict[str, list[Piece]] = {}
        for piece in pieces:
            by_name.setdefault(piece.recording, []).append(piece)
        chains = [chain(own) for name, own in sorted(by_name.items()) if wanted(name)]
        found = list(in_parallel(self._entry, chains, remote=self.storage.remote))
        damaged = [each for each in found if isinstance(each, UnreadableError)]
        return [each for each in found if isinstance(each, Entry)], damaged

    def _entry(self, pieces: list[Piece]) -> Entry | UnreadableError:
        try:
            return Entry(pieces, self.commit(pieces[-1]))
        except UnreadableError as error:
            return error

    def spans_in(self, entry: Entry) -> int:
        """Two requests for each unbroken run of pieces, or none if the recording is whole."""
        runs: list[list[Piece]] = []
        for piece in entry.pieces:
            if runs and runs[-1][-1].end == piece.start:
                runs[-1].append(piece)
            else:
                runs.append([piece])
        ends = (entry.head if run is runs[-1] else self.commit(run[-1]) for run in runs)
        starts = (self.commit(run[0]) for run in runs if run[0].start)
        return sum(commit.summary.spans for commit in ends) - sum(commit.before.spans for commit in starts)


def chain(pieces: Iterable[Piece]) -> list[Piece]:
    """Of one recording's pieces, those that cover most of the stream with no byte twice.

    Two collectors may have cut the same stream in different places. Of equal pieces, the latest revision counts.
    """
    pieces = sorted(pieces)
    if all(earlier.end <= later.start for earlier, later in itertools.pairwise(pieces)):
        return pieces
    latest = {(piece.start, piece.end): piece for piece in pieces}
    ordered = sorted(latest.values(), key=lambda piece: (piece.end, piece.revision, piece.start))
    ends = [piece.end for piece in ordered]
    before = [bisect.bisect_right(ends, piece.start) for piece in ordered]
    covered = [0]  # by the best choice among the first so many
    for piece, earlier in zip(ordered, before, strict=True):
        covered.append(max(covered[-1], covered[earlier] + piece.end - piece.start))
    chosen, count = [], len(ordered)
    while count:
        piece = ordered[count - 1]
        if covered[count] == covered[before[count - 1]] + piece.end - piece.start:
            chosen.append(piece)
            count = before[count - 1]
        else:
            count -= 1
    return chosen[::-1]
