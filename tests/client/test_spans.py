import asyncio
import contextlib
import inspect
import threading
import time

import pytest

from layerscope._spans import declarations
from layerscope_protocol.framing import Framer
from tests.client.programs import chain, leaf


def test_spans_nest_and_their_marks_keep_their_order(client, finish):
    network = client.network("net")
    block = network.layer("block")
    conv = network.layer("conv", parent=block)
    before = time.monotonic_ns()
    with client.span("request"), network.inference():
        with block.run(), conv.run():
            pass
        leaf(client, "argmax")
    after = time.monotonic_ns()

    recording = finish()
    assert recording.paths == [
        "request",
        "request/net",
        "request/net/block",
        "request/net/block/conv",
        "request/net/argmax",
    ]
    marks = [(mark, span) for mark, span in recording.marks if span in recording.spans]
    assert " ".join(span.name for _, span in marks) == "request net block conv conv block argmax argmax net request"
    times = [before, *(getattr(span, mark).timestamp for mark, span in marks), after]
    assert times == sorted(times)
    assert {span.start.thread for span in recording.spans} == {threading.get_native_id()}
    assert not any("task" in span.tags for span in recording.spans)


def test_a_layer_has_its_details(client, finish):
    network = client.network("net")
    block, source = network.layer("block"), network.layer()
    network.layer("conv", inputs=iter([source]), backend="gpu", op="Conv2d", shapes=[(1, 3)], parent=block)
    _, unnamed, conv = (recording := finish()).typed("layer")
    assert unnamed.name == "<Unnamed>"
    assert conv.tags == {"name": "conv", "type": "layer", "operator": "Conv2d", "shapes": "[(1, 3)]"}
    assert [head.name for head in conv.heads["child"]] == ["net", "block"]
    assert conv.heads["connection"] == [unnamed]
    assert recording.typed("workload")[-1].tags["backendId"] == "gpu"


def test_a_badly_declared_layer_is_refused(client):
    network, stranger = client.network("a"), client.network("b").layer("stranger")
    with pytest.raises(ValueError, match=r"the input .*stranger.* is not a layer of .*'a'"):
        network.layer("x", inputs=[stranger])
    with pytest.raises(TypeError, match="parent must be a layer, not 'conv'"):
        network.layer("x", parent="conv")
    with pytest.raises(TypeError, match="inputs must be a list"):
        network.layer("x", inputs=stranger)
    network.unload()
    with pytest.raises(ValueError, match="is unloaded"):
        network.layer("x")


def test_loading_is_a_span_of_its_own_type(client, finish):
    network = client.network("net")
    with network.loading():
        leaf(client, "optimise")
    recording = finish()
    assert recording.span("net").type == "network_load"
    assert recording.paths == ["net", "net/optimise"]


def test_an_exception_marks_its_spans_and_passes_through(client, finish):
    with client.span("outer"), pytest.raises(KeyError), client.span("middle"), client.span("inner"):
        raise KeyError
    assert [span.tags.get("failed") for span in finish().spans] == [None, "KeyError", "KeyError"]


def test_decorators_time_each_call(client, finish):
    network = client.network("net")

    @network.layer("factorial").run()
    def factorial(n):
        """Its own words."""
        return n * factorial(n - 1) if n > 1 else 1

    class Model:
        @network.inference()
        async def infer(self, *, n):
            await asyncio.sleep(0)
            return self.finish(factorial(n))

        @client.span("finish")
        @staticmethod
        def finish(value):
            return -value

    assert asyncio.run(Model().infer(n=2)) == -2
    assert inspect.iscoroutinefunction(Model.infer)
    assert (factorial.__name__, factorial.__doc__) == ("factorial", "Its own words.")
    assert finish().paths == ["net", "net/factorial", "net/factorial/factorial", "net/finish"]


@pytest.mark.parametrize("enabled", [True, False])
def test_a_generator_cannot_be_decorated(connect, tmp_path, enabled):
    def frames():
        yield

    with pytest.raises(TypeError, match="is a generator"):
        connect(tmp_path / "x.bin", enabled=enabled).span("frames")(frames)


def test_explicit_times(client, finish):
    network = client.network("net")
    conv = network.layer("conv")
    with network.inference(start_ns=100, end_ns=900):
        kernel = conv.record(200, 500.0)
    client.record("kernel", 250, 300, parent=kernel, device_time=True)
    conv.record(600, 700, parent=network.record(550, 800))
    with client.span(name="queued", start_ns=5):
        pass

    spans = finish().spans
    assert [(span.path, span.start.timestamp, span.end.timestamp) for span in spans[:5]] == [
        ("net", 100, 900),
        ("net/conv", 200, 500),
        ("net/kernel", 250, 300),  # Its parent had ended, so it names the inference.
        ("net", 550, 800),
        ("net/conv", 600, 700),
    ]
    assert spans[4].parent is spans[3]
    assert ["device_time" in span.tags for span in spans] == [False, False, True, False, False, False]
    assert spans[5].start.timestamp == 5 < spans[5].end.timestamp


@pytest.mark.parametrize(
    "times", [(5, 4), (-1, 4), (0, 1 << 63), ("soon", 4), (float("nan"), 4), (0, float("inf")), (None, 4)]
)
def test_impossible_times_drop_only_their_span(client, finish, times):
    with client.network("net").inference():
        client.record("bad", *times)
    assert finish().paths == ["net"]
    assert client.stats().dropped == 1


def test_an_unknown_option_is_refused(client):
    with pytest.raises(TypeError, match="strat_ns"):
        client.span("x", strat_ns=1)
    with pytest.raises(TypeError, match="name"):
        client.span()


def test_a_span_object_can_be_entered_again_or_misused(client, finish):
    span = client.span("again")
    span.__exit__(None, None, None)
    with span, span:
        pass
    with contextlib.ExitStack() as stack:
        stack.enter_context(span)
    span.__exit__(None, None, None)
    assert finish().paths == ["again", "again/again", "again"]


class Unprintable:
    def __str__(self):
        raise RuntimeError


NAMES = ["é 層 🙂", "a\0b", "tab\t\n\"'\\", "\\u{41}", "name", "layer", "x" * 5000, "é" * 100_000]


def test_any_string_is_a_name(client, finish):
    for name in NAMES:
        network = client.network(name)
        layers = network.layer(name, backend=name, op=name), network.input(name, backend=name)
        with network.inference(), layers[0].run(), layers[1].run(), client.span(name):
            pass
    recording = finish()
    assert [span.name for span in recording.spans] == [name for name in NAMES for _ in range(4)]
    assert [layer.tags["operator"] for layer in recording.typed("layer")[::2]] == NAMES


def test_odd_names_are_made_into_text(client, finish):
    for name in "", None, 7, ["list"], Unprintable(), "\ud800", "y" * 200_000:
        leaf(client, name)
    assert finish().paths == ["<Unnamed>", "<Unnamed>", "7", "['list']", "Unprintable", "\\ud800", "y" * 100_000]


def test_names_are_bounded(client, finish, monkeypatch, caplog):
    monkeypatch.setattr(declarations, "MAX_NAMES", 2)
    for name in "abcda":
        leaf(client, name)
    assert finish().paths == ["a", "b", "<Too many names>", "<Too many names>", "a"]
    assert len(caplog.records) == 1


def test_packets_stay_within_4096_bytes(client, finish):
    chain(client, layers=60)[1](3)
    for number in range(700):
        client.counter(f"{number}")
    sizes = [raw.end - raw.offset for raw in Framer().feed(finish().data).packets if raw.word0 != 0x20000]
    assert 4000 < max(sizes) <= 4096


def test_an_inference_under_way_outlives_unloading(client, finish):
    with client.network("net") as network:
        conv = network.layer("conv")
        inference = network.inference().__enter__()
    with conv.run():
        pass
    inference.__exit__(None, None, None)
    with network.inference(), conv.run():
        pass
    assert finish().paths == ["net", "net/conv"]


@pytest.mark.parametrize(("rate", "kept"), [(0, 0), (0.25, 50), (1, 200)])
def test_sampling_takes_whole_inferences(connect, collector, rate, kept):
    client = connect(collector.address, sample_rate=rate)
    infer = chain(client)[1]
    with client.span("loop"):
        infer(200)
    recording = collector.accept().recording(client)
    count = recording.paths.count("loop/net")
    assert abs(count - kept) <= (rate == 0.25)
    assert recording.paths == ["loop", *count * ["loop/net", "loop/net/layer0", "loop/net/layer1"]]
    assert recording.loss.sampled_out == client.stats().sampled_out == 3 * (200 - count)
    assert client.stats().recorded == len(recording.spans)


def test_sampling_does_not_fall_into_step_with_the_workload(connect, collector):
    client = connect(collector.address, sample_rate=0.5)
    network = client.network("net")
    for number in range(200):
        with network.inference():
            leaf(client, "odd" if number % 2 else "even")
    paths = collector.accept().recording(client).paths
    assert 45 <= paths.count("net/odd") <= 55
    assert 45 <= paths.count("net/even") <= 55


def test_a_spans_times_are_those_of_the_monotonic_clock(client, finish):
    """Over long enough for the compiled kernel to start counting the processor's ticks."""
    around, until = [], time.monotonic() + 0.06
    while time.monotonic() < until:
        for _ in range(5):
            before = time.monotonic_ns()
            with client.span("span"):
                inside = time.monotonic_ns()
            around.append((before, inside, time.monotonic_ns()))
        time.sleep(0.001)
    for span, (before, inside, after) in zip(finish().spans, around, strict=True):
        assert before - 500 <= span.start.timestamp <= inside + 500
        assert inside - 500 <= span.end.timestamp <= after + 500
