"""`import` of a 1 GB trace of torch.profiler. The peer is Perfetto's trace processor, which loads the same file."""

import re
import tempfile
import time
from pathlib import Path

import psutil
import torch
from torch import nn, profiler

from tests.benchmarks.answers import measured
from tests.exports.trace_processor import TraceProcessor

_CASES = {
    "operators": {},
    "operators with shapes": {"record_shapes": True},
    "with stacks and modules": {"with_stack": True},
}
_STEPS, _ROUNDS = 4, 2


def real_trace(path, **options):
    """Its inputs change from step to step, so that costs do."""
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(64, 4, 128), 12, enable_nested_tensor=False).eval()
    schedule = profiler.schedule(wait=0, warmup=1, active=_STEPS, repeat=1)
    with torch.no_grad(), profiler.profile(schedule=schedule, **options) as session:
        for step in range(1 + _STEPS):
            model(torch.ones(8 + step, 1, 64))
            session.step()
    session.export_chrome_trace(str(path))


def repeat(path, size):
    """Its events again and again, each time later."""
    text = path.read_text()
    start, end = re.search(r'"traceEvents": \[', text).end(), text.rindex("]", 0, text.rindex('"traceName"'))
    pieces = re.split(r'(?<="ts": )(\d+)', text[start:end].strip())
    times = list(map(int, pieces[1::2]))
    period = max(times) - min(times) + 1000
    with path.open("w") as file:
        file.write(text[:start])
        for turn in range(round(size / (end - start))):
            pieces[1::2] = [str(each + turn * period) for each in times]
            file.write(",\n" * bool(turn) + "".join(pieces))
        file.write(text[end:])


def perfetto(path):
    """Seconds on the wall, seconds of CPU, and megabytes at the end."""
    engine, data = TraceProcessor(), path.read_bytes()
    try:
        process, start = psutil.Process(engine._node.pid), time.perf_counter()
        before = sum(process.cpu_times()[:2])
        engine.load(data, faultless=False)
        return time.perf_counter() - start, sum(process.cpu_times()[:2]) - before, process.memory_info().rss / 1e6
    finally:
        engine.close()


def main(megabytes="1000"):
    print(f"A trace of {megabytes} MB, best of {_ROUNDS} (targets: under 1,000 MB, and quicker than Perfetto)")
    for title, options in _CASES.items():
        with tempfile.TemporaryDirectory() as folder:
            real_trace(path := Path(folder, "trace.json"), **options)
            repeat(path, int(megabytes) * 1e6)
            rounds = [(measured("import", path, "--store", folder), perfetto(path)) for _ in range(_ROUNDS)]
        ours, theirs = map(min, zip(*rounds, strict=True))
        figures = ("{:.1f} s, {:.1f} s of CPU, {:,.0f} MB".format(*each) for each in (ours, theirs))
        print("  {}: {}; Perfetto {}; {:.2f} times its time".format(title, *figures, ours[0] / theirs[0]), flush=True)
