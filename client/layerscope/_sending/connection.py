"""One connection's part in a stream: the handshake, and the link's packets. It does no I/O."""

import os
import time
from itertools import pairwise

from layerscope._sending.settings import LinkSettings
from layerscope._sending.stream import Stream
from layerscope_protocol import link, packets
from layerscope_protocol.handshake import RuntimeEnd

_MAX_REASON = 300


class RefusedError(ConnectionError):
    """The collector will not take the stream. `refusal` is a `link.Refusal`, or a code that is new to us."""

    def __init__(self, refusal: int, reason: str) -> None:
        super().__init__(reason)
        self.refusal = refusal


class Connection:
    """Wraps a stream in the packets that belong to one connection, such as the hello and heartbeats.

    Those are added only while the stream has nothing to write, so they fall between the stream's.
    """

    def __init__(self, stream: Stream, settings: LinkSettings) -> None:
        self.stream = stream
        self.acked = False
        self.ended = False
        """Whether the collector has echoed the end."""
        self._settings = settings
        self._to_file = self._to_relay = self._reads_compact = False
        self._handshake = RuntimeEnd(stream.metadata)
        self._own_packets = self._handshake.hello()
        self._end_sent = False
        self._loss = link.LinkLoss()
        self._asked_up_to = 0
        self._heard_at = self._wrote_at = time.monotonic()

    @property
    def linked(self) -> bool:
        return self.acked and self._handshake.linked

    @property
    def has_output(self) -> bool:
        return bool(self._own_packets or (self.acked and self.stream.outbox))

    def start_clock(self) -> None:
        """Silence counts from now, when the transport has connected."""
        self._heard_at = time.monotonic()

    def accept_as_file(self) -> None:
        self.acked = self._to_file = True
        self.stream.begin(linked=False, takes_attributes=True)

    def peek(self) -> memoryview:
        return memoryview(self._own_packets) if self._own_packets else self.stream.outbox.peek()

    def advance(self, count: int) -> None:
        self._wrote_at = time.monotonic()
        if self._own_packets:
            self._own_packets = self._own_packets[count:]
        else:
            self.stream.outbox.advance(count)

    def receive(self, data: bytes) -> None:
        self.stream.note_input(len(data))
        for packet, following in pairwise([*self._handshake.receive(data), None]):
            # Checking a confirm means walking packets, and the next one makes that needless.
            superseded = isinstance(packet, link.LinkConfirm) and isinstance(following, link.LinkConfirm)
            if packet is not None and not superseded:
                self._hear(packet)
        if not self._handshake.error:
            self._heard_at = time.monotonic()
        # Once acked, a plain collector that talks nonsense can still be sent to. A link needs its confirms.
        elif self._handshake.linked or not self.acked:
            raise ConnectionError(f"the peer is not a collector: {self._handshake.error}")

    def check_pulse(self) -> None:
        """Call this after reading, so that a pause of this process is not taken for the collector's silence."""
        if self.acked and not self.linked:
            return  # A plain collector has nothing to say after its ack.
        if time.monotonic() - self._heard_at > link.SILENCE_SECONDS:
            raise TimeoutError(f"the collector was silent for {link.SILENCE_SECONDS:g} s")

    def beat(self, *, urgent: bool) -> None:
        """Add a heartbeat if one is due, or if a confirm is `urgent` and has not been asked for."""
        outbox = self.stream.outbox
        asking = urgent and outbox.end > max(outbox.confirmed, self._asked_up_to)
        due = time.monotonic() - self._wrote_at >= link.HEARTBEAT_SECONDS
        if self.linked and (asking or due):
            self._asked_up_to = outbox.end
            self._own_packets += self._handshake.send(link.LinkHeartbeat())

    def report_loss(self) -> None:
        """A link is told of each change, a file once at its end, and a plain collector never."""
        ending_a_file = self._to_file and self.stream.finished
        if not self.linked and not ending_a_file:
            return
        loss = self.stream.loss()
        if loss != self._loss:
            self._loss = loss
            self._own_packets += packets.encode(loss)

    def end(self) -> None:
        """Add what follows the stream's last packet."""
        self.report_loss()
        if self.linked:
            self._end_sent = True
            self._own_packets += self._handshake.send(link.LinkEnd())

    def _hear(self, packet: packets.Ack | packets.Command | link.ToSender) -> None:
        stream, outbox = self.stream, self.stream.outbox
        match packet:
            case link.LinkAccept(compact):
                if stream.is_compact and not compact:
                    raise RefusedError(
                        link.Refusal.NEW_STREAM, "it is older than the one that the recording began with"
                    )
                self._reads_compact = compact
                self._own_packets += self._handshake.send(self._hello())
            case link.LinkDecline(compact):
                self._to_relay, self._reads_compact = True, compact
                stream.is_compact |= compact and self.acked
            case link.LinkResume(offset):
                if not outbox.rewind(offset):
                    raise RefusedError(link.Refusal.NEW_STREAM, f"it asked for the impossible offset {offset}")
            case packets.Ack():
                if stream.begun and not self._handshake.linked:
                    self.stream = stream.successor()
                self.acked = True
                linked = self._handshake.linked
                self.stream.begin(linked=linked, takes_attributes=linked or self._to_relay)
                self.stream.is_compact = self._reads_compact
            case link.LinkConfirm(offset):
                if offset > outbox.confirmed and not outbox.confirm(offset):
                    raise ConnectionError(f"the collector confirmed the impossible offset {offset}")
            case link.LinkEnd():
                if self._end_sent and outbox.confirm(outbox.end):
                    self.ended = True
            case link.LinkRefuse(refusal, reason):
                for secret in filter(None, (self._settings.token, stream.id.hex())):
                    reason = reason.replace(secret, "...")
                raise RefusedError(refusal, repr(reason[:_MAX_REASON]))
            case _:
                stream.commands.append(packet)

    def _hello(self) -> link.LinkHello:
        stream = self.stream
        return link.LinkHello(
            stream_id=stream.id,
            token=self._settings.token,
            confirmed=stream.outbox.confirmed if stream.begun else 0,
            host=os.uname().nodename,
            unix_ns=stream.unix_ns,
            monotonic_ns=stream.monotonic_ns,
            tags=self._settings.tags,
        )
