"""The collector's side of a link after its handshake: noting what the sender lost, and confirming what is durable."""

import trio

from layerscope_protocol import link
from layerscope_protocol.handshake import Arrival, CollectorEnd
from layerscope_server.collector.peer_socket import PeerSocket
from layerscope_server.collector.sinks import sync_limiter
from layerscope_server.store.appender import Appender

_CONFIRM_BYTES = 1 << 20
_CONFIRM_PAUSE_SECONDS = 0.01
_LAST_WAIT_SECONDS = 1
"""Is waited out by itself. So after a pause of this process, what came meanwhile is read before any verdict."""
_MAX_NOTES = 10
_MAX_NOTE_LENGTH = 500


class LinkSession:
    """The link packets of one connection. `ended` is set once the sender has said that its stream is complete."""

    def __init__(self, socket: PeerSocket, end: CollectorEnd, sink: Appender) -> None:
        self.ended = False
        self._socket, self._end, self._sink = socket, end, sink
        self._confirmed = 0
        self._confirm_wanted = trio.Event()

    def take_link_packets(self, arrival: Arrival) -> None:
        for packet in arrival.link:
            if isinstance(packet, link.LinkLoss):
                self._save_loss(packet)
            elif isinstance(packet, link.LinkNote):
                self._save_note(packet.text[:_MAX_NOTE_LENGTH])
            elif isinstance(packet, link.LinkEnd):
                self.ended = True
            else:  # a heartbeat
                self._confirm_wanted.set()
        if self._sink.size - self._confirmed >= _CONFIRM_BYTES:
            self._confirm_wanted.set()

    def _save_loss(self, packet: link.LinkLoss) -> None:
        manifest = self._sink.manifest
        loss = packet.dropped, packet.sampled_out, packet.gaps, packet.gap_bytes
        if loss != (manifest.dropped, manifest.sampled_out, manifest.gaps, manifest.gap_bytes):
            manifest.dropped, manifest.sampled_out, manifest.gaps, manifest.gap_bytes = loss
            self._sink.manifest_changed = True

    def _save_note(self, text: str) -> None:
        notes = self._sink.manifest.notes
        if text not in notes and len(notes) < _MAX_NOTES:
            notes.append(text)
            self._sink.manifest_changed = True

    async def keep_confirming(self) -> None:
        while True:
            with trio.move_on_after(link.HEARTBEAT_SECONDS):
                await self._confirm_wanted.wait()
            self._confirm_wanted = trio.Event()
            self._socket.queue(await self.confirmation())
            await trio.sleep(_CONFIRM_PAUSE_SECONDS)

    async def confirmation(self) -> bytes:
        """Sync the recording, and give the packet that says how far it goes."""
        if self._sink.size > self._confirmed or self._sink.manifest_changed:
            self._confirmed = await trio.to_thread.run_sync(self._sink.sync, limiter=sync_limiter())
        return self._end.send(link.LinkConfirm(self._confirmed))

    async def wait_for_silence(self) -> None:
        heard_at = None
        while heard_at != self._socket.heard_at:
            heard_at = self._socket.heard_at
            await trio.sleep_until(heard_at + link.SILENCE_SECONDS - _LAST_WAIT_SECONDS)
            await trio.sleep(_LAST_WAIT_SECONDS)
