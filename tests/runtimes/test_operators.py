"""The operators inside modules, with the real PyTorch on a CPU. A GPU's kernels come from a trace written here."""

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
