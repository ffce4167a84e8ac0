"""Programs and runtimes that are not as the wrappers expect. None may be harmed, or get a misleading table."""

import json
import sys
import time
import warnings

import numpy
import pytest

import layerscope
from tests import reports
from tests.client.programs import run_program
from tests.program import listing, run

FEED = {"x": numpy.ones((2, 3), "float32")}


def auto(tmp_path, source):
    options = "--no-armnn", "--auto", "--format", "json", "-o", tmp_path / "out.json", "--store", tmp_path / "store"
    done = run("record", *options, "--", sys.executable, "-c", source, cwd=tmp_path)
    return done, json.loads((tmp_path / "out.json").read_text())


def counts(report):
    return [(each["name"], each["inferences"]["count"]) for each in report["networks"]]


@pytest.fixture
def model(torch, client):
    model = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.ReLU(), torch.nn.Linear(3, 3)).eval()
    instrumentation = layerscope.torch.instrument(model, name="net", client=client)
    yield model
    instrumentation.remove()


def test_threads_that_all_make_the_first_call_share_one_network_and_one_recording(torch, tmp_path):
    source = """
import sys, threading, torch
sys.setswitchinterval(1e-6)
model, start = torch.nn.Sequential(*(torch.nn.Linear(3, 3) for _ in range(100))), threading.Barrier(8)
threads = [threading.Thread(target=lambda: (start.wait(), model(torch.ones(3)))) for _ in range(8)]
[thread.start() for thread in threads], [thread.join() for thread in threads]
"""
    _, report = auto(tmp_path, source)
    assert counts(report) == [("Sequential", 8)]
    assert set(reports.layers(report, "count").values()) == {8}
    assert [each["state"] for each in listing(tmp_path / "store")] == ["closed"]


def test_a_session_made_without_init_runs_and_is_timed(graphs, tmp_path):
    """That is how `ModelPackageComponentContext.create_session` makes them."""
    source = f"""
import numpy, onnxruntime
from onnxruntime.capi import _pybind_state
underneath = _pybind_state.InferenceSession(onnxruntime.SessionOptions(), {graphs.chain()!r}, False, False)
underneath.initialize_session(["CPUExecutionProvider"], [{{}}], set())
session = onnxruntime.InferenceSession._from_initialized_c_session(underneath)
print([session.run(None, {{"x": numpy.ones((2, 3), "float32")}})[0].shape for _ in range(2)])
"""
    done, report = auto(tmp_path, source)
    assert (done.stdout, [count for _, count in counts(report)]) == ("[(2, 3), (2, 3)]\n", [2])
    assert "not made by InferenceSession()" in report["notes"][0]


@pytest.mark.parametrize("part", ["name_of", "Inputs", "ProfileWindow", "LaterWindows"])
def test_a_fault_of_ours_does_not_reach_a_session(graphs, ort, client, monkeypatch, caplog, part):
    from layerscope.onnxruntime import _session

    monkeypatch.setattr(_session, part, lambda *_: 1 / 0)
    monkeypatch.setattr(_session, "_warnings", type(_session._warnings)())
    session = layerscope.onnxruntime.InferenceSession(graphs.chain(), client=client)
    numpy.testing.assert_equal(session.run(None, FEED), ort.InferenceSession(graphs.chain()).run(None, FEED))
    assert "ZeroDivisionError" in caplog.text


@pytest.mark.parametrize("clock", ["steady", "unknown"])
def test_node_times_arrive_where_the_profilers_clock_is_not_unix_time(graphs, client, finish, monkeypatch, clock):
    kind = layerscope.onnxruntime.InferenceSession
    started = kind.get_profiling_start_time_ns
    ahead = time.time_ns() - time.clock_gettime_ns(time.CLOCK_MONOTONIC_RAW) if clock == "steady" else 10**15
    monkeypatch.setattr(kind, "get_profiling_start_time_ns", lambda self: started(self) - ahead)
    session = kind(graphs.chain(), client=client)
    for _ in range(5):
        session.run(None, FEED)
        time.sleep(0.002)
    assert reports.layers(finish(), "count") == {"first": 5, "second": 5}


def test_a_pytorch_that_lacks_a_part_is_left_alone_with_one_warning(torch, tmp_path):
    source = """
        import torch
        del torch.compiler.is_compiling
        import layerscope.torch
        plain = torch.nn.Module.__call__
        for _ in range(2):
            layerscope.torch.instrument(model := torch.nn.Linear(3, 3))
            print(tuple(model(torch.ones(3)).shape), torch.nn.Module.__call__ is plain)
    """
    done = run_program(tmp_path, source, LAYERSCOPE_ADDRESS="file:run.bin")
    [warning] = done.stderr.splitlines()
    assert done.stdout == "(3,) True\n" * 2
    assert "lacks torch.compiler.is_compiling" in warning


def test_the_getter_that_some_releases_get_wrong_is_never_called(torch, model, finish):
    """In 2.6 each call of it takes a reference from `None`, until Python 3.11 aborts."""
    called = set()
    sys.setprofile(lambda _, event, function: event == "c_call" and called.add(function.__name__))
    try:
        model(torch.ones(3)), model(torch.ones(3))
    finally:
        sys.setprofile(None)
    assert "linear" in called
    assert "get_eval_frame_callback" not in called
    assert counts(finish()) == [("net", 2)]


@pytest.mark.parametrize("change", ["compile", "compile a part", "quantise", "convert"])
def test_a_model_that_is_changed_in_place_goes_on_as_another_network(torch, model, finish, change):
    x = torch.ones(2, 3)
    model(x), model(x)
    with warnings.catch_warnings(action="ignore"):
        if change == "quantise":
            torch.ao.quantization.quantize_dynamic(model, {torch.nn.Linear}, inplace=True)
        elif change == "convert":
            x = x.bfloat16()
            model.to(torch.bfloat16)
        else:
            (model if change == "compile" else model[0]).compile(backend="eager")
        for _ in range(4):
            model(x)
    report = finish()
    late = change not in ("compile", "convert")  # A change inside shows only once the call has begun.
    assert counts(report) == [("net", 2 + late), ("net (changed)", 4 - late)]
    assert any("changed in place" in note for note in report["notes"])


@pytest.mark.parametrize("dynamo", [False, True])
def test_an_export_to_onnx_is_no_inference(torch, model, finish, tmp_path, dynamo):
    model(x := torch.ones(2, 3))
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(model, (x,), tmp_path / "model.onnx", dynamo=dynamo, verbose=False)
    model(x)
    report = finish()
    assert (counts(report), set(reports.layers(report, "count").values())) == ([("net", 2)], {2})


def test_repeated_loads_share_a_table_whatever_their_first_input(torch, client, finish):
    for width, batch in (3, 1), (3, 2), (4, 1), (3, 5):
        with layerscope.torch.instrument(model := torch.nn.Sequential(torch.nn.Linear(3, width)), client=client):
            model(torch.ones(batch, 3))
    assert counts(finish()) == [("Sequential", 3), ("Sequential", 1)]
