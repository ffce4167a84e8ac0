"""Sends one spool to the collector, over as many connections as that takes."""

import dataclasses
import os
import random
import ssl
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import trio

from layerscope_protocol import link
from layerscope_protocol.framing import HEADER_SIZE, RawPacket
from layerscope_protocol.handshake import RuntimeEnd, read_metadata
from layerscope_protocol.messages import Layout
from layerscope_protocol.metadata import COMPACT_PACKET_VERSIONS
from layerscope_protocol.packets import Ack, Command
from layerscope_server.logs import log
from layerscope_server.relay.spool import Spool

FIRST_RETRY_SECONDS, LAST_RETRY_SECONDS = 0.1, 5.0
_BATCH_SECONDS = 0.05
_SEND_SIZE = 1 << 17  # encrypting more at once would keep the reader waiting


@dataclass(frozen=True, slots=True)
class Upstream:
    """The collector that a relay forwards to, and how to reach it."""

    host: str
    port: int
    tls: ssl.SSLContext | None = None
    token: str = field(default="", repr=False)

    async def connect(self) -> trio.abc.Stream:
        stream = await trio.open_tcp_stream(self.host, self.port)
        if not self.tls:
            return stream
        return trio.SSLStream(stream, self.tls, server_hostname=self.host, https_compatible=True)


class _AttemptFailedError(Exception):
    """This connection is over, and another may do better."""


class Forwarder:
    """The sender's end of a link, for one spool. It gives the collector's commands to `on_command`."""

    def __init__(
        self, spool: Spool, upstream: Upstream, on_command: Callable[[Command | link.LinkDecline], None]
    ) -> None:
        self.complete = False
        """Set once the runtime will add nothing more."""
        self.spool, self._upstream, self._on_command = spool, upstream, on_command
        self._layout = Layout(spool.manifest.byte_order)
        metadata = read_metadata(RawPacket(0, 0, spool.opening[HEADER_SIZE:]), self._layout)
        self._metadata = dataclasses.replace(metadata, packet_versions=COMPACT_PACKET_VERSIONS)
        self._offers_compact = metadata.offers_compact
        self._pause = FIRST_RETRY_SECONDS
        self._trouble: str | None = None  # the last one logged
        self._hurry = trio.Event()
        self._sent = 0

    def hurry(self) -> None:
        """Try again now, if it is waiting to."""
        self._pause = FIRST_RETRY_SECONDS
        self._hurry.set()

    async def run(self) -> None:
        """Returns once the collector has all of it."""
        delivered = False
        while not delivered:
            try:
                await self._attempt()
                delivered = True
            except* (_AttemptFailedError, OSError, trio.BrokenResourceError, trio.TooSlowError) as errors:
                if (trouble := _describe(errors)) != self._trouble:
                    log.warning("%s: spooling: %s", self.spool.id, trouble)
                self._trouble = trouble
                # The jitter keeps a fleet from coming back all at once.
                with trio.move_on_after(self._pause * random.uniform(0.5, 1)):
                    await self._hurry.wait()
                self._pause = min(2 * self._pause, LAST_RETRY_SECONDS)
                self._hurry = trio.Event()

    async def _attempt(self) -> None:
        if self.spool.id_unsaved:
            await trio.to_thread.run_sync(self.spool.save_manifest)
            self.spool.id_unsaved = False
        with trio.fail_after(link.SILENCE_SECONDS):
            stream = await self._upstream.connect()
        try:
            async with trio.open_nursery() as nursery:
                await self._listen(stream, RuntimeEnd(self._metadata, self._layout), nursery)
                nursery.cancel_scope.cancel()
        finally:
            await trio.aclose_forcefully(stream)

    async def _listen(self, stream: trio.abc.Stream, end: RuntimeEnd, nursery: trio.Nursery) -> None:
        """Returns once the collector has closed the recording."""
        with trio.fail_after(link.SILENCE_SECONDS):
            await stream.send_all(end.hello())
        while True:
            with trio.fail_after(link.SILENCE_SECONDS):
                data = await stream.receive_some()
                if end.error:
                    raise _AttemptFailedError("the peer is not a collector")
                if not data:
                    raise _AttemptFailedError("the collector closed the connection")
                for packet in end.receive(bytes(data)):
                    if not isinstance(packet, link.LinkEnd):
                        await self._act_on(packet, stream, end, nursery)
                    elif self.complete and self._sent >= self.spool.end:
                        return

    async def _act_on(
        self, packet: Ack | Command | link.ToSender, stream: trio.abc.Stream, end: RuntimeEnd, nursery: trio.Nursery
    ) -> None:
        match packet:
            case link.LinkAccept(compact):
                await self._agree_on_packets(compact)
                await stream.send_all(end.send(self._hello()))
            case link.LinkResume(offset):
                self._resume(offset)
            case Ack() if not end.linked:
                raise _AttemptFailedError("the peer cannot resume streams, so it is not a layerscope collector")
            case Ack():
                nursery.start_soon(self._send, stream, end)
            case link.LinkConfirm(offset):
                self.spool.confirm(min(offset, self._sent))
                self._pause = FIRST_RETRY_SECONDS
            case link.LinkRefuse(refusal, reason):
                if refusal == link.Refusal.NEW_STREAM:
                    self.spool.start_new_stream()
                raise _AttemptFailedError(f"the collector refused: {reason}")
            case _ if isinstance(packet, Command):
                self._on_command(packet)

    async def _agree_on_packets(self, reads_compact: bool) -> None:
        """The runtime sends plain ones until now, so an older collector never gets what it cannot read."""
        spool = self.spool
        if spool.is_compact and not reads_compact:
            raise _AttemptFailedError("the collector is older than the one that this stream began with: upgrade it")
        if reads_compact and self._offers_compact and not (spool.is_compact or self.complete):
            spool.is_compact = True
            await trio.to_thread.run_sync(spool.save_manifest)
            self._on_command(link.LinkDecline(compact=True))

    def _hello(self) -> link.LinkHello:
        spool, manifest = self.spool, self.spool.manifest
        return link.LinkHello(
            stream_id=spool.stream_id,
            token=self._upstream.token,
            confirmed=spool.start,
            host=manifest.host or "",
            unix_ns=manifest.clock_unix_ns or 0,
            monotonic_ns=manifest.clock_monotonic_ns or 0,
            tags=tuple(manifest.tags.items()),
            opening=spool.opening,
        )

    def _resume(self, offset: int) -> None:
        # The collector can have more than a spool that has been through a power cut, but then nothing follows.
        beyond_spool = offset > max(self.spool.end, len(self.spool.opening))
        if offset < self.spool.start or (beyond_spool and not self.complete):
            self.spool.start_new_stream()
            raise _AttemptFailedError(f"the collector would resume at byte {offset}, which the spool does not have")
        self._sent, self._trouble = offset, None
        self.spool.confirm(offset)
        log.info("%s: forwarding from byte %d", self.spool.id, offset)

    async def _send(self, stream: trio.abc.Stream, end: RuntimeEnd) -> None:
        spool, manifest = self.spool, self.spool.manifest
        notes_sent: set[link.ToCollector] = set()
        loss_sent = link.LinkLoss()
        end_sent = False
        heartbeat_at = trio.current_time() + link.HEARTBEAT_SECONDS
        while True:
            complete = self.complete  # read first, as the runtime may add to the spool while it is being sent
            # Link packets must go between the stream's, and a spool always ends between two.
            await self._send_spool(stream, up_to=spool.end)
            notes = map(link.LinkNote, manifest.notes)
            packets: list[link.ToCollector] = [note for note in notes if note not in notes_sent]
            notes_sent.update(packets)
            loss = link.LinkLoss(gaps=manifest.gaps, gap_bytes=manifest.gap_bytes)
            if loss != loss_sent:
                loss_sent = loss
                packets.append(loss)
            if trio.current_time() >= heartbeat_at or spool.short_of_room:
                heartbeat_at = trio.current_time() + link.HEARTBEAT_SECONDS
                packets.append(link.LinkHeartbeat())
            if complete and not end_sent:
                end_sent = True
                packets.append(link.LinkEnd())
            if packets:
                await stream.send_all(b"".join(map(end.send, packets)))
            await trio.sleep(_BATCH_SECONDS)

    async def _send_spool(self, stream: trio.abc.Stream, up_to: int) -> None:
        while self._sent < up_to:
            path, position, available = self.spool.locate(self._sent)
            size = min(available, up_to - self._sent, _SEND_SIZE)
            data = await trio.to_thread.run_sync(_read, path, position, size)
            self._sent += len(data)
            await stream.send_all(data)


def _read(path: Path, position: int, size: int) -> bytes:
    with path.open("rb", buffering=0) as file:
        if data := os.pread(file.fileno(), size, position):
            return data
    raise OSError(f"{path} is shorter than it was")


def _describe(error: BaseException) -> str:
    if isinstance(error, BaseExceptionGroup):
        return _describe(error.exceptions[0])
    if isinstance(error, trio.TooSlowError):
        return f"the collector was silent for {link.SILENCE_SECONDS:g} s"
    if error.__cause__:  # trio's own message is only that it failed
        return _describe(error.__cause__)
    return str(error)
