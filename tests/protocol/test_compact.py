"""The compact packet: bytes written out by hand, the schema, and the messages that it stands for."""

import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st

from layerscope_protocol import compact, span_encoder
from layerscope_protocol.compact import Edge
from layerscope_protocol.compact_schema import Spans, Step
from layerscope_protocol.framing import Framer, PacketType
from layerscope_protocol.packets import decode, encode
from layerscope_protocol.span_records import END, EXECUTION, INFERENCE
from tests.span_records import random_records

BODY = bytes.fromhex(
    "02000000 0a000000"
    "0d c801 07 04"  # an inference with the GUID 100, on thread 7, of the network 2
    "00 06"  # the next GUID, inside that, of the workload 5
    "13 09"  # its end, which failed with the label 9
    "03"  # the inference's end
    "d00f 0a c801 01"  # 1000, then 5 later, 100 later and 1 earlier
)
EDGES = [
    Edge(INFERENCE, 100, 1000, 7, 2),
    Edge(EXECUTION, 111, 1005, 7, 5, head=100),
    Edge(END, 111, 1105, 7, 9),
    Edge(END, 100, 1104, 7, 0),
]


def packets_of(records, is_compact):
    size = span_encoder.encode(records, 0, {}, buffer := bytearray(), True, is_compact)[0]
    return Framer("little").feed(bytes(buffer[:size])).packets


def test_a_packet_written_by_hand():
    writer = compact.Writer()
    assert not any(map(writer.add, EDGES))
    assert (writer.body(), list(compact.edges_in(BODY))) == (BODY, EDGES)
    steps = [(0x0D, 100, 7, None, None, None, 2), (0, *[None] * 5, 3), (0x13, None, None, 9, *[None] * 3)]
    spans = Spans(2, tuple(itertools.starmap(Step, [*steps, (3, *[None] * 6)])), (1000, 5, 100, -1))
    assert encode(spans)[8:] == BODY


@given(st.randoms(use_true_random=True))
def test_it_stands_for_the_plain_messages_and_fits_its_schema(chance):
    records = random_records(chance, 700 if chance.random() < 0.04 else 20)
    plain, packed = packets_of(records, False), packets_of(records, True)
    assert all(raw.word0 == PacketType.SPANS and len(raw.body) <= 4088 for raw in packed)
    assert [encode(decode(raw))[8:] for raw in packed] == [raw.body for raw in packed]
    again = Framer("little").feed(b"".join(span_encoder.expanded(raw.body)[0] for raw in packed)).packets
    assert b"".join(raw.body for raw in again) == b"".join(raw.body for raw in plain)


@pytest.mark.parametrize(
    ("body", "whole"), [(BODY[:-1], 3), (BODY[:12], 0), (BODY[:13] + b"\x80" + BODY[14:], 1), (b"", 0)], ids=repr
)
def test_damage_keeps_what_came_before(body, whole):
    packets, fault = span_encoder.expanded(body)
    assert fault
    assert packets[8:] == b"".join(span_encoder.messages_of(*edge) for edge in EDGES[:whole])
