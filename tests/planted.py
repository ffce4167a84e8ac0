"""Made-up times with known causes in them, and recordings of those times made by the real client."""

import numpy as np

import layerscope
from layerscope_server.diff.runs import read_run
from layerscope_server.explain.compute import explain
from layerscope_server.query.grouping import Grouping
from tests.program import ROOT
from tests.selections import selected

_DATA = ROOT / "tests/data"
REAL_SOURCES = sorted(
    {*_DATA.glob("captures/*/*.bin"), *_DATA.glob("profiles/*2runs.json")} - {*_DATA.rglob("*.c2r.bin")}
)
START_NS, GAP_NS, PAUSE_NS = 10**9, 200, 50_000


def noisy(random, inferences=200, layers=50, *, noise=0.1, stalls=0.02, memory=0.0, drift=0.0, between=(0.0, 0.0)):
    """Nanoseconds, with a row for each inference. The layers take from 60 to 140 us, and the first inference is slow.

    `stalls` is the share of inferences in which a layer takes 5 to 50 times as long. `memory` is the correlation of
    each layer's noise from one inference to the next. `drift` is noise that all layers share, with a memory of 0.9.
    `between` is how much a whole run strays: all its layers together, and each on its own.
    """
    logs = noise * _wander(random, (inferences, layers), memory) + drift * _wander(random, (inferences, 1), 0.9)
    logs += random.normal(0, between[0]) + random.normal(0, between[1], layers)
    times = np.linspace(60_000, 140_000, layers) * np.exp(logs)
    stalled = np.flatnonzero(random.random(inferences) < stalls)
    times[stalled, random.integers(layers, size=len(stalled))] *= random.uniform(5, 50, len(stalled))
    times[0] *= 3 if stalls else 1
    return times.astype(int)


def _wander(random, shape, memory):
    values = random.normal(size=shape)
    for i in range(1, len(values) if memory else 0):
        values[i] = memory * values[i - 1] + (1 - memory**2) ** 0.5 * values[i]
    return values


def connect(path):
    return layerscope.connect(path, on_full="block")


def chain(network, names, **options):
    layers = []
    for name in names:
        layers.append(network.layer(name, inputs=layers[-1:], **options))
    return layers


def play(network, layers, times, gaps=None, now=START_NS):
    """`gaps` are before each layer and after the last. Gives each inference's start and end."""
    times = np.asarray(times).astype(int)
    gaps = np.full((len(times), len(layers) + 1), GAP_NS) if gaps is None else gaps
    windows = []
    for row, before in zip(times.tolist(), gaps.tolist(), strict=True):
        windows.append((now, end := now + sum(row) + sum(before)))
        with network.inference(start_ns=now, end_ns=end):
            for layer, time, gap in zip(layers, row, before, strict=False):
                layer.record(now + gap, now := now + gap + time)
        now = end + PAUSE_NS
    return windows


def record(path, times, names=None, *, gaps=None, name="net", **options):
    """A capture file of a chain of layers, by default `layer0` and on."""
    with connect(path) as client:
        network = client.network(name)
        layers = chain(network, names or [f"layer{i}" for i in range(len(times[0]))], **options)
        play(network, layers, times, gaps)
    return path


def summarised(source, by="layer", **conditions):
    with selected(source, **conditions) as selection:
        return read_run(selection, Grouping(by))


def explained(sources, by="layer", inference=None, slowest=3, **conditions):
    with selected(sources, **conditions) as selection:
        return explain(selection, Grouping(by), inference=inference, slowest=slowest)
