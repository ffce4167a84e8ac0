"""Both ends of a connection, as bytes in and values out.

The runtime sends metadata, and may repeat it at any time. The collector acks the first, once. Until that
ack the runtime sends nothing else, and discards commands.

If the metadata offers link packets, the collector may accept instead. The sender then says hello, and the
collector either refuses, or says where to resume and acks.
"""

from dataclasses import dataclass, field
from enum import Enum, auto
from typing import get_args

from layerscope_protocol.errors import LocalProtocolError, RemoteProtocolError
from layerscope_protocol.framing import HEADER_SIZE, Framer, PacketType, RawPacket, byte_order
from layerscope_protocol.link import LinkAccept, LinkDecline, LinkEnd, LinkHello, LinkResume, ToCollector, ToSender
from layerscope_protocol.messages import ARMNN_LAYOUT, Layout
from layerscope_protocol.metadata import VERSION, StreamMetadata
from layerscope_protocol.packets import PACKET_TYPES, Ack, Command, decode, encode


class State(Enum):
    """How far the handshake has come."""

    NEW = auto()
    WAITING_FOR_ACK = auto()
    ACTIVE = auto()
    ACCEPTED = auto()
    INTRODUCED = auto()
    RESUMING = auto()
    LINKED = auto()


_ON_A_LINK = (
    PacketType.LINK_CONFIRM,
    PacketType.LINK_HEARTBEAT,
    PacketType.LINK_END,
    PacketType.LINK_LOSS,
    PacketType.LINK_NOTE,
)
_COMMANDS = [PACKET_TYPES[command] for command in get_args(Command)]

# What a packet does in a state. A pair that is missing is ignored if received, and an error to send.
TRANSITIONS: dict[tuple[State, int], State] = {
    (State.NEW, PacketType.STREAM_METADATA): State.WAITING_FOR_ACK,
    (State.WAITING_FOR_ACK, PacketType.STREAM_METADATA): State.WAITING_FOR_ACK,
    (State.WAITING_FOR_ACK, PacketType.ACK): State.ACTIVE,
    (State.WAITING_FOR_ACK, PacketType.LINK_ACCEPT): State.ACCEPTED,
    (State.WAITING_FOR_ACK, PacketType.LINK_DECLINE): State.WAITING_FOR_ACK,
    (State.ACTIVE, PacketType.LINK_DECLINE): State.ACTIVE,
    (State.ACCEPTED, PacketType.LINK_HELLO): State.INTRODUCED,
    (State.INTRODUCED, PacketType.LINK_RESUME): State.RESUMING,
    (State.RESUMING, PacketType.ACK): State.LINKED,
    **{(State.ACTIVE, kind): State.ACTIVE for kind in _COMMANDS},
    **{(State.LINKED, kind): State.LINKED for kind in (*_COMMANDS, *_ON_A_LINK)},
    **{(state, PacketType.LINK_REFUSE): state for state in (State.ACCEPTED, State.INTRODUCED, State.LINKED)},
}

MAX_CONTROL_BODY = 1 << 16
"""For the packets that the collector's reader parses itself, so that none can hold it up for long."""
MAX_SELECTED = (4096 - 16) // 6
"""A sample of this many counters fills one of Arm NN's buffers."""


class _End:
    """What both ends of a connection share."""

    def __init__(self, layout: Layout) -> None:
        self.layout = layout
        self.state = State.NEW

    @property
    def linked(self) -> bool:
        """Whether both ends have agreed on link packets."""
        return self.state not in (State.NEW, State.WAITING_FOR_ACK, State.ACTIVE)

    def _step(self, word0: int) -> bool:
        following = TRANSITIONS.get((self.state, word0))
        self.state = following or self.state
        return following is not None

    def _send(self, packet: StreamMetadata | Ack | Command | ToCollector | ToSender) -> bytes:
        data, kind = encode(packet, self.layout), PACKET_TYPES[type(packet)]
        if not self._step(kind):
            raise LocalProtocolError(f"cannot send {kind.title} in the state {self.state.name}")
        return data


class RuntimeEnd(_End):
    """One connection of a runtime or a relay."""

    def __init__(self, metadata: StreamMetadata, layout: Layout = ARMNN_LAYOUT) -> None:
        super().__init__(layout)
        self.metadata = metadata
        heard = Ack | Command | ToSender if metadata.offers_link else Ack | Command
        self._framer = Framer(layout.order, watch={PACKET_TYPES[cls] for cls in get_args(heard)})

    @property
    def error(self) -> RemoteProtocolError | None:
        """Set once the collector's stream has lost its framing, after which no command can be found."""
        return self._framer.error

    def hello(self) -> bytes:
        """The metadata packet, which may be sent again until the collector answers."""
        return self._send(self.metadata)

    def send(self, packet: ToCollector) -> bytes:
        """A link packet. It goes between two packets of the stream, and takes up none of its offsets."""
        return self._send(packet)

    def receive(self, data: bytes) -> list[Ack | Command | ToSender]:
        """What to act on. Early, repeated, unknown and malformed packets are discarded."""
        accepted = []
        for raw in self._framer.feed(data).packets:
            try:
                packet = decode(raw, self.layout)
            except RemoteProtocolError:
                continue
            if isinstance(packet, Ack | Command | ToSender) and self._step(raw.word0):
                accepted.append(packet)
        return accepted


@dataclass(slots=True)
class Arrival:
    """What some bytes from a runtime amount to."""

    reply: bytes = b""
    """To be sent with one call: Arm NN can abort on a packet that comes in pieces."""
    hello: LinkHello | None = None
    """To be answered with `resume` or a refusal."""
    capture: list[memoryview] = field(default_factory=list)
    """Whole packets of the stream."""
    counter_directory: RawPacket | None = None
    link: list[ToCollector] = field(default_factory=list)


_LINK_PACKETS_AT_ONCE = 20  # parsing is slow, and a flood must not hold up other connections
_FROM_A_LINK = {PACKET_TYPES[cls] for cls in get_args(ToCollector)}


class CollectorEnd(_End):
    """The end that waits for the stream's metadata, and acknowledges it."""

    def __init__(self, *, accept_link: bool = True, accept_compact: bool = True) -> None:
        super().__init__(ARMNN_LAYOUT)
        self.metadata: StreamMetadata | None = None
        self.opening = b""
        """The metadata packet that the stream opens with."""
        self.error: RemoteProtocolError | None = None
        """Set once nothing more can be read from the runtime."""
        self._accept_link, self._accept_compact = accept_link, accept_compact
        self._watch = {PacketType.STREAM_METADATA, PacketType.COUNTER_DIRECTORY, *_FROM_A_LINK}
        self._ended = False
        self.framer = Framer(watch=self._watch)

    def send(self, packet: Command | ToSender) -> bytes:
        return self._send(packet)

    def resume(self, offset: int) -> bytes:
        """The answer to a hello. Errors count their offsets in the stream from here on."""
        self.framer.offset = offset
        return self._send(LinkResume(offset)) + self._send(Ack())

    def receive(self, data: bytes) -> Arrival:
        arrival = Arrival()
        if self.error or self._ended:
            return arrival
        frames = self.framer.feed(data)
        kept, end = 0, len(frames.data)
        link: dict[tuple[int, bytes], RawPacket] = {}
        try:
            for raw in frames.packets:
                end = raw.offset - frames.offset
                if self.state is State.NEW:
                    self._greet(raw, frames.data, arrival)
                    kept = raw.end if self.linked else 0
                elif raw.word0 == PacketType.COUNTER_DIRECTORY:
                    arrival.counter_directory = _of_bounded_size(raw)
                elif self.linked and raw.word0 in _FROM_A_LINK:
                    arrival.capture.append(frames.data[kept:end])
                    kept = raw.end - frames.offset
                    # Only notes differ in a way that matters: of the others, the latest is enough.
                    link[raw.word0, raw.body if raw.word0 == PacketType.LINK_NOTE else b""] = raw
                    self.framer.offset -= kept - end
            end = len(frames.data)
            for raw in list(link.values())[-_LINK_PACKETS_AT_ONCE:]:
                self._hear(raw, arrival)
        except RemoteProtocolError as error:
            self.error = error
        arrival.capture = [part for part in (*arrival.capture, frames.data[kept:end]) if part]
        if self.linked and self.state is not State.LINKED and arrival.capture:
            self.error = RemoteProtocolError(frames.offset, "the stream began before the ack")
            arrival.capture, arrival.hello = [], None
        if self.state not in (State.ACTIVE, State.LINKED) and self.framer.due > HEADER_SIZE + MAX_CONTROL_BODY:
            cause = (
                f"a packet of {self.framer.due - HEADER_SIZE} bytes in the handshake; the limit is {MAX_CONTROL_BODY}"
            )
            self.error = self.error or RemoteProtocolError(self.framer.offset, cause)
        self.error = self.error or self.framer.error
        return arrival

    def _greet(self, raw: RawPacket, data: memoryview, arrival: Arrival) -> None:
        assert self.framer.order is not None
        self.layout = Layout(self.framer.order)
        self.metadata, self.opening = read_metadata(raw, self.layout), bytes(data[: raw.end])
        self._step(raw.word0)
        self._watch.remove(PacketType.STREAM_METADATA)
        if self.metadata.offers_link:
            accept = LinkAccept(self._accept_compact and self.metadata.offers_compact)
            arrival.reply = self._send(accept if self._accept_link else LinkDecline())
        if not self.linked:
            arrival.reply += self._send(Ack())

    def _hear(self, raw: RawPacket, arrival: Arrival) -> None:
        packet = decode(_of_bounded_size(raw), self.layout)
        assert isinstance(packet, ToCollector)
        if isinstance(packet, LinkHello) and self.state is State.ACCEPTED and packet.opening:
            self.metadata, self.opening = self._read_opening(packet.opening, raw.offset), packet.opening
        if not self._step(raw.word0):
            return
        if isinstance(packet, LinkHello):
            arrival.hello = packet
        else:
            arrival.link.append(packet)
            self._ended |= isinstance(packet, LinkEnd)

    def _read_opening(self, opening: bytes, offset: int) -> StreamMetadata:
        packets = Framer().feed(opening).packets
        if [raw.end for raw in packets] != [len(opening)] or byte_order(opening) != self.layout.order:
            raise RemoteProtocolError(offset, "the hello's opening is not one metadata packet in the same byte order")
        return read_metadata(packets[0], self.layout)


def _of_bounded_size(raw: RawPacket) -> RawPacket:
    if len(raw.body) > MAX_CONTROL_BODY:
        what = f"{PacketType(raw.word0).title} packet of {len(raw.body)} bytes"
        raise RemoteProtocolError(raw.offset, f"a {what}; the limit is {MAX_CONTROL_BODY}")
    return raw


def read_metadata(raw: RawPacket, layout: Layout) -> StreamMetadata:
    """The packet that opens a stream, if it is one that a collector can go on from."""
    metadata = decode(_of_bounded_size(raw), layout)
    assert isinstance(metadata, StreamMetadata)
    if metadata.version >> 22 != VERSION >> 22:
        raise RemoteProtocolError(raw.offset, f"stream metadata has major version {metadata.version >> 22}, not 1")
    return metadata
