"""Picks out the packets that later ones cannot be understood without, so that a relay never loses those."""

import contextlib

from layerscope_protocol.errors import RemoteProtocolError
from layerscope_protocol.fields import ByteOrder
from layerscope_protocol.framing import Framer, PacketType, RawPacket
from layerscope_protocol.labels import Known
from layerscope_protocol.messages import Label, Layout, decode_messages

_DIRECTORIES = (PacketType.COUNTER_DIRECTORY, PacketType.TIMELINE_DIRECTORY)
# Every packet of a network's description uses one of these labels, and no packet of an inference does.
_DEFINING_LABELS = (Known.NAME, Known.NETWORK, Known.LAYER, Known.CONNECTION)
_WELL_KNOWN_BYTES = 4096  # Arm NN declares its well-known labels in one buffer


class DefinitionFinder:
    """Tells a definition by the GUIDs of a few labels in its bytes, which is far cheaper than decoding it."""

    def __init__(self, order: ByteOrder) -> None:
        self._framer = Framer(order)
        self._layout = Layout(order)
        self._guids: dict[str, bytes] = {}
        self._well_known_is_next = False

    def find(self, packets: bytes) -> bytes:
        """Of the stream's next whole packets, those that are definitions."""
        frames = self._framer.feed(packets)
        found = (raw for raw in frames.packets if self._defines(raw))
        return b"".join(frames.data[raw.offset - frames.offset : raw.end - frames.offset] for raw in found)

    def _defines(self, raw: RawPacket) -> bool:
        if raw.word0 != PacketType.TIMELINE:
            self._well_known_is_next |= raw.word0 == PacketType.TIMELINE_DIRECTORY
            return raw.offset == 0 or raw.word0 in _DIRECTORIES
        if self._well_known_is_next and len(self._guids) < len(_DEFINING_LABELS):
            self._well_known_is_next = False
            with contextlib.suppress(RemoteProtocolError):
                for _, message in decode_messages(raw.body[:_WELL_KNOWN_BYTES], self._layout, raw.offset):
                    if isinstance(message, Label) and message.text in _DEFINING_LABELS:
                        self._guids[message.text] = message.guid.to_bytes(8, self._layout.order)
        return any(guid in raw.body for guid in self._guids.values())
