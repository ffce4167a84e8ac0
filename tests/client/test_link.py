"""A stream over a link: confirms, resuming, refusals, silence and the end."""

import os
import random
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import layerscope
from layerscope._sending import sender
from layerscope_protocol import link
from layerscope_protocol.framing import Framer, PacketType
from layerscope_protocol.link import LinkConfirm, LinkEnd, LinkLoss, LinkRefuse, LinkResume, Refusal
from layerscope_protocol.messages import TimelineDirectory
from layerscope_protocol.packets import Ack, DeactivateTimeline, PeriodicCapture, PeriodicSelection, RequestDirectory
from tests.client.programs import chain, leaf
from tests.client.recording import Recording, tally

INFERENCE = ["net", "net/layer0", "net/layer1"]


@pytest.fixture
def kernel(monkeypatch):
    """The link is the same on both kernels, so one will do."""
    monkeypatch.setattr(sender, "FIRST_RETRY", 0.002)
    monkeypatch.setattr(sender, "LAST_RETRY", 0.02)


@pytest.fixture
def client(connect, collector):
    return connect(collector.listen())


def read_unconfirmed(peer, spans):
    peer.confirms = False
    while tally(bytes(peer.data))[0] < spans:
        assert peer.read()


def test_the_hello_has_the_host_clock_token_and_tags(connect, collector, monkeypatch):
    monkeypatch.setenv("LAYERSCOPE_TOKEN", "from the environment")
    monkeypatch.setenv("LAYERSCOPE_TAGS", "model=v2, board=a53")
    for token, shown in (None, "from the environment"), ("sesame", "sesame"), ("", ""):
        before = time.monotonic_ns()
        client = connect(collector.listen(), token=token, tags={"model": "v3"})
        peer = collector.accept()
        hello = peer.hello
        assert (hello.token, hello.host, hello.confirmed) == (shown, os.uname().nodename, 0)
        assert dict(hello.tags) == {"model": "v3", "board": "a53"}
        assert before <= hello.monotonic_ns <= time.monotonic_ns()
        assert hello.unix_ns > 1.6e18
        peer.finish(client)
        assert peer.ended
    assert len({peer.hello.stream_id for peer in collector.peers}) == 3


@pytest.mark.parametrize(
    ("name", "value"), [("LAYERSCOPE_TAGS", "no value"), ("LAYERSCOPE_TOKEN", 300 * "sesame")], ids=["tags", "token"]
)
def test_a_bad_variable_is_ignored(connect, collector, monkeypatch, caplog, name, value):
    monkeypatch.setenv(name, value)
    client = connect(collector.listen(), tags={"kept": "yes"})
    (peer := collector.accept()).finish(client)
    assert (peer.hello.token, peer.hello.tags) == ("", (("kept", "yes"),))
    assert f"{name} is ignored" in caplog.text
    assert "sesame" not in caplog.text


def test_a_bad_tag_is_named():
    with pytest.raises(ValueError, match="'a b'"):
        layerscope.connect(enabled=False, tags={"a b": "c"})


@pytest.mark.parametrize("kept", ["what it confirmed", "all it read"])
def test_a_resumed_stream_goes_on_as_if_nothing_had_happened(client, collector, kept, caplog):
    (network, infer), frames = chain(client), client.counter("frames")
    first = collector.accept()
    first.obey(PeriodicSelection(10_000, (0,)))
    client.record("impossible", 2, 1)
    first.flush(client)
    confirmed = bytes(first.data)
    with network.inference():
        frames.add(5)
        leaf(client, "before")
        read_unconfirmed(first, 1)
        while not sum(Recording(bytes(first.data)).samples("frames")):
            first.read()
        first.reset()
        second = collector.accept(stored=first.data if kept == "all it read" else confirmed)
        leaf(client, "after")
    infer()
    frames.add(2)
    while second.expect(PeriodicCapture).values != ((0, 2),):
        pass

    recording = second.recording(client)
    assert second.hello.stream_id == first.hello.stream_id
    assert 0 < second.hello.confirmed <= len(confirmed)
    assert recording.paths == ["net", "net/before", "net/after", *INFERENCE]
    assert len(recording.of(TimelineDirectory)) == 1
    assert sum(recording.samples("frames")) == 7
    assert first.loss == second.loss == LinkLoss(dropped=1)
    assert client.stats() == (7, 1, 0, 6, 0)
    assert "not confirmed" not in caplog.text


@pytest.mark.parametrize(("link", "compact"), [(True, True), (True, False), (False, False)])
def test_compact_packets_go_only_to_a_collector_that_reads_them(client, collector, link, compact):
    chain(client)[1]()
    data = collector.accept(link=link, compact=compact).finish(client)
    assert any(raw.word0 == PacketType.SPANS for raw in Framer().feed(data).packets) == compact
    assert Recording(data).paths == INFERENCE


def test_a_compact_stream_does_not_go_on_with_an_older_collector(client, collector):
    infer = chain(client)[1]
    infer()
    (first := collector.accept()).flush(client)
    first.reset()
    with pytest.raises(AssertionError):
        collector.greet(compact=False)  # It hangs up before its hello.
    infer()
    second = collector.accept(compact=False)
    data = second.finish(client)
    assert second.hello.stream_id != first.hello.stream_id
    assert all(raw.word0 != PacketType.SPANS for raw in Framer().feed(data).packets)
    assert (Recording(data).paths, client.stats().sent) == (INFERENCE, 6)


def test_a_deactivated_timeline_stays_so(client, collector):
    (first := collector.accept()).obey(DeactivateTimeline())
    first.reset()
    (second := collector.accept(stored=first.data)).obey()
    leaf(client, "while off")
    assert second.recording(client).paths == []


@pytest.mark.parametrize("queue_bytes", [4096, 200_000])
def test_cuts_at_random_lose_and_double_nothing(connect, collector, queue_bytes):
    client, dice = connect(collector.listen(), on_full="block", queue_bytes=queue_bytes), random.Random(queue_bytes)
    stored, inferences = None, queue_bytes // 1000

    def work():
        chain(client, layers=99)[1](inferences)
        client.close(60)

    with ThreadPoolExecutor() as pool:
        done = pool.submit(work)
        while True:
            peer = collector.accept(stored=stored)
            peer.confirms, durable = True, len(peer.data)
            # The first three end too soon to take the whole stream.
            for _ in range(dice.randrange(30 if len(collector.peers) > 3 else 2)):
                beats = peer.heartbeats
                if peer.ended or not peer.read(dice.randrange(1, queue_bytes // 4)):
                    break
                durable = len(peer.data) if peer.heartbeats > beats else durable
            # A client that has nothing more to deliver need not come back after a cut.
            while not peer.ended and tally(bytes(peer.data))[0] == 100 * inferences:
                assert peer.read()
            if peer.ended:
                break
            peer.reset()
            ends = [durable + raw.end for raw in Framer("little").feed(bytes(peer.data[durable:])).packets]
            stored = peer.data[: dice.choice([durable, *ends])]
        done.result()
    assert len(collector.peers) > 3
    assert tally(peer.drain()) == (100 * inferences, LinkLoss())
    assert client.stats() == (100 * inferences, 0, 0, 100 * inferences, 0)


def test_a_full_window_pauses_encoding_and_asks_for_a_confirm(connect, collector):
    client = connect(collector.listen(), queue_bytes=100_000)
    peer, infer = collector.accept(), chain(client, layers=9)[1]
    peer.flush(client)
    peer.confirms, beats, before = False, peer.heartbeats, len(peer.data)
    infer(500)
    while peer.heartbeats == beats:
        peer.read()
    peer.send(*500 * [RequestDirectory()])
    assert not client.flush(0.05)
    assert len(peer.data) - before <= 25_000
    assert client._sender._connection.stream.outbox.held <= 25_000 + 4096  # A buffer grows by a packet.
    peer.confirms = True
    peer.send(LinkConfirm(len(peer.data)))
    stored, loss = tally(peer.finish(client))
    assert (stored, loss.dropped) == (client.stats().sent, 5000 - stored)
    assert 0 < stored < 5000


def test_flush_waits_for_the_confirm(client, collector):
    peer = collector.accept()
    leaf(client, "span")
    read_unconfirmed(peer, 1)
    assert not client.flush(0.05)
    assert client.stats() == (1, 0, 0, 0, 0)
    peer.send(LinkConfirm(len(peer.data)))
    assert client.flush(60)
    assert client.stats().sent == 1
    peer.confirms = True
    peer.finish(client)


@pytest.mark.parametrize("cause", ["refusal", "plain collector", "too low", "too high", "mid-packet"])
def test_a_stream_that_cannot_go_on_gives_way_to_a_new_one(client, collector, cause, caplog):
    first, infer = collector.accept(), chain(client)[1]
    infer()
    first.flush(client)
    confirmed = len(first.data)
    infer(2)
    read_unconfirmed(first, 9)
    first.reset()
    offsets = {"too low": len(first._end.opening), "too high": len(first.data) + 8, "mid-packet": confirmed + 4}
    if cause == "refusal":
        collector.greet().send(LinkRefuse(Refusal.NEW_STREAM, "it was pruned"))
    elif cause in offsets:
        collector.greet().send(LinkResume(offsets[cause]), Ack())
    last = collector.accept(link=cause != "plain collector")
    infer()
    assert last.recording(client).paths == INFERENCE
    assert last.loss is None
    assert last.hello is None or (last.hello.stream_id != first.hello.stream_id and last.hello.confirmed == 0)
    assert client.stats() == (12, 0, 0, 6, 6)
    assert "not confirmed" in caplog.text


@pytest.mark.parametrize("lie", ["too high", "mid-packet", "noise"])
def test_a_false_confirm_only_ends_the_connection(client, collector, lie):
    first = collector.accept()
    opening = bytes(first.data)
    chain(client)[1]()
    read_unconfirmed(first, 3)
    first.send(LinkEnd(), LinkConfirm(1))
    if lie == "noise":
        first.socket.sendall(16 * b"\xff")
    else:
        first.send(LinkConfirm(1 << 63 if lie == "too high" else len(first.data) - 4))
    second = collector.accept(stored=opening)
    assert client.stats() == (3, 0, 0, 0, 0)
    assert second.recording(client).paths == INFERENCE
    assert client.stats() == (3, 0, 0, 3, 0)


@pytest.mark.parametrize("refusal", [Refusal.LATER, Refusal.TOKEN, 99])
def test_other_refusals_keep_the_stream(connect, collector, caplog, refusal):
    client = connect(collector.listen(), token="sesame")
    first = collector.accept()
    chain(client)[1]()
    read_unconfirmed(first, 3)
    first.send(LinkRefuse(refusal, "sesame will not do"))
    for _ in range(2):
        collector.greet().send(LinkRefuse(refusal, "again"))
    assert collector.accept(stored=first.data).recording(client).paths == INFERENCE
    assert len({peer.hello.stream_id for peer in collector.peers}) == 1
    [warning] = caplog.messages
    assert "will not do" in warning
    assert "sesame" not in warning + repr(client) + repr(vars(client))


def test_an_idle_client_beats_and_leaves_a_silent_collector(client, collector, monkeypatch):
    monkeypatch.setattr(link, "HEARTBEAT_SECONDS", 0.01)
    first = collector.accept()
    while first.heartbeats < 3:
        assert first.read()
    leaf(client, "span")
    read_unconfirmed(first, 1)
    with monkeypatch.context() as patch:
        patch.setattr(link, "SILENCE_SECONDS", 0.1)
        first.drain()
        collector.greet(link=False).drain()
    assert collector.accept(stored=first.data).recording(client).paths == ["span"]


def test_a_plain_collector_may_be_silent(client, collector, monkeypatch):
    (peer := collector.accept(link=False)).obey()
    monkeypatch.setattr(link, "SILENCE_SECONDS", 0)
    for _ in range(2):
        peer.obey()
        leaf(client, "span")
    assert peer.recording(client).paths == ["span", "span"]


def test_what_close_gave_up_on_is_unconfirmed(client, collector, caplog):
    peer = collector.accept()
    chain(client)[1]()
    read_unconfirmed(peer, 3)
    client.close(timeout=0.2)
    assert client.stats() == (3, 0, 0, 0, 3)
    assert not client.flush()
    [warning] = caplog.messages
    assert "not confirmed" in warning


def test_close_outlasts_a_restart_and_repeats_its_end(client, collector, monkeypatch):
    monkeypatch.setattr("layerscope._lifecycle.CLOSE_TIMEOUT", 60)
    first, frames = collector.accept(), client.counter("frames")
    first.flush(client)
    first.reset()
    chain(client)[1]()
    frames.add(4)
    with ThreadPoolExecutor() as pool:
        closed = pool.submit(client.close)
        for _ in range(5):
            collector.greet().reset()
        second = collector.accept(stored=first.data)
        second.confirms = False
        while not second.ended:
            assert second.read()
        second.reset()
        recording = Recording(collector.accept(stored=first.data).drain())
        closed.result()
    assert (recording.paths, recording.samples("frames")) == (INFERENCE, [4])
    assert client.stats() == (3, 0, 0, 3, 0)


def test_close_does_not_wait_for_a_collector_that_has_everything(client, collector):
    peer = collector.accept()
    leaf(client, "span")
    peer.flush(client)
    collector.socket.close()
    peer.reset()
    client.close(timeout=3600)
    assert client.stats() == (1, 0, 0, 1, 0)
