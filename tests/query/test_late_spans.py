"""Spans that are recorded after their parent, and inferences inside inferences, from the real client."""

import json

import pytest

from layerscope_server.api import Views
from layerscope_server.live.monitor import Monitor
from layerscope_server.query.grouping import BY_LAYER
from layerscope_server.report.compute import build_report
from layerscope_server.report.model import ranking
from layerscope_server.store.importing import import_capture
from tests import reports
from tests.planted import connect, explained, summarised
from tests.program import run
from tests.selections import selected


@pytest.fixture
def path(tmp_path):
    return tmp_path / "capture.bin"


def shares(path):
    with selected(path) as selection:
        return {row.name: (row.self_ns, round(row.fraction, 3)) for row in ranking(build_report(selection).networks[0])}


def self_times_in_sql(path):
    with Views(path) as views:
        return dict(views.spans.select("name, self_ns").fetchall())


@pytest.mark.parametrize("named", [True, False])
def test_a_layer_recorded_afterwards_lessens_its_inference(path, named):
    with connect(path) as client:
        network = client.network("net")
        with network.inference(start_ns=1000, end_ns=2000) as inference:
            if named:
                client.record("fetch", 1000, 1100)
        network.layer("conv").record(1100, 1900, parent=inference)
    rest = {"(named spans)": (100, 0.1), "(no layer)": (100, 0.1)} if named else {"(no layer)": (200, 0.2)}
    assert shares(path) == {"conv": (800, 0.8)} | rest
    own = rest["(no layer)"][0]
    assert reports.of(path)["networks"][0]["inferences"]["self_ns"] == self_times_in_sql(path)["inference"] == own


@pytest.mark.parametrize("inference_is_over", [True, False])
def test_a_layer_recorded_afterwards_lessens_the_layer_that_it_ran_in(path, store, inference_is_over):
    with connect(path) as client:
        network = client.network("net")
        block, conv, after = map(network.layer, ("block", "conv", "after"))

        def record_late():
            conv.record(1200, 1700, parent=outer)
            after.record(1900, 1950, parent=outer)  # It starts at its parent's end, and so joins the inference.

        with network.inference(start_ns=1000, end_ns=2000):
            outer = block.record(1100, 1900)
            inference_is_over or record_late()
        inference_is_over and record_late()
    assert shares(path) == {"conv": (500, 0.5), "block": (300, 0.3), "after": (50, 0.05), "(no layer)": (150, 0.15)}
    assert self_times_in_sql(path) == {"conv": 500, "block": 300, "after": 50, "inference": 150}
    monitor = Monitor(store, [import_capture(store, path)], lambda _: None)
    monitor.refresh(10)
    [runtime] = monitor.runtimes
    heat = runtime.activity.heat(next(iter(runtime.networks())), runtime.definitions(), BY_LAYER)
    assert {hot.name: hot.self_ns for hot in heat.layers} == {"conv": 500, "block": 300, "after": 50}


def test_a_named_span_does_not_count_as_layer_times(path):
    with connect(path) as client:
        network = client.network("net")
        conv = network.layer("conv")
        for number in range(101):
            with network.inference(start_ns=(start := 1000 * number), end_ns=start + 900) as inference:
                number == 100 or client.record("fetch", start, start + 100)
            if number < 10:
                conv.record(start + 100, start + 800, parent=inference)
    assert reports.of(path)["networks"][0]["inferences"]["with_layers"] == 10
    assert explained(path).networks[0].with_layers == 10
    for command in "report", "explain":
        assert "layer times cover 10 of 101 inferences" in run(command, path).stdout


def test_an_inference_inside_another_has_a_row_there(path):
    """The encoder's first run is slow, as the pipeline's is."""
    with connect(path) as client:
        pipeline, encoder = client.network("pipeline"), client.network("encoder")
        head, attention = pipeline.layer("head"), encoder.layer("attention")
        for number in range(20):
            start, inner = 10**8 * number, 4_000_000 if number else 25_000_000
            with pipeline.inference(start_ns=start, end_ns=start + inner + 1_000_000):
                with encoder.inference(start_ns=start, end_ns=start + inner):
                    attention.record(start, start + inner)
                head.record(start + inner, start + inner + 900_000)
    outer, _ = reports.of(path)["networks"]
    assert shares(path) == {
        "(network encoder)": (101_000_000, 0.835),
        "head": (18_000_000, 0.149),
        "(no layer)": (2_000_000, 0.017),
    }
    assert next(iter(shares(path))) == "(network encoder)"
    [finding] = outer["findings"]
    assert "took 26.0 ms" in finding["text"]
    assert "The network encoder, inside it, took 21.0 ms more" in finding["text"]
    assert explained(path, network="pipeline").networks[0].inferences[0].causes[0].name == "encoder"
    assert "(network encoder)" in [node.name for node in summarised(path).networks[0].graph.nodes]


def test_a_network_is_chosen_alike_by_every_command(path):
    with connect(path) as client:
        for name in "first", "second":
            network = client.network(name)
            layer = network.layer(f"layer of the {name}")
            for start in range(0, 40_000, 1000):
                with network.inference(start_ns=start, end_ns=start + 900):
                    layer.record(start, start + 800)
    wanted = reports.of(path)["networks"][1]
    for network in wanted["id"], wanted["name"]:
        for command in ["report", path], ["explain", path], ["diff", path, path]:
            answer = json.loads(run(*command, "--network", network, "--format", "json").stdout)
            assert [each["name"] for each in answer["networks"]] == ["second"]
        exported = run("export", path, "--network", network, "--format", "csv").stdout
        assert ("layer of the second" in exported, "first" in exported) == (True, False)
