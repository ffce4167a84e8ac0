"""A made-up transformer with known times, declared as PyTorch's modules are or named as an ONNX export's nodes are."""

from tests.planted import START_NS, connect

PARTS = {"attn.qkv": 30_000, "attn.out": 10_000, "mlp.fc": 40_000, "mlp.act": 5000, "mlp.proj": 35_000, "norm": 1000}
HEAD_NS, OWN_NS, GAP_NS = 200_000, 100, 1000


def write(path, *, blocks=6, inferences=30, modules=True, scale=lambda number, name: 1, attributes=lambda number: None):
    """`scale` multiplies a leaf's time. With `modules`, each container is a layer with `OWN_NS` of its own."""
    names = [*(f"h.{block}.{part}" for block in range(blocks) for part in PARTS), "head"]
    with connect(path) as client:
        network, layers, leaves = client.network("net"), {}, []

        def declare(name, **options):
            around = name.rpartition(".")[0]
            around = "" if around == "h" else around
            if modules and name and around not in layers:
                declare(around, op="Block" if around.count(".") == 1 else (around.rpartition(".")[2] or "Model"))
            title = (name or "Model") if modules else "/" + name.replace(".", "/").replace("h/", "h.", 1)
            layers[name] = network.layer(title, parent=layers.get(around) if name else None, **options)
            return layers[name]

        for name in names:
            leaves.append(declare(name, op="Norm" if name.endswith("norm") else "MatMul", inputs=leaves[-1:]))
        now = START_NS
        for number in range(1, inferences + 1):
            ends, time = {}, now + GAP_NS
            for name in names:
                took = int(PARTS.get(name.split(".", 2)[-1], HEAD_NS) * scale(number, name)) + number % 3
                around = [other for other in layers if other != name and f"{name}.".startswith(other and f"{other}.")]
                for other in around:
                    if other not in ends:
                        ends[other], time = [time, 0], time + OWN_NS
                ends[name] = [time, time := time + took]
                for other in around:
                    ends[other][1] = time
            with network.inference(start_ns=now, end_ns=time, attributes=attributes(number)):
                _play(layers, ends, list(ends))
            now = time + 50_000
    return path


def _play(layers, ends, names):
    while names:
        name, *rest = names
        inside = [other for other in rest if other.startswith(name and f"{name}.")]
        with layers[name].run(start_ns=ends[name][0], end_ns=ends[name][1]):
            _play(layers, ends, inside)
        names = rest[len(inside) :]
