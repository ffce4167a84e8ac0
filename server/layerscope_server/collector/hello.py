"""A sender's hello: checking its token, noting what it says of itself, and answering it."""

import hashlib
import hmac

from layerscope_protocol.handshake import Arrival, CollectorEnd
from layerscope_protocol.link import LinkHello, Refusal
from layerscope_protocol.tags import check_tags
from layerscope_server.collector.peer_socket import PeerSocket
from layerscope_server.collector.refusals import RefusedError
from layerscope_server.store.manifest import Manifest

_MAX_HOST_LENGTH = 500


def check_token(wanted: str | None, hello: LinkHello | None) -> None:
    if wanted is None:
        return
    if not hello or not hello.token:
        raise RefusedError(Refusal.TOKEN, "a token is needed, and none was given")
    if not hmac.compare_digest(hello.token.encode(), wanted.encode(errors="backslashreplace")):
        raise RefusedError(Refusal.TOKEN, "wrong token")


def describe_sender(manifest: Manifest, hello: LinkHello) -> None:
    """Only a digest of the stream's id is kept, so reading the store does not let anyone resume it."""
    try:
        manifest.tags = check_tags(hello.tags) | manifest.tags
    except ValueError as error:
        raise RefusedError(Refusal.LATER, str(error)) from None
    manifest.stream_digest = hashlib.sha256(hello.stream_id).hexdigest()
    manifest.host = hello.host[:_MAX_HOST_LENGTH]
    manifest.clock_unix_ns, manifest.clock_monotonic_ns = hello.unix_ns, hello.monotonic_ns


def bytes_owed(hello: LinkHello | None, opening: bytes) -> int:
    """How much of the stream the collector must already have, for the sender to go on."""
    # The handshake has just brought the metadata again, so no more than that need have been kept.
    return hello.confirmed if hello and hello.confirmed > len(opening) else 0


class Answer:
    """The end of the handshake: the ack, and on a link the offset to resume at. It is sent once at most."""

    def __init__(self, socket: PeerSocket, end: CollectorEnd, arrival: Arrival) -> None:
        self.sent = False
        self._socket, self._end, self._arrival = socket, end, arrival

    async def send(self, offset: int) -> None:
        if self.sent:
            return
        self.sent = True
        packets = self._arrival.reply
        if self._arrival.hello:
            packets += self._end.resume(offset)
        await self._socket.send(packets)
