"""A collector that is absent, stalled or restarted, and a queue that is full."""

import os
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from layerscope import _native
from layerscope._sending import sender
from layerscope_protocol.link import LinkLoss
from layerscope_protocol.packets import DeactivateTimeline, PeriodicSelection
from layerscope_protocol.span_records import RECORD
from tests.client.programs import chain, leaf
from tests.client.recording import Recording, tally

SMALL = 32_000


def test_a_full_queue_drops_whole_inferences_and_no_definition(connect, collector, caplog):
    client = connect(collector.address, queue_bytes=SMALL)
    chain(client, layers=4)[1](500)
    _, infer_late = chain(client, name="late")
    leaf(client, "late name")
    assert len(client._queue) * RECORD.size <= SMALL
    peer = collector.accept()
    peer.flush(client)
    infer_late()

    recording, stats = peer.recording(client), client.stats()
    whole = recording.paths.count("net")
    assert 30 < whole < 500
    assert recording.paths[:-3] == whole * ["net", *(f"net/layer{number}" for number in range(4))]
    assert recording.paths[-3:] == ["late", "late/layer0", "late/layer1"]
    assert recording.unfinished == []
    assert stats.recorded == 2504 == len(recording.spans) + stats.dropped
    assert recording.loss.dropped == stats.dropped
    [warning] = caplog.messages
    assert "dropped" in warning


def test_an_inference_that_overflows_is_incomplete(connect, collector):
    client = connect(collector.address, queue_bytes=SMALL)
    chain(client, layers=400)[1]()
    recording = collector.accept().recording(client)
    assert [span.type for span in recording.unfinished] == ["inference"]
    assert len(recording.spans) + recording.loss.dropped == 401


def test_a_dropped_named_span_does_not_take_later_inferences_with_it(connect, collector):
    client = connect(collector.address, queue_bytes=SMALL)
    chain(client)[1](200)
    with client.span("main loop"):
        peer = collector.accept()
        peer.flush(client)
        chain(client, layers=0, name="later")[1]()
    assert peer.recording(client).paths[-1] == "later"


def test_the_bound_holds_as_threads_and_networks_come_and_go(connect, collector):
    client = connect(collector.address, queue_bytes=SMALL)

    def work():
        network, infer = chain(client)
        infer(2)
        network.unload()

    for _ in range(300):
        (thread := threading.Thread(target=work)).start()
        thread.join()
    assert len(client._queue) * RECORD.size <= SMALL
    assert len(client._declarations.networks) < 20
    recording = collector.accept().recording(client)
    assert recording.spans
    assert len(recording.spans) + recording.loss.dropped == 1800


def test_blocking_loses_nothing(connect, collector):
    client = connect(collector.listen(), on_full="block", queue_bytes=4096)
    peer, infer = collector.accept(), chain(client, layers=99)[1]
    with ThreadPoolExecutor() as pool:
        data = pool.submit(peer.drain)
        list(pool.map(infer, [10, 10, 10]))
        client.close(timeout=60)
        assert tally(data.result()) == (3000, LinkLoss())


def test_closing_frees_a_blocked_thread(connect, collector):
    client = connect(collector.address, on_full="block", queue_bytes=4096)
    wait, waiting = client._queue.wait, threading.Event()
    client._queue.wait = lambda: waiting.set() or wait()
    with ThreadPoolExecutor() as pool:
        blocked = pool.submit(chain(client)[1], 1000)
        assert waiting.wait(60)
        assert client.stats().dropped == 0
        client.close(timeout=0.1)
        blocked.result(60)
    assert client.stats().dropped == client.stats().recorded > 0


def test_an_interrupt_reaches_a_blocked_application(connect, collector):
    def interrupt():
        raise KeyboardInterrupt

    client = connect(collector.address, on_full="block", queue_bytes=4096)
    client._queue.wait = interrupt
    with pytest.raises(KeyboardInterrupt):
        chain(client)[1](1000)
    assert client.stats().dropped == 1
    recording = collector.accept().recording(client)
    assert len(recording.spans) + recording.loss.dropped == client.stats().recorded


def test_close_gives_up_on_a_stalled_collector_and_counts_the_rest(connect, collector):
    client = connect(collector.listen())
    peer, infer = collector.accept(link=False), chain(client, layers=99)[1]
    infer(50)
    while client.flush(0.3):
        infer(50)
    client.close(timeout=0.3)
    while not client._sender._stopped:
        time.sleep(0.01)
    stats = client.stats()
    assert stats.dropped > 0
    assert tally(peer.drain())[0] == stats.sent == stats.recorded - stats.dropped


@pytest.mark.parametrize("compact", [False, True])
def test_a_collector_too_slow_for_close_is_told_what_was_dropped(connect, collector, monkeypatch, compact):
    write = sender.SocketTransport.write

    def trickle(transport, data):
        time.sleep(0.01)
        return write(transport, data[: 400 if compact else 1500])

    client = connect(collector.address)
    chain(client, layers=99)[1](inferences := 200 if compact else 50)
    monkeypatch.setattr(sender.SocketTransport, "write", trickle)
    peer = collector.accept(compact=compact)
    with ThreadPoolExecutor() as pool:
        data = pool.submit(peer.drain)
        client.close(timeout=2)
        stored, loss = tally(data.result())
    assert 0 < stored == client.stats().sent < 100 * inferences
    assert loss.dropped == client.stats().dropped == 100 * inferences - stored


def test_a_span_still_open_at_close_is_dropped(client, finish):
    with client.span("open"):
        leaf(client, "done")
        recording = finish()
    leaf(client, "after closing")
    assert (recording.paths, recording.loss.dropped) == (["open/done"], 1)
    assert client.stats() == (2, 1, 0, 1, 0)


@pytest.mark.parametrize("ending", ["half-close", "reset"])
def test_a_restarted_plain_collector_gets_a_whole_new_recording(connect, collector, ending):
    client = connect(collector.listen())
    (network, infer), frames = chain(client), client.counter("frames")
    first = collector.accept(link=False)
    infer()
    client.record("impossible", 2, 1)
    with client.span("main loop"):
        with network.inference():
            leaf(client, "before")
            frames.add(5)
            assert client.flush(60)
            first.obey(PeriodicSelection(10**9, (0,)), DeactivateTimeline())
            if ending == "half-close":
                first.socket.shutdown(socket.SHUT_WR)
                first.drain()
            else:
                first.reset()
            second = collector.accept()
            leaf(client, "after")
        infer()
    frames.add(2)

    old, new = Recording(bytes(first.data)), second.recording(client)
    assert old.paths == ["net", "net/layer0", "net/layer1", "main loop/net/before"]
    assert new.paths == ["net", "net/layer0", "net/layer1"]
    assert new.loss.dropped == 4
    assert client.stats() == (11, 4, 0, 7, 0)
    assert sum(old.samples("frames") + new.samples("frames")) == 7


def test_reconnecting_backs_off(connect, collector, monkeypatch):
    clock, attempts, enough = [0.0], [], threading.Event()

    def refuse(*_):
        attempts.append(clock[0])
        if len(attempts) == 12:
            enough.set()
        raise ConnectionRefusedError

    class VirtualTime:
        sleep = time.sleep

        @staticmethod
        def monotonic():
            return clock[0]

    def wait(_, seconds):
        clock[0] += seconds + 1e-9

    monkeypatch.setattr(sender, "time", VirtualTime)
    monkeypatch.setattr(sender.Sender, "_wait", wait)
    monkeypatch.setattr(sender.SocketTransport, "connect", refuse)
    with connect(collector.address):
        assert enough.wait(60)
    for number in range(11):
        longest = min(0.05 * 2**number, 2)
        assert longest / 2 <= attempts[number + 1] - attempts[number] <= longest + 1e-6


def test_a_close_with_a_timeout_waits_for_the_collector(connect, collector):
    client = connect(collector.address)
    leaf(client, "patient")
    with ThreadPoolExecutor() as pool:
        closed = pool.submit(client.close, 60)
        time.sleep(0.2)  # Long enough, as a rule, for a few refusals.
        assert Recording(collector.accept().drain()).paths == ["patient"]
        closed.result()


def test_a_callback_that_hangs_cannot_hold_up_close(client):
    entered, release = threading.Event(), threading.Event()
    client.counter("stuck", read=lambda: entered.set() or release.wait())
    assert entered.wait(60)
    leaf(client, "behind it")
    client.close(timeout=0.1)
    assert client.stats().dropped == 1
    release.set()


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="there is no /dev/full")
def test_a_full_disk_neither_raises_nor_blocks(connect, caplog):
    client = connect("file:/dev/full", on_full="block", queue_bytes=4096)
    chain(client)[1](100)
    client.close()
    assert client.stats() == (300, 300, 0, 0, 0)
    assert "No space left" in caplog.text


def test_a_process_without_room_for_a_thread_goes_on(connect, tmp_path, monkeypatch, caplog):
    def refuse(*_):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr(_native, "start_thread", refuse)
    with connect(tmp_path / "run.bin", on_full="block", queue_bytes=4096) as client:
        chain(client)[1](100)
    stats = client.stats()
    assert 0 < stats.sent == 300 - stats.dropped < 300
    assert "cannot start the sender" in caplog.text
