"""Files that OpenVINO, ExecuTorch and LiteRT write here and now, and `layerscope run` with OpenVINO."""

import importlib.util
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from layerscope_server.errors import InputError
from layerscope_server.sources.finding import find_sources
from tests import reports
from tests.program import ROOT, run
from tests.runtimes import onnx_graphs

PRODUCERS, WHEELS = Path(__file__).with_name("producers"), ROOT / ".cache/runtimes"
CONV_FLOPS = 2 * 32 * 64 * 64 * 16 * 3 * 3


@pytest.fixture(scope="module")
def produce(missing):
    def produce(package, script, *arguments):
        if not (WHEELS / package).is_dir():
            missing(f"{package} is not in {WHEELS}: .ci/run shows how to install it")
        command, env = [sys.executable, PRODUCERS / script, *map(str, arguments)], {"PYTHONPATH": str(WHEELS)}
        done = subprocess.run(command, env=os.environ | env, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    return produce


@pytest.fixture(scope="module")
def model(missing, tmp_path_factory):
    import onnx

    if not importlib.util.find_spec("openvino"):
        missing("OpenVINO is not installed: .ci/run shows how to add it")
    text = (
        "net (float[batch,16,64,64] x) => (float[batch,32,64,64] y) { a = Conv<pads = [1,1,1,1]>(x, w) y = Softmax(a) }"
    )
    built = onnx.load_from_string(onnx_graphs.build(text, ["conv", "softmax"]))
    weights = np.random.default_rng(0).random((32, 16, 3, 3), np.float32)
    built.graph.initializer.append(onnx.numpy_helper.from_array(weights, "w"))
    onnx.save(built, path := tmp_path_factory.mktemp("openvino") / "net.onnx")
    return path


def in_openvino(code, *arguments):
    prelude = "import sys; sys.modules['openvino_telemetry'] = None; import openvino; "
    return subprocess.run(
        [sys.executable, "-c", prelude + code, *arguments], capture_output=True, text=True, check=True
    )


def benchmark_app(model, folder, *flags):
    flags = "-m", model, "-shape", "[1,16,64,64]", "-niter", "20", "-hint", "latency", "-report_folder", folder, *flags
    return in_openvino("from openvino.tools.benchmark.main import main; main()", *flags).stdout


def means(source):
    [network] = reports.of(source)["networks"]
    return {layer["name"]: layer["mean_ns"] for layer in network["layers"] if layer["mean_ns"]}


def test_benchmark_apps_counters_log_and_graph_agree(model, tmp_path, store):
    graph, counters = tmp_path / "graph.xml", tmp_path / "benchmark_detailed_counters_report.csv"
    log = benchmark_app(model, tmp_path, "-report_type", "detailed_counters", "-pc", "-exec_graph_path", graph)
    total_ns = round(float(re.search(r"Total;;;;([\d.]+)", counters.read_text())[1]) * 1e6)
    assert sum(means(counters).values()) == sum(means(log.encode()).values()) == total_ns
    assert means(graph) == means(counters)
    [source] = find_sources(store, f"{tmp_path / 'benchmark_report.csv'},{graph},{counters}")
    [network] = reports.of(source)["networks"]
    assert (network["inferences"]["count"], network["inferences"]["mean_ns"]) == (20, total_ns)
    [conv] = (layer for layer in network["layers"] if layer["op"] == "Convolution")
    assert (conv["flops"], conv["parameters"], len(conv["inputs"])) == (20 * CONV_FLOPS, 32 * 16 * 9, 1)
    cut = reports.of(graph.read_bytes()[: graph.stat().st_size // 2])
    assert any("cut off" in note for note in cut["notes"])


def test_benchmark_apps_json_and_sorted_reports(model, tmp_path):
    benchmark_app(model, tmp_path, "-report_type", "detailed_counters", "-json_stats", "-pcsort", "sort")
    path = tmp_path / "benchmark_detailed_counters_report.json"
    [request] = json.loads(path.read_text())["detailed_performance"]
    assert sum(means(path).values()) == round(float(request["total_real_time"]) * 1e6)
    assert means(tmp_path / "benchmark_sorted_report.json") == means(path)
    benchmark_app(model, tmp_path, "-report_type", "average_counters", "-json_stats")
    with pytest.raises(InputError, match="has only the first node"):
        reports.of(tmp_path / "benchmark_average_counters_report.json")


def test_run_times_each_inference_of_openvinos_own_model(model, tmp_path):
    in_openvino(
        "openvino.save_model(openvino.Core().read_model(sys.argv[1]), sys.argv[2])", model, tmp_path / "net.xml"
    )
    done = run("run", tmp_path / "net.xml", "--runs", "30", "--dim", "batch=2", "--threads", "1", "--format", "json")
    [network] = json.loads(done.stdout)["networks"]
    inferences, averages = network["inferences"], network["averages"]
    assert (inferences["count"], averages["inferences"], averages["whole_inferences"]) == (30, 30, True)
    assert 0 < averages["layers_ns"] < inferences["mean_ns"] <= inferences["max_ns"]
    [conv] = (layer for layer in network["layers"] if layer["op"] == "Convolution")
    assert (conv["flops"], conv["p50_ns"]) == (30 * 2 * CONV_FLOPS, None)


def test_the_two_runtimes_take_turns(model):
    done = run("run", model, "--vary", "runtime=onnxruntime,openvino", "--time-limit", "1s")
    base, new = re.search(r"layerscope diff (\S+) (\S+)", done.stdout).groups()
    diff = json.loads(run("diff", base, new, "--format", "json").stdout)
    [network] = diff["networks"]
    assert (diff["paired"], network["equal_work"], network["means"]) == (True, True, "layer")
    assert network["inference"]["low_percent"] is not None


def test_run_names_what_openvino_cannot_do(model, tmp_path):
    assert "no device 'NPU9'" in run("run", model, "--runtime", "openvino", "--provider", "npu9", status=2).stderr
    (tmp_path / "bad.xml").write_text("<net>")
    assert run("run", tmp_path / "bad.xml", status=2).stderr.splitlines()[-1].startswith("layerscope: cannot load")


def test_etdumps_have_the_times_that_flatc_finds(produce, tmp_path):
    produce("executorch", "etdump.py", tmp_path, 5)
    for name in "portable", "xnnpack":
        blocks = json.loads((tmp_path / f"{name}.json").read_text())["run_data"]
        events = [x["profile_event"] for block in blocks for x in block["events"] if "profile_event" in x]

        def total(*names, events=events):
            return sum(x["end_time"] - x["start_time"] for x in events if x.get("name") in names)

        [network] = reports.of(tmp_path / f"{name}.etdp")["networks"]
        assert (network["inferences"]["count"], network["inferences"]["total_ns"]) == (5, total("Method::execute"))
        outermost = [layer for layer in network["layers"] if layer["parent"] is None]
        assert sum(layer["total_ns"] for layer in outermost) == total("OPERATOR_CALL", "DELEGATE_CALL")
        assert network["load_ns"] == total("Program::load_method")
        assert {"convolution", "Convolution"} & {layer["op"] for layer in network["layers"]}


def test_litert_own_table_gives_its_runs_and_its_loop(produce, tmp_path):
    [network] = reports.of(produce("ai_edge_litert", "litert_summary.py", tmp_path, 7).encode())["networks"]
    layers = {layer["op"]: layer for layer in network["layers"]}
    assert (network["inferences"]["count"], layers["WHILE"]["count"], layers["ADD"]["count"]) == (7, 7, 21)
    assert layers["ADD"]["parent"] == layers["WHILE"]["id"]
