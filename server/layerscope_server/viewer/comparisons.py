"""Finds the two sides that a viewer names, and compares them. No name is ever taken for a path."""

import contextlib
import dataclasses
import functools
import re
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, TypeVar

from layerscope_server.diff.compute import MOST_RUNS, compare, pieces_to_compare, read_runs, sample_of
from layerscope_server.diff.model import Diff
from layerscope_server.diff.sample import Run
from layerscope_server.errors import InputError
from layerscope_server.query.choosing import check_keys
from layerscope_server.query.conditions import Condition
from layerscope_server.query.grouping import Grouping
from layerscope_server.query.selection import Selection
from layerscope_server.sources.terms import Terms
from layerscope_server.store.recording import Recording
from layerscope_server.store.snapshot import Snapshot, open_snapshot
from layerscope_server.viewer.messages import FILE, MERGED
from layerscope_server.viewer.open_recordings import NotFoundError, OpenRecordings, version_of

_KEPT = 4
_T = TypeVar("_T")
_Key = tuple[object, ...]


class Asked(NamedTuple):
    """The flags of `layerscope diff`."""

    warmup: int | None = None
    where: tuple[Condition, ...] = ()
    split: str | None = None
    by: str = "layer"
    relative: bool = False
    fail_above: float | None = None


class Side(NamedTuple):
    sources: dict[str, Recording | Snapshot]
    """By the name that each has in the API."""
    by_terms: bool
    matched: int
    """How many the terms select, of which only some may have been drawn."""

    def version(self) -> str:
        return repr([(name, isinstance(x, Recording) and version_of(x)) for name, x in self.sources.items()])

    def opened(self, stack: contextlib.ExitStack) -> Iterator[Snapshot]:
        for each in self.sources.values():
            yield stack.enter_context(open_snapshot(each)) if isinstance(each, Recording) else each


class Comparison(NamedTuple):
    base: Side
    new: Side
    diff: Diff


class Comparisons:
    """It keeps the last few, as a page asks for one in parts. It keeps their runs too, for Swap and a live side."""

    def __init__(self, recordings: OpenRecordings) -> None:
        self._open = recordings
        self._known: dict[_Key, Diff] = {}
        self._runs: dict[_Key, list[Run]] = {}
        self._working = threading.Lock()

    def of(self, base: str, new: str, asked: Asked, *, going_on: bool = False) -> Comparison:
        """With `going_on`, a live side is as it was for the first page of rows."""
        sides = self._side(base), self._side(new)
        names = asked, *(tuple(side.sources) for side in sides)
        key = names, *(side.version() for side in sides)
        with self._working:
            earlier = next((each for each in reversed(self._known) if going_on and each[0] == names), key)
            return Comparison(*sides, _kept(self._known, earlier, lambda: self._compare(sides, asked)))

    def _side(self, text: str) -> Side:
        if re.match(r"[\w.-]+=", text):
            if not (found := self._matching(Terms.parse(text))):
                raise NotFoundError(f"no recording matches {text}")
            return Side(dict(sample_of(found)), by_terms=True, matched=len(found))
        if len(names := text.split(",")) > MOST_RUNS:
            raise InputError(f"a side may have {MOST_RUNS} recordings")
        found = [pair for name in names for pair in self._named(name.strip())]
        if len(dict(found)) < len(found):  # One run counted twice would look like two that agree perfectly.
            raise InputError(f"{text} names a recording more than once")
        return Side(dict(found), by_terms=False, matched=len(found))

    def _served(self) -> dict[str, Snapshot]:
        return {name: each.sources[0] for name, each in self._open.selections.items() if name != MERGED}

    def _matching(self, terms: Terms) -> list[tuple[str, Recording | Snapshot]]:
        if not self._open.store:
            return [(name, snapshot) for name, snapshot in self._served().items() if terms.describe(snapshot)]
        listed, _ = self._open.store.listing()
        return [(each.id, each) for each, manifest in reversed(listed) if terms.match(each, manifest)]

    def _named(self, name: str) -> list[tuple[str, Recording | Snapshot]]:
        if not name:
            raise InputError("a side has an empty id")
        served = self._served()
        if name == MERGED and name in self._open.selections:
            return list(served.items())
        if FILE in served and name == served[FILE].id:
            name = FILE
        if name in served:
            return [(name, served[name])]
        recording = self._open.recording(name)
        return [(recording.id, recording)]

    def _compare(self, sides: Sequence[Side], asked: Asked) -> Diff:
        flags, grouping = (
            next(iter(self._open.selections.values()), Selection(())),
            Grouping(asked.by, split=asked.split),
        )
        with contextlib.ExitStack() as stack:
            versions = [side.version() for side in sides]  # Taken first, so that none is newer than its snapshots.
            base, new = (list(side.opened(stack)) for side in sides)
            check_keys([*base, *new], (each.key for each in asked.where))
            both = dataclasses.replace(flags.of(*base, *new), warmup=asked.warmup, where=flags.where + asked.where)
            pieces, runs = pieces_to_compare(both, grouping), []
            for version, snapshots in zip(versions, (base, new), strict=True):
                key = version, asked.warmup, asked.where, asked.by, *pieces
                runs.append(_kept(self._runs, key, functools.partial(read_runs, both.of(*snapshots), grouping, pieces)))
        diff = compare(*runs, fail_above=asked.fail_above, relative=asked.relative, network=flags.network, by=asked.by)
        diff.notes += [
            f"Of the {side.matched:,} recordings of the {role}, {len(side.sources):,} were drawn at random."
            for role, side in zip(("base", "new side"), sides, strict=True)
            if side.matched > len(side.sources)
        ]
        return diff


def _kept(known: dict[_Key, _T], key: _Key, work: Callable[[], _T]) -> _T:
    """The least recently used makes room."""
    known[key] = found = known.pop(key) if key in known else work()
    if len(known) > _KEPT:
        del known[next(iter(known))]
    return found
