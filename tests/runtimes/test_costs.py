"""Operations and bytes with the real PyTorch and ONNX Runtime, against PyTorch's own counter and each other."""

import io
import warnings

import numpy
import pytest

import layerscope
from tests import reports


def total(report, field="flops", network=0):
    return sum(layer[field] for layer in report["networks"][network]["layers"] if layer["count"])


def counted_by_pytorch(torch, model, *inputs):
    """With gradients, and the plain attention, nothing is fused that it would not count."""
    from torch.nn.attention import SDPBackend, sdpa_kernel
    from torch.utils.flop_counter import FlopCounterMode

    mkldnn = torch.backends.mkldnn.flags(enabled=False, allow_tf32=None)
    with torch.enable_grad(), sdpa_kernel(SDPBackend.MATH), mkldnn, FlopCounterMode(display=False) as counter:
        model(*inputs)
    return counter.get_total_flops()


def calling(torch, function, **parts):
    module = type("Calling", (torch.nn.Module,), {"forward": function})()
    for name, part in parts.items():
        setattr(module, name, part)
    return module


def attending(torch, width=64):
    def forward(self, x):
        q, k, v = self.project(x).unflatten(-1, (3, 1, width)).permute(2, 0, 3, 1, 4)
        return x + torch.nn.functional.scaled_dot_product_attention(q, k, v)[:, 0]

    return calling(torch, forward, project=torch.nn.Linear(width, 3 * width))


def examples(torch):
    nn = torch.nn
    convolutions = [nn.Conv2d(16, 32, 3, 2, 1), nn.BatchNorm2d(32), nn.ReLU(), nn.Conv2d(32, 32, 3, groups=2)]
    convolutions += [nn.MaxPool2d(2), nn.ConvTranspose2d(32, 16, 3, 2), nn.Flatten(), nn.Linear(16 * 49, 10)]
    attention = nn.MultiheadAttention(256, 2, batch_first=True)
    return {
        "convolutions": (nn.Sequential(*convolutions), (2, 16, 16, 16)),
        "attention": (attending(torch, 128), (2, 9, 128)),
        "fused attention": (calling(torch, lambda self, x: self.a(x, x, x)[0], a=attention), (2, 9, 256)),
        "fused encoder": (nn.TransformerEncoderLayer(128, 2, 256, batch_first=True), (2, 9, 128)),
        "lstm": (calling(torch, lambda self, x: self.a(x)[0], a=nn.LSTM(96, 128, 2, bidirectional=True)), (5, 2, 96)),
        "gru": (calling(torch, lambda self, x: self.a(x)[0], a=nn.GRU(192, 128)), (5, 2, 192)),
    }


NAMES = ["convolutions", "attention", "fused attention", "fused encoder", "lstm", "gru"]


@pytest.mark.parametrize("mode", ["no_grad", "inference_mode"])
def test_totals_agree_with_pytorchs_counter_and_no_bit_changes(torch, client, finish, mode):
    wanted = []
    for model, shape in examples(torch).values():
        x = torch.randn(shape)
        wanted.append((counted_by_pytorch(torch, model.eval(), x), sum(each.numel() for each in model.parameters())))
        with getattr(torch, mode)():
            expected = model(x)
            with layerscope.torch.instrument(model, client=client):
                assert all(torch.equal(model(x), expected) for _ in range(2))
    report = finish()
    for place, (flops, parameters) in enumerate(wanted):
        assert total(report, network=place) == pytest.approx(2 * flops, rel=0.02), NAMES[place]
        assert report["networks"][place]["memory"]["total"]["parameters"] == parameters


@pytest.mark.parametrize("mode", ["no_grad", "inference_mode"])
@pytest.mark.parametrize("autocast", [False, True])
def test_operators_that_call_others_compute_the_same_while_they_are_counted(torch, client, mode, autocast):
    def forward(self, x):
        z = torch.complex(x[0], x[1])
        products = self.linear(x.transpose(0, 1)), torch.einsum("abc,abd->cd", x, x), self.bilinear(x, x)
        fused = self.gru(x)[0], self.attention(x, x + 1, x + 1)[0], self.encoder(x)
        return *products, *fused, torch.fft.hfft(z), torch.linalg.pinv(z)

    nn, x = torch.nn, torch.randn(3, 5, 128)
    parts = {"linear": nn.Linear(128, 17), "bilinear": nn.Bilinear(128, 128, 2)}
    parts |= {"gru": nn.GRU(128, 80, batch_first=True), "attention": nn.MultiheadAttention(128, 2, batch_first=True)}
    model = calling(torch, forward, **parts, encoder=nn.TransformerEncoderLayer(128, 2, 64, batch_first=True)).eval()
    with getattr(torch, mode)(), torch.autocast("cpu", enabled=autocast):
        expected = model(x)
        with layerscope.torch.instrument(model, client=client):
            pairs = zip(model(x), expected, strict=True)
    assert [a.dtype == b.dtype and torch.equal(a, b) for a, b in pairs] == [True] * 8


def test_a_model_and_its_export_agree(torch, ort, client, finish):
    names = [name for name in NAMES if name != "fused attention"]
    for model, shape in map(examples(torch).get, names):
        x, file = torch.randn(shape), io.BytesIO()
        with warnings.catch_warnings(action="ignore"):
            torch.onnx.export(torch.nn.Sequential(model).eval(), (x,), file, dynamo=False, input_names=["x"])
        with torch.no_grad(), layerscope.torch.instrument(model, client=client):
            model(x)
        session = layerscope.onnxruntime.InferenceSession(file.getvalue(), client=client, profile_runs=1)
        session.run(None, {"x": x.numpy()})
    report = finish()
    for place, name in enumerate(names):
        assert total(report, network=2 * place + 1) == pytest.approx(total(report, network=2 * place), rel=0.02), name


def test_costs_follow_each_inferences_shapes_though_few_are_watched(torch, client, finish, tmp_path):
    model, watched = attending(torch), []
    model.project.register_forward_hook(lambda *_: watched.append(torch._C._len_torch_dispatch_stack()))
    sizes = [(1 + tokens % 3, tokens) for tokens in range(17, 31)] * 2
    with torch.no_grad(), layerscope.torch.instrument(model, client=client):
        for batch, tokens in sizes:
            model(torch.ones(batch, tokens, 64))
    assert reports.layers(report := finish(), "flops") == {
        "Calling": sum(b * t * (4 * 64 * t + 64) for b, t in sizes),
        "project": sum(2 * b * t * 64 * 192 for b, t in sizes),
    }
    assert sum(watched) == 4
    assert report["networks"][0]["efficiency"]["total"]["estimated"]
    second = reports.of(tmp_path / "capture.bin", first=2, last=2)
    assert reports.layers(second, "bytes")["project"] == 4 * (18 * 64 + 64 * 192 + 192 + 18 * 192)
    assert not second["networks"][0]["efficiency"]["total"]["estimated"]


def test_inputs_with_no_shape_give_costs_only_to_the_modules_whose_work_is_steady(torch, client, finish):
    def forward(self, texts):
        return self.varying(torch.ones(len(texts), 4)), self.steady(torch.ones(4))

    model = calling(torch, forward, varying=torch.nn.Linear(4, 4), steady=torch.nn.Linear(4, 4))
    with torch.no_grad(), layerscope.torch.instrument(model, client=client):
        for count in 1, 1, 9, 1, 70, 3:
            model(["text"] * count)
    assert reports.layers(report := finish(), "flops") == {"Calling": 0, "varying": None, "steady": 6 * 32}
    assert report["networks"][0]["efficiency"]["total"]["estimated"]


def test_another_networks_work_is_no_cost_of_the_module_that_calls_it(torch, client, finish):
    inner = torch.nn.Linear(4, 4)
    outer, instrument = calling(torch, lambda _, x: inner(x) + 1), layerscope.torch.instrument
    with torch.no_grad(), instrument(outer, client=client), instrument(inner, client=client):
        for _ in range(2):
            outer(torch.ones(4))
    report = finish()
    assert [total(report, network=place) for place in range(2)] == [2 * 4, 2 * 32]


def test_an_unknown_operator_makes_only_its_own_module_unknown(torch, client, finish):
    model = torch.nn.Sequential(torch.nn.Linear(4, 4), calling(torch, lambda _, x: torch.linalg.inv(x)))
    with torch.no_grad(), layerscope.torch.instrument(model, client=client):
        model(torch.eye(4))
    assert reports.layers(finish(), "flops") == {"Sequential": 0, "0": 2 * 64, "1": None}


def test_the_peak_is_where_the_most_is_alive_and_a_shared_weight_counts_once(torch, client, finish):
    model = torch.nn.Sequential(*(torch.nn.Linear(*sizes, bias=False) for sizes in [(8, 8), (8, 8), (8, 99), (99, 2)]))
    model[1].weight = model[0].weight
    with torch.no_grad(), layerscope.torch.instrument(model, client=client):
        model(torch.ones(10, 8))
    [network] = (report := finish())["networks"]
    assert reports.layers(report, "weight_bytes") == {"Sequential": 0, "0": 256, "1": 0, "2": 3168, "3": 792}
    assert network["memory"]["peak_bytes"] == 4 * 10 * (8 + 99)
    assert network["memory"]["peak_layer"] == reports.layers(report, "id")["2"]


def test_a_quantised_module_counts_its_packed_weights(torch, client, finish):
    with warnings.catch_warnings(action="ignore"):
        model = torch.ao.quantization.quantize_dynamic(torch.nn.Sequential(torch.nn.Linear(32, 16)))
        with layerscope.torch.instrument(model, client=client):
            model(torch.ones(3, 32))
    [network] = finish()["networks"]
    layer = next(layer for layer in network["layers"] if layer["name"] == "0")
    assert (layer["flops"], layer["dtype"], layer["bytes"]) == (2 * 3 * 32 * 16, "int8", 4 * 3 * (32 + 16) + 512)
    assert network["memory"]["total"]["weight_bytes"] == 512 + 4 * 16


def _weight(dtype, *shape):
    return f"{dtype}[{','.join(map(str, shape))}] w = {{{','.join('1' * int(numpy.prod(shape)))}}}"


_SCALES = "float s = {1}, uint8 z = {0}, int8 wz = {0}"
NODES = {
    "packed": ("float[n,6]", "float", _weight("float", 6, 5), "y = MatMul(x, w)", 2 * 6 * 5, 30, 120),
    "transposed": ("float[6,n]", "float", _weight("float", 5, 6), "y = Gemm<transA=1, transB=1>(x, w)", 60, 30, 120),
    "integer": ("uint8[n,6]", "int32", _weight("int8", 6, 5), "y = MatMulInteger(x, w)", 60, 30, 30),
    "quantised convolution": (
        *("uint8[n,4,5,5]", "uint8", f"{_weight('int8', 8, 4, 3, 3)}, {_SCALES}"),
        *("y = QLinearConv(x, s, z, w, s, wz, s, z)", 2 * 8 * 9 * 36, 288, 288),
    ),
    "fused attention": (
        *("float[n,3,8]", "float", f"{_weight('float', 8, 24)}, {_weight('float', 24).replace('w', 'b')}"),
        *("y = com.microsoft.Attention<num_heads=2>(x, w, b)", 3 * (2 * 8 * 24 + 4 * 3 * 8), 216, 864),
    ),
}


def test_onnx_runtimes_nodes_follow_each_runs_shapes(ort, client, finish):
    import onnx.parser

    for given, made, weights, node, *_ in NODES.values():
        model = onnx.parser.parse_model(
            '<ir_version: 8, opset_import: ["" : 17, "com.microsoft" : 1]>'
            f"g ({given} x) => ({made}[] y) <{weights}> {{ {node} }}"
        )
        model.graph.node[0].name = "node"
        session = layerscope.onnxruntime.InferenceSession(model.SerializeToString(), client=client, profile_runs=2)
        dtype, sizes = given.rstrip("]").split("[")
        for n in 2, 7:
            shape = [int(size.replace("n", str(n))) for size in sizes.split(",")]
            session.run(None, {"x": numpy.ones(shape, dtype.replace("float", "float32"))})
    for network, (name, (*_, flops, parameters, size)) in zip(finish()["networks"], NODES.items(), strict=True):
        layer = max(network["layers"], key=lambda layer: layer["flops"])
        assert (layer["flops"], layer["parameters"], layer["weight_bytes"]) == (9 * flops, parameters, size), name
