"""The compiled ingest kernel against its twin, and both against the schemas."""

import itertools
import struct

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from layerscope_protocol import span_encoder
from layerscope_protocol.describing import DescriptionWriter
from layerscope_protocol.errors import RemoteProtocolError
from layerscope_protocol.framing import MAX_BODY, PacketType, frame
from layerscope_protocol.layers import LayerDefinition
from layerscope_protocol.messages import (
    Entity,
    Event,
    EventClass,
    Label,
    Layout,
    Link,
    Relationship,
    decode_messages,
    encode_message,
)
from layerscope_protocol.span_records import FIRST_GUID, GUID_STRIDE
from layerscope_server.timeline import codes, twin
from layerscope_server.timeline.codes import Counts, Fact, Role
from tests import captures
from tests.span_records import random_records
from tests.streams import Stream

layouts = st.builds(Layout, st.sampled_from(["little", "big"]), st.sampled_from([4, 8]))
ROLE = 1000  # plus a role, the GUID of its label
# Each type, the common ones more often, and one role that is not a type.
TYPES = [*sorted(codes.ENTITY_TYPES), Role.INFERENCE, *[Role.WORKLOAD_EXECUTION] * 3, Role.WORKLOAD, Role.NAME]


def random_messages(chance):
    """Plausible steps in an implausible order, over so few GUIDs that they meet."""
    guids = [*range(chance.choice([4, 12, 40])), codes.NONE, 1024, 2048]
    yield from (Label(ROLE + role, text.decode()) for role, text in enumerate(codes.ROLE_TEXTS, 1))
    for link in range(chance.randrange(400)):
        one, other, time = chance.choice(guids), chance.choice(guids), chance.choice([*range(60), 1 << 63])
        life = ROLE + chance.choice([Role.START_OF_LIFE, Role.END_OF_LIFE] * 5 + [Role.NAME])
        retention = Relationship(
            Link.RETENTION, link % 50, other, one, chance.choice([0, ROLE + Role.CHILD, ROLE + Role.EXECUTION_OF])
        )
        mark = [Event(time, link, 100 + link % 3), Relationship(Link.EXECUTION, link, one, 100 + link % 3, life)]
        kind = ROLE + chance.choice(TYPES)
        yield from chance.choice(
            [
                *[[Entity(one), Relationship(Link.LABEL, link, one, kind, ROLE + Role.TYPE), retention]] * 3,
                *[[retention]] * 2,
                *[mark] * 5,
                mark[:1],
                mark[1:],
                [Relationship(Link.LABEL, link, one, other, ROLE + chance.randrange(Role.NAME, len(Role)))],
                [Label(one, chance.choice(["", "x", "layer", "abcd"])), EventClass(other, life)],
            ]
        )


def outcome(cls, packets, layout, bounds, restart_as=None):
    kernel, seen = cls(codes.ROLE_TEXTS, *bounds, b""), []
    for packet in packets:
        found = kernel.scan(memoryview(packet), 0, layout.order == "big", layout.thread_id_size)
        seen.append((found, kernel.take(True), kernel.take(False), kernel.counts(), kernel.state()))
        if restart_as:
            kernel = restart_as(codes.ROLE_TEXTS, *bounds, kernel.state())
    return seen


@settings(max_examples=60)
@given(st.randoms(use_true_random=True), layouts, st.sampled_from([(3, 1, 2), (10, 2, 4), (1000, 1000, 1000)]))
def test_kernel_equals_twin_and_each_resumes_the_other(compiled, chance, layout, bounds):
    messages = [encode_message(message, layout) for message in random_messages(chance)]
    packets = [frame(PacketType.TIMELINE, b"".join(some), layout.order) for some in captures.pieces(messages, 37)]
    expected = outcome(twin.Ingest, packets, layout, bounds)
    assert outcome(compiled, packets, layout, bounds) == expected
    assert outcome(compiled, packets, layout, bounds, restart_as=twin.Ingest) == expected
    assert outcome(twin.Ingest, packets, layout, bounds, restart_as=compiled) == expected


@given(st.randoms(use_true_random=True), st.sampled_from([(1, 1, 2), (10, 2, 4), (1000, 1000, 1000)]), st.booleans())
def test_compact_packets_do_what_plain_ones_do_and_both_stop_at_the_same_damage(compiled, chance, bounds, is_damaged):
    describer = DescriptionWriter(itertools.count(10))
    describer.open_timeline()
    describer.network(1)
    describer.layer(1, LayerDefinition(2, 3, "layer", "", "", "", 0, ()))
    opening, records = describer.take(), random_records(chance, 60, [1, 3, 3, 900, FIRST_GUID + GUID_STRIDE])
    opening = opening[8 + struct.unpack_from("<4xI", opening)[0] :]  # without the directory
    plain, packed = bytearray(), bytearray()
    for buffer in plain, packed:
        del buffer[span_encoder.encode(records, 0, {}, buffer, True, buffer is packed)[0] :]
    for _ in range(3 * is_damaged):
        packed[chance.randrange(8, len(packed))] = chance.choice([0, 3, 4, 16, 0x80, 0xFF])
    found = outcome(compiled, [opening, packed], Layout(), bounds)
    assert found == outcome(twin.Ingest, [opening, packed], Layout(), bounds)
    assert is_damaged or found[1][1:] == outcome(compiled, [opening, plain], Layout(), bounds)[1][1:]


@given(st.randoms(use_true_random=True), layouts)
def test_damaged_packets_stop_both_where_the_schemas_stop(compiled, chance, layout):
    body = bytearray(b"".join(encode_message(m, layout) for m in list(random_messages(chance))[:60]))
    for _ in range(3):
        body[chance.randrange(len(body))] = chance.choice([0, 1, 3, 4, 5, 255])
    body = bytes(body[: len(body) - chance.choice([0, 0, 1, 5, 30])])
    try:
        list(decode_messages(body, layout, 8))
        stops = []
    except RemoteProtocolError as error:
        stops = [error.offset]
    packets = [frame(PacketType.TIMELINE, body, layout.order)]
    [found] = outcome(compiled, packets, layout, (50, 5, 4))
    assert [found] == outcome(twin.Ingest, packets, layout, (50, 5, 4))
    assert [at for fact, at, _, _ in struct.iter_unpack("4Q", found[0][1]) if fact == Fact.UNREADABLE] == stops


@pytest.mark.parametrize(("size", "read"), [(MAX_BODY, True), (MAX_BODY + 1, False)])
def test_both_have_the_framers_limit(compiled, size, read):
    packet = struct.pack("<II", PacketType.TIMELINE, size) + b"\xff" * size
    for cls in compiled, twin.Ingest:
        assert outcome(cls, [packet], Layout(), (9, 9, 9))[0][0][0] == read * len(packet)


def timeline_of(stream):
    stream.commit()
    return [packet for packet in stream.packets if packet.startswith(b"\0\0\1\4")]


def test_state_does_not_grow_with_the_recording(compiled):
    stream = Stream()
    chain = stream.chain(["input", "relu", "output"])
    for time in range(0, 300_000, 1000):
        stream.run(chain, time, [1, 2, 3])
        stream.inference(chain[0], time)  # whose end is lost
    seen = outcome(compiled, timeline_of(stream), Layout(), (20, 20, 20))
    sizes = [len(state) for *_, state in seen]
    assert max(sizes[len(sizes) // 2 :]) == max(sizes[: len(sizes) // 2])
    counts = Counts(*seen[-1][3])
    assert counts.evicted_inferences + counts.open_inferences == 300
    assert sum(len(inferences[0]) for _, inferences, *_ in seen) == 300


def test_damaged_state_is_refused(compiled):
    state = outcome(compiled, timeline_of(Stream()), Layout(), (9, 9, 9))[-1][-1]
    for cls in compiled, twin.Ingest:
        for damaged in state[:-8], state[:3], state + bytes(8):
            with pytest.raises(ValueError, match="damaged"):
                cls(codes.ROLE_TEXTS, 9, 9, 9, damaged)
