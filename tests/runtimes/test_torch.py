"""`layerscope.torch`, with the real PyTorch."""

import copy
import gc
import pickle
import subprocess
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest

import layerscope
from tests import reports

SMALL_LAYERS = "Sequential", "0", "1", "1.0", "1.1"


def layer_counts(report):
    return [[layer["count"] for layer in network["layers"]] for network in report["networks"]]


@pytest.fixture
def instrument(torch, client):
    made = []

    def instrument(model, **options):
        made.append(layerscope.torch.instrument(model, client=client, **options))
        return made[-1]

    yield instrument
    for each in made:
        each.remove()


@pytest.fixture
def small(torch):
    nn = torch.nn
    return nn.Sequential(nn.Linear(4, 8), nn.Sequential(nn.ReLU(), nn.Linear(8, 2))), torch.ones(3, 4)


def test_the_module_tree_becomes_layers(small, instrument, finish):
    model, x = small
    instrument(model, name="net")
    for _ in range(3):
        model(x)
    [network] = finish()["networks"]
    names = {layer["id"]: layer["name"] for layer in network["layers"]}
    assert [(each["name"], each["op"], each["shapes"], names.get(each["parent"])) for each in network["layers"]] == [
        ("Sequential", "Sequential", "3x4 -> 3x2", None),
        ("0", "Linear", "3x4 -> 3x8", "Sequential"),
        ("1", "Sequential", "3x8 -> 3x2", "Sequential"),
        ("1.0", "ReLU", "3x8 -> 3x8", "1"),
        ("1.1", "Linear", "3x8 -> 3x2", "1"),
    ]
    assert {(layer["count"], layer["backend"]) for layer in network["layers"]} == {(3, "cpu")}
    whole = sum(layer["self_ns"] for layer in network["layers"]) + network["other"]["unattributed_ns"]
    assert (network["name"], network["inferences"]["count"], whole) == ("net", 3, network["inferences"]["total_ns"])


@pytest.mark.parametrize(("depth", "names"), [(0, []), (1, ["stem", "fc", *(f"blocks.{i}" for i in range(8))])])
def test_depth_counts_only_modules_that_can_be_called(models, instrument, finish, depth, names):
    model, x = models.make("resnet")
    instrument(model, depth=depth)
    model(x)
    assert list(reports.layers(finish(), "count").items()) == [(name, 1) for name in ["ResNet18", *names]]


def test_every_module_of_a_resnet_is_a_layer_with_its_calls(models, instrument, finish):
    model, x = models.make("resnet")
    instrument(model)
    model(x)
    # `blocks` is a ModuleList, which cannot be called, and each block calls its ReLU twice.
    paths = [path for path, _ in model.named_modules() if path != "blocks"]
    expected = {path or "ResNet18": 2 if path.endswith(".relu") else 1 for path in paths}
    assert len(expected) == 64
    assert reports.layers(finish(), "count") == expected


def test_removing_it_leaves_no_trace(torch, small, instrument, finish):
    (model, x), call = small, torch.nn.Module.__call__
    instrument(model)
    with instrument(model):  # in place of the first
        model(x)
    model(x)
    assert torch.nn.Module.__call__ is call
    report = finish()
    assert [network["inferences"]["count"] for network in report["networks"]] == [1]
    assert layer_counts(report) == [[1] * 5]


def test_it_does_not_keep_the_model_alive(torch, instrument):
    call = torch.nn.Module.__call__
    model = torch.nn.Linear(1, 1)
    instrument(model)
    assert torch.nn.Module.__call__ is not call
    del model
    gc.collect()
    assert torch.nn.Module.__call__ is call


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
def test_an_exception_passes_through_and_ends_its_spans(small, instrument, finish, error):
    def fail(*_):
        raise error("mine")

    model, x = small
    instrument(model)
    with model[1][0].register_forward_hook(fail), pytest.raises(error, match="mine"):
        model(x)
    model(x)
    report = finish()
    assert reports.layers(report, "failed") == {"Sequential": 1, "0": 0, "1": 1, "1.0": 1, "1.1": 0}
    assert reports.layers(report, "count") == {"Sequential": 2, "0": 2, "1": 2, "1.0": 2, "1.1": 1}


def test_shared_modules_and_threads(torch, instrument, finish):
    shared = torch.nn.Linear(2, 2)
    twice, once = torch.nn.Sequential(shared, shared), torch.nn.Sequential(shared)
    instrument(twice), instrument(once)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda model: model(torch.ones(2)), [twice, once] * 20))
    assert layer_counts(finish()) == [[20, 40], [20, 20]]


def test_a_model_that_calls_itself_or_is_part_of_another(torch, instrument, finish):
    class Again(torch.nn.Module):
        def forward(self, count):
            return self(count - 1) if count else 0

    outer = torch.nn.Sequential(inner := Again())
    instrument(outer), instrument(inner)
    outer(2), inner(4)
    report = finish()
    assert [network["inferences"]["count"] for network in report["networks"]] == [1, 1]
    assert layer_counts(report) == [[1, 3], [5]]


def test_copies_and_pickles_are_those_of_a_plain_model(torch, small, instrument, finish):
    model, x = small
    before = pickle.dumps(model)
    instrument(model)
    expected = model(x)
    assert pickle.dumps(model) == before
    assert torch.equal(copy.deepcopy(model)(x), expected)
    assert torch.equal(torch.fx.symbolic_trace(model)(x), expected)
    report = finish()
    # The traced copy shares the model's three innermost modules, and calls each on its own.
    assert report["networks"][0]["inferences"]["count"] == 1 + 3
    assert reports.layers(report, "count") == {"Sequential": 1, "0": 2, "1": 1, "1.0": 2, "1.1": 2}


@pytest.mark.parametrize("depth", [None, 0])
def test_any_models_generate_is_a_request_with_its_encoder(torch, instrument, finish, depth):
    class Translator(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.encoder, self.decoder = torch.nn.Embedding(9, 4), torch.nn.Embedding(9, 4)

        def forward(self, ids, memory):
            return (self.decoder(ids) + memory.mean()).argmax(-1)

        def generate(self, source):
            memory, ids = self.encoder(source), source[:, :1]
            for _ in range(3):
                ids = torch.cat([ids, self(ids, memory)[:, -1:]], 1)
            return ids

    model, original, source = Translator(), Translator.generate, torch.ones(2, 5, dtype=torch.long)
    expected = model.generate(source)
    with instrument(model, depth=depth):
        assert torch.equal(model.generate(source), expected)
        Translator().generate(source)
    assert Translator.generate is original
    generation = finish()["networks"][0]["generation"]
    assert (generation["requests"], generation["prompt_tokens"], generation["generated_tokens"]) == (1, 10, 6)
    assert [each["inferences"]["count"] for each in generation["phases"]] == [1, 1, 2]


def test_forward_called_directly_is_counted_and_explained(small, instrument, finish):
    model, x = small
    instrument(model)
    model.forward(x)
    report = finish()
    assert reports.layers(report, "count") == {"Sequential": 0, "0": 1, "1": 1, "1.0": 1, "1.1": 1}
    [network] = report["networks"]
    in_layers = sum(layer["self_ns"] for layer in network["layers"])
    assert network["inferences"]["total_ns"] == in_layers + network["other"]["unattributed_ns"]
    assert "model.forward(x) in place of model(x)" in report["notes"][0]


def test_another_device_is_said_to_have_host_times(small, instrument, finish):
    model, x = (each.to("meta") for each in small)
    instrument(model)
    model(x)
    report = finish()
    assert reports.layers(report, "backend") == dict.fromkeys(SMALL_LAYERS, "meta")
    [note] = report["notes"]
    assert "Modules ran on meta, and these are the host's times" in note


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize("kind", ["Scripted", "Compiled"])
def test_what_cannot_be_seen_into_is_timed_whole(torch, small, instrument, finish, kind):
    model, x = small
    expected = model(x)
    model[1] = torch.jit.script(model[1]) if kind == "Scripted" else torch.compile(model[1], backend="eager")
    instrument(model)
    with torch.no_grad():
        assert torch.equal(model(x), expected)
    report = finish()
    assert reports.layers(report, "count") == {"Sequential": 1, "0": 1, "1": 1}
    [note] = report["notes"]
    assert note.startswith(f"Sequential: {kind}")


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize("breaks", [False, True])
def test_compiling_gives_the_same_graphs(torch, instrument, breaks):
    class Part(torch.nn.Module):
        def forward(self, x):
            x = x.sin()
            if breaks:
                torch._dynamo.graph_break()
            return x.cos()

    class Whole(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.part, self.last = torch.nn.Linear(2, 2), Part(), torch.nn.Tanh()

        def forward(self, x):
            return self.last(self.part(self.first(x)))

    def graphs():
        found = []
        torch.compiler.reset()
        compiled = torch.compile(model, backend=lambda graph, _: found.append(graph) or graph, fullgraph=not breaks)
        with torch.no_grad():
            return compiled(torch.ones(2)).tolist(), [len(graph.graph.nodes) for graph in found]

    model = Whole()
    expected = graphs()
    assert len(expected[1]) > breaks, "the compiler made too few graphs to compare"
    instrument(model)
    assert graphs() == expected


def test_compiling_afterwards_is_explained(torch, small, instrument, finish):
    model, x = small
    instrument(model)
    with warnings.catch_warnings(action="ignore"):
        torch.compile(model, backend="eager")(x)
    report = finish()
    assert report["networks"][0]["inferences"]["count"] == 1
    assert reports.layers(report, "count") == dict.fromkeys(SMALL_LAYERS, 0) | {"Sequential": 1}
    [note] = report["notes"]
    assert "Compiled modules" in note


def test_the_fused_path_stays_on(torch, models, instrument, finish):
    model, x = models.make("transformer")
    with torch.no_grad():
        expected = model(x)
        instrument(model)
        assert torch.equal(model(x), expected)
    report = finish()
    ran = dict.fromkeys(["Transformer", "embed", "layers.0", "layers.1", "head"], 1)
    fused = {path: 0 for path, _ in model.named_modules() if path.startswith(("layers.0.", "layers.1."))}
    assert reports.layers(report, "count") == ran | fused
    [note] = report["notes"]
    assert "one fused operation" in note


@pytest.mark.parametrize(
    ("name", "op", "how_many", "theirs"),
    [
        ("resnet", "Conv2d", 20, "aten::conv2d"),
        ("transformer", "TransformerEncoderLayer", 2, "aten::_transformer_encoder_layer_fwd"),
    ],
)
def test_totals_agree_with_torch_profiler(torch, models, instrument, finish, name, op, how_many, theirs):
    """Both watch the same calls, and a module's span holds its operator's, so a busy machine cannot part them."""
    model, x = models.make(name)
    with torch.no_grad(), warnings.catch_warnings(action="ignore"):
        expected = model(x)
        instrument(model)
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            assert all(torch.equal(model(x), expected) for _ in range(9))
        events = sorted((e for e in profile.events() if e.name == theirs), key=lambda e: e.time_range.start)
    layers = [layer for layer in finish()["networks"][0]["layers"] if layer["op"] == op]
    assert [layer["count"] for layer in layers] == [9] * how_many
    assert len(events) == 9 * how_many
    best = sum(min(e.cpu_time_total for e in events[i :: len(layers)]) for i in range(len(layers))) * 1000
    assert sum(layer["min_ns"] for layer in layers) == pytest.approx(best, rel=0.15)
    assert sum(layer["total_ns"] for layer in layers) >= 0.99 * 1000 * sum(e.cpu_time_total for e in events)


def test_forked_workers_get_recordings_of_their_own(torch, tmp_path):
    source = """
import multiprocessing, torch, layerscope
model = torch.nn.Sequential(torch.nn.Linear(2, 2))
layerscope.torch.instrument(model)
def work(count):
    for _ in range(count):
        model(torch.ones(2))
work(1)
workers = [multiprocessing.get_context("fork").Process(target=work, args=[count]) for count in (2, 3)]
[worker.start() for worker in workers], [worker.join() for worker in workers]
"""
    subprocess.run(
        [sys.executable, "-c", source], env={"LAYERSCOPE_ADDRESS": f"file:{tmp_path}/{{pid}}.bin"}, check=True
    )
    found = [reports.of(path) for path in tmp_path.glob("*.bin")]
    assert sorted(map(layer_counts, found)) == [[[1, 1]], [[2, 2]], [[3, 3]]]
    assert [reports.layers(report, "shapes") for report in found] == [{"Sequential": "2 -> 2", "0": "2 -> 2"}] * 3


def test_bad_arguments_raise(torch, instrument):
    with pytest.raises(TypeError, match=r"takes a torch\.nn\.Module"):
        instrument(len)
    with pytest.raises(ValueError, match="depth"):
        instrument(torch.nn.ReLU(), depth=-1)


def test_pytorchs_own_profiler_can_trace_stacks_meanwhile(torch):
    source = """
import torch, layerscope
model = torch.nn.Sequential(torch.nn.ReLU())
with layerscope.torch.instrument(model), torch.profiler.profile(with_stack=True) as profile:
    model(torch.ones(1))
assert any("nn.Module: ReLU" in event.name for event in profile.events())
"""
    subprocess.run([sys.executable, "-c", source], env={"LAYERSCOPE_DISABLE": "1"}, check=True)


def test_what_checkpointing_runs_again_for_the_backward_pass_is_not_counted(torch, small, instrument, finish):
    from torch.utils.checkpoint import checkpoint

    model, x = small
    instrument(model)
    checkpoint(model, x, use_reentrant=False).sum().backward()
    report = finish()
    assert reports.layers(report, "count") == dict.fromkeys(SMALL_LAYERS, 1)
    assert reports.layers(report, "failed") == dict.fromkeys(SMALL_LAYERS, 0)
    assert (report["networks"][0]["inferences"]["count"], report["notes"]) == (1, [])
