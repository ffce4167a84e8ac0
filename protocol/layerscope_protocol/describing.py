"""Describes networks, layers and span names in timeline messages, for the client and the importers."""

from collections.abc import Iterator

from layerscope_protocol import packing
from layerscope_protocol.framing import PacketType, frame
from layerscope_protocol.guids import static_guid
from layerscope_protocol.labels import Further, Known, escape_text
from layerscope_protocol.layers import LayerDefinition
from layerscope_protocol.messages import well_known_messages
from layerscope_protocol.packing import EXECUTION_LINK, GUIDS, LABEL_LINK, RETENTION
from layerscope_protocol.writer import PacketWriter


class DescriptionWriter:
    """Gathers the packets that say what spans refer to. It draws the GUIDs of links and events from `guids`.

    A text may have `MAX_TEXT` characters.
    """

    def __init__(self, guids: Iterator[int]) -> None:
        self._guids = guids
        self._writer = PacketWriter()
        self._packets: list[bytes] = []

    def take(self) -> bytes:
        """The packets since the last call."""
        self._commit()
        packets, self._packets = self._packets, []
        return b"".join(packets)

    def open_timeline(self) -> None:
        """Write the directory, and the labels that every later message may use."""
        self._writer.write_directory()
        for message in well_known_messages():
            self._writer.write(message)
        self._commit()
        for label in Further:
            self.label(label)
        self._commit()

    def network(self, guid: int) -> None:
        self._typed_entity(guid, Known.NETWORK)

    def layer(self, network: int, layer: LayerDefinition) -> None:
        self._write(packing.entity(layer.guid))
        self.tag(layer.guid, layer.name, Known.NAME)
        self._link(LABEL_LINK, layer.guid, GUIDS[Known.LAYER], Known.TYPE)
        self._link(RETENTION, network, layer.guid, Known.CHILD)
        for source in layer.inputs:
            self.connection(source, layer.guid)
        if layer.parent:
            self._link(RETENTION, layer.parent, layer.guid, Known.CHILD)
        self.tag(layer.guid, layer.operator, Further.OPERATOR)
        self.tag(layer.guid, layer.shapes, Further.SHAPES)
        if layer.workload:
            self._typed_entity(layer.workload, Known.WORKLOAD)
            self.tag(layer.workload, layer.backend, Known.BACKEND_ID)
            self._link(RETENTION, layer.guid, layer.workload, Known.CHILD)

    def connection(self, source: int, layer: int) -> None:
        self._link(RETENTION, source, layer, Known.CONNECTION)

    def span_name(self, workload: int, name: str) -> None:
        """A named span is an execution of a workload that has a name and no layer."""
        self._typed_entity(workload, Known.WORKLOAD)
        self.tag(workload, name, Known.NAME)

    def tag(self, entity: int, text: str, attribute: str) -> None:
        """Give the entity an attribute, unless `text` is empty."""
        if not text:
            return
        value = self.label(text)
        key = GUIDS.get(attribute) or self.label(attribute)
        self._write(packing.link(LABEL_LINK, next(self._guids), entity, value, key))

    def mark(self, entity: int, event_class: int, time_ns: int, thread: int) -> None:
        """Mark the start or the end of an entity's life."""
        event, link = next(self._guids), next(self._guids)
        self._write(packing.event(time_ns, thread, event))
        self._write(packing.link(EXECUTION_LINK, link, entity, event, event_class))

    def label(self, text: str) -> int:
        """Declare a label, and give its GUID."""
        escaped = escape_text(text)
        guid = static_guid(escaped)
        self._write(packing.label(guid, escaped))
        return guid

    def _typed_entity(self, entity: int, kind: Known) -> None:
        self._write(packing.entity(entity))
        self._link(LABEL_LINK, entity, GUIDS[kind], Known.TYPE)

    def _link(self, kind: int, head: int, tail: int, attribute: Known) -> None:
        self._write(packing.link(kind, next(self._guids), head, tail, GUIDS[attribute]))

    def _write(self, message: bytes) -> None:
        if packing.HEADER.size + len(message) <= packing.PACKET_SIZE:
            self._writer.write_encoded(message)
        else:  # A long label gets a larger packet of its own.
            self._commit()
            self._packets.append(frame(PacketType.TIMELINE, message))

    def _commit(self) -> None:
        self._writer.commit()
        self._packets += self._writer.take()
