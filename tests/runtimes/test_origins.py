"""Only loads of the same model share a table."""

import functools
import gc
import types

import numpy
import pytest

import layerscope


def counts(report):
    return [network["inferences"]["count"] for network in report["networks"]]


class Hostile:
    def __getattribute__(self, name):
        raise RuntimeError(name)

    __repr__ = __getattribute__


class HostileConfig(Hostile):
    pass


def scaled(factor):
    return lambda x: x * factor


@pytest.fixture
def holding(torch):
    def holding(value):
        model = torch.nn.Sequential(torch.nn.Linear(3, 3))
        vars(model[0]).update(setting=value, lock=object(), hostile=[Hostile(), HostileConfig()], cycle=(cycle := []))
        cycle += cycle, model
        return model

    return holding


SETTINGS = {
    "number": lambda n: n,
    "list": lambda n: [{"kernel": (3, n)}],
    "builtin": lambda n: [abs, max][n],
    "lambda": lambda n: [lambda x: x + 1, lambda x: x + 2][n],
    "closure": scaled,
    "partial": lambda n: functools.partial(round, ndigits=n),
    "config": lambda n: types.SimpleNamespace(_attn_implementation=["eager", "sdpa"][n], _name_or_path=str(object())),
}


def test_a_modules_plain_attributes_tell_models_apart(torch, holding, client, finish):
    for name, setting in SETTINGS.items():
        for variant in 0, 1, 0:
            with layerscope.torch.instrument(model := holding(setting(variant)), name=name, client=client):
                model(torch.ones(3))
    assert counts(finish()) == [2, 1] * len(SETTINGS)


def test_a_model_is_what_it_is_at_its_first_call(torch, holding, client, finish):
    for dtype in torch.float32, torch.float64, torch.float32:
        with layerscope.torch.instrument(model := holding(0), client=client):
            model.to(dtype)(torch.ones(3, dtype=dtype))
    assert counts(finish()) == [2, 1]


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_scripted_models_differ_by_their_weights(torch, client, finish):
    for width in 2, 4, 2:
        with layerscope.torch.instrument(model := torch.jit.script(torch.nn.Linear(3, width)), client=client):
            model(torch.ones(3))
    assert counts(finish()) == [2, 1]


def test_a_dead_models_network_goes_only_to_the_same_model(torch, client, finish):
    from layerscope.torch._automatic import Automatic

    automatic, x = Automatic(lambda: client), torch.ones(4, 1, 8)
    try:
        for heads in 1, 8, 1:
            torch.nn.MultiheadAttention(8, heads)(x, x, x)
            gc.collect(0)
    finally:
        automatic.stop()
    assert counts(finish()) == [2, 1]


def test_a_node_between_two_large_weights_tells_models_apart(graphs, client, finish, tmp_path):
    weights = ",".join(["1"] * 20_000)
    for op in "Sqrt", "Tanh", "Sqrt":
        text = f"""middle (float[1] x) => (float[20000] y) <float[20000] w = {{{weights}}}> {{
            c = Constant<value = float[20000] {{{weights}}}>() a = Add(x, c) b = {op}(a) y = Add(b, w) }}"""
        (path := tmp_path / "model.onnx").write_bytes(graphs.build(text))
        layerscope.onnxruntime.InferenceSession(path, client=client).run(None, {"x": numpy.ones(1, "float32")})
    assert counts(finish()) == [2, 1]


def test_overridden_dimensions_tell_sessions_apart(ort, graphs, client, finish):
    for batch in 1, 64, 1:
        (options := ort.SessionOptions()).add_free_dimension_override_by_name("b", batch)
        feed = {"x": numpy.ones((batch, 3), "float32")}
        layerscope.onnxruntime.InferenceSession(graphs.chain("[b,3]"), options, client=client).run(None, feed)
    assert counts(finish()) == [2, 1]
