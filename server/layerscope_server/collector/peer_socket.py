"""A peer's socket, with what makes it safe to talk to: it can hold up nobody, and its errors are an end."""

import contextlib
import ssl

import trio

_RECEIVE_SIZE = 1 << 19
_QUEUED_PACKETS = 64
_SEND_SECONDS = 1.0


class PeerSocket:
    """Reads and writes one peer's stream. Each write has a deadline."""

    def __init__(self, stream: trio.abc.Stream) -> None:
        self.received = 0
        self.heard_at = trio.current_time()
        self.tls_error: str | None = None
        self._stream = stream
        self._sending = trio.Lock()
        self._outbox, self._queued = trio.open_memory_channel[bytes](_QUEUED_PACKETS)

    async def receive(self) -> bytes:
        """Empty at the end. A reset is an end too: it is how a peer that left a command unread closes."""
        try:
            data = bytes(await self._stream.receive_some(_RECEIVE_SIZE))
        except trio.BrokenResourceError as error:
            if isinstance(cause := error.__cause__, ssl.SSLError) and not isinstance(cause, ssl.SSLEOFError):
                self.tls_error = (cause.reason or str(cause)).lower().replace("_", " ")
            return b""
        self.received += len(data)
        self.heard_at = trio.current_time()
        return data

    async def drain(self) -> None:
        while await self.receive():
            pass

    def queue(self, packet: bytes) -> None:
        """For `write_queued`. A peer that reads nothing just misses packets."""
        with contextlib.suppress(trio.WouldBlock):
            self._outbox.send_nowait(packet)

    def queue_eof(self) -> None:
        """Close our half after the packets that wait, which asks the peer to leave."""
        self.queue(b"")

    async def write_queued(self) -> None:
        # If the peer has gone, what it sent before still has to be read.
        with contextlib.suppress(trio.BrokenResourceError):
            while packet := await self._queued.receive():
                async with self._sending:
                    # A TLS stream that is cancelled in mid-send cannot carry the last packets.
                    with trio.CancelScope(shield=True, relative_deadline=_SEND_SECONDS) as sending:
                        await self._stream.send_all(packet)
                if sending.cancelled_caught:
                    return
            if isinstance(self._stream, trio.abc.HalfCloseableStream):
                await self._stream.send_eof()

    async def send(self, packets: bytes) -> None:
        with trio.move_on_after(_SEND_SECONDS), contextlib.suppress(trio.BrokenResourceError):
            async with self._sending:
                await self._stream.send_all(packets)

    async def close(self) -> None:
        # A TLS goodbye would wait for the peer's, and the link has an end of its own.
        await trio.aclose_forcefully(self._stream)
