"""The client beside a real Arm NN runtime."""

import os
import weakref

import pytest

import layerscope
from layerscope import _client
from layerscope._spans import declarations
from layerscope_protocol.counter_directory import CounterDirectory
from layerscope_protocol.framing import Framer
from layerscope_protocol.labels import Further
from layerscope_protocol.messages import Entity, Event, Label, Relationship, TimelineDirectory
from layerscope_protocol.metadata import LINK_PACKET_VERSIONS
from layerscope_protocol.packets import Ack, Timeline
from tests import captures
from tests.client.programs import chain
from tests.client.recording import Recording


def run_as_armnn(client, names, inferences):
    network = client.network()
    layers = [network.input(names[0], backend="CpuRef")]
    for name in names[1:-1]:
        layers.append(network.layer(name, inputs=layers[-1:], backend="CpuRef"))
    layers.append(network.output(names[-1], inputs=layers[-1:], backend="CpuRef"))
    for _ in range(inferences):
        with network.inference():
            for layer in layers:
                with layer.run():
                    pass


def outline(recording):
    """Every message in order, with labels as their text, and other GUIDs numbered as they come."""
    pid, numbers = str(recording.packets[0].pid), {}

    def name(guid):
        text = recording.labels.get(guid)
        return "PID" if text == pid else text or numbers.setdefault(guid, len(numbers))

    return [
        (message.kind, name(message.head), name(message.tail), name(message.attribute))
        if isinstance(message, Relationship)
        else (type(message), name(message.guid))
        for message in recording.messages
        if not (isinstance(message, Label) and message.text in list(Further))
    ]


def sizes(recording):
    return [raw.end - raw.offset for raw in Framer().feed(recording.data).packets]


def test_the_messages_are_those_of_arm_nn(connect, collector):
    """To a collector that is not layerscope's, which is not told of the machine."""
    client = connect(collector.listen())
    peer = collector.accept(link=False, ack=False)
    peer.send(Ack())
    run_as_armnn(client, ["input", "conv", "relu", "pool", "softmax", "output"], 3)
    ours, real = peer.recording(client), Recording(captures.read("20.08/conv3"))
    assert len(ours.spans) == 21
    assert outline(ours) == outline(real)


def test_the_stream_opens_as_that_of_arm_nn(finish):
    ours, real = finish(), Recording(captures.read("20.08/conv3"))
    metadata = ours.packets[0]
    assert (metadata.info, metadata.software) == ("layerscope", f"layerscope {layerscope.__version__}")
    assert (metadata.pid, metadata.packet_versions) == (os.getpid(), LINK_PACKET_VERSIONS)
    assert [type(packet) for packet in ours.packets[1:4]] == [CounterDirectory, TimelineDirectory, Timeline]
    assert ours.packets[2:4] == real.packets[2:4]
    assert sizes(ours)[2:4] == [451, 460]


def test_packet_sizes(connect, collector):
    # Nothing is encoded before the ack, so the sender cannot cut in during an inference.
    client = connect(collector.address)
    run_as_armnn(client, ["input", "activation", "output"], 1)
    run_as_armnn(client, ["input", "", "activation", "output"], 1)
    found = sizes(collector.accept(link=False).recording(client))
    assert found[-6:] == [
        164,
        164,
        976 + 8 * 4,
        164,
        164,
        1228 + 10 * 4,
    ]


def test_an_input_layer_outside_an_inference_gets_its_own_workload(client, finish):
    network = client.network("net")
    with network.inference():
        late = network.input("late")
        late.record(1, 2)
    late.record(3, 4)
    recording = finish()
    assert recording.paths == ["net", "net/late", "late"]
    assert len(recording.typed("workload")) == 2


def test_nothing_is_sent_when_profiling_is_off(connect, tmp_path):
    client = connect(tmp_path / "capture.bin", enabled=False)
    run_as_armnn(client, ["input", "conv", "output"], 1)
    client.counter("frames").add()
    assert client.span("decorated")(chain) is chain
    assert client.flush()
    client.close()
    assert client.stats() == (0, 0, 0, 0, 0)
    assert list(tmp_path.iterdir()) == []


def test_unloading_succeeds_once_and_ends_the_network_after_its_spans(client, finish):
    network, infer = chain(client)
    infer()
    assert (network.unload(), network.unload()) == (True, False)
    recording = finish()
    assert recording.marks[-1] == ("end", *recording.typed("network"))
    assert len(recording.spans) == 3


@pytest.mark.parametrize("records", [1, 2, 4, 5, 7])
def test_a_network_ends_after_its_spans_wherever_a_batch_is_cut(connect, collector, monkeypatch, records):
    monkeypatch.setattr(_client, "_MAX_BATCH_BYTES", records * _client._ENCODED_BYTES)
    client = connect(collector.address)  # Nothing leaves the queue before the ack.
    for name in "first", "second":
        network, infer = chain(client, name=name)
        infer()
        network.unload()
    recording = collector.accept(link=False).recording(client)
    ends = [thing for mark, thing in recording.marks if mark == "end"]
    assert len(recording.typed("network")) == 2
    for network, inference in zip(recording.typed("network"), recording.typed("inference"), strict=True):
        assert ends.index(inference) < ends.index(network)


def test_repeated_loading_and_unloading_leaks_nothing(client, finish, monkeypatch):
    alive = weakref.WeakSet()

    class Watched(declarations.NetworkDefinition):
        def __init__(self, *arguments):
            super().__init__(*arguments)
            alive.add(self)

    monkeypatch.setattr(declarations, "NetworkDefinition", Watched)
    capacity = client._queue.capacity
    for _ in range(50):
        network, infer = chain(client)
        infer()
        network.unload()
    assert client.flush(60)
    assert len(alive) == 1
    assert client._queue.capacity == capacity
    recording = finish()
    assert [bool(network.end) for network in recording.typed("network")] == 50 * [True]
    assert len(recording.spans) == 150


def test_no_guid_is_used_twice(client, finish):
    run_as_armnn(client, ["input", "conv", "output"], 2)
    client.record("kernel", 1, 2, device_time=True)
    guids = [each.guid for each in finish().messages if isinstance(each, Entity | Event | Relationship)]
    assert len(set(guids)) == len(guids)
    assert max(guids) < 1 << 63
