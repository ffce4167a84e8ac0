"""`layerscope run` and `layerscope record --auto`."""

import json
import os
import socket
import subprocess
import sys
import sysconfig

import numpy
import pytest

from tests import reports
from tests.program import report, run


@pytest.fixture
def lookup(graphs, tmp_path):
    (tmp_path / "lookup.onnx").write_bytes(graphs.lookup())
    return tmp_path / "lookup.onnx"


def test_run_makes_inputs_warms_up_and_keeps_the_recording(lookup):
    done = run("run", lookup, "--dim", "length=7", "--runs", "9", "--format", "json")
    result = json.loads(done.stdout)
    assert reports.layers(result, "count") == {"gather": 9, "not": 9}
    assert reports.layers(result, "shapes") == {"gather": "3, 1x7 -> 1x7", "not": "1 -> 1"}
    [assumption] = [line for line in done.stderr.splitlines() if "Taking" in line]
    assert assumption.endswith("Taking --dim batch=1")
    assert reports.layers(report(), "count") == {"gather": 14, "not": 14}
    assert report("--warmup", "5") == result
    [listed] = json.loads(run("list", "--format", "json").stdout)
    about = [listed[key] for key in ("process", "networks", "state", "host")]
    assert about == [lookup.name, [lookup.name], "closed", socket.gethostname()]


@pytest.mark.parametrize(
    ("tensor", "shape"),
    [
        ("int64[batch,sequence] x", "1x128"),
        ("float[N,C,H,W] x", "1x3x224x224"),
        ("float[?,?,?,3] x", "1x224x224x3"),
        ("float[batch,feature_size,frames] input_features", "1x80x3000"),
    ],
)
def test_run_chooses_the_sizes_that_a_model_leaves_open(graphs, tmp_path, tensor, shape):
    from layerscope_server.runtimes import Setup, recorded

    kind, name = tensor.split()
    (path := tmp_path / "model.onnx").write_bytes(graphs.build(f"g ({tensor}) => ({kind} y) {{ y = Neg({name}) }}"))
    said = []
    with recorded(Setup(path=path), tmp_path / "capture.bin", 0, 1) as model:
        [made] = model.make_inputs({}, {}, {}, said.append).values()
    assert "x".join(map(str, made.shape)) == shape
    assert shape.split("x")[1] in said[0]


def test_run_has_node_times_after_a_long_warm_up(lookup):
    done = run("run", lookup, "--dim", "length=1", "--warmup", "600", "--runs", "3", "--format", "json")
    assert reports.layers(json.loads(done.stdout), "count") == {"gather": 3, "not": 3}


@pytest.mark.parametrize("option", [["--shape", "ids=4x5"], ["--input", "ids=ids.npy"]])
def test_run_takes_a_shape_or_an_array_and_sizes_the_other_inputs_to_match(lookup, tmp_path, option):
    numpy.save(tmp_path / "ids.npy", numpy.zeros((4, 5), "int64"))
    result = json.loads(run("run", lookup, *option, "--format", "json", cwd=tmp_path).stdout)
    assert reports.layers(result, "shapes") == {"gather": "3, 4x5 -> 4x5", "not": "4 -> 4"}


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--dim", "size=3"], "no dimension named 'size'; it has batch, length"),
        (["--shape", "ids=big"], "takes whole numbers"),
        (["--shape", "ids=1x2x3"], "Invalid rank"),
        (["--provider", "abacus"], "no provider 'abacus'"),
    ],
)
def test_run_names_what_is_wrong(lookup, arguments, cause):
    [line] = run("run", lookup, *arguments, status=2).stderr.splitlines()
    assert cause in line


def test_run_refuses_what_is_no_model(ort):
    [line] = run("run", __file__, status=2).stderr.splitlines()
    assert "cannot load" in line


def auto(tmp_path, *command, **options):
    done = run(
        "record", "--no-armnn", "--auto", "--format", "json", "-o", tmp_path / "out.json", "--", *command, **options
    )
    return done, json.loads((tmp_path / "out.json").read_text())


def test_auto_instruments_both_runtimes_of_an_unedited_program(torch, graphs, tmp_path):
    source = f"""
import torch
from onnxruntime import InferenceSession
model = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.ReLU())
direct = torch.nn.Sequential(torch.nn.Tanh(), torch.nn.Linear(3, 3))
session = InferenceSession({graphs.chain()!r}, providers=["CPUExecutionProvider"])
for _ in range(4):
    y = model(torch.ones(2, 3))
    torch.nn.MSELoss()(y, direct.forward(y))
    session.run(None, {{"x": y.detach().numpy()}})
print("mine")
raise SystemExit(3)
"""
    done, result = auto(tmp_path, sys.executable, "-c", source, status=3)
    assert done.stdout == "mine\n"
    assert [
        (each["inferences"]["count"], [layer["count"] for layer in each["layers"]]) for each in result["networks"]
    ] == [
        (4, [4, 4]),
        (4, [4, 4, 4]),
        (8, [0, 4, 4]),
    ]


def test_auto_leaves_compiling_exporting_scripting_and_training_working(torch, tmp_path):
    source = """
import io, torch
def make():
    return torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.Sequential(torch.nn.ReLU()))
x = torch.ones(2, 3)
torch.compile(make(), backend="eager", fullgraph=True)(x)
torch.export.export(make(), (x,))
torch.onnx.export(make(), (x,), io.BytesIO(), dynamo=False)
torch.jit.script(make())(x)
make()(x).sum().backward()
"""
    _, result = auto(tmp_path, sys.executable, "-c", source)
    assert [[layer["count"] for layer in each["layers"]] for each in result["networks"]] == [[1], [1], [1, 1, 1, 1]]
    assert [note.partition(": ")[2].split()[0] for note in result["notes"]] == ["Compiled", "Scripted"]


def test_auto_reaches_an_environment_without_layerscope_and_runs_its_sitecustomize(ort, graphs, tmp_path):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "other"], check=True)
    (packages := tmp_path / "packages").mkdir()
    for entry in os.scandir(sysconfig.get_path("platlib")):
        if entry.name.startswith(("numpy", "onnxruntime")):
            (packages / entry.name).symlink_to(entry.path)
    (packages / "sitecustomize.py").write_text("word = 'mine'")
    source = f"""
import sys, sitecustomize
print(sitecustomize.word, "layerscope" in sys.modules)
import numpy, onnxruntime
onnxruntime.InferenceSession({graphs.chain()!r}).run(None, {{"x": numpy.ones((2, 3), "float32")}})
"""
    done, result = auto(tmp_path, tmp_path / "other/bin/python", "-c", source, env={"PYTHONPATH": str(packages)})
    assert done.stdout == "mine False\n"
    assert reports.layers(result, "count") == {"first": 1, "second": 1}


def test_auto_takes_short_lived_models_of_one_kind_for_one_network_and_says_when_there_are_too_many(torch, tmp_path):
    source = """
import torch
layers, x = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.ReLU(), torch.nn.Tanh()), torch.ones(3)
for _ in range(300):
    layers[:2](x)
for size in range(4, 300):
    torch.nn.Linear(3, size)(x)
"""
    _, result = auto(tmp_path, sys.executable, "-c", source)
    counts = [[layer["count"] for layer in each["layers"]] for each in result["networks"]]
    assert counts == [[300, 300, 300]] + [[1]] * 255
    assert result["notes"] == ["Linear #255: 256 models have been called, and no further ones are recorded."]


def test_auto_ends_the_window_of_a_model_that_makes_many_events(graphs, tmp_path):
    source = f"""
import numpy, onnxruntime
session = onnxruntime.capi.onnxruntime_inference_collection.InferenceSession({graphs.loop(3000)!r})
assert isinstance(session, onnxruntime.InferenceSession)
for _ in range(60):
    session.run(None, {{"x": numpy.ones((2, 3), "float32")}})
"""
    _, result = auto(tmp_path, sys.executable, "-c", source)
    [network] = result["networks"]
    profiled = network["inferences"]["with_layers"]
    assert (network["inferences"]["count"], 2 <= profiled < 40) == (60, True)
    counts = {layer["op"]: layer["count"] for layer in network["layers"]}
    assert counts == {"Loop": profiled, "Identity": 3000 * profiled, "Sigmoid": 3000 * profiled}
    assert "ended early" in result["notes"][0]


def test_auto_can_meet_its_first_model_under_pytorchs_own_profiler(torch, tmp_path):
    source = """
import sys, torch
model = torch.nn.Sequential(torch.nn.Linear(3, 3))
with torch.profiler.profile(with_stack=True) as profile:
    before = set(sys.modules)
    model(torch.ones(3))
    assert set(sys.modules) == before, "an import can corrupt the profile"
assert any("nn.Module: Linear" in event.name for event in profile.events())
"""
    assert reports.layers(auto(tmp_path, sys.executable, "-c", source)[1], "count") == {"Sequential": 1, "0": 1}


def test_auto_says_when_it_found_nothing():
    assert "No PyTorch model was called" in run("record", "--no-armnn", "--auto", "--", sys.executable, "-c", "").stderr


def test_importing_layerscope_imports_no_runtime():
    source = "import sys, layerscope; sys.exit(bool({'torch', 'onnxruntime', 'numpy'} & set(sys.modules)))"
    assert subprocess.run([sys.executable, "-c", source]).returncode == 0
