"""The selected spans of a snapshot in order of time, a batch at a time, and its counters."""

import contextlib
import itertools
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, NamedTuple

import duckdb
import pyarrow as pa
import pyarrow.compute as pc

from layerscope_server.errors import InputError, UnreadableError
from layerscope_server.exports import Outcome
from layerscope_server.query.conditions import Value
from layerscope_server.query.database import Database, interruptible
from layerscope_server.query.engine import Extent
from layerscope_server.query.inferences import network_names
from layerscope_server.query.narrowing import narrow
from layerscope_server.query.public_views import define_public_views, labelled, labelled_samples
from layerscope_server.query.recording import OpenRecording, open_recording
from layerscope_server.query.selection import Selection
from layerscope_server.store.captures import Progress, no_progress
from layerscope_server.store.snapshot import Snapshot
from layerscope_server.text import duration

BATCH = 1 << 15
# The spans are sorted a window of time at once, so that neither memory nor temporary files grow with their number.
WINDOW = 1 << 18
_LIMITS = {"memory_limit": "400MB", "threads": "2"}

_WINDOWS = """
    SELECT DISTINCT start_ns FROM (
        SELECT start_ns FROM selected WHERE hash(id) % $step = 0
        QUALIFY row_number() OVER (ORDER BY start_ns) % $marks = 0
    ) ORDER BY start_ns
"""
_SAMPLED = labelled_samples("stored.selected_samples")
_TRACKS = f"""
    SELECT id, sampled, any_value(name) AS name, any_value(unit), any_value(device), any_value(core)
    FROM ({_SAMPLED}) GROUP BY id, sampled ORDER BY id, sampled DESC
"""
_SAMPLES = f"SELECT id, sampled, time_ns, value FROM ({_SAMPLED}) WHERE isfinite(value)"


def _numbers(spans: str, with_attributes: bool) -> str:
    """What `Spans` has of the rows in the table `spans`. A layer that is `reshaped` does not have its usual shapes."""
    reshaped, attributes = ("o.id IS NOT NULL", ", typed") if with_attributes else ("false", "")
    joins = "LEFT JOIN stored.other_shapes o ON o.id = s.inference LEFT JOIN stored.attribute_maps m ON m.id = s.id"
    return f"""
        SELECT s.id, parent AS parent_id, inference AS inference_id, coalesce(number, -1) AS inference,
               s.start_ns, s.duration_ns, s.thread, s.task, kind, layer, s.failed, device_time,
               coalesce(i.network, s.network) AS network, {reshaped} AS reshaped,
               hash(kind, layer, s.failed, device_time, coalesce(i.network, s.network), reshaped) AS subject
               {attributes}
        FROM {spans} s LEFT JOIN stored.numbers i ON i.id = s.inference {joins * with_attributes}
    """


def _with_json(spans: str, with_attributes: bool) -> str:
    attributes = (
        "CASE WHEN cardinality(attributes) THEN to_json(attributes)::VARCHAR END" if with_attributes else "NULL"
    )
    return f"SELECT * REPLACE ({attributes}::VARCHAR AS attributes) FROM ({labelled(spans, with_attributes)})"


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


_EXAMPLES = "(SELECT * REPLACE (-1 AS inference), 0 AS r, -1 AS parent, 0 AS self_ns FROM examples)"
_SUBJECTS = f"""
    SELECT * REPLACE (CASE WHEN id NOT IN (SELECT id FROM examples WHERE reshaped) THEN shapes END AS shapes)
    FROM (SELECT id, {", ".join(Subject._fields)} FROM ({labelled(_EXAMPLES)}))
"""
Attributes = dict[str, str | int | float | bool]


class Spans(NamedTuple):
    """A batch. `subject` has, for each span, a position in `subjects`. Numbers that are missing are -1."""

    subjects: list[Subject]
    labels: dict[int, str]
    """The texts that `task` stands for."""
    attributes: dict[int, Attributes]
    """By position in the batch. A layer has only its own, as a trace shows which inference it is in."""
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
    """What every format is written from."""

    snapshot: Snapshot
    database: duckdb.DuckDBPyConnection
    outcome: Outcome
    first_ns: int
    last_ns: int
    """The starts of the first and the last selected span."""
    _progress: Progress
    _thread: Executor

    def schema(self, *, flat: bool = False) -> pa.Schema:
        select = _with_json if flat else labelled
        return _batches(self.database, f"{select('stored.spans', self.snapshot.has_attributes)} LIMIT 0").schema

    def origin(self) -> int:
        """The time of the first span or sample."""
        [(sampled,)] = self.database.execute("SELECT min(time_ns) FROM selected_samples").fetchall()
        return min([self.first_ns] * bool(self.outcome.spans) + [sampled] * (sampled is not None), default=0)

    def rows(self, *, flat: bool = False) -> Iterator[pa.RecordBatch]:
        """Rows of the view `spans`, in order of start and id, so a parent comes before its children.

        With `flat`, attributes are JSON text in place of a map.
        """
        return self._sorted(_with_json if flat else labelled)

    def spans(self) -> Iterator[Spans]:
        """The same, faster: only numbers are sorted, and each subject is looked up once."""
        known: dict[int, Subject] = {}
        tasks = dict(self.database.execute("SELECT id, text FROM stored.labels").fetchall())
        for batch in self._sorted(_numbers):
            subject = batch["subject"].dictionary_encode()
            keys = subject.dictionary.to_pylist()
            if not all(key in known for key in keys):
                known = known if len(known) < BATCH else {}  # Arm NN's undescribed workloads are ever new
                examples = batch.take(pc.index_in(subject.dictionary, batch["subject"]))
                self.database.register("examples", pa.table(examples).set_column(0, "id", subject.dictionary))
                known |= {key: Subject(*row) for key, *row in self.database.execute(_SUBJECTS).fetchall()}
            columns = {name: batch[name].to_numpy() for name in Spans._fields[4:]}
            yield Spans([known[key] for key in keys], tasks, _attributes(batch), subject.indices.to_numpy(), **columns)

    def _sorted(self, select: Callable[[str, bool], str]) -> Iterator[pa.RecordBatch]:
        step = max(1, WINDOW >> 8)
        marks = self.database.execute(_WINDOWS, {"step": step, "marks": WINDOW // step}).fetchall()
        edges = itertools.pairwise([self.first_ns, *(mark for (mark,) in marks), self.last_ns + 1])
        windows = (f"(FROM selected WHERE start_ns BETWEEN {since:d} AND {until - 1:d})" for since, until in edges)
        queries = (select(window, self.snapshot.has_attributes) for window in windows)
        readers = (self.read(f"FROM ({query}) ORDER BY start_ns, id") for query in queries)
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
        found = self.database.execute(_TRACKS).fetchall()
        for id_, sampled, name, unit, device, core in found:
            place = [device, f"core {core}" * (core is not None), sampled.replace("_", " ") * (sampled != "periodic")]
            title = f"{name} ({', '.join(filter(None, place))})" if any(place) else name
            while title in titles:
                title += f" #{id_}"
            titles.add(title)
            series[id_, sampled] = Series(title, unit)
        for batch in self.read(_SAMPLES):
            rows = zip(*batch.to_pydict().values(), strict=True)
            yield [(series[id_, sampled], time, value) for id_, sampled, time, value in rows]


def _attributes(batch: pa.RecordBatch) -> dict[int, Attributes]:
    if "typed" not in batch.column_names:
        return {}
    places = pc.indices_nonzero(batch["typed"].is_valid())
    pairs = zip(places.to_pylist(), batch["typed"].take(places).to_pylist(), strict=True)
    return {place: {key: Value(kind, text).typed() for key, kind, text in own} for place, own in pairs}


def _read(cursor: duckdb.DuckDBPyConnection, query: str) -> Iterator[pa.RecordBatch]:
    with cursor, interruptible(cursor):
        cursor.execute("SET enable_progress_bar = false; SET schema = 'stored'")
        yield from (batch for batch in _batches(cursor, query) if len(batch))


def _batches(connection: duckdb.DuckDBPyConnection, query: str) -> pa.RecordBatchReader:
    """The result of a SELECT, worked out as it is read."""
    relation = connection.sql(query)
    assert relation is not None
    return relation.to_arrow_reader(BATCH)


def _sorted_ahead(readers: Iterator[Iterator[pa.RecordBatch]], thread: Executor) -> Iterator[pa.RecordBatch]:
    """A reader's first batch takes all its sorting, so `thread` gets that while the reader before is used."""
    current: Iterator[pa.RecordBatch] = iter(())
    for reader in readers:
        first = thread.submit(list, itertools.islice(reader, 1))
        yield from current
        current = itertools.chain(first.result(), reader)
    yield from current


@contextlib.contextmanager
def open_extract(selection: Selection, progress: Progress | None = None) -> Iterator[Extract]:
    [snapshot] = selection.sources
    if snapshot.summary.has_averages and not snapshot.spans:
        raise InputError(
            f"{snapshot.id} has no spans to export, only means: `layerscope report --format csv` has those"
        )
    try:
        with open_recording(snapshot, None, **_LIMITS) as recording, ThreadPoolExecutor(1) as thread:
            database = recording.database
            _select(recording, selection)
            [(count, first, last)] = database.tuples("SELECT count(*), min(start_ns), max(start_ns) FROM selected")
            if not count and not selection.is_whole:
                raise InputError(_why_empty(database, selection))
            outcome, progress = Outcome(count), progress or no_progress
            yield Extract(snapshot, database.connection, outcome, first or 0, last or 0, progress, thread)
    except duckdb.Error as error:
        raise UnreadableError(f"cannot export {snapshot.id}: {str(error).splitlines()[0]}") from None


def _select(recording: OpenRecording, selection: Selection) -> None:
    database, snapshot = recording.database, recording.snapshot
    define_public_views(database, [snapshot], [recording.definitions], for_many_queries=True)
    networks = None if selection.network is None else selection.networks([network_names(recording)])
    narrow(database, selection, [Extent.whole(snapshot)], networks, samples=True, for_many_queries=True)


def _why_empty(database: Database, selection: Selection) -> str:
    if selection.by_attribute or selection.warms_up_by_request(selection.sources[0]):
        warmup = [f"after a warm-up of {selection.warmup:,}"] if selection.warmup else []
        return f"no inference is among those selected: {', '.join(selection.describe() + warmup)}"
    if selection.by_number or (selection.warmup and not selection.by_time):
        wanted = "" if selection.network is None else "WHERE network IN (SELECT id FROM wanted_networks)"
        [(highest,)] = database.tuples(f"SELECT coalesce(max(number), 0) FROM judged {wanted}")
        return f"no inference in that range has such a number; the highest is {highest}"
    [(length,)] = database.tuples("SELECT max(start_ns + duration_ns) - min(start_ns) FROM stored_spans")
    has = "it has none at all" if length is None else f"its spans cover {duration(length)}"
    return f"{selection.sources[0].id} has no span in that range; {has}"
