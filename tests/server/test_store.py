import contextlib
import gzip
import json
import os
import queue
import shutil

import pyarrow.parquet as pq
import pytest

from layerscope_protocol.framing import Framer
from layerscope_server.errors import InputError
from layerscope_server.store import indexing
from layerscope_server.store.appender import Appender
from layerscope_server.store.captures import open_capture
from layerscope_server.store.compression import zstd
from layerscope_server.store.folder import Store
from layerscope_server.store.importing import import_capture
from layerscope_server.store.manifest import Ending, Manifest
from layerscope_server.upkeep import indexer as worker
from tests import captures, reports

NAME = "20.08/two_threads"
DATA = captures.read(NAME)


def append(store, data=DATA):
    appender = Appender(
        store, Manifest(peer="test", process="driver", pid=17365, software="Armnn 22.0"), segment_bytes=30_000
    )
    framer = Framer()
    for piece in captures.pieces(data, 5000):
        appender.append(framer.feed(piece).data)
    appender.append(framer.pending)
    return appender


def catch_up(store, *noticed):
    notices = queue.SimpleQueue()
    for notice in *noticed, None:
        notices.put(notice)
    worker.Worker(store).run(notices)


def capture_of(recording):
    with open_capture(recording) as capture:
        return b"".join(capture.chunks())


@pytest.fixture
def recording(store):
    appender = append(store)
    appender.finish(Ending.CLOSED)
    return appender.recording


def test_the_report_is_the_same_at_every_stage_of_indexing(recording):
    stages = 0
    while not stages or indexing.index_next(recording) or indexing.compress_next(recording):
        reports.assert_matches(reports.of(recording), captures.expected(NAME))
        assert capture_of(recording) == DATA
        stages += 1
    assert stages == 1 + 2 * len(recording.segments()) > 5


def test_files_are_plain_zstd_and_parquet(store, recording):
    catch_up(store)
    segments = [zstd.decompress(path.read_bytes()) for path in sorted(recording.capture.iterdir())]
    assert b"".join(segments) == DATA
    for segment in segments:
        assert Framer("little").feed(segment).data == segment
    spans = [
        row
        for part in recording.parts()
        for row in pq.read_table(part.path / "spans.parquet", partitioning=None).to_pylist()
    ]
    assert sum(span["duration_ns"] for span in spans if span["kind"] == 1) == 76862916
    assert {span["thread"] for span in spans} == {17365, 17368}


def test_a_live_recording_shows_its_open_segment_and_no_loss(store):
    with contextlib.closing(append(store, DATA[:95_001])) as appender:
        catch_up(store)
        report = reports.of(appender.recording)
        assert (report["recording"]["state"], report["recording"]["bytes"]) == ("live", 95_001)
        assert report["recording"]["in_progress"] > 0
        assert (any(report["loss"].values()), report["notes"]) == (False, [])
        with pytest.raises(InputError, match="still being recorded"):
            store.remove([appender.recording])


def test_a_recording_cut_off_by_a_kill_opens_with_notes_before_and_after_recovery(store):
    appender = append(store, DATA[:95_001])
    appender.close()
    before = reports.of(appender.recording)
    catch_up(store)
    assert appender.recording.unindexed(appender.recording.parts()) == []
    assert reports.of(appender.recording) == before
    assert before["networks"] == reports.of(DATA[:95_001])["networks"]
    assert "interrupted" in before["notes"][0]
    assert "cut off mid-packet" in before["notes"][1]


@pytest.mark.parametrize("lost", ["the index", "one part"])
def test_the_index_is_rebuilt_from_the_capture(store, recording, lost):
    catch_up(store)
    parts = recording.parts()
    shutil.rmtree(recording.index if lost == "the index" else parts[1].path)
    reports.assert_matches(reports.of(recording), captures.expected(NAME))
    catch_up(store)
    assert recording.parts() == parts


def test_parts_that_a_power_cut_may_have_damaged_are_rebuilt(store, recording):
    indexing.index_next(recording)
    [part] = recording.parts()
    (part.path / "spans.parquet").write_bytes(b"")
    os.utime(part.path, (0, 0))
    catch_up(store)
    reports.assert_matches(reports.of(recording), captures.expected(NAME))


def test_a_damaged_or_missing_segment_is_named(store, recording):
    catch_up(store)
    path = sorted(recording.capture.iterdir())[1]
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)
    with pytest.raises(InputError, match=f"{path.name} is damaged"):
        capture_of(recording)
    path.unlink()
    with pytest.raises(InputError, match="lacks the segment"):
        capture_of(recording)


def test_one_damaged_recording_holds_up_no_other(store, recording):
    other = import_capture(store, captures.path("20.08/conv3"))
    other.manifest_path.write_text("{")
    catch_up(store)
    found, damaged = store.listing()
    assert [item for item, _ in found] == [recording]
    assert other.id in str(damaged[other])
    assert recording.unindexed(recording.parts()) == []


def test_a_later_format_is_refused(store, recording):
    assert json.loads((store.path / "store.json").read_text()) == {"format": 1}
    assert json.loads(recording.manifest_path.read_text())["format"] == 1
    (store.path / "store.json").write_text('{"format": 2}')
    for action in store.create, store.recordings:
        with pytest.raises(InputError, match="store format 2"):
            action()


@pytest.mark.parametrize("tail", [b"", b"\0\0\1", b"log text that is no packet\n" * 20_000], ids=len)
def test_import_keeps_every_byte(store, tmp_path, tail):
    path = tmp_path / "capture.gz"
    path.write_bytes(gzip.compress(DATA + tail))
    recording = import_capture(store, path)
    assert capture_of(recording) == DATA + tail
    report = reports.of(recording)
    assert reports.figures(report) == reports.figures(reports.of(path))
    assert report["networks"] == reports.of(DATA)["networks"]
    assert [f"byte {len(DATA)}" in note for note in report["notes"]] == [True] * bool(tail)


def test_a_compressed_file_that_is_cut_off_gives_what_it_has(tmp_path):
    path = tmp_path / "capture.gz"
    path.write_bytes(gzip.compress(captures.read("20.08/lossy.outfile"))[:-9000])
    report = reports.of(path)
    assert 60 < report["networks"][0]["inferences"]["count"] < 120
    assert "compressed file is cut off" in report["notes"][0]


def test_finding_recordings(tmp_path, store):
    first, second = (import_capture(store, captures.path(name)) for name in ("20.08/conv3", "23.08/conv3"))
    assert store.find("latest") == second
    first.path.rename(store.recording("abc00001").path)
    second.path.rename(store.recording("abd00002").path)
    assert store.find("abc").id == "abc00001"
    for name, cause in ("ab", "starts 2 ids"), ("f", "no recording"), ("", "no recording"), ("..", "no recording"):
        with pytest.raises(InputError, match=cause):
            store.find(name)
    with pytest.raises(InputError, match="no recordings"):
        Store(tmp_path / "absent").find("latest")
    assert not (tmp_path / "absent").exists()
