"""What instrumenting PyTorch and ONNX Runtime costs, and what importing a large profile takes.

One part of it: `make bench ARGS="runtimes torch"`, or `onnxruntime`, `windows`, `connections`, `costs` or `importing`.
"""

import contextlib
import functools
import importlib.util
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

import layerscope
from tests import reports
from tests.benchmarks.collector import timed
from tests.program import LAYERSCOPE, ROOT

MODULES, CALLS = 100, 1000
PROFILE_BYTES = 500_000_000


def best(function, calls, rounds):
    """Nanoseconds of the whole process's CPU time for each call, so the sender's are in it."""
    times = []
    for _ in range(rounds):
        start = time.process_time_ns()
        for _ in range(calls):
            function()
        times.append((time.process_time_ns() - start) / calls)
    return min(times)


def torch_cost(folder):
    import torch

    from tests.runtimes import torch_models

    @contextlib.contextmanager
    def hooks():
        with contextlib.ExitStack() as stack:
            for module in model.modules():
                stack.enter_context(module.register_forward_pre_hook(lambda *_: None))
                stack.enter_context(module.register_forward_hook(lambda *_: None, always_call=True))
            yield

    torch.set_num_threads(1)
    model, x = torch.nn.Sequential(*(torch.nn.ReLU() for _ in range(MODULES - 1))), torch.ones(1)
    with layerscope.connect(Path(os.devnull)) as client, torch.no_grad():
        contenders = {
            "plain": contextlib.nullcontext,
            "layerscope": lambda: layerscope.torch.instrument(model, client=client),
            "two empty hooks": hooks,
            "torch.profiler": lambda: torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]),
        }

        def block(context):
            """From switching on until the results are out: the profiler does most of its work as it stops."""
            with context():
                for _ in range(CALLS):
                    model(x)
            client.flush()

        times = dict.fromkeys(contenders, float("inf"))
        for _ in range(5):
            for name, context in contenders.items():
                times[name] = min(times[name], best(functools.partial(block, context), 1, 1) / CALLS / MODULES)
    for name, each in times.items():
        print(f"{name:16}{each:7,.0f} ns a module, {each - times['plain']:+7,.0f} ns, {each / times['plain']:.2f}x")
    print("Target: layerscope adds at most 2,000 ns")

    for name, op, theirs in (
        ("resnet", "Conv2d", "aten::conv2d"),
        ("transformer", "TransformerEncoderLayer", "aten::_transformer_encoder_layer_fwd"),
    ):
        network, given = torch_models.make(name)
        with layerscope.connect(folder / name) as client, layerscope.torch.instrument(network, client=client):
            with torch.no_grad(), contenders["torch.profiler"]() as profile:
                for _ in range(20):
                    network(given)
            expected = 1000 * sum(event.cpu_time_total for event in profile.events() if event.name == theirs)
        ours = sum(
            layer["total_ns"] for layer in reports.of(folder / name)["networks"][0]["layers"] if layer["op"] == op
        )
        print(f"{name}: {op} totals {ours / expected:.3f} times torch.profiler's {theirs}")


def costs(folder):
    """Of a decoder of distilgpt2's shape: what a counted step takes, and how the count compares with PyTorch's."""
    import torch
    import transformers
    from torch.utils.flop_counter import FlopCounterMode

    torch.set_num_threads(1)
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=6, attn_implementation="eager")).eval()
    step = functools.partial(model.requires_grad_(False), torch.ones(1, 1, dtype=torch.long))
    counted, plain = [], []
    with layerscope.connect(folder / "costs") as client, torch.no_grad():
        for _ in range(15):
            with layerscope.torch.instrument(model, client=client, connections=False):
                step()
                for times in counted, plain:
                    times.append(best(lambda: model(torch.ones(1, 2, dtype=torch.long)), 1, 1) / 1e6)
        with FlopCounterMode(display=False) as counter:
            step()
    print(f"A counted call takes {statistics.median(counted):.1f} ms, and the next {statistics.median(plain):.1f} ms")
    ours = reports.of(folder / "costs", last=1)["networks"][0]["efficiency"]["total"]["flops"]
    print(f"The count is {ours / counter.get_total_flops():.4f} times FlopCounterMode's")


def onnxruntime_cost(folder):
    import numpy
    import onnxruntime

    from tests.runtimes import onnx_graphs

    model, feed, process = onnx_graphs.chain(), {"x": numpy.ones((2, 3), "float32")}, psutil.Process()
    with layerscope.connect(folder / "runs") as client:
        plain, ours = onnxruntime.InferenceSession(model), layerscope.onnxruntime.InferenceSession(model, client=client)
        sizes = []
        for count in 10_000, 90_000:
            for _ in range(count):
                ours.run(None, feed)
            sizes.append(process.memory_info().rss / 1e6)
        theirs, with_ours = (best(lambda each=each: each.run(None, feed), 5000, 10) for each in (plain, ours))
    print(f"A run takes {theirs:,.0f} ns, and {with_ours:,.0f} ns ({with_ours / theirs:.2f}x) after the window")
    print(f"Memory is {sizes[0]:.1f} MB after 10,000 runs, and {sizes[1]:.1f} MB after 100,000")


def later_windows(folder):
    """On a ResNet-18, in elapsed time: the caller of a run waits for all of it."""
    import torch

    from tests.runtimes import torch_models

    def run():
        start = time.perf_counter()
        session.run(None, feed)
        return 1000 * (time.perf_counter() - start)

    model, given = torch_models.make("resnet")
    torch.onnx.export(model, (given,), path := folder / "resnet.onnx", dynamo=False, input_names=["x"])
    feed, rounds = {"x": given.numpy()}, []
    with layerscope.connect(folder / "runs") as client:
        session = layerscope.onnxruntime.InferenceSession(path, client=client)
        for _ in range(6):
            outside = [run() for _ in range(100)][50:]
            session.profile_again()
            first, *inside, last = [run() for _ in range(50)]
            rounds.append((statistics.median(outside), first, statistics.median(inside), last))
    outside, first, inside, last = map(statistics.median, zip(*rounds, strict=True))
    print(f"A run takes {outside:.1f} ms outside a window, and {inside:.1f} ms ({inside / outside:.2f}x) inside one")
    print(f"The run that opens a later window takes {first:.0f} ms, and the one that ends it {last:.0f} ms")


def connections(folder):
    """What finding them adds to a ResNet-18's first call in PyTorch, and to loading it in ONNX Runtime."""
    import torch

    from tests.runtimes import torch_models

    def first_call(**options):
        with layerscope.torch.instrument(model, **options), torch.no_grad():
            return timed(lambda: model(given))[0]

    def load(**options):
        return timed(lambda: layerscope.onnxruntime.InferenceSession(path, **options))[0]

    model, given = torch_models.make("resnet")
    torch.onnx.export(model, (given,), path := folder / "resnet.onnx", dynamo=False)
    with layerscope.connect(folder / "runs") as client:
        for title, step in ("PyTorch's first call", first_call), ("ONNX Runtime's load", load):
            rounds = [[step(client=client, connections=wanted) for wanted in (False, True)] for _ in range(9)]
            without, finding = (1000 * statistics.median(each) for each in zip(*rounds, strict=True))
            print(f"{title}: {finding:.0f} ms with connections, and {without:.0f} ms without")


def importing(folder):
    """The profile repeats a real one's first run."""
    events = json.loads((ROOT / "tests/data/profiles/ort-1.32.0-2runs.json").read_text())[2:8]
    starts = [event["ts"] for event in events]
    template = "".join(json.dumps(event | {"ts": "%d"}).replace('"%d"', "%d") + ",\n" for event in events)
    with open(path := folder / "profile.json", "w") as file:
        file.write("[\n")
        for run in range(PROFILE_BYTES // len(template)):
            file.write(template % tuple(start + 1000 * run for start in starts))
        file.write("{}]\n")
    contenders = {
        "layerscope import": [LAYERSCOPE, "import", path, "--store", folder / "store"],
        "json.load": [sys.executable, "-c", "import json, sys; json.load(open(sys.argv[1]))", path],
    }
    for name, command in contenders.items():
        # A small parent, because a child's peak starts from its parent's size.
        measure = "import os, sys; u = os.wait4(os.spawnv(os.P_NOWAIT, sys.argv[1], sys.argv[1:]), 0); " \
            "print(u[1], u[2].ru_utime + u[2].ru_stime, u[2].ru_maxrss)"  # fmt: skip
        status, seconds, peak = map(
            float, subprocess.check_output([sys.executable, "-c", measure, *command]).split()[-3:]
        )
        assert status == 0
        print(
            f"{name:18}{seconds:5.1f} s of CPU and {peak * 1024 / 1e6:5,.0f} MB for {path.stat().st_size / 1e6:.0f} MB"
        )
    print("Target: under 1,000 MB")


def main(*parts):
    known = {
        "onnxruntime": onnxruntime_cost,
        "torch": torch_cost,
        "windows": later_windows,
        "connections": connections,
        "costs": costs,
        "importing": importing,
    }
    for part, measure in known.items():
        if parts and part not in parts:
            continue
        if part in ("torch", "windows", "connections", "costs") and not importlib.util.find_spec("torch"):
            print("torch is not installed")
            continue
        with tempfile.TemporaryDirectory() as folder:
            measure(Path(folder))
