"""A peer of the collector, over an in-memory stream."""

import trio
import trio.testing

from layerscope_protocol.framing import Framer
from layerscope_protocol.packets import decode
from layerscope_server.collector.connection import Connection


class Peer:
    def __init__(self, nursery, collector, settings, local):
        self.stream, theirs = trio.testing.memory_stream_pair()
        self.connection = Connection(
            theirs, peer="peer", local=local, admission=settings.admission, destination=collector
        )
        self.closed = False
        self.writes = []
        """The packets of each of the collector's writes."""
        self._store = settings.store
        forward = theirs.send_stream.send_all_hook

        async def note_write():
            data = theirs.send_stream.get_data_nowait()
            self.writes.append([decode(raw) for raw in Framer("little").feed(data).packets])
            await forward()

        theirs.send_stream.send_all_hook = note_write
        nursery.start_soon(self._serve)

    @property
    def recording(self):
        return self._store.recording(self.connection.name)

    def heard(self, kind):
        return [packet for write in self.writes for packet in write if isinstance(packet, kind)]

    async def _serve(self):
        await self.connection.serve()
        self.closed = True

    async def send(self, data):
        await self.stream.send_all(data)
        await trio.sleep(1.5)

    async def leave(self):
        await self.stream.send_eof()
        await trio.sleep(1.5)
        assert self.closed
