"""`diff` and `explain`: error rates, time and memory, and repeats of Arm NN."""

import contextlib
import dataclasses
import functools
import itertools
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from layerscope_server.diff.compute import compare
from layerscope_server.diff.model import Outcome, Verdict
from tests import planted, program, simulated
from tests.benchmarks.collector import peak_memory, send, warm_server
from tests.benchmarks.traffic import SPANS_PER_INFERENCE, synthetic

_BETWEEN = {"between": (0.02, 0.01)}
_DIFFS = [
    ("independent noise", (1, 1), {}),
    ("independent noise", (2, 2), {}),
    ("independent noise", (3, 3), {}),
    ("correlation 0.5", (1, 1), {"memory": 0.5}),
    ("correlation 0.9", (1, 1), {"memory": 0.9}),
    ("shared drift of 5%", (1, 1), {"drift": 0.05}),
    ("runs differ by 2%, layers by 1% more", (1, 1), _BETWEEN),
    ("runs differ by 2%, layers by 1% more", (3, 3), _BETWEEN),
    ("runs differ by 2%, layers by 1% more", (5, 5), _BETWEEN),
    ("runs differ by 10%, layers by 1% more", (5, 5), {"between": (0.1, 0.01)}),
    ("the same, with --relative", (5, 5), {"between": (0.1, 0.01), "relative": True}),
]
_ARMNN_RUNS = 60


def _shares(rates):
    return ", ".join(f"{name} {rate:.1%}" for name, rate in rates.items())


def simulation():
    print("diff, 300 trials of 50 layers and 200 inferences (targets, first line: false under 2%, named 95%)")
    for title, runs, conditions in _DIFFS:
        print(f"  {title}, {runs[0]} against {runs[1]}: {_shares(simulated.diff_rates(300, runs, **conditions))}")
    print("explain, 1,000 trials of 1,000 inferences")
    for memory in 0, 0.5, 0.9:
        print(f"  correlation {memory}: {_shares(simulated.shift_rates(1000, memory=memory))}")
    print(f"  correlation 0, with further noise at 0.9: {_shares(simulated.shift_rates(1000, drift=0.1))}")


def measured(*arguments):
    """Seconds on the wall, seconds of CPU, and megabytes at the peak."""
    start = time.perf_counter()
    command = [program.LAYERSCOPE, *map(str, arguments)]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process, peak_memory(process.pid) as peak:
        _, status, usage = os.wait4(process.pid, 0)
    assert status == 0, arguments
    return time.perf_counter() - start, usage.ru_utime + usage.ru_stime, peak[0] / 1e6


def scale(folder):
    pieces = functools.partial(synthetic, -(-10_000_000 // SPANS_PER_INFERENCE))
    with warm_server(folder, "--no-armnn") as server:
        base, new = (send(server, lambda sock: [sock.sendall(piece) for piece in pieces()]).id for _ in range(2))
        server.stop()
        print("10 M spans a recording, best of three (targets 3 s and 1,000 MB; report is the peer)")
        peer = None
        for command in ["report", new], ["diff", base, new], ["explain", new]:
            wall, cpu, memory = min(measured(*command, "--store", server.store) for _ in range(3))
            peer = peer or wall
            print(
                f"  {command[0]}: {wall:.2f} s, {wall / peer:.1f} times the peer; {cpu:.2f} s of CPU, {memory:.0f} MB"
            )


@contextlib.contextmanager
def _neighbours(count):
    """Processes that are busy and idle by turns, for up to two seconds at a time."""
    script = (
        "import random, time\nwhile True:\n end = time.monotonic() + 2 * random.random()\n"
        " while time.monotonic() < end: bytes(1 << 23).count(1)\n time.sleep(2 * random.random())"
    )
    with contextlib.ExitStack() as stack:
        for _ in range(count):
            stack.callback(stack.enter_context(subprocess.Popen([sys.executable, "-c", script])).kill)
        yield


def armnn_runs(folder, count):
    driver, path = program.build_armnn_driver(), folder / "armnn.bin"
    arguments = ["shape=chain", "layers=50", "size=32", "n=200", "gap_us=2000", "fileonly=1", f"out={path}"]
    with program.network_namespace() as inside:
        for _ in range(count):
            path.unlink(missing_ok=True)
            subprocess.run([*inside, driver, *arguments], check=True, capture_output=True)
            yield planted.summarised(path)


def _slowed(run, index):
    """The same run, had one layer taken 15% longer each time."""
    (network,) = run.networks
    places, times = network.layers[key := (index, False)]
    slower = places, 1.15 * times
    return dataclasses.replace(run, networks=[dataclasses.replace(network, layers=network.layers | {key: slower})])


def armnn_rates(runs, size, relative, trials=100):
    """Each trial takes `size` consecutive pairs of runs, and gives one of each pair to each side, at random."""
    random, failed, named, widths = np.random.default_rng(0), 0, 0, []
    for start in itertools.islice(itertools.cycle(range(len(runs) - 2 * size + 1)), trials):
        pairs = [random.permutation([at, at + 1]) for at in range(start, start + 2 * size, 2)]
        base, new = ([runs[pair[side]] for pair in pairs] for side in (0, 1))
        like = compare(base, new, fail_above=5, relative=relative)
        failed += like.outcome == Outcome.FAILED
        layers = [layer for layer in like.networks[0].layers if layer.verdict != Verdict.TOO_FEW]
        widths += [100 * ((100 + x.high_percent) / (100 + x.change_percent) - 1) for x in layers]
        number = int(random.integers(50))
        index = [node.name for node in runs[0].networks[0].graph.nodes].index(f"relu{number}")
        unlike = compare(base, [_slowed(run, index) for run in new], fail_above=5, relative=relative)
        named += f"relu{number}" in [layer.name for layer in unlike.regressions]
    return f"failed {failed / trials:.1%}, named {named / trials:.1%}, median margin {statistics.median(widths):.1f}%"


def armnn(folder):
    for title, count in ("as the machine is", 0), ("with a noisy neighbour for each core", os.cpu_count()):
        with _neighbours(count):
            runs = list(armnn_runs(folder, _ARMNN_RUNS))
        times = sorted(np.median(run.networks[0].durations) / 1e6 for run in runs)
        print(
            f"Arm NN, {len(runs)} runs of 50 layers and 200 inferences, {title}: {times[0]:.2f} to {times[-1]:.2f} ms"
        )
        for relative, size in itertools.product((False, True), (1, 3, 5, 10)):
            print(f"  {size} against {size}{', --relative' * relative}: {armnn_rates(runs, size, relative)}")


def main(*parts):
    parts = parts or ("simulation", "scale", "armnn")
    with tempfile.TemporaryDirectory() as scratch:
        if "simulation" in parts:
            simulation()
        if "scale" in parts:
            scale(Path(scratch))
        if "armnn" in parts:
            try:
                armnn(Path(scratch))
            except (OSError, subprocess.CalledProcessError) as error:
                print(f"Arm NN is not measured: {error}")
