"""Pruning, and the limits on what one stream may declare."""

import contextlib
import os
import shutil
import time

import pytest

from layerscope_protocol import limits
from layerscope_protocol.counter_directory import Category, Counter, CounterDirectory
from layerscope_protocol.packets import encode
from layerscope_server.store import pruning
from layerscope_server.store.manifest import Ending
from layerscope_server.timeline import codes, definitions
from tests import captures, reports
from tests.server.test_store import DATA, NAME, append, catch_up
from tests.streams import Stream

DAY = 86400


def aged(recording, *days):
    for path, age in zip(sorted(recording.capture.glob("0*")), days, strict=False):
        os.utime(path, (time.time() - age * DAY,) * 2)
    return recording


def finished(store, *days):
    appender = append(store)
    appender.finish(Ending.CLOSED)
    return aged(appender.recording, *days)


def prune(store, max_bytes=None, max_days=None):
    cuts = pruning.plan(store, max_bytes, max_days and max_days * DAY)
    assert all(pruning.carry_out(store, cut) for cut in cuts)
    return cuts


def test_by_size_the_oldest_go_first(store):
    recordings = [finished(store, *[days] * 9) for days in (1, 3, 2)]
    catch_up(store)  # compressing must not make them young again
    assert prune(store, sum(recording.disk_size() for recording in recordings)) == []
    limit = recordings[0].disk_size() + recordings[2].disk_size()
    assert [(cut.recording, cut.whole) for cut in prune(store, limit)] == [(recordings[1], True)]
    prune(store, limit * 2 // 3)
    assert limit / 2 < sum(recording.disk_size() for recording in store.recordings()) <= limit * 2 // 3 + 10_000
    reports.assert_matches(reports.of(recordings[0]), captures.expected(NAME))


@pytest.mark.parametrize("indexed", [False, True])
def test_a_long_recording_loses_its_oldest_segments_and_keeps_its_names(store, indexed):
    recording = finished(store, 9, 8)
    first = reports.of(DATA[: recording.segments()[2]])
    if indexed:
        catch_up(store)
    assert [(cut.segments, cut.whole) for cut in prune(store, max_days=7)] == [(2, False)]
    whole, gone = reports.layers(reports.of(DATA)), reports.layers(first)
    for _ in "as it is", "rebuilt":
        report = reports.of(recording)
        assert reports.layers(report) == {name: whole[name] - gone[name] for name in whole}
        assert report["recording"]["spans"] == 460 - first["recording"]["spans"]
        assert not any(report["loss"].values())
        assert "pruned" in report["notes"][0]
        shutil.rmtree(recording.index)
        catch_up(store)


def test_a_live_recording_keeps_its_open_segment_and_goes_on(store):
    cut = 95_001
    with contextlib.closing(append(store, DATA[:cut])) as appender:
        prune(store, max_bytes=0)
        assert len(appender.recording.segments()) == 1
        appender.append(DATA[cut:])
        appender.finish(Ending.CLOSED)
    catch_up(store)
    assert not any(reports.of(appender.recording)["loss"].values())
    prune(store, max_bytes=0)
    assert list((store.path / "recordings").iterdir()) == []


def labels(stream):
    for number in range(100):
        stream.label(f"label {number}")


def layers(stream):
    stream.chain(["same"] * 100)


def counters(stream):
    counter = Counter(uid=0, max_uid=65535, name="each core", description="d")
    stream.packet(0x00020000, encode(CounterDirectory(categories=(Category("c", (counter,)),)))[8:])


@pytest.mark.parametrize(
    ("module", "limit", "value", "flood", "cause"),
    [
        (limits, "LIMITS", limits.LIMITS._replace(labels=90), labels, "more than 90 labels"),
        (limits, "LIMITS", limits.LIMITS._replace(label_text=90), labels, "characters of labels"),
        (limits, "LIMITS", limits.LIMITS._replace(entities=90), layers, "networks, layers and span names"),
        (limits, "LIMITS", limits.LIMITS._replace(links=90), layers, "links between"),
        (definitions, "MAX_COUNTERS", 90, counters, "more than 90 counters"),
        (codes, "MAX_KEPT", 90, layers, "lasting workloads"),
    ],
)
@pytest.mark.usefixtures("each_kernel")
def test_past_a_limit_what_came_before_is_kept(monkeypatch, module, limit, value, flood, cause):
    stream = Stream()
    stream.run(stream.chain(["input", "output"]), 0, [1, 2])
    flood(stream)
    monkeypatch.setattr(module, limit, value)
    report = reports.of(stream.take())
    assert report["recording"]["spans"] == 3
    assert cause in report["notes"][0]
