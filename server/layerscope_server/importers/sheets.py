"""What the benchmark tools save of a network: mean times, a graph, or whole inferences. Several files may add up."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from layerscope_protocol.averages import LayerAverages, NetworkAverages, as_facts
from layerscope_protocol.costs.cost import UNKNOWN, Cost
from layerscope_protocol.costs.tensors import Tensor
from layerscope_protocol.layers import format_shapes
from layerscope_protocol.limits import LIMITS
from layerscope_protocol.span_records import EXECUTION, INFERENCE
from layerscope_server.errors import InputError
from layerscope_server.importers.conversion import Conversion
from layerscope_server.importers.stream import StreamWriter
from layerscope_server.text import plural

MOST_ROWS = LIMITS.labels // 5
"""A layer has up to four texts of its own."""


@dataclass(slots=True)
class Row:
    """A layer. It refers to others by their places in its sheet."""

    name: str
    op: str = ""
    backend: str = ""
    times: LayerAverages | None = None
    """None if it did not run, or the file does not say."""
    path: str = ""
    shapes: str = ""
    cost: Cost = UNKNOWN
    inputs: Sequence[int] = ()
    parent: int | None = None


def shapes_of(read: Iterable[Tensor], written: Iterable[Tensor]) -> str:
    """A size that is left open is negative."""
    return format_shapes(*([["?" if size < 0 else size for size in x.shape] for x in side] for side in (read, written)))


class Timed(NamedTuple):
    """One span that was really measured: an inference, or with a name, other work."""

    start_ns: int
    duration_ns: int
    name: str = ""
    thread: int = 0
    device: bool = False


@dataclass(slots=True, kw_only=True)
class Sheet:
    """One network."""

    name: str = ""
    rows: list[Row] = field(default_factory=list)
    over: NetworkAverages = field(default_factory=NetworkAverages)
    is_graph: bool = False
    """Whether its rows have shapes and connections."""
    spans: list[Timed] = field(default_factory=list)
    attributes: Mapping[str, str | int] = field(default_factory=dict)
    """Of each of its inferences."""
    facts: Mapping[str, object] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    remarks: list[str] = field(default_factory=list)
    """Notes that go into the stream itself."""
    lacks: str = ""
    """What to tell the user if no other file brings its layers' times."""

    @property
    def has_times(self) -> bool:
        return any(row.times for row in self.rows)

    def take_in(self, other: "Sheet") -> bool:
        """Add what only `other` knows. False if it is of another network."""
        names = {row.name for row in other.rows}
        timed = [row.name for row in self.rows if row.times]
        if other.rows and 2 * sum(name in names for name in timed) < len(timed):
            return False
        if other.is_graph or not self.rows:
            self.rows = _described(self.rows, other.rows)
        known = {key: value for key, value in self.over._asdict().items() if value is not None}
        self.over, self.facts = other.over._replace(**known), {**other.facts, **self.facts}
        self.name, self.spans = self.name or other.name, self.spans or other.spans
        self.notes += other.notes
        return True


def _described(timed: list[Row], graph: list[Row]) -> list[Row]:
    """The graph's rows, with the others' times. What it lacks comes last."""
    waiting: dict[str, list[Row]] = {}
    for row in reversed(timed):
        waiting.setdefault(row.name, []).append(row)
    has_times = any(row.times for row in timed)
    rows = []
    for row in graph:
        own = waiting[row.name].pop() if waiting.get(row.name) else None
        rows.append(replace(row, times=own.times if own else None) if has_times else row)
    left = {id(row) for each in waiting.values() for row in each}
    return rows + [row for row in timed if id(row) in left and row.times]


@dataclass(slots=True, kw_only=True)
class Sheets:
    """A file that has been read whole."""

    software: str
    networks: list[Sheet]

    def conversion(self, name: str) -> Conversion:
        """`name` is the file's."""
        if sum(len(sheet.rows) for sheet in self.networks) > MOST_ROWS:
            raise InputError(f"{name} has more than {plural(MOST_ROWS, 'layer')}, which is the limit")
        if empty := next((sheet for sheet in self.networks if not (sheet.rows or sheet.spans)), None):
            raise InputError(f"{name} has no layers and no inferences" + f". {empty.lacks}" * bool(empty.lacks))
        notes = [note for x in self.networks for note in (*x.notes, "" if x.has_times else x.lacks) if note]

        def write(writer: StreamWriter) -> Iterator[float]:
            for done, sheet in enumerate(self.networks):
                yield from ((done + share) / len(self.networks) for share in _write(writer, sheet))

        return Conversion(software=self.software, write=write, notes=list(dict.fromkeys(notes)))


def _write(writer: StreamWriter, sheet: Sheet) -> Iterator[float]:
    network = writer.network(sheet.name, {**sheet.facts, **(as_facts(sheet.over) if sheet.has_times else {})})
    for remark in sheet.remarks:
        writer.note(network, remark)
    layers: list[int] = []
    for row in sheet.rows:
        parent = 0 if row.parent is None else layers[row.parent]
        about, path = (row.name, row.op, row.backend, row.shapes), row.path * (row.path != row.name)
        facts = as_facts(row.times) if row.times else None
        layers.append(writer.layer(network, parent, *about, path=path, cost=row.cost, facts=facts))
    for layer, row in zip(layers, sheet.rows, strict=True):
        writer.connect((layers[source] for source in dict.fromkeys(row.inputs)), layer)
    for done, (start, duration, name, thread, device) in enumerate(sheet.spans):
        kind, subject = (EXECUTION, writer.span_name(name)) if name else (INFERENCE, network)
        span = writer.start(kind, subject, 0, start, thread, device)
        writer.set(span, {} if name else sheet.attributes)
        writer.end(span, start + duration, thread)
        yield done / len(sheet.spans)
