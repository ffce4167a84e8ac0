"""The relay's spool, and its forwarder against a real collector."""

import contextlib
import errno
import functools
import os
import socket
from unittest import mock

import pytest
import trio

import layerscope
from layerscope_protocol import link
from layerscope_protocol.framing import Framer, PacketType
from layerscope_protocol.handshake import CollectorEnd
from layerscope_server.collector import connection
from layerscope_server.collector.refusals import RefusedError
from layerscope_server.collector.settings import Admission
from layerscope_server.relay import spool as spool_module
from layerscope_server.relay.forwarder import Forwarder, Upstream
from layerscope_server.relay.service import Relay
from layerscope_server.relay.spool import Spool, SpoolBudget
from layerscope_server.render.packets import as_plain
from layerscope_server.store.captures import open_capture
from layerscope_server.store.manifest import Ending, Manifest
from tests import captures, reports
from tests.client.programs import chain
from tests.server.test_collector import collecting
from tests.streams import Stream

NAME = "20.08/lossy.outfile"
DATA = captures.read(NAME)


def spooled(folder, data, limit=10**6):
    opening = data[: Framer().feed(data).packets[0].end]
    spool = Spool(folder, Manifest(peer="local", process="p", pid=1, software="s"), opening, SpoolBudget(limit))
    spool.create()
    add(spool, data)
    return spool


def add(spool, data):
    framer = Framer("little")
    for piece in captures.pieces(data, 9000):
        spool.append(framer.feed(piece).data)
    spool.close()


def on_disk(spool):
    return sum(path.stat().st_size for path in spool.path.iterdir())


async def deliver(spool, address):
    forwarder = Forwarder(spool, Upstream(*address), lambda _: None)
    forwarder.complete = True
    await forwarder.run()


async def until(condition):
    while not condition():
        await trio.sleep(0.01)


async def test_a_link_that_is_cut_again_and_again_delivers_every_byte_once(store, tmp_path, nursery):
    cuts = iter([5, 190, 500, 100_001, 200_002, 3, 300_003])

    async def cutting_proxy(near):
        async def copy(source, target, allowance):
            with contextlib.suppress(trio.BrokenResourceError):
                while allowance and (data := await source.receive_some(min(allowance, 65536))):
                    await target.send_all(data)
                    allowance -= len(data)
            both.cancel_scope.cancel()

        async with await trio.open_tcp_stream(*address) as far, trio.open_nursery() as both:
            both.start_soon(copy, near, far, next(cuts, 10**9))
            both.start_soon(copy, far, near, 10**9)

    spool = spooled(tmp_path, DATA)
    async with collecting(store) as address:
        [listener] = await nursery.start(
            lambda task_status: trio.serve_tcp(cutting_proxy, 0, host="127.0.0.1", task_status=task_status)
        )
        await deliver(spool, listener.socket.getsockname())
    [recording] = store.recordings()
    with open_capture(recording) as capture:
        assert b"".join(capture.chunks()) == DATA
    assert recording.manifest().resumes >= 4
    assert on_disk(spool) < len(DATA) / 5


async def test_a_full_spool_is_a_gap_and_keeps_definitions(store, tmp_path):
    stream = Stream()
    first, time = stream.chain(["in", "early", "out"]), 0
    for _ in range(1000):
        time = stream.run(first, time, [1, 2, 3])
    late = stream.chain(["in2", "late", "out2"])
    data = stream.take()
    spool = spooled(tmp_path, data)
    assert 800_000 < on_disk(spool) < 10**6
    assert (spool.manifest.gaps, spool.manifest.gap_bytes) == (1, len(data) - spool.size)

    async with collecting(store) as address, trio.open_nursery() as nursery:
        forwarder = Forwarder(spool, Upstream(*address), lambda _: None)
        nursery.start_soon(forwarder.run)
        await until(lambda: on_disk(spool) < 200_000)
        stream.run(late, time, [4, 5, 6])
        add(spool, stream.take())
        forwarder.complete = True
    report = reports.of(store.find("latest"))
    assert reports.layers(report)["late"] == 5
    assert 500 < reports.layers(report, "count")["early"] < 1000
    assert (report["loss"]["gaps"], report["loss"]["gap_bytes"]) == (1, spool.manifest.gap_bytes)
    assert "spool was full" in report["notes"][0]


async def test_runtimes_that_a_full_spool_turned_away_are_told_of_even_after_a_restart(store, tmp_path):
    spooled(tmp_path, DATA[:833]).finish(Ending.CLOSED)
    opening = DATA[: Framer().feed(DATA).packets[0].end]
    for listeners in [socket.create_server(("127.0.0.1", 0))], [socket.create_server(("127.0.0.1", 0))]:
        with listeners[0], socket.socket() as nobody:
            nobody.bind(("127.0.0.1", 0))
            relay = Relay(listeners, Admission(), Upstream(*nobody.getsockname()), tmp_path, 20_000)
            async with trio.open_nursery() as nursery:
                nursery.start_soon(relay.run)
                await until(lambda relay=relay: relay._forwarders)
                with pytest.raises(RefusedError):
                    await relay.open_sink(mock.Mock(), Manifest(peer="", process="", pid=2, software=""), opening, 0)
                nursery.cancel_scope.cancel()
    [path] = tmp_path.glob("*/spool.json")
    async with collecting(store) as address:
        await deliver(Spool.load(path.parent, SpoolBudget(10**6)), address)
    assert (
        reports.of(store.find("latest"))["notes"][0]
        == "The relay's spool was full, so 2 later runtimes went unrecorded."
    )


@pytest.mark.parametrize("is_older", [False, True])
async def test_a_runtime_sends_compact_packets_only_if_the_relays_collector_reads_them(
    store, tmp_path, monkeypatch, is_older
):
    monkeypatch.setattr(connection, "CollectorEnd", functools.partial(CollectorEnd, accept_compact=not is_older))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setblocking(False)
        async with collecting(store) as address, trio.open_nursery() as nursery:
            relay = Relay([listener], Admission(), Upstream(*address), tmp_path, 10**7)
            nursery.start_soon(relay.run)
            client = layerscope.connect(f"127.0.0.1:{listener.getsockname()[1]}")
            await until(lambda: store.recordings() and (is_older or client._sender._connection.stream.is_compact))
            chain(client, layers=9)[1](30)
            await trio.to_thread.run_sync(client.close)
            await until(lambda: not relay._forwarders)
            nursery.cancel_scope.cancel()
    recording = store.find("latest")
    with open_capture(recording) as capture:
        data = b"".join(capture.chunks())
    assert any(raw.word0 == PacketType.SPANS for raw in Framer().feed(data).packets) != is_older
    assert reports.of(recording)["recording"]["spans"] == 300
    (plain := tmp_path / "plain.bin").write_bytes(b"".join(as_plain(captures.pieces(data, 999))))
    assert all(raw.word0 != PacketType.SPANS for raw in Framer().feed(plain.read_bytes()).packets)
    assert reports.layers(reports.of(plain)) == reports.layers(reports.of(recording))


async def test_a_compact_spool_waits_rather_than_go_to_an_older_collector(store, tmp_path, monkeypatch, caplog):
    spool = spooled(tmp_path, DATA[:833])
    spool.is_compact = True
    spool.finish(Ending.CLOSED)
    async with collecting(store) as address, trio.open_nursery() as nursery:
        with monkeypatch.context() as older:
            older.setattr(connection, "CollectorEnd", functools.partial(CollectorEnd, accept_compact=False))
            nursery.start_soon(deliver, Spool.load(spool.path, SpoolBudget(10**6)), address)
            await until(lambda: "upgrade it" in caplog.text)
            assert not store.recordings()
    assert len(store.recordings()) == 1


def test_a_full_disk_is_a_gap_too(tmp_path, monkeypatch):
    def fail(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    spool = spooled(tmp_path, DATA[:833])
    monkeypatch.setattr(spool_module, "append_whole", fail)
    add(spool, DATA[833:])
    assert (spool.size, spool.manifest.gaps, spool.manifest.gap_bytes) == (833, 1, len(DATA) - 833)


async def test_a_spool_that_a_killed_relay_left_is_sent(store, tmp_path):
    spool = spooled(tmp_path, DATA)
    with max(spool.path.glob("0*.bin")).open("ab") as file:
        file.write(DATA[833:900])
    assert os.stat(spool.path).st_mode & 0o077 == 0
    loaded = Spool.load(spool.path, budget := SpoolBudget(10**6))
    async with collecting(store) as address:
        await deliver(loaded, address)
    report = reports.of(store.find("latest"))
    reports.assert_matches(report, captures.expected(NAME))
    assert "relay was killed" in report["notes"][0]
    loaded.remove()
    assert (budget.used, spool.path.exists()) == (0, False)


@pytest.mark.parametrize("restarted", [False, True])
async def test_a_collector_that_has_lost_the_recording_gets_the_networks_again(store, tmp_path, restarted):
    cut = next(raw.offset for raw in Framer().feed(DATA).packets if raw.offset > 400_000 and len(raw.body) == 156)
    spool = spooled(tmp_path, DATA[:cut])
    async with collecting(store) as address:
        await deliver(spool, address)
        before = reports.of(store.find("latest"))["networks"][0]["inferences"]["count"]
        store.remove(store.recordings())
        add(spool, DATA[cut:])
        if restarted:
            spool.start_new_stream()
            spool.finish(Ending.CLOSED)
            spool = Spool.load(spool.path, SpoolBudget(10**6))
        await deliver(spool, address)
    report = reports.of(store.find("latest"))
    assert set(reports.layers(report, "count").values()) == {120 - before}
    assert not any(report["loss"].values())


async def test_a_collector_that_goes_silent_is_given_up_on(tmp_path, nursery, monkeypatch, caplog):
    monkeypatch.setattr(link, "SILENCE_SECONDS", 0.05)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        nursery.start_soon(deliver, spooled(tmp_path, DATA[:833]), silent.getsockname())
        await until(lambda: "the collector was silent" in caplog.text)
        nursery.cancel_scope.cancel()
