"""Every capture from a real Arm NN gives exactly the figures that an independent decoder found."""

import io
import json
import random

import pytest

from layerscope_protocol.messages import Layout
from layerscope_protocol.packets import encode
from layerscope_server.timeline.indexer import Indexer
from tests import captures, reports
from tests.benchmarks.collector import BIG

each_capture = pytest.mark.parametrize("name", captures.NAMES)


@each_capture
@pytest.mark.usefixtures("each_kernel")
def test_report(name):
    reports.assert_matches(reports.of(captures.path(name)), captures.expected(name))


@pytest.mark.skipif(not BIG.exists(), reason="the large capture is not part of the project; set BIG_CAPTURE")
def test_report_of_a_large_compressed_capture():
    reports.assert_matches(reports.of(BIG), json.loads(BIG.with_name("big.json").read_text()))


@pytest.mark.parametrize("name", ["20.08/counters", "23.08/late_activate"])
@pytest.mark.parametrize("layout", [Layout("big"), Layout("big", 8), Layout("little", 8)], ids=str)
@pytest.mark.usefixtures("each_kernel")
def test_other_byte_orders_and_thread_ids(name, layout):
    data = bytearray(b"".join(encode(packet, layout) for packet in captures.packets(captures.read(name))))
    at = 0
    while (at := data.find(b"\x04\x08\x04", at + 1)) > 0:  # each timeline directory's opening
        if b"declareLabel" in data[at : at + 32]:
            data[at + 2] = layout.thread_id_size
    reports.assert_matches(reports.of(bytes(data)), captures.expected(name) | {"bytes": len(data)})


def index(data, sizes, *, restart):
    indexer, source, columns = Indexer(), io.BytesIO(data), {}
    while source.tell() < len(data):
        piece = io.BytesIO(source.read(next(sizes))) if restart else source
        for batch in indexer.read(lambda buffer, piece=piece: piece.readinto(buffer[: next(sizes)])):
            for number, column in enumerate(column for table in batch[:3] for column in table):
                columns[number] = columns.get(number, b"") + column
        if restart:
            indexer = Indexer(io.BytesIO(b"".join(indexer.checkpoint())))
    return columns, indexer.summary, {name: list(rows) for name, rows in indexer.definitions.tables().items()}


@each_capture
@pytest.mark.usefixtures("each_kernel")
def test_the_index_is_the_same_however_bytes_are_split(name):
    data, chance = captures.read(name), random.Random(name)
    whole = index(data, iter(lambda: len(data), None), restart=False)
    assert index(data, iter(lambda: 1 + len(data) // 20_000, None), restart=False) == whole
    assert index(data, iter(lambda: chance.randint(1, len(data) // 10), None), restart=True) == whole


@pytest.mark.parametrize(
    ("name", "note"),
    [
        ("20.08/counters_only", "m_TimelineEnabled"),
        ("20.08/late_ack", "start the collector first"),
        ("20.08/lossy", "Packets are missing"),
    ],
)
def test_notes(name, note):
    [found] = reports.of(captures.path(name))["notes"]
    assert note in found


def test_a_clean_capture_accounts_for_all_its_time():
    report = reports.of(captures.path("20.08/conv3"))
    assert report["notes"] == []
    assert not any(report["loss"].values())
    assert report["networks"][0]["other"]["unattributed_ns"] == 1507514 - 1459580


def test_counters_have_their_directorys_fields():
    counters = {counter["id"]: counter for counter in reports.of(captures.path("20.08/rich_directory"))["counters"]}
    keys = "name", "device", "core", "kind", "unit", "multiplier"
    assert [counters[8][key] for key in keys] == ["Cycles", "quad core", 3, "delta", "cycles", 2.5]
    assert [counters[9][key] for key in keys] == ["Heat", "single", None, "level", None, 0.001]
