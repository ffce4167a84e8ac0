"""ExecuTorch's ETDump: a FlatBuffer with its size before it. `etdump_schema_flatcc.fbs` numbers the fields."""

import re
import struct
from collections.abc import Iterator
from dataclasses import dataclass, field

from layerscope_protocol.costs.cost import LARGEST, UNKNOWN, Cost
from layerscope_protocol.costs.tensors import Tensor, total_bytes
from layerscope_protocol.layers import format_shapes
from layerscope_protocol.span_records import EXECUTION, INFERENCE, LOAD
from layerscope_server.errors import InputError
from layerscope_server.importers.conversion import Conversion
from layerscope_server.importers.stream import StreamWriter
from layerscope_server.text import plural

OPENING = re.compile(rb"(?s:.){8}ED00|(?s:.){3}\0ED00")
LONGEST = 500_000_000
"""Bytes. The whole file is held in memory."""

_RUN, _OPERATOR, _DELEGATE, _KERNEL = "Method::execute", "OPERATOR_CALL", "DELEGATE_CALL", "native_call_"
_LOADS = "Program::load_method", "Method::init"
_DTYPES = dict(enumerate(["uint8", "int8", "int16", "int32", "int64", "float16", "float32", "float64"]))
_DTYPES |= {11: "bool", 12: "int8", 13: "uint8", 14: "int32", 15: "bfloat16"}
_LONGEST_NAME, _MOST_DIMENSIONS, _DEEPEST = 1000, 16, 50
_OFFSET, _INT, _TIME, _BYTE = map(struct.Struct, ("<I", "<i", "<Q", "<b"))


@dataclass(slots=True)
class _Event:
    name: str
    instruction: int
    start: int
    end: int
    is_delegated: bool = False
    op: str = ""
    """Only an instruction, or a part of one, has this."""
    outputs: list[Tensor] = field(default_factory=list)
    inside: list["_Event"] = field(default_factory=list)


class _Buffer:
    """The `flatbuffers` package is several times slower, and reads from the end where an offset is negative.

    A table is known by its position. What lies outside the data raises `ValueError` or `struct.error`.
    """

    def __init__(self, data: bytes) -> None:
        self._data, self._layouts = data, dict[int, tuple[int, ...]]()
        self._allowance = len(data) // _OFFSET.size  # Tables that share one vector could otherwise take for ever.

    def _field(self, table: int, number: int) -> int:
        """Its position, or 0."""
        at = table - _INT.unpack_from(self._data, table)[0]
        if (layout := self._layouts.get(at)) is None:
            if at < 0:
                raise ValueError
            count = min(struct.unpack_from("<H", self._data, at)[0] // 2 - 2, 16)
            layout = self._layouts[at] = struct.unpack_from(f"<{count}H", self._data, at + 4)
        return table + layout[number] if number < len(layout) and layout[number] else 0

    def number(self, table: int, number: int, kind: struct.Struct, default: int = 0) -> int:
        return kind.unpack_from(self._data, at)[0] if (at := self._field(table, number)) else default

    def follow(self, at: int) -> int:
        return at + int(_OFFSET.unpack_from(self._data, at)[0])

    def table(self, table: int, number: int) -> int:
        """Or 0."""
        return self.follow(at) if (at := self._field(table, number)) else 0

    def _vector(self, table: int, number: int, width: int) -> tuple[int, int]:
        if not (at := self.table(table, number)):
            return 0, 0
        [count] = _OFFSET.unpack_from(self._data, at)
        if at + 4 + count * width > len(self._data):
            raise ValueError
        return at + 4, count

    def text(self, table: int, number: int) -> str:
        at, count = self._vector(table, number, 1)
        return self._data[at : at + min(count, _LONGEST_NAME)].decode(errors="replace")

    def sizes(self, table: int, number: int) -> tuple[int, ...]:
        at, count = self._vector(table, number, 8)
        return struct.unpack_from(f"<{min(count, _MOST_DIMENSIONS)}Q", self._data, at)

    def tables(self, table: int, number: int) -> list[int]:
        at, count = self._vector(table, number, 4)
        self._allowance -= count
        if self._allowance < 0:
            raise ValueError
        return [self.follow(at + 4 * place) for place in range(count)]


def read(name: str, data: bytes) -> Conversion:
    is_sized = data[8:12] == b"ED00"
    size = _OFFSET.unpack_from(data)[0] + 4 if is_sized else len(data)
    buffer, notes, runs, damaged, has_values = _Buffer(data), dict[str, None](), list[_Event](), 0, False
    try:
        blocks = buffer.tables(buffer.follow(4 * is_sized), 1)
    except (ValueError, struct.error):
        blocks, damaged = [], 1
    for block in blocks:
        try:
            events = _events(buffer, block)
        except (ValueError, struct.error):
            damaged += 1
            continue
        has_values |= any(event.outputs for event in events)
        runs += _nested(_instructions(events, notes))
    if not any(each.name == _RUN for each in runs):
        why = "it is damaged" if damaged else "was the runtime built with the event tracer, and did a method run?"
        if size > len(data):
            why = f"it has {len(data):,} of its {size:,} bytes, and an ETDump cannot be read without its end"
        raise InputError(f"{name} is an ETDump with no inferences: {why}")
    if damaged or size > len(data):
        notes[f"The file is cut off or damaged. Left out: {plural(damaged, 'block')} of {len(blocks):,}."] = None
    if strays := sum(bool(each.op) for each in runs):
        notes[f"Left out: {plural(strays, 'instruction')} in no finished run."] = None
    if has_values:
        notes["The runtime saved each operator's outputs too, and the operators' times include that."] = None
    notes["An ETDump names no unit. Its ticks are taken for nanoseconds, as on Linux; some boards count cycles."] = None
    return Conversion(software="ExecuTorch ETDump", write=lambda writer: _Writer(writer).write(runs), notes=[*notes])


def _events(buffer: _Buffer, block: int) -> list[_Event]:
    """In the order of their ends. A value that was logged comes just before the event that made it."""
    events, outputs = list[_Event](), list[Tensor]()
    for holder in buffer.tables(block, 3):
        if at := buffer.table(holder, 0):
            name, by_number = buffer.text(at, 0), buffer.number(at, 3, _INT, -1)
            delegated = buffer.text(at, 4) or (f"step {by_number}" if by_number != -1 else "")
            start, end = buffer.number(at, 6, _TIME), buffer.number(at, 7, _TIME)
            if not delegated and not start <= end <= LARGEST:
                raise ValueError
            events.append(_Event(name or delegated, buffer.number(at, 2, _INT, -1), start, end, bool(delegated)))
            events[-1].outputs, outputs = outputs, []
        elif (at := buffer.table(holder, 2)) and (value := buffer.table(at, 2)):
            tensor, is_the_methods = buffer.table(value, 1), buffer.table(value, 7)
            if tensor and not is_the_methods:
                outputs.append(Tensor(buffer.sizes(tensor, 1), _DTYPES.get(buffer.number(tensor, 0, _BYTE), "")))
    return events


def _instructions(events: list[_Event], notes: dict[str, None]) -> list[_Event]:
    """An operator's call and its kernel are one layer, and a delegate's own events go inside its call."""
    found, kernel, delegated = [], None, []
    for event in events:
        if event.is_delegated:
            delegated.append(event)
        elif event.name.startswith(_KERNEL):
            kernel = event
        elif event.name in (_OPERATOR, _DELEGATE):
            own = kernel if kernel and kernel.instruction == event.instruction else None
            event.op = own.name.removeprefix(_KERNEL).partition(".")[0] if own else ""
            event.op = event.op or ("delegate" if event.name == _DELEGATE else "operator")
            event.name, event.outputs = f"{event.op}_{event.instruction}", own.outputs if own else []
            for each in delegated:
                if event.start <= each.start <= min(each.end, event.end):
                    each.op, each.end, each.outputs = re.split(r" [(#]", each.name)[0], min(each.end, event.end), []
                    event.inside.append(each)
                else:
                    notes["Left out: events that a delegate timed on a clock of its own, whose unit is unknown."] = None
            found.append(event)
            kernel, delegated = None, []
        else:
            found.append(event)
    return found


def _nested(events: list[_Event]) -> list[_Event]:
    """The outermost, with the rest inside them. Of two with the same times, the one that ended later is around."""
    outermost, around = list[_Event](), list[_Event]()
    for _, event in sorted(enumerate(events), key=lambda pair: (pair[1].start, -pair[1].end, -pair[0])):
        while around and (event.end > around[-1].end or len(around) > _DEEPEST or (event.op and around[-1].op)):
            around.pop()
        (around[-1].inside if around else outermost).append(event)
        around.append(event)
    return outermost


class _Writer:
    """The file does not name methods. Runs that start and end with the same instructions are of one network."""

    def __init__(self, writer: StreamWriter) -> None:
        self._writer = writer
        self._networks: dict[tuple[str, ...], int] = {}
        self._layers: dict[tuple[int, int, str], int] = {}

    def write(self, events: list[_Event]) -> Iterator[float]:
        loads, network = list[_Event](), 0
        for done, event in enumerate(events):
            if event.name == _RUN:
                network = self._network(event)
                for load in loads:
                    self._writer.end(self._writer.start(LOAD, network, 0, load.start), load.end)
                loads.clear()
                self._span(event, network, 0, 0)
            elif event.name in _LOADS:
                loads.append(event)
            elif not event.op:
                self._span(event, network, 0, 0)
            yield done / len(events)

    def _network(self, run: _Event) -> int:
        names = [each.name for each in run.inside if each.op]
        if (key := (*names[:1], *names[-1:])) not in self._networks:
            self._networks[key] = self._writer.network(facts={"runtime": "ExecuTorch"})
        return self._networks[key]

    def _span(self, event: _Event, network: int, parent: int, container: int) -> None:
        writer = self._writer
        if event.name == _RUN:
            network, container = self._network(event), 0
            span = writer.start(INFERENCE, network, parent, event.start)
        elif event.op and network:
            container = self._layer(event, network, container)
            span = writer.start(EXECUTION, container, parent, event.start)
            writer.ran_at(span, container, _cost(event))
        else:
            span = writer.start(EXECUTION, writer.span_name(event.name), parent, event.start)
        for each in event.inside:
            self._span(each, network, span, container)
        writer.end(span, event.end)

    def _layer(self, event: _Event, network: int, container: int) -> int:
        if (key := (network, container, event.name)) not in self._layers:
            backend = "delegate" if event.is_delegated or event.op == "delegate" else "cpu"
            about = event.name, event.op, backend, format_shapes([], [each.shape for each in event.outputs])
            self._layers[key] = self._writer.layer(network, container, *about, cost=_cost(event))
        return self._layers[key]


def _cost(event: _Event) -> Cost:
    made = total_bytes(event.outputs) if all(each.dtype for each in event.outputs) else 0
    return Cost(activation_bytes=made) if 0 < made <= LARGEST else UNKNOWN
