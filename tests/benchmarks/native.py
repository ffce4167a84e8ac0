"""What a span costs in C, and what profiling costs llama.cpp."""

import json
import statistics
import tempfile
from pathlib import Path

from layerscope.auto import auto_environment
from layerscope_server.api import Views
from tests import program, reports
from tests.native.building import LLAMA_CPP, call, make_model, sdk

KINDS = "two readings of the clock", "a layer's run", "a named span", "a layer's run with an attribute"
SHAPE_OF_135M = "--blocks 30 --embd 576 --ff 1536 --heads 9 --kv-heads 3 --vocab 49152 --type q8_0"
PAIRS, STEPS = 10, 70


def spans(folder):
    call("cc", "-O2", Path(__file__).with_name("native_spans.c"), "-o", folder / "spans", "-pthread", *sdk())
    with program.Server(folder / "store", "--no-armnn") as server:
        server.ignore_log()
        for threads in 1, 8:
            done = call(folder / "spans", threads, env={"LAYERSCOPE_ADDRESS": "{}:{}".format(*server.address)})
            lines = [line.split() for line in done.stdout.splitlines()]
            times = [statistics.median(float(ns) for kind, ns in lines if int(kind) == at) for at in range(len(KINDS))]
            for title, ns in zip(KINDS, times, strict=True):
                print(f"{threads} threads, {title}: {ns:.1f} ns, {ns - times[0]:+.1f}, ratio {ns / times[0]:.2f}")


def _seconds(model, threads, steps, env):
    """By llama-bench's own clock."""
    command = LLAMA_CPP / "bin/llama-bench", "-m", model, "-t", threads, "-p", 0, "-n", steps, "-r", 1, "-o", "json"
    return json.loads(call(*command, env=env).stdout)[0]["avg_ns"] / 1e9


def _slowing_by_nodes(path):
    """For each evaluation with nodes, its time over that of its two neighbours."""
    with Views(path) as views:
        rows = views.inferences.order("start_ns").select("duration_ns, attributes['timed_nodes']").fetchall()[2:]
    return [2 * own[0] / (a[0] + b[0]) for a, own, b in zip(rows, rows[1:], rows[2:], strict=False) if own[1]]


def llama_cpp(folder):
    if not LLAMA_CPP.exists():
        return print(f"llama.cpp is not in {LLAMA_CPP}: see docs/llama-cpp.md")
    model, path = make_model(folder / "135m.gguf", *SHAPE_OF_135M.split()), folder / "run.bin"
    profiled = auto_environment() | {"LAYERSCOPE_ADDRESS": f"file:{path}"}
    tiny, without_nodes = make_model(folder / "tiny.gguf"), profiled | {"LAYERSCOPE_NODES_EVERY": "0"}
    runs = [[_seconds(tiny, 1, 200, env) / 200 * 1e6 for env in ({}, without_nodes)] for _ in range(30)]
    plain, own = map(min, zip(*runs, strict=True))
    print(f"a step of a tiny model, at best: {plain:.1f} us, and {own:.1f} us as an inference")
    for threads in 1, 2:
        ratios, errors, slowing, rates = [], [], [], []
        for pair in range(PAIRS):
            order = [{}, profiled][:: (-1) ** pair]
            plain, own = [_seconds(model, threads, STEPS, env) for env in order][:: (-1) ** pair]
            ratios.append(plain / own)
            rates.append(STEPS / plain)
            errors.append(reports.of(path)["networks"][0]["generation"]["tokens_per_second"] * own / STEPS - 1)
            slowing += _slowing_by_nodes(path)
        print(f"{threads} threads: {statistics.median(rates):.1f} tokens a second")
        print(
            f"  profiled, by turns: ratio {statistics.median(ratios):.3f}, from {min(ratios):.2f} to {max(ratios):.2f}"
        )
        print(f"  an evaluation with nodes, against its neighbours: ratio {statistics.median(slowing):.3f}")
        print(f"  tokens a second, against llama-bench's: {max(map(abs, errors)):.2%} off at most", flush=True)


def main(*parts):
    for part in spans, llama_cpp:
        if part.__name__ in parts or not parts:
            with tempfile.TemporaryDirectory() as folder:
                part(Path(folder))
