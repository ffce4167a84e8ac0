"""How often a paired run is right, on a real model, beside a busy loop on each core. It takes about 45 minutes.

The model is MiniLM in int8, which takes 8% longer for 35 tokens than for 32. As that is other work, no layer can fail
the check, and the whole inference has to show it alone.
"""

import contextlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

from huggingface_hub import hf_hub_download

from tests import program

_CASES = {"unchanged": "32,32", "8% slower": "32,35"}


def trial(model, lengths):
    with tempfile.TemporaryDirectory() as store:
        flags = "--vary", f"sequence_length={lengths}", "--fail-above", "5", "--format", "json", "--store", store
        start = time.monotonic()
        done = subprocess.run([program.LAYERSCOPE, "run", model, *flags], capture_output=True, text=True)
    diff = json.loads(done.stdout)["candidates"][1]["diff"]
    whole = diff["networks"][0]["inference"]
    margin = (whole["high_percent"] - whole["low_percent"]) / 2
    return diff["outcome"], time.monotonic() - start, whole["change_percent"], margin


def main(trials=100):
    model, cores = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model_quantized.onnx"), os.cpu_count()
    cases, found = list(_CASES) * int(trials), {name: [] for name in _CASES}
    with contextlib.ExitStack() as stack:
        for _ in range(cores):
            stack.callback(stack.enter_context(subprocess.Popen([sys.executable, "-c", "while True: pass"])).kill)
        pool = stack.enter_context(ThreadPoolExecutor(cores))
        for name, result in zip(cases, pool.map(lambda name: trial(model, _CASES[name]), cases), strict=True):
            found[name].append(result)
            print("  {}: {} in {:.0f} s, {:+.1f}% give or take {:.1f}".format(name, *result), flush=True)
    print("Targets: the slower fails 95 times in 100, the unchanged at most twice, and each in under a minute")
    for name, results in found.items():
        outcomes, seconds, changes, margins = zip(*results, strict=True)
        times = f"median {statistics.median(seconds):.0f} s, longest {max(seconds):.0f} s"
        figures = f"mean change {statistics.fmean(changes):+.1f}%, median margin {statistics.median(margins):.1f}"
        print(f"  {name}: {dict(Counter(outcomes))}; {times}; {figures}")
