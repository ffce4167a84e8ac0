"""Repeated loads of one model share a table, and meet no limit."""

import random

import pytest

from layerscope_protocol import limits
from layerscope_server.api import Views
from layerscope_server.store.manifest import Ending
from layerscope_server.timeline import codes, indexer, reloads
from tests import reports
from tests.server.test_store import append, catch_up
from tests.streams import Stream

NAMES = ["input", "conv", "relu", "output"]


def load_run_unload(stream, time, names=NAMES):
    chain = stream.chain(names)
    stream.mark(chain[0], "end", stream.run(chain, time, range(1, len(names) + 1)))


def counts(report):
    return [network["inferences"]["count"] for network in report["networks"]]


@pytest.mark.usefixtures("each_kernel")
def test_they_meet_no_limit_however_the_stream_is_cut(monkeypatch, store):
    monkeypatch.setattr(limits, "LIMITS", limits.LIMITS._replace(entities=150, links=150))
    monkeypatch.setattr(codes, "MAX_KEPT", 200)
    monkeypatch.setattr(reloads, "_GRACE", 10)
    stream = Stream()
    for number in range(120):
        load_run_unload(stream, 1000 * number)
    appender = append(store, stream.take())
    appender.finish(Ending.CLOSED)
    catch_up(store)
    report = reports.of(appender.recording)
    assert len(appender.recording.parts()) > 10
    assert (counts(report), any(report["loss"].values())) == ([120], False)
    assert reports.layers(report, "total_ns") == {"input": 120, "conv": 240, "relu": 360, "output": 480}
    assert report["notes"] == ["network 1: It was loaded 120 times, and all the loads are counted together."]
    with Views(store=store.path) as views:
        assert views.networks.select("unloaded_ns").fetchall() == [(119_060,)]
        assert views.inferences.aggregate("max(number), count(DISTINCT network_id)").fetchall() == [(120, 1)]


def test_other_models_stay_apart_and_so_do_twins():
    stream = Stream()
    for time, names in enumerate([NAMES, [*NAMES, "more"], NAMES[:3], NAMES]):
        load_run_unload(stream, 1000 * time, names)
    twins = [stream.chain(["in", "out"]) for _ in range(2)]
    for twin in twins:
        stream.run(twin, 5000, [1, 1])
    for twin in twins:
        stream.mark(twin[0], "end", 6000)
    assert counts(reports.of(stream.take())) == [2, 1, 1, 1, 1]


def test_the_next_may_be_loaded_before_the_last_is_unloaded_and_never_be_unloaded_itself(tmp_path):
    stream, last = Stream(), None
    for time in range(0, 5000, 1000):
        chain = stream.chain(NAMES)
        if last:
            stream.mark(last[0], "end", time)
        stream.run(last := chain, time + 1, [1] * 4)
    (tmp_path / "a.bin").write_bytes(stream.take())
    assert counts(reports.of(tmp_path / "a.bin")) == [5]
    with Views(tmp_path / "a.bin") as views:
        assert views.networks.select("unloaded_ns").fetchall() == [(None,)]


@pytest.mark.parametrize("seed", range(5))
def test_with_an_origin_the_layers_may_come_late_and_differ(monkeypatch, seed):
    monkeypatch.setattr(indexer, "_READ_SIZE", 3000)
    monkeypatch.setattr(indexer, "_BATCH_SIZE", 3000)
    stream, chance, wanted = Stream(), random.Random(seed), {}
    for time in range(0, 30_000, 1000):
        network = stream.network("m")
        stream.tag(network, "one origin", "path")
        inference = stream.inference(network, time, time + 900)
        for name in chance.sample("abcdefgh", 3):
            stream.span(stream.workload(stream.layer(network, name)), inference, time, time + 7)
            wanted[name] = wanted.get(name, 0) + 1
            stream.commit()
        stream.mark(network, "end", time + 999)
    report = reports.of(stream.take())
    assert (counts(report), reports.layers(report, "count"), any(report["loss"].values())) == ([30], wanted, False)
    assert len(report["networks"][0]["layers"]) == len(wanted)
