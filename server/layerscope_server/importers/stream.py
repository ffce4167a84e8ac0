"""Writes the stream that a runtime would have sent."""

import itertools

from layerscope_protocol.describing import DescriptionWriter
from layerscope_protocol.guids import dynamic_guids
from layerscope_protocol.labels import MAX_TEXT, UNNAMED
from layerscope_protocol.layers import LayerDefinition
from layerscope_protocol.span_encoder import encode
from layerscope_protocol.span_records import END, FIRST_GUID, GUID_STRIDE, RECORD

_BATCH_BYTES = 1 << 17


class StreamWriter:
    """Takes networks, layers and the ends of spans, and gives packets. Each is known by a GUID, with 0 for none."""

    def __init__(self) -> None:
        self._guids = dynamic_guids(1)
        self._span_guids = itertools.count(FIRST_GUID, GUID_STRIDE)
        self._layer_of_workload: dict[int, int] = {}
        self._workload_of_name: dict[str, int] = {}
        self._records = bytearray()
        self._description = DescriptionWriter(self._guids)
        self._description.open_timeline()

    def network(self) -> int:
        """Declare a network, which is the subject of its inferences and of its loading."""
        guid = next(self._guids)
        self._description.network(guid)
        return guid

    def layer(self, network: int, parent: int, name: str, op: str, backend: str, shapes: str = "") -> int:
        """Declare a layer, and give its workload: the subject of its executions. `parent` is another such, or 0."""
        layer = LayerDefinition(
            guid=next(self._guids),
            workload=next(self._guids),
            name=name[:MAX_TEXT],
            backend=backend[:MAX_TEXT],
            operator=op[:MAX_TEXT],
            shapes=shapes[:MAX_TEXT],
            parent=self._layer_of_workload.get(parent, 0),
            inputs=(),
        )
        self._description.layer(network, layer)
        self._layer_of_workload[layer.workload] = layer.guid
        return layer.workload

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

    @property
    def full(self) -> bool:
        """Whether a batch waits to be taken."""
        return len(self._records) >= _BATCH_BYTES

    def take(self) -> bytes:
        spans = bytearray()
        size = encode(bytes(self._records), 0, {}, spans)[0]
        self._records.clear()
        return self._description.take() + spans[:size]
