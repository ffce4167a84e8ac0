"""Every command gives the same figures for one stream, wherever it is kept, and they are the right ones."""

import io
import os
import random

import pyarrow.parquet as pq
import pytest

from layerscope_server.api import Views
from layerscope_server.archive.reader import find_archived
from layerscope_server.store import pruning
from layerscope_server.upkeep import summaries
from layerscope_server.viewer.pages import open_pages
from tests import reports
from tests.exports.sources import exported
from tests.fleet.fleets import archive, fleet, record
from tests.planted import explained
from tests.query.worlds import LAYERS, TIMES, World, figures_in, times_of
from tests.selections import selected

SEEDS = range(int(os.environ.get("LAYERSCOPE_TEST_WORLDS", "4")))


def conditions_for(world, seed):
    chance, length = random.Random(seed), world.roots[-1].end - world.roots[0].start
    since = chance.randrange(length // 2)
    return [{}, {"warmup": 2}, {"first": 2, "last": 4}, {"since_ns": since, "until_ns": since + length // 2}][seed % 4]


def assert_rows_agree(rows, network, wanted):
    def times(name):
        own = (row for row in rows if (row["network"], row["name"]) == (network, name))
        return times_of([(row["duration_ns"], row["self_ns"], row["failed"]) for row in own])

    assert times("inference") == wanted["inferences"]
    assert {name: times(name) for name in LAYERS[network]} == wanted["layers"]
    layered = {row["inference"] for row in rows if (row["network"], row["kind"]) == (network, "execution")}
    assert len(layered) == wanted["with_layers"]


@pytest.mark.parametrize("seed", SEEDS)
def test_every_command_gives_the_same_figures(seed, store, tmp_path, monkeypatch):
    monkeypatch.setattr(summaries, "_FAN_IN", 2)
    monkeypatch.setattr(summaries, "FEWEST_SPANS", 0)
    world, url = World(seed), (tmp_path / "archive").as_uri()
    conditions, stream = conditions_for(world, seed), b"".join(world.pieces)
    recording = record(store, world.pieces, days=[1 + place // 3 for place in range(len(world.pieces))])
    archive(store, url, summaries=True)
    assert sum(map(len, recording.layer_summaries().values())) >= len(world.pieces)

    answers = [reports.of(source, **conditions) for source in (stream, recording, find_archived(f"{url}/latest"))]
    assert reports.figures(answers[0]) == reports.figures(answers[1]) == reports.figures(answers[2])
    answers.append(fleet(url, **conditions))
    exported_rows = pq.read_table(io.BytesIO(exported(recording, "parquet", **conditions))).to_pylist()
    with Views(recording.id, store=store.path) as views:
        queried_rows = views.spans.to_arrow_table().to_pylist()
    warmup = conditions.get("warmup", 0)
    explanation = {each.name: each for each in explained(recording, **conditions | {"warmup": 0}).networks}
    with selected(recording, **conditions | {"warmup": None}) as selection, open_pages(selection) as pages:
        shown = {name: (pages.report(name, warmup=warmup), pages.latency(name, warmup)) for name in LAYERS}

    for network in LAYERS:
        wanted = world.figures(network, **conditions)
        assert [figures_in(answer, network) for answer in answers] == [wanted] * len(answers)
        assert_rows_agree(exported_rows, network, wanted)
        assert_rows_agree(queried_rows, network, world.figures(network))
        table, chart = shown[network]
        assert {row["name"]: {key: row[key] for key in TIMES} for row in table["rows"] if "id" in row} == wanted[
            "layers"
        ]
        assert all(chart[key] == wanted["inferences"][key] for key in TIMES if key in chart)
        with_warmup = world.figures(network, **conditions | {"warmup": 0})
        if found := explanation.get(network):
            inferences = with_warmup["inferences"]
            assert (found.count, found.with_layers) == (inferences["count"], with_warmup["with_layers"])
            assert (found.median_ns, found.inferences[0].duration_ns) == (inferences["p50_ns"], inferences["max_ns"])
        assert bool(found) == bool(with_warmup["inferences"]["count"])


@pytest.mark.parametrize("seed", SEEDS[:: 1 if SEEDS[4:] else 2])
def test_summaries_agree_with_the_spans_on_any_stretch_of_a_recording(seed, store, tmp_path, monkeypatch):
    """A cut by date or by pruning parts spans from their inferences."""
    monkeypatch.setattr(summaries, "_FAN_IN", 2)
    world = World(1000 + seed)
    bare, summarised = ((tmp_path / name).as_uri() for name in ("bare", "summarised"))
    recording = record(store, world.pieces, days=[1 + place // 2 for place in range(len(world.pieces))])
    archive(store, bare)
    archive(store, summarised, summaries=True)
    for terms, options in ("", {"group_by": ["date"]}), ("date=2026-03-02..", {}):
        if not terms or world.pieces[2:]:
            terms = [terms] * bool(terms)
            assert fleet(summarised, *terms, **options)["networks"] == fleet(bare, *terms, **options)["networks"]
    if world.pieces[1:]:
        assert pruning.carry_out(store, pruning.Cut(recording, len(world.pieces) // 2, False, 0))
        from_summaries = reports.of(recording)
        (recording.index / "layers").rename(tmp_path / "aside")
        assert from_summaries == reports.of(recording)


@pytest.mark.parametrize("seed", SEEDS[:: 1 if SEEDS[4:] else 3])
def test_clickhouse_gives_them_too(seed, store, tmp_path, chdb):
    world, url = World(2000 + seed), (tmp_path / "archive").as_uri()
    record(store, world.pieces)
    archive(store, url)
    report = fleet(url, engine=chdb, **(conditions := conditions_for(world, seed)))
    for network in LAYERS:
        assert figures_in(report, network) == world.figures(network, **conditions)
