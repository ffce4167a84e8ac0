"""The outbox's account of spans, wherever a batch is cut, and its memory."""

import pytest

from layerscope._sending.outbox import Outbox, SpanLedger

START = 100
# Without its parent link a span is 220 bytes, so a packet has 18 and the start of the next.
PACKET = 8 + 18 * 220
SIZE = 3 * 8 + 50 * 220


@pytest.fixture
def ledger():
    return SpanLedger(0)


@pytest.fixture
def outbox(kernel, ledger):
    queue, outbox = kernel.Queue(1000, 1.0), Outbox(ledger, START, 1 << 20)
    for _ in range(50):
        with queue.site(0, 0, 1, 1, -1).open():
            pass
    size, spans, _, _ = kernel.encode(queue.take(1000), 0, {}, batch := outbox.lend_buffer())
    outbox.add_spans(batch, size, spans)
    outbox.add(b"next")
    return outbox


def first_packet(outbox):
    return 8 + int.from_bytes(outbox.peek()[4:8], "little")


def write_all(outbox):
    data = b""
    while outbox:
        data += (piece := bytes(outbox.peek()))
        outbox.advance(len(piece))
    return data


@pytest.mark.parametrize(("written", "sent"), [(0, 0), (1, 18), (PACKET, 18), (SIZE - 1, 50)])
def test_dropping_spans_finishes_the_packet_under_way(outbox, ledger, written, sent):
    outbox.advance(written)
    outbox.drop_unwritten_spans()
    assert write_all(outbox).endswith(b"next")
    assert (ledger.sent, ledger.lost, outbox.held) == (sent, 50 - sent, 0)


@pytest.mark.parametrize(("written", "whole"), [(0, 0), (1, 0), (5000, 18), (SIZE - 1, 36), (SIZE, 50)])
@pytest.mark.parametrize("keeps", [False, True])
def test_abandoning_counts_whole_packets(outbox, ledger, written, whole, keeps):
    outbox.awaits_confirms = keeps
    outbox.advance(written)
    outbox.abandon()
    assert (ledger.sent, ledger.unconfirmed, ledger.lost) == (whole * (not keeps), whole * keeps, 50 - whole)


def test_only_a_written_packet_boundary_is_believed(outbox, ledger):
    outbox.awaits_confirms, boundary = True, START + first_packet(outbox)
    outbox.advance(5000)
    assert [offset for offset in range(START + SIZE + 9) if outbox.confirm(offset)] == [START, boundary]
    assert [offset for offset in range(START + SIZE + 9) if outbox.rewind(offset)] == [boundary]
    outbox.abandon()
    assert (ledger.sent, ledger.unconfirmed, ledger.lost) == (18, 0, 32)


def test_what_an_earlier_connection_wrote_is_never_dropped(outbox, ledger):
    outbox.awaits_confirms = True
    data = write_all(outbox)
    assert outbox.rewind(START)
    outbox.drop_unwritten_spans()
    assert write_all(outbox) == data
    assert outbox.confirm(START + len(data))
    assert (ledger.sent, ledger.lost, outbox.held) == (50, 0, 0)
