"""Attributes and usage, as they stand in the stream."""

import enum
import fractions
import gc
import mmap
import time

import pytest

from layerscope._spans import twin_usage
from layerscope_protocol.packets import Ack, Attributes
from tests.client.recording import Recording


def sent(recording, *, usage=False):
    """By the span's name, as pairs of a kind and a text."""
    found = {}
    for each in (each for packet in recording.of(Attributes) for each in packet.attributes):
        if (each.kind == "u") == usage:
            found.setdefault(recording.things[each.span].name, {})[each.key] = each.kind, each.value
    return found


def test_they_are_given_at_the_start_or_at_any_time(client, finish):
    network, given = client.network("net"), {"request": "a1b2"}
    early = client.span("early", attributes=given)
    early.set("before", 1)
    with early, network.inference(attributes={"batch": 8}) as inference:
        inference.set("share", 0.25)
    inference.set("cached", False)
    client.record("late", 1, 2, attributes={"absent": None, "n": -3})
    client.span("decorated", attributes={"n": 2})(lambda: None)()
    assert given == {"request": "a1b2"}
    assert sent(finish()) == {
        "early": {"request": ("s", "a1b2"), "before": ("i", "1")},
        "net": {"batch": ("i", "8"), "share": ("f", "0.25"), "cached": ("b", "false")},
        "late": {"n": ("i", "-3")},
        "decorated": {"n": ("i", "2")},
    }


class Size(enum.IntEnum):
    LARGE = 3


class Hostile:
    def __str__(self):
        raise RuntimeError


def test_no_value_harms_the_application(client, finish):
    values = {
        "long": "é" * 300,
        "k" * 100: "tab\tline\nnul\0 \ud800",
        "huge": 10**30,
        "enum": Size.LARGE,
        "ratio": fractions.Fraction(1, 2),
        "list": [1],
        "hostile": Hostile(),
        "": 1,
    }
    with client.span("odd", attributes=values), client.span("no mapping", attributes=7):
        pass
    assert sent(finish()) == {
        "odd": {
            "long": ("s", "é" * 256),
            "k" * 64: ("s", "tab\tline\nnul\\x00 \\ud800"),
            "huge": ("s", str(10**30)),
            "enum": ("i", "3"),
            "ratio": ("f", "0.5"),
            "list": ("s", "[1]"),
        }
    }


def test_distinct_ids_declare_nothing_and_survive_small_batches(connect, tmp_path):
    def record(count):
        with connect(path := tmp_path / f"{count}.bin", queue_bytes=8192, on_full="block") as client:
            for number in range(count):
                client.record("request", 1, 2, attributes={"request": f"{number:0100}"})
        return Recording(path.read_bytes())

    few, many = record(1), record(200)
    assert many.labels == few.labels
    assert [int(each.value) for packet in many.of(Attributes) for each in packet.attributes] == list(range(200))


def test_a_span_that_is_sampled_out_sends_none(connect, tmp_path):
    with connect(tmp_path / "half.bin", sample_rate=0.5) as client:
        network = client.network("net")
        for number in range(10):
            network.record(1, 2, attributes={"n": number}).set("m", number)
    recording = Recording((tmp_path / "half.bin").read_bytes())
    spans = [each.span for packet in recording.of(Attributes) for each in packet.attributes]
    assert spans == [span.guid for span in recording.spans for _ in "nm"]
    assert len(recording.spans) == 5


@pytest.mark.parametrize("kind", ["inference", "named span"])
def test_a_full_queue_drops_the_span_that_lacks_one(connect, collector, kind):
    client = connect(collector.address, queue_bytes=4096)
    with client.network("net").inference() if kind == "inference" else client.span("request") as span:
        for number in range(1000):
            span.set("n", number)
    assert (client.stats().dropped, len(client._queue) <= client._queue.capacity) == (1, True)
    assert collector.accept().recording(client).spans == []


@pytest.mark.parametrize("peer_is", ["a collector", "a relay", "another program"])
def test_only_layerscope_is_sent_them(connect, collector, peer_is):
    client = connect(collector.listen())
    peer = collector.accept(link=peer_is == "a collector", ack=peer_is != "another program")
    if peer_is == "another program":
        peer.send(Ack())
    client.record("request", 1, 2, attributes={"n": 1})
    recording = peer.recording(client)
    assert (recording.paths, bool(sent(recording))) == (["request"], peer_is != "another program")


def test_an_inference_says_what_its_thread_used(client, finish, kernel, request):
    def touch():
        with mmap.mmap(-1, 300 * mmap.PAGESIZE) as memory:
            memory[:: mmap.PAGESIZE] = bytes(300)

    for name, work in {"sleep": lambda: time.sleep(0.02), "touch": touch, "collect": gc.collect}.items():
        with client.network(name).inference():
            work()
    with client.network("told").inference(start_ns=1, end_ns=10**9):
        time.sleep(0.001)
    found = sent(finish(), usage=True)
    used = {name: {key: int(value) for key, (_, value) in own.items()} for name, own in found.items()}
    assert (used["sleep"]["off_cpu_ns"] > 19_000_000, used["sleep"]["waits"] > 0) == (True, True)
    assert used["touch"]["page_faults"] >= 300
    assert "told" not in used
    if "compiled" in request.node.name and kernel.COMPILED:
        assert used["collect"]["gc_ns"] > 0


def test_a_wait_just_after_an_inference_is_not_its_time_off_the_cpu(monkeypatch):
    before = twin_usage.Reading(time_ns=10, cpu_ns=0, page_faults=0, preemptions=0, waits=0)
    monkeypatch.setattr(twin_usage, "_read", lambda: before._replace(time_ns=9_000_000, cpu_ns=700_000))
    monkeypatch.setattr(twin_usage, "_resident_bytes", lambda: 0)
    assert twin_usage.used_since(before, 0, 1_000_000) == {"off_cpu_ns": 300_000}
