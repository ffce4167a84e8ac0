"""The selected spans of a snapshot in order of time, a batch at a time, and its counters."""

import contextlib
import itertools
from collections.abc import Iterator
from concurrent.futures import Executor, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, NamedTuple

import duckdb
import pyarrow as pa
import pyarrow.compute as pc

from layerscope_server.errors import InputError
from layerscope_server.exports import WHOLE, Outcome, Selection
from layerscope_server.query.database import interruptible
from layerscope_server.query.public_views import SPANS, batches, open_catalog
from layerscope_server.store.captures import Progress, no_progress
from layerscope_server.store.snapshot import Snapshot
from layerscope_server.text import duration, plural
from layerscope_server.timeline.codes import SpanKind

BATCH = 1 << 15
# The spans are sorted a window of time at once, so that neither memory nor temporary files grow with their number.
WINDOW = 1 << 18
_LATEST = (1 << 63) - 1

_WINDOWS = """
    SELECT DISTINCT start_ns FROM (
        SELECT start_ns FROM selected WHERE hash(id) % $step = 0
        QUALIFY row_number() OVER (ORDER BY start_ns) % $marks = 0
    ) ORDER BY start_ns
"""
# A span of no length is in a range that starts with it.
_IN_RANGE = "start_ns < {end:d} AND start_ns + duration_ns - sign(duration_ns) >= {start:d}"
_ORIGIN = "SELECT least(min(start_ns), (SELECT min(time_ns) FROM stored.samples WHERE kind = 0)) FROM stored.spans"
_CHOSEN = f"""
    CREATE TABLE chosen AS SELECT id, start_ns, duration_ns FROM stored.spans JOIN stored.numbers USING (id, network)
    WHERE kind = {SpanKind.INFERENCE} AND {{in_network}} AND {{in_range}} AND number BETWEEN ? AND ?
"""
_SELECTED = """
    CREATE VIEW selected AS FROM stored.spans
    WHERE inference IN (SELECT id FROM chosen)
       OR ({in_range} AND {outside} AND (network = -1 OR {in_network}))
"""
_NUMBERS = """
    SELECT s.id, parent AS parent_id, inference AS inference_id, coalesce(number, -1) AS inference,
           s.start_ns, s.duration_ns, s.thread, s.task, kind, layer, s.failed, device_time,
           coalesce(i.network, s.network) AS network,
           hash(kind, layer, s.failed, device_time, coalesce(i.network, s.network)) AS subject
    FROM {spans} s LEFT JOIN stored.numbers i ON i.id = s.inference
"""
_TRACKS = """
    SELECT id, sampled, any_value(name) AS name, any_value(unit), any_value(device), any_value(core)
    FROM counters WHERE {sampled} GROUP BY id, sampled ORDER BY id, sampled DESC
"""
_SAMPLES = """
    SELECT id, sampled, time_ns, value FROM counters WHERE {sampled} AND isfinite(value)
"""


class Subject(NamedTuple):
    """What a span is a run of. The fields are columns of the view `spans`."""

    kind: str
    name: str
    network: str | None
    network_id: int | None
    layer_id: int | None
    backend: str | None
    op: str | None
    shapes: str | None
    failed: bool
    device_time: bool

    @property
    def title(self) -> str:
        of_network = self.network and self.kind in ("inference", "load") and self.name == self.kind
        return f"{self.name} ({self.network})" if of_network else self.name

    def details(self) -> dict[str, str | int | bool]:
        found = {name: getattr(self, name) for name in ("network", "layer_id", "backend", "op", "shapes")}
        found |= {name: True for name in ("failed", "device_time") if getattr(self, name)}
        return {name: value for name, value in found.items() if value is not None}


_EXAMPLES = "(SELECT * REPLACE (-1 AS inference), 0 AS r, -1 AS parent, 0 AS children_ns FROM examples)"
_SUBJECTS = f"SELECT id, {', '.join(Subject._fields)} FROM ({SPANS.format(spans=_EXAMPLES)})"


class Spans(NamedTuple):
    """A batch. `subject` has, for each span, a position in `subjects`. Numbers that are missing are -1."""

    subjects: list[Subject]
    labels: dict[int, str]
    """The texts that `task` stands for."""
    subject: Any
    id: Any
    parent_id: Any
    inference_id: Any
    inference: Any
    start_ns: Any
    duration_ns: Any
    thread: Any
    task: Any


class Series(NamedTuple):
    """One counter's samples of one kind. No two have the same title."""

    title: str
    unit: str | None


@dataclass(slots=True)
class Extract:
    snapshot: Snapshot
    database: duckdb.DuckDBPyConnection
    outcome: Outcome
    first_ns: int
    last_ns: int
    """The starts of the first and the last selected span."""
    _sampled: str
    """The condition on a sample's time."""
    _progress: Progress
    _thread: Executor

    def schema(self) -> pa.Schema:
        return batches(self.database, "FROM spans LIMIT 0", 1).schema

    def origin(self) -> int:
        """The time of the first span or sample."""
        query = f"SELECT min(time_ns) FROM stored.samples WHERE {self._sampled}"
        (sampled,) = _row(self.database, query)
        return min([self.first_ns] * bool(self.outcome.spans) + [sampled] * (sampled is not None), default=0)

    def rows(self) -> Iterator[pa.RecordBatch]:
        """Rows of the view `spans`, in order of start and id. A parent thus comes before its children."""
        return self._in_order(SPANS)

    def spans(self) -> Iterator[Spans]:
        """The same, faster: only numbers are sorted, and each subject is looked up once."""
        known: dict[int, Subject] = {}
        tasks = dict(self.database.execute("SELECT id, text FROM stored.labels").fetchall())
        for batch in self._in_order(_NUMBERS):
            subject = batch["subject"].dictionary_encode()
            keys = subject.dictionary.to_pylist()
            if not all(key in known for key in keys):
                known = known if len(known) < BATCH else {}  # Arm NN's undescribed workloads are ever new
                examples = batch.take(pc.index_in(subject.dictionary, batch["subject"]))
                self.database.register("examples", pa.table(examples).set_column(0, "id", subject.dictionary))
                known |= {key: Subject(*row) for key, *row in self.database.execute(_SUBJECTS).fetchall()}
            columns = {name: batch[name].to_numpy() for name in Spans._fields[3:]}
            yield Spans([known[key] for key in keys], tasks, subject.indices.to_numpy(), **columns)

    def _in_order(self, select: str) -> Iterator[pa.RecordBatch]:
        step = max(1, WINDOW >> 8)
        marks = self.database.execute(_WINDOWS, {"step": step, "marks": WINDOW // step}).fetchall()
        edges = itertools.pairwise([self.first_ns, *(mark for (mark,) in marks), self.last_ns + 1])
        windows = (f"(FROM selected WHERE start_ns BETWEEN {since:d} AND {until - 1:d})" for since, until in edges)
        readers = (self.read(f"FROM ({select.format(spans=window)}) ORDER BY start_ns, id") for window in windows)
        done = 0
        for batch in _sorted_ahead(readers, self._thread):
            yield batch
            self._progress(done := done + len(batch), self.outcome.spans)

    def read(self, query: str) -> Iterator[pa.RecordBatch]:
        """The caller may run other queries meanwhile."""
        return _read(self.database.cursor(), query)

    def samples(self) -> Iterator[list[tuple[Series, int, float]]]:
        """Batches of the counters' samples, each with its time and value."""
        series: dict[tuple[int, str], Series] = {}
        titles: set[str] = set()
        found = self.database.execute(_TRACKS.format(sampled=self._sampled)).fetchall()
        for id_, sampled, name, unit, device, core in found:
            place = [device, f"core {core}" * (core is not None), sampled.replace("_", " ") * (sampled != "periodic")]
            title = f"{name} ({', '.join(filter(None, place))})" if any(place) else name
            while title in titles:
                title += f" #{id_}"
            titles.add(title)
            series[id_, sampled] = Series(title, unit)
        for batch in self.read(_SAMPLES.format(sampled=self._sampled)):
            rows = zip(*batch.to_pydict().values(), strict=True)
            yield [(series[id_, sampled], time, value) for id_, sampled, time, value in rows]


def _read(cursor: duckdb.DuckDBPyConnection, query: str) -> Iterator[pa.RecordBatch]:
    with cursor, interruptible(cursor):
        cursor.execute("SET enable_progress_bar = false")
        yield from (batch for batch in batches(cursor, query, BATCH) if len(batch))


def _sorted_ahead(readers: Iterator[Iterator[pa.RecordBatch]], thread: Executor) -> Iterator[pa.RecordBatch]:
    """A reader's first batch takes all its sorting, so `thread` gets that while the reader before is used."""
    current: Iterator[pa.RecordBatch] = iter(())
    for reader in readers:
        first = thread.submit(list, itertools.islice(reader, 1))
        yield from current
        current = itertools.chain(first.result(), reader)
    yield from current


@contextlib.contextmanager
def open_extract(snapshot: Snapshot, selection: Selection, progress: Progress | None = None) -> Iterator[Extract]:
    progress = progress or no_progress
    try:
        with open_catalog([snapshot], frugal=True) as database, ThreadPoolExecutor(1) as thread:
            start, end = _select(database, selection)
            count, first, last = _row(database, "SELECT count(*), min(start_ns), max(start_ns) FROM selected")
            if not count and selection != WHOLE:
                raise InputError(f"{snapshot.id} has no span in that range; {_describe_length(database)}")
            sampled = f"time_ns BETWEEN {start:d} AND {end:d}"
            yield Extract(snapshot, database, Outcome(count), first or 0, last or 0, sampled, progress, thread)
    except (duckdb.IOException, duckdb.InvalidInputException, duckdb.OutOfMemoryException) as error:
        raise InputError(f"cannot export {snapshot.id}: {str(error).splitlines()[0]}") from None


def _select(database: duckdb.DuckDBPyConnection, selection: Selection) -> tuple[int, int]:
    """Make the view `selected`. Gives the range of time that it stands for."""
    if selection == WHOLE:
        database.execute("CREATE VIEW selected AS FROM stored.spans")
        return 0, _LATEST
    origin = (selection.relative and _row(database, _ORIGIN)[0]) or 0
    start = 0 if selection.start_ns is None else min(max(0, origin + selection.start_ns), _LATEST)
    end = _LATEST if selection.end_ns is None else min(max(0, origin + selection.end_ns), _LATEST)
    in_network = "true" if selection.network is None else f"network IN ({_networks(database, selection.network)})"
    database.execute(
        _CHOSEN.format(in_network=in_network, in_range=_IN_RANGE.format(start=start, end=end)),
        [min(selection.first or 1, _LATEST), _LATEST if selection.last is None else min(selection.last, _LATEST)],
    )
    outside = "inference NOT IN (SELECT id FROM stored.numbers)"
    if selection.first is not None or selection.last is not None:
        since, until = _row(database, "SELECT min(start_ns), max(start_ns + duration_ns) FROM chosen")
        if since is None:
            (most,) = _row(database, f"SELECT coalesce(max(number), 0) FROM stored.numbers WHERE {in_network}")
            raise InputError(f"no inference in that range has such a number; the highest is {most}")
        start, end, outside = max(start, since), min(end, until), "inference = -1"
    in_range = _IN_RANGE.format(start=start, end=end)
    database.execute(_SELECTED.format(in_range=in_range, outside=outside, in_network=in_network))
    return start, end


def _networks(database: duckdb.DuckDBPyConnection, wanted: int | str) -> str:
    """The ids, for SQL. Several networks may have one name, and one that was never described has none."""
    query = "SELECT id, name FROM networks FULL JOIN (SELECT DISTINCT network AS id FROM stored.numbers) USING (id)"
    known = dict(database.execute(f"{query} ORDER BY id").fetchall())
    ids = [id_ for id_, name in known.items() if name == wanted] or [id_ for id_ in known if str(id_) == str(wanted)]
    if not ids:
        names = ", ".join(repr(name or id_) for id_, name in itertools.islice(known.items(), 8))
        raise InputError(f"there is no network {wanted!r} among the {plural(len(known), 'network')}: {names or 'none'}")
    return ", ".join(map(str, ids))


def _describe_length(database: duckdb.DuckDBPyConnection) -> str:
    (length,) = _row(database, "SELECT max(start_ns + duration_ns) - min(start_ns) FROM stored.spans")
    return "it has none at all" if length is None else f"its spans cover {duration(length)}"


def _row(database: duckdb.DuckDBPyConnection, query: str) -> tuple[Any, ...]:
    return database.execute(query).fetchall()[0]
