"""Findings about how a model is run, each with its cause planted and without, and what is recorded of the runtime."""

import contextlib
import math
import mmap
import os
import time

import numpy as np
import pytest
from click.testing import CliRunner

import layerscope
from layerscope import machine
from layerscope._spans import kernel
from layerscope_server.cli.main import layerscope_command
from layerscope_server.query.conditions import Condition
from tests import reports

KINDS = {"autograd", "training_mode", "too_many_threads", "recompilation", "memory_growth"}


def found(report):
    findings = (each for network in report["networks"] for each in network["findings"])
    return {each["kind"]: each["text"] for each in findings if each["kind"] in KINDS}


@pytest.fixture
def watch(torch, client):
    with contextlib.ExitStack() as stack:

        def watch(model):
            stack.enter_context(layerscope.torch.instrument(model, client=client))
            return model

        yield watch


@pytest.fixture
def too_many():
    return math.ceil(machine.usable_cores()) + 2


def test_autograd_is_found_only_in_the_inferences_that_had_it(torch, watch, finish, tmp_path):
    model = watch(torch.nn.Linear(4, 4))
    for wanted in True, True, False, False, False:
        with torch.set_grad_enabled(wanted):
            model(torch.ones(2 if wanted else 3, 4))
    [(kind, text)] = found(finish()).items()
    assert (kind, "2 of 5 inferences" in text, "torch.inference_mode()" in text) == ("autograd", True, True)
    capture = tmp_path / "capture.bin"
    assert found(reports.of(capture, warmup=2)) == {}
    assert found(reports.of(capture, where=(Condition.parse("batch=3"),))) == {}
    assert "every inference" in found(reports.of(capture, where=(Condition.parse("batch=2"),)))["autograd"]


def test_frozen_weights_build_no_graph(torch, watch, finish):
    watch(torch.nn.Linear(4, 4).requires_grad_(False))(torch.ones(1, 4))
    assert found(finish()) == {}


@pytest.mark.parametrize(
    ("name", "argument", "matters"),
    [("Dropout", 0.1, True), ("BatchNorm1d", 4, True), ("Dropout", 0.0, False), ("LayerNorm", 4, False)],
)
def test_training_mode_is_found_where_it_matters(torch, watch, finish, tmp_path, name, argument, matters):
    model = watch(torch.nn.Sequential(torch.nn.Linear(4, 4), getattr(torch.nn, name)(argument)))
    with torch.no_grad():
        model(torch.ones(2, 4))
        model.eval()(torch.ones(2, 4))
    texts = found(finish())
    assert list(texts) == ["training_mode"] * matters
    assert all("1 of 2 inferences" in text and "model.eval()" in text for text in texts.values())
    assert found(reports.of(tmp_path / "capture.bin", warmup=1)) == {}


def test_one_part_in_training_mode_is_enough(torch, watch, finish):
    model = torch.nn.Sequential(*(torch.nn.Dropout() for _ in range(20))).eval()
    model[11].train()
    watch(model)(torch.ones(4))
    assert list(found(finish())) == ["training_mode"]


def test_pytorchs_threads_are_recorded_and_too_many_are_found(torch, watch, finish, tmp_path, too_many):
    model = watch(torch.nn.Sequential(torch.nn.ReLU()))
    try:
        for threads in too_many, 1, 1:
            torch.set_num_threads(threads)
            model(torch.ones(4))
    finally:
        torch.set_num_threads(1)
    report = finish()
    text = found(report)["too_many_threads"]
    assert text.startswith(f"{too_many} threads shared")
    assert ("1 of 3 inferences" in text, "torch.set_num_threads(" in text) == (True, True)
    assert found(reports.of(tmp_path / "capture.bin", warmup=1)) == {}
    [environment] = report["networks"][0]["environments"]
    wanted = {"runtime": "PyTorch", "runtime_version": torch.__version__, "threads": too_many}
    assert environment == environment | wanted | {"cpu": machine.processor()[0], "cores": machine.usable_cores()}


@pytest.mark.parametrize("dynamic", [False, None])
def test_recompilation_is_found_but_not_the_first_compilations(torch, watch, finish, tmp_path, dynamic):
    torch.compiler.reset()
    model = watch(torch.compile(torch.nn.Linear(4, 4), backend="eager", dynamic=dynamic))
    with torch.no_grad():
        for batch in 2, 3, 3, 3, 3, 3, 5, 5:
            model(torch.ones(batch, 4))
    torch.compiler.reset()
    texts = found(finish())
    assert list(texts) == ([] if dynamic is None else ["recompilation"])
    assert all("1 of 8 inferences" in text and "dynamic=True" in text for text in texts.values())
    assert found(reports.of(tmp_path / "capture.bin", warmup=7)) == {}


@pytest.fixture
def product(ort):
    from layerscope_server.calibration.onnx_product import product_model

    def product(client, threads, **keywords):
        options = ort.SessionOptions()
        options.intra_op_num_threads = threads
        model = product_model(np.ones((8, 8), np.float32))
        session = layerscope.onnxruntime.InferenceSession(model, options, client=client, **keywords)
        return lambda: session.run(None, {"left": np.ones((1, 8), np.float32)})

    return product


@pytest.mark.parametrize("crowded", [True, False])
def test_onnxruntimes_threads_are_recorded_and_too_many_are_found(ort, product, client, finish, too_many, crowded):
    product(client, too_many if crowded else 1)()
    report = finish()
    assert ["intra_op_num_threads" in text for text in found(report).values()] == [True] * crowded
    [environment] = report["networks"][0]["environments"]
    assert (environment["runtime"], environment["runtime_version"]) == ("ONNX Runtime", ort.__version__)
    assert environment["threads"] == (too_many if crowded else 1)


@pytest.mark.skipif(not os.path.isdir("/proc/self/task"), reason="needs Linux")
def test_the_threads_that_onnxruntime_chose_are_counted(ort, product, client, finish):
    with layerscope.connect(enabled=False) as nobody:
        before = set(os.listdir("/proc/self/task"))
        alike = product(nobody, 0)
        started = len(set(os.listdir("/proc/self/task")) - before)
    alike()
    product(client, 0)()
    assert finish()["networks"][0]["environments"][0]["threads"] == started + 1


def test_diff_says_what_differs(product, tmp_path, too_many):
    for name, threads in {"base": 1, "same": 1, "new": too_many}.items():
        with layerscope.connect(tmp_path / f"{name}.bin") as client:
            run_once = product(client, threads)
            for _ in range(3):
                run_once()
    base, same, new = (str(tmp_path / f"{name}.bin") for name in ("base", "same", "new"))
    changed, unchanged = (CliRunner().invoke(layerscope_command, ["diff", base, x]).stdout for x in (new, same))
    assert f"not run alike: threads from 1 to {too_many}." in changed
    assert ("Comparison" in unchanged, "alike" in unchanged) == (True, False)


@pytest.mark.skipif(not os.path.exists("/proc/self/statm"), reason="needs Linux")
@pytest.mark.parametrize("profile_runs", [0, 40])
def test_growth_while_onnxruntimes_profiler_is_on_is_no_leak(product, client, finish, profile_runs):
    """The test's own mappings stand for the events, as a model this small makes few."""
    kept, run_once, network = [], product(client, 1, profile_runs=profile_runs), client.network("beside")
    for _ in range(36):
        with network.inference():
            kept.append(mmap.mmap(-1, 1 << 20, flags=mmap.MAP_PRIVATE | mmap.MAP_POPULATE))
            time.sleep(0.005 if kernel.COMPILED else 0.021)
        run_once()
    assert list(found(finish())) == ["memory_growth"] * (not profile_runs)
