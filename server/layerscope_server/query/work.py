"""What work each inference was given: a recording's frames and their attributes, as arrays.

A frame is an inference, a named span or a load. There are far fewer than there are executions of layers.
"""

import contextlib
import functools
import itertools
import math
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from layerscope_protocol.attributes import REQUEST_NAMES, Key, Usage
from layerscope_protocol.labels import OWN_WORK
from layerscope_server.query.attribute_views import define_attributes
from layerscope_server.query.conditions import ABSENT, Value
from layerscope_server.query.database import Database, open_database
from layerscope_server.query.definitions import read_span_names
from layerscope_server.query.durations import Array
from layerscope_server.query.engine import Extent
from layerscope_server.query.views import INFERENCE, NAMED
from layerscope_server.store.snapshot import Snapshot

_AT_ONCE = 200  # recordings
_FRAMES = f"""
    SELECT f.r, f.id, kind, network, layer, failed, start_ns, duration_ns, hash(thread, task) >> 1 AS track,
           coalesce(outer_id, -1) AS outer_id, m.id IS NOT NULL AS marked
    FROM frames f LEFT JOIN outers o USING (r, id)
    LEFT JOIN (SELECT r, id FROM own_attributes WHERE key = '{Key.REQUEST}') m ON m.r = f.r AND m.id = f.id
    ORDER BY f.r, f.id
"""
_KEYS = "SELECT r, key, count(*) FILTER (kind IN ('i', 'f')) = count(*) FROM own_attributes GROUP BY ALL ORDER BY key"
# Here `r` counts through each recording's keys.
_VALUES = """
    SELECT r * len($keys) + list_position($keys, key) - 1 AS r, id, kind || value AS value
    FROM attributes WHERE list_contains($keys, key) ORDER BY 1
"""
_USED = f"SELECT r, id, {', '.join(f'coalesce({key}, 0) AS {key}' for key in Usage)} FROM usage ORDER BY r"
_FIRST_TENSOR = re.compile(r"[0-9]{1,18}(x[0-9]{1,18}){0,15}")


class Column(NamedTuple):
    """One key's value for each frame, as a position in `values`. The first of those is `ABSENT`."""

    codes: Array
    values: list[Value]

    def map(self, function: Callable[[Value], object]) -> Array:
        """It is called once for each value that differs."""
        return np.array(list(map(function, self.values)))[self.codes]

    def numbers(self) -> Array:
        return self.map(lambda value: value.number)

    def equals(self, text: str) -> Array:
        return self.map(lambda value: value.text == text)


@dataclass
class Work:
    """Each array has an entry for each frame, in order of id. A *place* is a position there, or -1 for none."""

    ids: Array
    kinds: Array
    networks: Array
    failed: Array
    starts: Array
    durations: Array
    tracks: Array
    """The same for the frames of one thread and task."""
    outers: Array
    """The place of the frame that each is directly inside."""
    names: Column
    """Of named spans."""
    declared_requests: Array
    """Whether each is a named span with the name or the attribute of a request."""
    keys: dict[str, bool]
    """Every key that any span has, with whether all its values are numbers."""
    columns: dict[str, Column] = field(default_factory=dict)
    """The keys that have been asked for."""
    usage: dict[str, Array] | None = None

    @functools.cached_property
    def is_inference(self) -> Array:
        return self.kinds == INFERENCE

    @property
    def is_own_work(self) -> Array:
        """Whether each is a span in which the client itself held the program up."""
        return self.names.map(lambda name: name.text.startswith(OWN_WORK))

    def places(self, ids: Array) -> Array:
        if not len(self.ids):
            return np.full(len(ids), -1)
        places = np.searchsorted(self.ids, ids).clip(max=len(self.ids) - 1)
        return np.where(self.ids[places] == ids, places, -1)

    def column(self, key: str) -> Column:
        """One that `read_work` was asked for."""
        return self.columns[key] if key in self.keys else Column(np.zeros(len(self.ids), np.int64), [ABSENT])

    def sizes(self) -> Array:
        """Its tokens over the whole batch, or else its first input's elements, or else its batch. Needs `SIZES`."""
        tokens, batch = (self.column(key).numbers() for key in (Key.TOKENS, Key.BATCH))
        elements = self.column(Key.SHAPE).map(_elements)
        unknown = np.where(np.isnan(elements), batch, elements)
        with np.errstate(over="ignore"):  # A runtime may send any number.
            return np.where(np.isnan(tokens), unknown, tokens * np.nan_to_num(batch, nan=1))


SIZES = (Key.TOKENS, Key.BATCH, Key.SHAPE)


def _elements(shape: Value) -> float:
    found = _FIRST_TENSOR.match(shape.text)
    return float(math.prod(map(int, found[0].split("x")))) if found else math.nan


def read_work(snapshots: Sequence[Snapshot], keys: Iterable[str] = (), *, usage: bool = False) -> list[Work]:
    """Each is kept with its snapshot, so only what has not been asked for before is read."""
    wanted = list(dict.fromkeys(map(str, keys)))

    def lacks(snapshot: Snapshot) -> bool:
        work: Work | None = snapshot.memo.get("work")
        if work is None or (usage and work.usage is None):
            return True
        return any(key in work.keys and key not in work.columns for key in wanted)

    unread = list({id(each.memo): each for each in snapshots if lacks(each)}.values())
    for start in range(0, len(unread), _AT_ONCE):
        _read(unread[start : start + _AT_ONCE], wanted, usage)
    return [each.memo["work"] for each in snapshots]


@contextlib.contextmanager
def open_attributes(snapshots: Sequence[Snapshot]) -> Iterator[Database]:
    with open_database() as database:
        database.read("stored_spans", "spans", [Extent.whole(each) for each in snapshots])
        define_attributes(database, snapshots)
        yield database


def attributes_of(snapshot: Snapshot, ids: Sequence[int]) -> list[dict[str, str]]:
    """All the attributes of a few frames."""
    found: dict[int, dict[str, str]] = {id_: {} for id_ in ids}
    if ids and snapshot.has_attributes:
        with open_attributes([snapshot]) as database:
            database.give("wanted", ["id"], [[id_] for id_ in found])
            database.define("heirs", "SELECT 0::BIGINT AS r, id FROM wanted")
            for id_, key, value in database.tuples("SELECT id, key, value FROM attributes ORDER BY key"):
                found[id_][key] = value
    return [found[id_] for id_ in ids]


def _read(snapshots: Sequence[Snapshot], keys: Sequence[str], usage: bool) -> None:
    with open_attributes(snapshots) as database:
        for view in "frames", "outers":  # each takes a pass over the spans
            database.keep(f"kept_{view}", f"FROM {view}")
            database.define(view, f"FROM kept_{view}")
        if not all("work" in each.memo for each in snapshots):
            for snapshot, work in zip(snapshots, _read_frames(database, snapshots), strict=True):
                snapshot.memo.setdefault("work", work)
        works: list[Work] = [each.memo["work"] for each in snapshots]
        if keys := [key for key in keys if any(key in work.keys and key not in work.columns for work in works)]:
            values = _by_recording(database, len(works) * len(keys), _VALUES, keys=keys)
            for (work, key), found in zip(itertools.product(works, keys), values, strict=True):
                work.columns[key] = _column(work, found["id"], found["value"])
        for work, found in zip(works, _by_recording(database, len(works), _USED), strict=True) if usage else ():
            places = work.places(found["id"]) + 1
            work.usage = {key: np.bincount(places, found[key], len(work.ids) + 1)[1:] for key in Usage}


def _by_recording(database: Database, count: int, query: str, **values: object) -> Iterator[dict[str, Array]]:
    found = database.columns(query, **values)
    edges = np.searchsorted(found["r"], np.arange(count + 1))
    return ({name: column[edges[r] : edges[r + 1]] for name, column in found.items()} for r in range(count))


def _read_frames(database: Database, snapshots: Sequence[Snapshot]) -> Iterator[Work]:
    keys: list[dict[str, bool]] = [{} for _ in snapshots]
    for r, key, is_numeric in database.tuples(_KEYS):
        keys[r][key] = is_numeric
    frames = _by_recording(database, len(snapshots), _FRAMES)
    for found, own_keys, span_names in zip(frames, keys, read_span_names(database, snapshots), strict=True):
        is_named = found["kind"] == NAMED
        layers, codes = np.unique(found["layer"], return_inverse=True)
        texts = (Value("s", span_names.get(layer, "")) for layer in layers.tolist())
        names = Column(np.where(is_named, codes + 1, 0), [ABSENT, *texts])
        work = Work(
            ids=found["id"],
            kinds=found["kind"],
            networks=found["network"],
            failed=found["failed"].astype(bool),
            starts=found["start_ns"],
            durations=found["duration_ns"],
            tracks=found["track"].astype(np.int64),
            outers=found["outer_id"],
            names=names,
            declared_requests=is_named & (found["marked"] | names.map(lambda name: name.text in REQUEST_NAMES)),
            keys=own_keys,
        )
        work.outers = work.places(work.outers)
        yield work


def _column(work: Work, ids: Array, texts: Array) -> Column:
    """Each text is a kind's letter, and then the value."""
    known = {"".join(ABSENT): 0}
    codes = np.zeros(len(work.ids), np.int64)
    codes[work.places(ids)] = [known.setdefault(text, len(known)) for text in texts]
    return Column(codes, [Value(text[0], text[1:]) for text in known])
