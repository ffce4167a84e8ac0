"""Streams with known times, and the exact figures that they must give."""

import itertools
import math
import random

import pytest

from layerscope_server.timeline import codes
from tests import reports
from tests.streams import LABEL, Stream, label_guid

pytestmark = pytest.mark.usefixtures("each_kernel")


@pytest.fixture
def stream():
    return Stream(info="layerscope")


def layer_with_workload(stream, network, name):
    return stream.workload(stream.layer(network, name))


def test_percentiles_first_inference_and_warmup(stream):
    chain, time = stream.chain(["input", "conv", "output"]), 0
    durations = [9000, *random.Random(0).sample(range(100, 5000), 249)]
    for duration in durations:
        time = stream.run(chain, time, [1, duration, 2])
    data = stream.take()
    for warmup in 0, 5:
        [network] = reports.of(data, warmup=warmup)["networks"]
        kept, conv, inferences = durations[warmup:], network["layers"][1], network["inferences"]
        ranked = sorted(kept)
        for percent in 50, 95, 99:
            assert conv[f"p{percent}_ns"] == ranked[math.ceil(len(kept) * percent / 100) - 1]
        assert (conv["count"], conv["total_ns"], conv["self_ns"]) == (len(kept), sum(kept), sum(kept))
        assert (conv["min_ns"], conv["max_ns"], conv["first_ns"]) == (min(kept), max(kept), kept[0])
        assert conv["mean_ns"] == round(sum(kept) / len(kept))
        assert (inferences["count"], inferences["first_ns"]) == (len(kept), kept[0] + 43)
        assert (inferences["rest"]["count"], inferences["rest"]["max_ns"]) == (len(kept) - 1, max(kept[1:]) + 43)
        assert network["other"]["unattributed_ns"] == 40 * len(kept)


def test_nested_layers_and_named_spans_get_self_time(stream):
    network = stream.network("net")
    block = stream.layer(network, "block")
    conv = stream.layer(network, "conv")
    stream.retain(block, conv, "child")
    stream.tag(conv, "Conv2d", "operator")
    stream.tag(conv, "1x3x8x8", "shapes")
    of_block, of_conv = stream.workload(block), stream.workload(conv)
    request, copy = (stream.typed("workload", name=name) for name in ("request", "copy"))

    outer = stream.span(request, start=0)
    inference = stream.inference(network, 100, parent=outer)
    running = stream.span(of_block, inference, 110)
    stream.span(of_conv, running, 120, 150, tags={"failed": "ValueError"})
    stream.span(copy, running, 150, 155)
    stream.mark(running, "end", 190)
    stream.mark(inference, "end", 200)
    stream.mark(outer, "end", 1000)

    report = reports.of(stream.take())
    [network] = report["networks"]
    assert reports.layers(report, "self_ns") == {"block": 45, "conv": 30}
    assert network["name"] == "net"
    assert network["other"] == {
        "named_spans_ns": 5,
        "unknown_layers_ns": 0,
        "inner_networks_ns": 0,
        "unattributed_ns": 20,
        "without_layers_ns": 0,
        "other_layers_ns": 0,
    }
    assert [network["layers"][1][key] for key in ("parent", "op", "shapes", "failed")] == [
        block,
        "Conv2d",
        "1x3x8x8",
        1,
    ]
    assert [(s["name"], s["total_ns"], s["self_ns"]) for s in report["spans"]] == [
        ("request", 1000, 900),
        ("copy", 5, 5),
    ]
    assert not any(report["loss"].values())


@pytest.mark.parametrize("max_intervals", [4, codes.MAX_INTERVALS])
def test_children_that_overlap_or_outlive_their_parent_count_once(stream, monkeypatch, max_intervals):
    monkeypatch.setattr(codes, "MAX_INTERVALS", max_intervals)
    chance = random.Random(1)
    starts = chance.sample(range(0, 2000, 2), 150)
    children = [(start, start + chance.choice([1, 3, 9, 9, 9, 9, 9, 61])) for start in starts] + [(1990, 2501)]
    outer, inner = (stream.typed("workload", name=name) for name in ("outer", "inner"))
    parent = stream.span(outer, start=0)
    spans = {}
    marks = [(time, life, child) for child in children for time, life in zip(child, ("start", "end"), strict=True)]
    for time, life, child in sorted([*marks, (2000, "parent", ())]):
        if life == "start":
            spans[child] = stream.span(inner, parent, time)
        else:
            stream.mark(spans.get(child, parent), "end", time)
    covered = set(itertools.chain.from_iterable(range(start, min(end, 2000)) for start, end in children))
    assert {s["name"]: s["self_ns"] for s in reports.of(stream.take())["spans"]}["outer"] == 2000 - len(covered)


def test_children_with_explicit_times_may_come_in_any_order(stream):
    network = stream.network()
    workload = layer_with_workload(stream, network, "node")
    inference = stream.inference(network, 0)
    for start, end in (70, 90), (10, 30), (20, 40):
        stream.span(workload, inference, start, end)
    stream.mark(inference, "end", 100)
    assert reports.of(stream.take())["networks"][0]["other"]["unattributed_ns"] == 50


def test_device_time_and_load_time_stay_apart(stream):
    network = stream.network()
    host, device = (layer_with_workload(stream, network, name) for name in ("launched", "gpu only"))
    load = stream.span(network, start=0, kind="network_load")
    stream.span(host, load, 10, 400)
    stream.mark(load, "end", 500)
    inference = stream.inference(network, 1000)
    launch = stream.span(host, inference, 1000)
    stream.span(host, launch, 1005, 1075, tags={"device_time": "true"})
    stream.mark(launch, "end", 1020)
    stream.span(device, inference, 1050, 1090, tags={"device_time": "true"})
    stream.mark(inference, "end", 1100)
    [network] = reports.of(stream.take())["networks"]
    keys = "count", "self_ns", "first_ns", "device_ns", "device_time"
    assert [[layer[key] for key in keys] for layer in network["layers"]] == [
        [1, 20, 20, 70, False],
        [1, 40, 40, 40, True],
    ]
    assert (network["load_ns"], network["other"]["unattributed_ns"]) == (500, 40)


def test_every_kind_of_loss_is_counted(stream):
    network = stream.network()
    workload = layer_with_workload(stream, network, "conv")
    inference = stream.inference(network, 0, 100)
    stream.inference(network, 200)
    stream.span(workload, inference, start=10)
    stream.span(workload, inference, end=10)
    stream.span(workload, inference, 30, 20)
    stream.span(999_999, stream.inference(network, 300), 310, 317)
    stream.mark(888_888, "end", 5)
    stream.message("IQIQ", 4, 5, 7, 777_777)
    stream.packet(0xF0010000, stream.pack("4Q", 11, 12, 0, 0))
    report = reports.of(stream.take())
    assert report["loss"] == {
        "incomplete_inferences": 2,
        "incomplete_executions": 3,
        "executions_without_layer": 1,
        "dropped": 11,
        "sampled_out": 12,
        "stray_events": 2,
        "unreadable_packets": 0,
        "gaps": 0,
        "gap_bytes": 0,
    }
    assert report["undescribed"]["executions"]["total_ns"] == report["networks"][0]["other"]["unknown_layers_ns"] == 7


def test_a_span_that_outlasts_many_inferences_is_not_evicted(stream, monkeypatch):
    monkeypatch.setattr(codes, "MAX_OPEN", 10)
    monkeypatch.setattr(codes, "MAX_SPENT", 10)
    slow, chain = stream.inference(stream.network(), 0), stream.chain(["input", "relu", "output"])
    for time in range(0, 10_000, 100):
        stream.run(chain, time, [1, 2, 3])
    stream.mark(slow, "end", 20_000)
    report = reports.of(stream.take())
    assert reports.layers(report) == {"input": 100, "relu": 200, "output": 300}
    assert not any(report["loss"].values())


@pytest.mark.parametrize("described", [3, 2, 1])
def test_activation_that_is_interleaved_late_or_cut_short(described):
    stream = Stream()
    network, *guids = itertools.islice(stream.guids, 7)
    layers, workloads = guids[:3], guids[3:]

    def run():
        inference = stream.inference(network, 0)
        for duration, workload in zip((1, 10, 100), workloads, strict=True):
            stream.span(workload, inference, 0, duration)
        stream.mark(inference, "end", 200)

    run()
    stream.typed("network", network)
    for layer, name in list(zip(layers, "abc", strict=True))[:described]:
        stream.layer(network, name, guid=layer)
        for workload in workloads:
            stream.workload(layer, workload)
        run()
    report = reports.of(stream.take())
    runs = described + 1
    assert reports.layers(report) == dict([("a", runs), ("b", 10 * runs), ("c", 100 * runs)][:described])
    assert report["loss"]["executions_without_layer"] == runs * (3 - described)


def test_a_layer_may_have_several_workloads(stream):
    network = stream.network()
    layer = stream.layer(network, "split")
    workloads = [stream.workload(layer) for _ in range(3)]
    for workload in workloads * 2:
        stream.span(workload, stream.inference(network, 0, 9), 0, 5)
    assert reports.layers(reports.of(stream.take())) == {"split": 30}


def test_labels_whose_hashes_collide_keep_their_own_texts(stream):
    network = stream.network()
    for name in "one", "two":
        stream.link(LABEL, layer := stream.typed("layer"), stream.label(name, guid=1 << 63), label_guid("name"))
        stream.retain(network, layer, "child")
    assert list(reports.layers(reports.of(stream.take()))) == ["one", "two"]


@pytest.mark.parametrize(("info", "shown"), [("layerscope", "é"), ("ArmNN", r"\u{e9}")])
def test_only_our_own_clients_names_are_unescaped(info, shown):
    stream = Stream(info=info)
    stream.chain([r"\u{e9}"])
    assert list(reports.layers(reports.of(stream.take()))) == [shown]


def test_a_bad_message_costs_only_the_rest_of_its_packet(stream):
    chain = stream.chain(["input", "relu", "output"])
    before = stream.take()
    stream.packet(0x04010000, stream.pack("IQI", 1, 5, 77) + bytes(6))
    stream.packet(0x0C000000, bytes(9))
    stream.packet(0x20000000, b"a packet of the future")
    stream.packet(0x04010000, b"")
    stream.run(chain, 0, [1, 2, 3])
    report = reports.of(before + stream.take())
    assert reports.layers(report) == {"input": 1, "relu": 2, "output": 3}
    assert report["loss"]["unreadable_packets"] == 2
    assert f"byte {len(before) + 20}: timeline message id 77" in report["notes"][0]
    assert f"byte {len(before) + 30}: bad periodic capture" in report["notes"][1]


def test_periodic_and_per_job_samples_stay_apart(stream):
    for time, value in (20, 5), (10, 7):
        stream.packet(0x0C000000, stream.pack("QHI", time, 3, value))
    for word0 in 0x0C080000, 0x0C090000:
        stream.packet(word0, stream.pack("QQHI", 30, 1, 3, 1000))
    [counter] = reports.of(stream.take())["counters"]
    keys = "name", "samples", "total", "min", "mean", "max", "last", "job_samples"
    assert [counter[key] for key in keys] == ["counter 3", 2, 12, 5, 6, 7, 5, 2]
