"""The collector over real sockets, with its real indexer."""

import contextlib
import random
import socket
import struct

import psutil
import pytest
import trio

from layerscope_server.collector.listeners import listening, parse_address
from layerscope_server.collector.service import Collector
from layerscope_server.collector.settings import Settings
from layerscope_server.errors import InputError
from tests import captures, reports


@contextlib.asynccontextmanager
async def collecting(store, address="127.0.0.1:0"):
    with listening([address], armnn=False) as listeners:
        collector = Collector(listeners, Settings(store, segment_bytes=100_000))
        async with trio.open_nursery() as nursery:
            nursery.start_soon(collector.run)
            yield listeners[0].getsockname()[:2]
            collector.stop()


async def replay(address, data, largest=10**9):
    chance = random.Random(len(data))
    async with await trio.open_tcp_stream(*address) as stream:
        at = 0
        while at < len(data):
            await stream.send_all(data[at : (at := at + chance.randint(1, largest))])
        await stream.send_eof()
        async for _ in stream:
            pass


async def test_every_capture_at_once_in_odd_pieces_among_bad_peers(store):
    async def misbehave(address, data):
        with contextlib.suppress(trio.BrokenResourceError):
            await replay(address, data)

    async with collecting(store) as address, trio.open_nursery() as nursery:
        for name in captures.NAMES:
            nursery.start_soon(replay, address, data := captures.read(name), 3 + len(data) // 300)
        for data in b"", b"\x16\x03\x01" * 9999, bytes(4) + b"\xff" * 4 + b"4TIE":
            nursery.start_soon(misbehave, address, data)
    expected = {captures.expected(name)["bytes"]: captures.expected(name) for name in captures.NAMES}
    for recording in store.recordings():
        assert recording.unindexed(recording.parts()) == []
        report = reports.of(recording)
        reports.assert_matches(report, expected.pop(report["recording"]["bytes"]))
    assert expected == {}


async def test_ipv6(store, missing):
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError as error:
        missing(f"no IPv6 on loopback: {error}")
    async with collecting(store, "[::1]:0") as address:
        await replay(address, captures.read("20.08/conv3"))
    assert store.find("latest").manifest().peer.startswith("[::1]:")


async def test_a_peer_that_resets_while_still_in_the_backlog_is_recorded(store):
    async with collecting(store) as address:
        with socket.create_connection(address) as sock:
            sock.sendall(captures.read("20.08/conv3"))
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    reports.assert_matches(reports.of(store.find("latest")), captures.expected("20.08/conv3"))


async def test_a_killed_indexer_is_restarted(store, caplog):
    async with collecting(store) as address:
        await replay(address, captures.read("20.08/lossy"))
        [indexer] = [
            child for child in psutil.Process().children() if "layerscope_server.upkeep.indexer" in child.cmdline()
        ]
        indexer.kill()
        await replay(address, captures.read("20.08/lossy.outfile"))
    assert "restarting it" in caplog.text
    assert [recording.unindexed(recording.parts()) for recording in store.recordings()] == [[], []]


def test_addresses():
    assert parse_address("[::]:1") == ("::", 1)
    assert parse_address("7317") == parse_address(":7317") == ("127.0.0.1", 7317)
    for bad in "", "host", "::1", "host:65536", "host:-1", "host:²":
        with pytest.raises(InputError, match="HOST:PORT"):
            parse_address(bad)
