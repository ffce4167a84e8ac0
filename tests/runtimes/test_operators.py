"""The operators inside modules, with the real PyTorch on a CPU. A GPU's kernels come from a trace written here."""

import json
import sys
import threading

import pytest

import layerscope
from tests import reports
from tests.kineto_traces import HOST, event, kernel, launch

pytestmark = pytest.mark.filterwarnings("ignore:.*Profiler clears events")


@pytest.fixture
def made(torch, monkeypatch):
    class Attention(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.project, self.meanwhile = torch.nn.Linear(8, 8), lambda: None

        def forward(self, x):
            self.meanwhile()
            y = self.project(x)
            return x + torch.nn.functional.scaled_dot_product_attention(y, y, y)

    monkeypatch.setenv("LAYERSCOPE_OPERATOR_RUNS", "3")
    return torch.nn.Sequential(Attention(), torch.nn.ReLU()).eval(), torch.randn(1, 2, 4, 8)


@pytest.fixture
def model(made, client):
    """It has had its first call."""
    with layerscope.torch.instrument(made[0], name="net", operators=True, client=client):
        made[0](made[1])
        yield made


def counts(report):
    return {network["name"]: network["inferences"]["count"] for network in report["networks"]}


def test_operators_stand_under_their_modules_and_both_tables_add_up(made, client, finish):
    model, x = made
    expected = model(x)
    with layerscope.torch.instrument(model, name="net", operators=True, client=client):
        assert all(model(x).equal(expected) for _ in range(6))
    report = finish()
    own, window = report["networks"]
    assert counts(report) == {"net": 6, "net (operators)": 3}
    assert {layer["count"] for layer in own["layers"]} == {own["inferences"]["with_layers"]} == {3}
    names = {layer["id"]: layer["name"] for layer in window["layers"]}
    places = {(names.get(layer["parent"]), layer["op"]): layer["count"] for layer in window["layers"]}
    for place in ("0", "aten::add"), ("0", "aten::scaled_dot_product_attention"), ("0.project", "aten::linear"):
        assert places[place] == 3
    assert places["0", "Linear"] == places[None, "Sequential"] == 3
    assert sum(layer["self_ns"] for layer in window["layers"]) == window["inferences"]["total_ns"]
    assert 0 < window["inferences"]["total_ns"] < own["other"]["without_layers_ns"]
    assert {layer["flops"] for layer in window["layers"]} == {None}
    assert any("up to 3 inferences" in note for note in report["notes"])


def test_profile_takes_the_keyword(made, tmp_path):
    with layerscope.profile(tmp_path / "run.bin", operators=True):
        made[0](made[1]), made[0](made[1])
    assert counts(reports.of(tmp_path / "run.bin")) == {"Sequential": 2, "Sequential (operators)": 1}


def test_a_compiled_region_shows_its_operators_and_is_not_compiled_again(torch, made, client, finish):
    graphs = []
    model = torch.nn.Sequential(torch.compile(made[0][0], backend=lambda graph, _: graphs.append(graph) or graph))
    with layerscope.torch.instrument(model, operators=True, client=client):
        for _ in range(3):
            model(made[1])
    assert len(graphs) == 1
    assert any("Compiled" in x["name"] and x["op"] == "aten::add" for x in finish()["networks"][1]["layers"])


@pytest.mark.parametrize("error", [ValueError, SystemExit])
def test_an_exception_passes_through_and_leaves_the_profiler_off(torch, model, finish, error):
    def fail():
        raise error("planted")

    model[0][0].meanwhile = fail
    with pytest.raises(error, match="planted"):
        model[0](model[1])
    assert not torch.autograd._profiler_enabled()
    model[0][0].meanwhile = lambda: None
    model[0](model[1])
    assert counts(finish()) == {"net": 3, "net (operators)": 1 + (error is ValueError)}


def test_a_call_on_another_thread_meanwhile_is_recorded_as_usual(model, finish):
    def meanwhile():
        model[0][0].meanwhile = lambda: None
        (other := threading.Thread(target=model[0], args=[model[1]])).start()
        other.join()

    model[0][0].meanwhile = meanwhile
    (thread := threading.Thread(target=model[0], args=[model[1]])).start()
    thread.join()
    own, window = finish()["networks"]
    assert (own["inferences"]["count"], own["inferences"]["with_layers"]) == (3, 2)
    assert [layer["count"] for layer in window["layers"] if layer["op"] == "aten::linear"] == [1]


@pytest.mark.parametrize("how", ["around", "warming up", "inside", "on another thread", "on a thread that it joins"])
def test_it_steps_aside_for_the_programs_own_profiler(torch, model, finish, how, monkeypatch):
    model, x = model
    schedule = torch.profiler.schedule(wait=0, warmup=1, active=2, repeat=1) if how == "warming up" else None
    theirs = torch.profiler.profile(schedule=schedule)

    def profile(work):
        with theirs:
            for _ in range(3 if schedule else 2):
                work(x)
                theirs.step()

    def wait_for_the_request():
        thread.start()
        while not sys.modules["layerscope.torch._kineto"]._current.is_wanted_back:
            thread.join(0.001)

    def join():
        monkeypatch.setattr("layerscope.torch._kineto._PATIENCE", 0.01)
        thread.start()
        thread.join()

    thread = threading.Thread(target=profile, args=[torch.relu])
    if how in ("around", "warming up"):
        profile(model)
    else:
        ways = {"inside": lambda: profile(torch.relu), "on another thread": wait_for_the_request}
        model[0].meanwhile = ways.get(how, join)
        model(x)
        model[0].meanwhile = lambda: None
    if thread.ident:
        thread.join()
    model(x)
    assert not torch.autograd._profiler_enabled()
    found = {each.key: each.count for each in theirs.key_averages()}
    assert found["aten::relu"] == 2
    assert not any("layerscope" in key for key in found)
    report = finish()
    assert list(counts(report)) == ["net"]
    assert any("uses PyTorch's profiler itself" in note for note in report["notes"])


def test_a_profile_that_has_ended_is_no_obstacle_and_stays_as_it_was(torch, model, finish, tmp_path):
    with torch.profiler.profile() as theirs:
        torch.tanh(model[1])
    model[0](model[1])
    theirs.export_chrome_trace(str(tmp_path / "theirs.json"))
    events = json.loads((tmp_path / "theirs.json").read_text())["traceEvents"]
    assert [each["name"] for each in events if each.get("cat") == "cpu_op"] == ["aten::tanh"]
    assert counts(finish())["net (operators)"] == 1


def test_a_trace_that_cannot_be_written_costs_only_a_note(model, finish, monkeypatch, tmp_path):
    with monkeypatch.context() as patch:
        patch.setattr("tempfile.tempdir", str(tmp_path / "absent"))
        model[0](model[1]), model[0](model[1])
    report = finish()
    assert report["networks"][0]["inferences"]["with_layers"] == 2
    assert any("Operators could not be recorded" in note for note in report["notes"])


def test_kernels_give_their_modules_device_time(torch, client, finish):
    from layerscope.torch._operator_layers import MARK, OperatorLayers

    trace = [
        event("cpu_op", f"{MARK}0", 1000, 500),
        event("cpu_op", f"{MARK}1", 1010, 100),
        event("cpu_op", "aten::mm", 1020, 50),
        event("cpu_op", "aten::add", 1200, 20),
        event("cpu_op", "of another thread", 1030, 10, HOST | {"tid": 1}),
        *launch("cudaLaunchKernel", 1030, 1),
        *launch("cudaLaunchKernel", 1205, 2),
        *launch("cudaDeviceSynchronize", 1600, 3),
        *kernel("gemm", 1100, 3000, 1),
        *kernel("add", 4100, 70, 2),
        *kernel("of an earlier call", 1000, 90, 77),
    ]
    network = client.network("net")
    whole = network.layer("Model")
    modules = [whole, network.layer("fc", parent=whole)]
    with client.span("outer") as outer:
        OperatorLayers(network).record(trace, modules, outer, 10**9)
    [network] = finish()["networks"]
    assert {branch["name"]: (branch["total_ns"], branch["device_ns"]) for branch in network["tree"]} == {
        "Model": (500_000, 3_070_000),
        "fc": (100_000, 3_000_000),
        "fc/aten::mm": (50_000, 3_000_000),
        "fc/aten::mm/cudaLaunchKernel": (5000, 0),
        "fc/aten::mm/gemm": (0, 3_000_000),
        "Model/aten::add": (20_000, 70_000),
        "Model/aten::add/cudaLaunchKernel": (5000, 0),
        "Model/aten::add/add": (0, 70_000),
    }
