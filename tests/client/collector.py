"""A collector for tests, on a real socket. It reads only when a test says so, and so can stall at will."""

import contextlib
import select
import socket
import struct
from concurrent.futures import ThreadPoolExecutor

from layerscope_protocol.framing import Framer
from layerscope_protocol.handshake import CollectorEnd
from layerscope_protocol.link import LinkConfirm, LinkEnd, LinkHeartbeat, LinkLoss
from layerscope_protocol.packets import PerJobSelection, decode, encode
from tests.client.recording import Recording

PATIENCE = 60
"""Seconds. It only ends a test that would hang."""


class Collector:
    def __init__(self, family=socket.AF_INET, address=("127.0.0.1", 0), *, tls=None):
        self.socket = socket.socket(family)
        self.socket.settimeout(PATIENCE)
        self.socket.bind(address)
        self.peers = []
        self.tls = tls

    @property
    def address(self):
        """Connections to it are refused until `listen` or `accept`."""
        host, port = self.socket.getsockname()[:2]
        return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"

    def listen(self):
        self.socket.listen()
        return self.address

    def greet(self, *, link=True, compact=True):
        """The next connection, read up to its metadata, or with `link` up to its hello."""
        self.socket.listen()
        connection = self.socket.accept()[0]
        connection.settimeout(PATIENCE)
        connection = self.tls.wrap_socket(connection, server_side=True) if self.tls else connection
        self.peers.append(peer := Peer(connection, link, compact))
        while not (peer.hello if link else peer.reply):
            assert peer.read()
        return peer

    def accept(self, *, ack=True, link=True, stored=None, compact=True):
        """`stored` is what a collector already has of the stream."""
        peer = self.greet(link=link and ack, compact=compact)
        if link and ack:
            peer.resume(stored or peer.data)
        elif ack:
            peer.socket.sendall(peer.reply)
        return peer

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for each in self.socket, *(peer.socket for peer in self.peers):
            each.close()


class Peer:
    def __init__(self, connection, link, compact):
        self.socket = connection
        self.data = bytearray()
        """The stream, without link packets."""
        self.reply = b""
        self.hello = self.loss = None
        self.heartbeats = 0
        self.ended = False
        self.confirms = True
        self._end = CollectorEnd(accept_link=link, accept_compact=compact)
        self._framer = Framer("little")
        self._unseen = []

    def read(self, most=1 << 20):
        data = self.socket.recv(most)
        arrival = self._end.receive(data)
        assert self._end.error is None
        self.reply += arrival.reply
        if arrival.reply and self._end.linked:
            self.data += self._end.opening
            self.socket.sendall(arrival.reply)
        self.data += (capture := b"".join(arrival.capture))
        self._unseen += self._framer.feed(capture).packets
        self.hello = arrival.hello or self.hello
        heard = {type(packet): packet for packet in arrival.link}
        self.loss = heard.get(LinkLoss, self.loss)
        self.heartbeats += LinkHeartbeat in heard
        self.ended |= LinkEnd in heard
        if self.confirms and heard.keys() - {LinkLoss}:
            with contextlib.suppress(OSError):  # The client may have given up.
                self.send(LinkEnd() if self.ended else LinkConfirm(len(self.data)))
        return bool(data)

    def resume(self, stored):
        self.data = bytearray(stored)
        self.socket.sendall(self._end.resume(len(stored)))

    def reset(self):
        self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        self.socket.close()

    def flush(self, client):
        """Read and confirm for as long as the client's `flush` takes."""
        with ThreadPoolExecutor() as pool:
            flushed = pool.submit(client.flush, PATIENCE)
            while not flushed.done():
                if select.select([self.socket], [], [], 0.002)[0]:
                    assert self.read()
        assert flushed.result()

    def send(self, *commands):
        self.socket.sendall(b"".join(map(encode, commands)))

    def expect(self, kind):
        """The next packet of this type."""
        while True:
            while self._unseen:
                if isinstance(packet := decode(self._unseen.pop(0)), kind):
                    return packet
            assert self.read(), f"the stream ended without a {kind.__name__}"

    def obey(self, *commands):
        """Send commands, and wait until they have been acted on, as the echo of one more shows."""
        self.send(*commands, PerJobSelection())
        self.expect(PerJobSelection)

    def drain(self):
        """Read to the end, and give the stream. The last loss packet follows it, as in a capture file."""
        with contextlib.suppress(ConnectionResetError):
            while self.read():
                pass
        self.socket.close()
        return bytes(self.data) + (encode(self.loss) if self.loss else b"")

    def finish(self, client):
        """Close the client while reading, and give the bytes of the whole stream."""
        with ThreadPoolExecutor() as pool:
            data = pool.submit(self.drain)
            client.close(timeout=PATIENCE)
            return data.result()

    def recording(self, client):
        return Recording(self.finish(client))
