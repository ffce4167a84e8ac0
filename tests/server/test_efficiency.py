"""Costs, limits and memory in a report, from recordings whose figures are known."""

import csv
import dataclasses
import io
import json

import numpy as np
import pytest

import layerscope
from layerscope_protocol.costs.cost import UNKNOWN, Cost
from layerscope_server.query.cost_fitting import fit
from layerscope_server.query.grouping import Grouping
from layerscope_server.query.machine import Peaks
from layerscope_server.query.measuring import measure
from layerscope_server.render.showing import Showing
from layerscope_server.report.compute import build_report
from layerscope_server.report.cost_advice import verdict
from layerscope_server.report.cost_outline import efficiency_sections
from tests import costed, planted, reports
from tests.costed import MILLISECOND, PEAKS
from tests.program import ROOT, run
from tests.selections import selected
from tests.served import Generator


def network_of(source, flops=100e9, bandwidth=10e9, **grouping):
    stated = Grouping(peak_flops=(("float32", flops),) if flops else (), peak_bandwidth=bandwidth, **grouping)
    with selected(source) as selection:
        return dataclasses.asdict(build_report(selection, stated))["networks"][0]


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    return costed.mixed(tmp_path_factory.mktemp("costs") / "mixed.bin")


def test_layers_have_their_sums_and_what_is_unknown_is_null(mixed):
    report = reports.of(mixed, warmup=1)
    assert reports.layers(report, "flops") == {"dense": 24e8, "add": 3e6, "tiny": 30, "=mystery": None}
    assert reports.layers(report, "bytes") == {"dense": 12e6, "add": 3e7, "tiny": 3e4, "=mystery": None}
    assert reports.layers(report, "parameters") == {"dense": 500, "add": None, "tiny": None, "=mystery": None}
    assert reports.layers(reports.of([mixed, mixed]), "flops")["tiny"] == 80


def test_blocks_are_ranked_by_their_saving_and_each_has_its_bound(mixed):
    efficiency = network_of(mixed)["efficiency"]
    assert [(row["name"], row["bound"], row["saving_ns"]) for row in efficiency["blocks"]] == [
        ("add", "memory", 4 * 4 * MILLISECOND),
        ("dense", "compute", 4 * 2 * MILLISECOND),
        ("tiny", "overhead", 4 * (MILLISECOND - 1000)),
    ]
    assert efficiency["coverage"] == pytest.approx(16 / 20, abs=1e-3)
    assert network_of(mixed, layers=["add"])["efficiency"]["total"]["flops"] == 4e6


def test_a_layer_beyond_the_limit_saves_nothing_and_takes_nothing_from_the_rest(mixed):
    efficiency = network_of(mixed, flops=10e9)["efficiency"]
    assert {row["name"]: row["saving_ns"] for row in efficiency["layers"]}["dense"] == 0
    assert efficiency["total"]["saving_ns"] == 4 * (5 * MILLISECOND - 1000)


def test_with_no_peaks_there_are_rates_and_no_limit(mixed):
    efficiency = network_of(mixed, flops=None, bandwidth=None)["efficiency"]
    assert efficiency["peaks"] is None
    assert [(row["name"], row["bound"], row["limit_ns"]) for row in efficiency["blocks"][:1]] == [("dense", None, None)]


def test_a_runs_own_cost_comes_first_and_one_unknown_run_makes_the_sum_unknown(tmp_path):
    report = reports.of(source := costed.growing(tmp_path / "growing.bin"))
    assert reports.layers(report, "flops") == {"declared": 6007, "bare": None}
    assert reports.layers(report, "bytes") == {"declared": 36, "bare": None}
    assert reports.layers(reports.of(source, first=2, last=3), "flops") == {"declared": 5000, "bare": 5000}
    assert report["networks"][0]["efficiency"]["coverage"] == 7 / 8


def test_a_part_with_no_cost_is_covered_by_its_layer_and_a_device_by_its_own_time(tmp_path):
    with planted.connect(tmp_path / "parts.bin") as client:
        for name in "host", "device":
            network = client.network(name)
            whole = network.layer("whole", flops=1000, bytes=10)
            part = network.layer("part", parent=whole)
            for start in 10_000, 20_000:
                with (
                    network.inference(start_ns=start, end_ns=start + 900),
                    whole.run(start_ns=start, end_ns=start + 900),
                ):
                    if name == "host" or start == 20_000:
                        part.record(start, start + 400, device_time=name == "device")
    totals = [network["efficiency"]["total"] for network in reports.of(tmp_path / "parts.bin")["networks"]]
    assert [(total["flops"], total["time_ns"]) for total in totals] == [(2000, 1800), (1000, 400)]


@pytest.mark.parametrize("backend", ["cuda", "meta"])
def test_the_hosts_time_for_a_launch_gives_no_rate(tmp_path, backend):
    source = planted.record(tmp_path / "gpu.bin", [[100]] * 2, backend=backend, flops=1e9)
    network = network_of(source)
    assert (network["layers"][0]["flops"], network["efficiency"]) == (2e9, None)


def test_the_peak_falls_where_the_most_outputs_are_still_needed(mixed):
    network = network_of(mixed)
    memory, names = network["memory"], {layer["id"]: layer["name"] for layer in network["layers"]}
    assert (memory["peak_bytes"], names[memory["peak_layer"]], memory["peak_estimated"]) == (8000, "add", True)
    assert (memory["total"]["weight_bytes"], memory["total"]["activation_bytes"]) == (2000, 9000)


@pytest.mark.parametrize(
    ("flops", "bytes_", "is_found"), [(4e5, 8e5, True), (9e6, 8e5, False), (4e3, 8e3, False)], ids=str
)
def test_a_decode_step_is_found_to_be_bound_by_memory_only_when_it_is(tmp_path, flops, bytes_, is_found):
    network = network_of(costed.decoding(tmp_path / "steps.bin", flops=flops, bytes=bytes_), 1e12, 100e9)
    texts = [each["text"] for each in network["findings"] if each["kind"] == "memory_bound"]
    assert [("80% of the limit" in text, "narrower weights" in text) for text in texts] == [(True, True)] * is_found


def test_a_decoder_is_judged_by_all_its_layers_and_its_cold_start_is_named(tmp_path):
    with planted.connect(tmp_path / "cold.bin") as client:
        model = Generator(client)
        model.decoder, head = (model.network.layer(name, flops=4e5, bytes=8e5) for name in ("blocks", "head"))
        for prompt in 500, 5, 5:
            model.request(prompt=prompt, new=3)
            model.decoder, head = head, model.decoder
    for layers, warmup, found in ([], 0, (True, True)), (["blocks"], 1, (False, False)):
        with selected(tmp_path / "cold.bin", warmup=warmup) as selection:
            report = build_report(selection, Grouping(layers=layers, peak_flops=(("x", 1e12),), peak_bandwidth=1e11))
        [network], showing = report.networks, Showing(efficiency=True)
        lines = [line for section in efficiency_sections(network, report, showing) for line in section.lines]
        assert (any(x.kind == "memory_bound" for x in network.findings), "--warmup 1" in "".join(lines)) == found


def test_a_stated_rate_for_one_type_leaves_the_calibration_of_the_others(mixed, monkeypatch):
    calibrated = Peaks({"float32": 1e11, "int8": 2e11}, 1e10, 1, "calibrated")
    monkeypatch.setattr("layerscope_server.report.efficiency.peaks_of", lambda *_, **__: calibrated)
    with selected(mixed) as selection:
        [network] = build_report(selection, Grouping(peak_flops=(("int8", 9e11),))).networks
    assert network.efficiency.peaks.flops_per_second == {"float32": 1e11, "int8": 9e11}


def test_the_command_shows_both_tables_and_gives_them_to_a_spreadsheet(mixed):
    lines = run("report", mixed, "--memory", *PEAKS, env={"COLUMNS": "80"}).stdout.splitlines()
    assert "limit: 100 GFLOP/s in float32 and 10.0 GB/s, as stated" in lines
    assert "costs are known for 80.0% of the time" in lines
    assert ["dense", "compute", "40.0", "ms", "80.0", "G", "400", "M", "80%", "8.00", "ms"] in map(str.split, lines)
    assert "weights: 2.00 kB, 500 parameters" in lines
    rows = {
        row["name"]: row for row in csv.DictReader(io.StringIO(run("report", mixed, *PEAKS, "--format=csv").stdout))
    }
    assert [rows["add"][key] for key in ("flops", "bound", "saving_ns")] == ["4000000", "memory", "16000000"]
    assert rows["'=mystery"]["flops"] == ""
    assert "is not like 2.5T" in run("report", mixed, "--peak-flops", "fast", status=2).stderr


def test_arm_nns_details_give_a_convolution_its_cost():
    report = reports.of(ROOT / "tests/data/profiles/armnn-23.08-details-2runs.json")
    [layer] = [layer for layer in report["networks"][0]["layers"] if layer["flops"] is not None]
    assert (layer["op"], layer["parameters"], layer["dtype"]) == ("Convolution2d", 9, "float32")
    assert (layer["flops"], layer["bytes"]) == (2 * 2 * 16 * 16 * 9, 2 * 4 * (256 + 9 + 256))


@pytest.mark.parametrize(
    "text", ["", "[1]", "{", "[" * 10**5, json.dumps({"flops": -1, "bytes": True, "dtype": 3})], ids=len
)
def test_a_cost_that_makes_no_sense_is_unknown(text):
    assert Cost.decode(text) == UNKNOWN


@pytest.mark.parametrize(("value", "error"), [(-1, ValueError), (float("nan"), ValueError), ("many", TypeError)])
def test_a_wrong_declaration_names_its_keyword(value, error):
    with pytest.raises(error, match="flops must be"):
        layerscope.connect(enabled=False).network().layer("x", flops=value)


def test_a_few_sizes_give_the_costs_at_any_other():
    batch, tokens = np.array([(1, 3), (1, 4), (2, 9), (3, 5), (1, 40), (7, 1000), (5, 77)], float).T
    wanted = np.column_stack([600 * batch * tokens + 8 * batch * tokens**2, 10**6 + 12 * batch * tokens, 0 * batch])
    counted = np.column_stack([wanted[:5], [np.nan] * 4 + [1]])
    sizes = np.column_stack([batch, tokens, batch, tokens + 1, 0 * batch])
    found, rows, columns = fit(sizes[:5], counted), np.arange(7)[:, None], np.arange(4)
    values = found.values(found.terms(sizes), rows, columns)
    assert values[:, :3] == pytest.approx(wanted)
    assert np.isnan(values[:, 3]).all()
    assert np.isnan(found.values(found.terms(sizes + np.array([0, 0, 0, 0, 1])), rows, columns)).all()


def varying(path, sizes, attributes=None):
    """Its one layer does a thousand operations for each of `size` squared, and was counted at three sizes."""
    with planted.connect(path) as client:
        layer = (network := client.network("net")).layer("square")
        for size in 1, 2, 3:
            network._add_cost(layer, Cost(1000 * size**2, 10**6, size, size, inputs=f"|||{size}"))
        for number, size in enumerate(sizes):
            start, own = (1 + number) * MILLISECOND, {"shape": str(size), **(attributes[number] if attributes else {})}
            with network.inference(start_ns=start, end_ns=start + MILLISECOND, attributes=own):
                layer.record(start, start + MILLISECOND)
    return path


@pytest.mark.parametrize("most_groups", [0, 10**6])
def test_very_many_shapes_add_up_exactly_in_few_entries(tmp_path, monkeypatch, most_groups):
    monkeypatch.setattr("layerscope_server.query.costs._MOST_GROUPS", most_groups)
    monkeypatch.setattr("layerscope_server.query.costs._BATCH", 50)
    network = network_of(source := varying(tmp_path / "many.bin", sizes := range(1, 2001)))
    total = network["efficiency"]["total"]
    assert (total["flops"], network["memory"]["peak_bytes"]) == (sum(1000 * size**2 for size in sizes), 2000)
    assert total["limit_ns"] == pytest.approx(sum(max(10 * size**2, 10**5) for size in sizes), rel=1e-5)
    with selected(source) as selection:
        [measured] = measure(selection, Grouping(), exact=False, costs=True).cohorts[0].networks.values()
    assert sum(len(each.layers) for each in measured.runs) < 400


def test_figures_that_cannot_be_are_unknown(tmp_path):
    steps = [{"context": n, "batch": 1e-300, "cache_bytes": n * 10**18} for n in (1, 2)]
    network = network_of(varying(tmp_path / "absurd.bin", [3, 10**17], steps))
    assert (network["layers"][0]["flops"], network["memory"]["cache_bytes_per_token"]) == (None, None)


def advice(tmp_path, peaks, *, starts=(1, 2), **cost):
    """For a layer that takes a millisecond, with a bandwidth of 10 GB/s."""
    with planted.connect(tmp_path / "one.bin") as client:
        layer = (network := client.network("net")).layer("only", **cost)
        for start in (round(each * MILLISECOND) for each in starts):
            with network.inference(start_ns=start, end_ns=start + MILLISECOND):
                layer.record(start, start + MILLISECOND)
    with selected(tmp_path / "one.bin") as selection:
        [network] = build_report(selection, Grouping(peak_flops=tuple(peaks.items()), peak_bandwidth=1e10)).networks
    return " ".join(verdict(network, network.efficiency))


@pytest.mark.parametrize(
    ("cost", "ending"),
    [
        ({"flops": 9e7, "dtype": "float32"}, "such as int8, would make it much faster."),
        ({"flops": 36e7, "dtype": "int8"}, "Only fewer operations would make it much faster."),
        ({"flops": 5e6, "dtype": "float16"}, "slow in float16, so try float32."),
        ({"flops": 1e6, "bytes": 2e6, "activation_bytes": 1e3}, "a larger batch or another runtime."),
        ({"flops": 1e5, "bytes": 2e6, "activation_bytes": 1e6}, "exporting the model, or another layout."),
        ({"flops": 9e8}, "or the peaks are too low."),
    ],
)
def test_advice_fits_the_layer_and_the_machine(tmp_path, cost, ending):
    text = advice(tmp_path, {"float32": 1e11, "float16": 1e10, "int8": 4e11}, **cost)
    assert (text.endswith(ending), "at once" in text) == (True, False)


def test_inferences_that_overlap_are_said_to(tmp_path):
    assert "1.5 inferences ran at once" in advice(tmp_path, {"float32": 1e11}, starts=(1, 1, 9), flops=1e6)


def test_memory_has_weights_that_never_ran_and_names_a_peak_that_is_not_shown(tmp_path, mixed):
    with planted.connect(tmp_path / "idle.bin") as client:
        network = client.network("net")
        layers = [network.layer(name, weight_bytes=10) for name in ("used", "experts.0", "experts.1")]
        planted.play(network, layers[:1], [[100]])
    blocks = network_of(tmp_path / "idle.bin")["memory"]["blocks"]
    assert [(each["name"], each["weight_bytes"]) for each in blocks] == [("experts.*", 20), ("used", 10)]
    assert network_of(mixed, layers=["dense"])["memory"]["peak_name"] == "add"
