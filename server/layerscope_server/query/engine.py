"""What the shared views need of the database that runs them: DuckDB, or ClickHouse.

Their SQL is what both accept. `wide(x)` is an integer whose sum cannot overflow, and a few functions go by
ClickHouse's names, which `database.py` gives to DuckDB.
"""

import bisect
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

from layerscope_server.store.snapshot import Snapshot


class Extent(NamedTuple):
    """Parts of one recording that are read together. In SQL, the column `r` is its position among those being read."""

    snapshot: Snapshot
    parts: range

    @classmethod
    def whole(cls, snapshot: Snapshot) -> "Extent":
        return cls(snapshot, range(len(snapshot.index.parts)))

    @property
    def start(self) -> int:
        return self.snapshot.index.parts[self.parts[0]].start

    @property
    def end(self) -> int:
        return self.snapshot.index.parts[self.parts[-1]].end

    def between(self, start: int, end: int) -> "Extent":
        """The parts of its recording between two offsets."""
        parts = self.snapshot.index.parts
        first, last = (bisect.bisect_left(parts, offset, key=lambda part: part.start) for offset in (start, end))
        return Extent(self.snapshot, range(first, last))


class Engine(Protocol):
    """A name that is defined again takes its new meaning, also in the views that use it."""

    def read(self, name: str, table: str, extents: Sequence[Extent]) -> None:
        """Define a view of the stored `spans` or `samples`, with the column `r`."""

    def define(self, name: str, query: str) -> None:
        """A view, which is worked out whenever it is read."""

    def keep(self, name: str, query: str) -> None:
        """Work out a result now, and keep it as a table. It should be small, and hold only integers."""

    def reuse(self, name: str, query: str) -> None:
        """A view that several queries will read, and that may be large. The engine keeps it if it can."""

    def give(self, name: str, columns: Sequence[str], rows: Sequence[Sequence[int]]) -> None:
        """A table of integers. This is how values reach a view, which can take no parameters."""

    def tuples(self, query: str) -> list[tuple[Any, ...]]: ...
