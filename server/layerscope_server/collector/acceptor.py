"""Accepts connections until it is stopped, and then sees them out. A collector and a relay each have one."""

import contextlib
import socket

import trio

from layerscope_protocol.link import Refusal
from layerscope_protocol.messages import Layout
from layerscope_protocol.packets import body_schemas
from layerscope_server.collector.connection import Connection
from layerscope_server.collector.destination import Destination, Sender
from layerscope_server.collector.listeners import describe_peer, is_local
from layerscope_server.collector.refusals import RefusedError
from layerscope_server.collector.settings import Admission
from layerscope_server.logs import log

_ACCEPT_RETRY_SECONDS = 0.1
_ACCEPT_BATCH = 32
_ANNOUNCE_AFTER_SECONDS = 0.2  # a runtime that has already exited is not announced as attached


class Acceptor:
    """Serves a `Connection` for each peer of the listeners, and holds their number to `max_connections`."""

    def __init__(self, listeners: list[socket.socket], admission: Admission, destination: Destination) -> None:
        self.connections: set[Connection] = set()
        self.stopping = trio.Event()
        self._listeners, self._admission, self._destination = listeners, admission, destination
        self._in_handshake: dict[Sender, None] = {}  # TCP peers, oldest first
        self._admitted: set[Sender] = set()
        self._bytes_of_closed = 0

    @property
    def bytes_received(self) -> int:
        return self._bytes_of_closed + sum(connection.socket.received for connection in self.connections)

    def admit(self, sender: Sender) -> None:
        """Count it against the limit until `release`, or its end."""
        self._in_handshake.pop(sender, None)
        limit = self._admission.max_connections
        if sender not in self._admitted and len(self._admitted) >= limit:
            raise RefusedError(Refusal.LATER, f"{limit} runtimes are being recorded, which is --max-connections")
        self._admitted.add(sender)

    def release(self, sender: Sender) -> None:
        self._admitted.discard(sender)

    async def run(self) -> None:
        """Returns once it has been stopped, and no runtime could be harmed."""
        body_schemas(Layout())  # built now, and not while a runtime is sending
        async with trio.open_nursery() as background:
            async with trio.open_nursery() as connections:
                await self._accept_until_stopped(connections)
                for connection in self.connections:
                    connection.stop()
                background.start_soon(self._announce_waiting)
            background.cancel_scope.cancel()

    async def _accept_until_stopped(self, connections: trio.Nursery) -> None:
        async with trio.open_nursery() as accepting:
            for listener in self._listeners:
                accepting.start_soon(self._accept, listener, connections)
            await self.stopping.wait()
            accepting.cancel_scope.cancel()
        for listener in self._listeners:
            # Closing would reset whoever is in the backlog. So refuse newcomers, and serve those.
            with listener, contextlib.suppress(OSError):
                if is_local(listener):
                    listener.shutdown(socket.SHUT_RD)
                for _ in range(socket.SOMAXCONN):
                    self._accept_one(listener, connections)

    async def _accept(self, listener: socket.socket, connections: trio.Nursery) -> None:
        failing = False
        while True:
            await trio.lowlevel.wait_readable(listener)
            try:
                for _ in range(_ACCEPT_BATCH):
                    self._accept_one(listener, connections)
            except (BlockingIOError, ConnectionError):
                failing = False
            except OSError as error:
                if not failing:
                    log.error("cannot accept connections for now, so they wait: %s", error.strerror)
                    self._destination.count("accept_error")
                failing = True
                await trio.sleep(_ACCEPT_RETRY_SECONDS)

    def _accept_one(self, listener: socket.socket, connections: trio.Nursery) -> None:
        sock, address = listener.accept()
        peer, local, tls = describe_peer(sock, address), is_local(sock), self._admission.tls
        stream: trio.abc.Stream = trio.SocketStream(trio.socket.from_stdlib_socket(sock))
        if tls and not local:
            stream = trio.SSLStream(stream, tls, server_side=True, https_compatible=True)
        connection = Connection(
            stream, peer=peer, local=local, admission=self._admission, destination=self._destination
        )
        if not local:
            self._in_handshake[connection] = None
        if len(self._in_handshake) > self._admission.max_connections:
            # The oldest goes, so that peers who say nothing cannot keep the others out.
            oldest = next(iter(self._in_handshake))
            del self._in_handshake[oldest]
            oldest.interrupt("too many connections are in their handshake")
        self._destination.count("connection")
        self.connections.add(connection)
        connections.start_soon(self._serve, connection)

    async def _serve(self, connection: Connection) -> None:
        try:
            await connection.serve()
        finally:
            self.connections.remove(connection)
            self._in_handshake.pop(connection, None)
            self.release(connection)
            self._bytes_of_closed += connection.socket.received

    async def _announce_waiting(self) -> None:
        await trio.sleep(_ANNOUNCE_AFTER_SECONDS)
        if names := sorted(connection.name for connection in self.connections if connection.fragile):
            log.warning(
                "Arm NN is still attached (%s), and closing on it can kill its application. "
                "Waiting for it to exit; Ctrl-C again forces the exit",
                ", ".join(names),
            )
