"""What feeds each layer, with the real PyTorch and ONNX Runtime."""

import contextlib
import threading
import warnings

import numpy
import pytest

import layerscope
from tests import reports


def inputs_in(report):
    [network] = report["networks"]
    names = {layer["id"]: layer["name"] for layer in network["layers"]}
    return {layer["name"]: sorted(map(names.get, layer["inputs"])) for layer in network["layers"] if layer["inputs"]}


@pytest.fixture
def joined(torch):
    class Joined(torch.nn.Module):
        """`between` is given the outputs of `a` and `b`, and what it gives goes to `c`."""

        def __init__(self, between):
            super().__init__()
            self.a, self.b, self.c, self.aside = (torch.nn.Linear(4, 4) for _ in range(4))
            self.between = between

        def forward(self, x):
            first = self.a(x)
            self.aside(x)
            return self.c(self.between(first, self.b(first)))

    return Joined


def _into_slices(torch, a, b):
    out = torch.zeros(3, 4)
    out[:, :2], out[:, 2:] = a[:, :2], b[:, 2:]
    return out


BETWEEN = {
    "a residual": lambda torch, a, b: a + b.relu().t().reshape(3, 4),
    "a list": lambda torch, a, b: torch.cat([a, b]),
    "slices": _into_slices,
    "a sparse detour": lambda torch, a, b: a + b + torch.eye(3, 4).to_sparse().to_dense(),
}


@pytest.mark.parametrize("between", BETWEEN)
@pytest.mark.parametrize("mode", ["enable_grad", "no_grad", "inference_mode"])
def test_pytorchs_go_through_functions_and_change_no_bit(torch, joined, client, finish, between, mode):
    model, x = joined(lambda a, b: BETWEEN[between](torch, a, b)), torch.randn(3, 4)
    with getattr(torch, mode)():
        expected = model(x)
        with layerscope.torch.instrument(model, client=client):
            assert torch.equal(model(x), expected)
    assert inputs_in(finish()) == {"b": ["a"], "c": ["a", "b"]}


def test_only_the_first_call_is_followed_and_that_can_be_switched_off(torch, joined, client, finish, monkeypatch):
    def between(a, b):
        modes.append(torch._C._len_torch_dispatch_stack())
        return a

    modes, x = [], torch.ones(3, 4)
    with layerscope.torch.instrument(model := joined(between), client=client):
        model(x), model(x)
    monkeypatch.setenv("LAYERSCOPE_CONNECTIONS", "0")
    monkeypatch.setenv("LAYERSCOPE_COSTS", "0")
    with layerscope.torch.instrument(model, client=client):
        model(x)
    assert modes == [1, 0, 0]


def test_a_first_call_that_raises_or_runs_long_leaves_no_mode_behind(torch, joined, client, monkeypatch):
    monkeypatch.setattr("layerscope.torch._watcher._MOST_OPERATORS", 3)
    for model in joined(lambda a, b: 1 / 0), joined(lambda a, b: a + b + a + b):
        with layerscope.torch.instrument(model, client=client), contextlib.suppress(ZeroDivisionError):
            model(torch.ones(3, 4))
        assert torch._C._len_torch_dispatch_stack() == 0


def test_compiled_code_inside_the_first_call_is_compiled_once(torch, joined, client):
    graphs = []
    add = torch.compile(
        lambda a, b: a + b.sin(), backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True
    )
    model, x = joined(add), torch.randn(3, 4)
    with torch.no_grad(), warnings.catch_warnings(action="ignore"), layerscope.torch.instrument(model, client=client):
        assert torch.equal(model(x), model(x))
    assert len(graphs) == 1


def test_threads_that_come_at_once_give_the_whole_graph(torch, joined, client, finish):
    gate = threading.Barrier(4)
    model = joined(lambda a, b: (gate.wait(), a + b)[1])
    with layerscope.torch.instrument(model, client=client):
        threads = [threading.Thread(target=model, args=[torch.ones(3, 4)]) for _ in range(4)]
        [thread.start() for thread in threads], [thread.join() for thread in threads]
    assert inputs_in(finish()) == {"b": ["a"], "c": ["a", "b"]}


FORK = "fork (float[2,3] x) => (float[2,3] y) { a = Sigmoid(x) b = Softmax(a) c = Sigmoid(b) y = Sub(a, c) }"
FEED = {"x": numpy.ones((2, 3), "float32")}


@pytest.mark.parametrize("names", ["pqrs", ""])
def test_onnx_runtimes_are_those_of_its_graph_even_with_no_names(graphs, client, finish, names):
    layerscope.onnxruntime.InferenceSession(graphs.build(FORK, names), client=client).run(None, FEED)
    p, q, r, s = names or ("Sigmoid_0", "Softmax_1", "Sigmoid_2", "Sub_3")
    assert inputs_in(finish()) == {q: [p], r: [q], s: sorted([p, r])}


def test_a_large_model_is_loaded_once_and_the_report_says_so(graphs, client, finish, monkeypatch):
    monkeypatch.setattr("layerscope.onnxruntime._graph.MOST_BYTES", 10)
    layerscope.onnxruntime.InferenceSession(graphs.build(FORK), client=client).run(None, FEED)
    report = finish()
    assert inputs_in(report) == {}
    assert "LAYERSCOPE_CONNECTIONS=1" in report["notes"][0]


@pytest.mark.parametrize("dynamo", [False, True])
def test_fused_nodes_are_connected_and_stand_in_their_modules(torch, models, ort, client, tmp_path, dynamo, missing):
    model, x = models.make("resnet")
    with warnings.catch_warnings(action="ignore"):
        try:
            torch.onnx.export(model, (x,), tmp_path / "net.onnx", input_names=["x"], dynamo=dynamo, verbose=False)
        except ModuleNotFoundError as error:
            missing(f"needs {error.name}")
    layerscope.onnxruntime.InferenceSession(tmp_path / "net.onnx", client=client).run(None, {"x": x.numpy()})
    client.close(timeout=60)
    [network] = reports.of(tmp_path / "capture.bin")["networks"]
    assert sum(not layer["inputs"] for layer in network["layers"]) == 1
    assert sum(len(layer["inputs"]) == 2 for layer in network["layers"]) == 8
    [blocks] = [branch for branch in network["tree"] if branch["name"].strip("/") == "blocks.*"]
    assert blocks["twins"] == 8
    assert not any("norm" in each["name"] or "bn" in each["name"] for each in network["tree"] if each["op"] == "Conv")
    assert blocks["total_ns"] > sum(layer["self_ns"] for layer in network["layers"]) / 2
