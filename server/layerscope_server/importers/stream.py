"""Writes the stream that a runtime would have sent."""

import itertools
from collections.abc import Iterable, Mapping

from layerscope.kernels import span_encoder
from layerscope_protocol.attributes import MAX_KEY, MAX_VALUE, PACKET, Kind
from layerscope_protocol.costs.cost import UNKNOWN, Cost, encode_facts
from layerscope_protocol.describing import DescriptionWriter
from layerscope_protocol.guids import dynamic_guids
from layerscope_protocol.labels import MAX_TEXT, UNNAMED, Known
from layerscope_protocol.layers import LayerDefinition
from layerscope_protocol.packing import FACTS, HEADER, NOTE, PACKET_SIZE, PATH
from layerscope_protocol.span_records import END, FIRST_GUID, GUID_STRIDE, RECORD

_BATCH_BYTES = 1 << 17
_KINDS = {bool: Kind.BOOLEAN, int: Kind.INTEGER, float: Kind.FLOAT, str: Kind.TEXT}


class StreamWriter:
    """Takes networks, layers and the ends of spans, and gives packets. Each is known by a GUID, with 0 for none."""

    def __init__(self, *, is_compact: bool = False) -> None:
        self._is_compact = is_compact
        self._guids = dynamic_guids(1)
        self._span_guids = itertools.count(FIRST_GUID, GUID_STRIDE)
        self._layer_of_workload: dict[int, int] = {}
        self._workload_of_name: dict[str, int] = {}
        self._costs: dict[int, Cost] = {}
        self._records = bytearray()
        self._attributes = [bytearray()]
        self._description = DescriptionWriter(self._guids)
        self._description.open_timeline()

    def network(self, name: str = "", facts: Mapping[str, object] | None = None) -> int:
        """Declare a network, which is the subject of its inferences and of its loading."""
        guid = next(self._guids)
        self._description.network(guid)
        self._description.tag(guid, name[:MAX_TEXT], Known.NAME)
        self._description.tag(guid, encode_facts(facts) if facts else "", FACTS)
        return guid

    def layer(
        self,
        network: int,
        parent: int,
        name: str,
        op: str,
        backend: str,
        shapes: str = "",
        *,
        path: str = "",
        cost: Cost = UNKNOWN,
        facts: Mapping[str, object] | None = None,
    ) -> int:
        """Declare a layer, and give its workload: the subject of its executions.

        `parent` is another such, or 0. `cost` is that of a run, unless `ran_at` says another.
        """
        layer = LayerDefinition(
            guid=next(self._guids),
            workload=next(self._guids),
            name=name[:MAX_TEXT],
            backend=backend[:MAX_TEXT],
            operator=op[:MAX_TEXT],
            shapes=shapes[:MAX_TEXT],
            parent=self._layer_of_workload.get(parent, 0),
        )
        self._description.layer(network, layer)
        self._description.tag(layer.guid, path[:MAX_TEXT], PATH)
        if cost != UNKNOWN or facts:
            self._description.tag(layer.guid, encode_facts({**cost._asdict(), **(facts or {})}), FACTS)
            self._costs[layer.workload] = cost
        self._layer_of_workload[layer.workload] = layer.guid
        return layer.workload

    def note(self, network: int, text: str) -> None:
        self._description.tag(network, text[:MAX_TEXT], NOTE)

    def connect(self, inputs: Iterable[int], layer: int) -> None:
        """For inputs that were declared after the layer."""
        for source in inputs:
            self._description.connection(self._layer_of_workload[source], self._layer_of_workload[layer])

    def span_name(self, name: str) -> int:
        """The subject of the named spans that have this name."""
        if name not in self._workload_of_name:
            workload = self._workload_of_name[name] = next(self._guids)
            self._description.span_name(workload, name[:MAX_TEXT] or UNNAMED)
        return self._workload_of_name[name]

    def start(self, kind: int, subject: int, parent: int, time: int, thread: int = 0, device: bool = False) -> int:
        """Start a span inside the span `parent`, or 0. `time` is in nanoseconds."""
        guid = next(self._span_guids)
        self._records += RECORD.pack(guid, guid, parent, subject, time, thread, kind, 0, device)
        return guid

    def end(self, span: int, time: int, thread: int = 0) -> None:
        self._records += RECORD.pack(span, span, 0, 0, time, thread, END, 0, False)

    def reserve(self, spans: int) -> int:
        """The first GUID of so many spans, which are `GUID_STRIDE` apart. They are for `add`."""
        first = next(self._span_guids)
        self._span_guids = itertools.count(first + spans * GUID_STRIDE, GUID_STRIDE)
        return first

    def add(self, records: bytes) -> None:
        """Many starts and ends at once, each a `RECORD`."""
        self._records += records

    def set(self, span: int, attributes: Mapping[str, str | int | float | bool]) -> None:
        """Give a span attributes."""
        for key, value in attributes.items():
            text = str(value).lower() if isinstance(value, bool) else str(value)[:MAX_VALUE]
            fields = _KINDS[type(value)], str(span), key[:MAX_KEY] or UNNAMED, text
            data = b"".join(each.replace("\0", " ").encode(errors="backslashreplace") + b"\0" for each in fields)
            if HEADER.size + len(self._attributes[-1]) + len(data) > PACKET_SIZE:
                self._attributes.append(bytearray())
            self._attributes[-1] += data

    def ran_at(self, span: int, layer: int, cost: Cost) -> None:
        """Say what one execution cost. Nothing is written if that is what its layer was declared with."""
        if cost != (declared := self._costs.get(layer, UNKNOWN)):
            self.set(span, cost.differing_from(declared))

    @property
    def full(self) -> bool:
        """Whether a batch waits to be taken."""
        return len(self._records) >= _BATCH_BYTES

    def take(self) -> bytes:
        spans = bytearray()
        size = span_encoder()(bytes(self._records), 0, {}, spans, True, self._is_compact)[0]
        self._records.clear()
        bodies, self._attributes = self._attributes, [bytearray()]
        attributes = b"".join(HEADER.pack(PACKET, len(body)) + body for body in bodies if body)
        return self._description.take() + attributes + spans[:size]
