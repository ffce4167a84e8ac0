"""How often `diff` and `explain` are right, on made-up times. They skip only the reading of a recording."""

import itertools
from collections import Counter

import numpy as np

from layerscope_server.diff.compute import compare
from layerscope_server.diff.model import Outcome, Verdict
from layerscope_server.diff.runs import network_run, usable_inferences
from layerscope_server.diff.sample import Run
from layerscope_server.explain.shifts import stretches
from layerscope_server.query.caveats import Loss
from layerscope_server.query.definitions import DeclaredLayer
from layerscope_server.query.grouping import BY_LAYER
from layerscope_server.query.inferences import InferenceSeries
from tests.planted import GAP_NS, noisy

_NUMBERS = itertools.count()


def as_run(times, names=None, ops=None):
    """What `read_run` makes of `planted.record(times)`."""
    count, width = times.shape
    names, ops = list(names or (f"layer{i}" for i in range(width))), ops or [None] * width
    layers = [DeclaredLayer(i, 0, None, names[i], None, ops[i], None, [i - 1][:i]) for i in range(width)]
    durations, no = times.sum(axis=1) + GAP_NS * (width + 1), np.zeros(count, bool)
    series = InferenceSeries(0, "net", layers, np.arange(count), None, durations, no, ~no)
    used = usable_inferences(series, np.arange(count), True, [])
    found = {(i, False): (np.arange(len(used)), times[used, i]) for i in range(width)}
    return Run(
        f"run {next(_NUMBERS)}", "", [network_run(series, used, used, found, {}, BY_LAYER)], Loss(), [], {0: "net"}
    )


def diff_rates(trials, runs=(1, 1), seed=0, relative=False, **conditions):
    """Shares of the trials. Like against like: `failed` the check at 5%, and any row `changed`.

    With one layer 15% slower: it was `named` as failing the check, it was `covered` by its interval.
    """
    random, tally = np.random.default_rng(seed), Counter(failed=0, undecided=0, changed=0, named=0, covered=0)
    for _ in range(trials):
        base, new = ([noisy(random, **conditions) for _ in range(count)] for count in runs)
        base = list(map(as_run, base))
        like = compare(base, list(map(as_run, new)), fail_above=5, relative=relative)
        (network,) = like.networks
        tally["failed"] += like.outcome == Outcome.FAILED
        tally["undecided"] += like.outcome == Outcome.UNDECIDED
        rows = network.inference, network.no_layer, *network.layers
        tally["changed"] += any(row.verdict != Verdict.NO_CLEAR_CHANGE for row in rows)
        slowed = int(random.integers(len(network.layers)))
        for times in new:
            times[:, slowed] = times[:, slowed] * 1.15
        unlike = compare(base, list(map(as_run, new)), fail_above=5, relative=relative)
        tally["named"] += f"layer{slowed}" in [layer.name for layer in unlike.regressions]
        layer = unlike.networks[0].layers[slowed]
        tally["covered"] += layer.low_percent <= 15 <= layer.high_percent
    return {name: count / trials for name, count in tally.items()}


def shift_rates(trials, inferences=1000, seed=0, **conditions):
    """Shares of the trials: a `false` shift in a steady run, and one of 30% `found` alone, within 5 inferences."""
    random, tally = np.random.default_rng(seed), Counter(false=0, found=0)
    for _ in range(trials):
        durations = noisy(random, inferences, 1, **conditions)[:, 0]
        tally["false"] += len(stretches(durations)) > 1
        begin = int(random.integers(inferences // 5, inferences * 4 // 5))
        durations[begin:] = durations[begin:] * 1.3
        found = stretches(durations)
        tally["found"] += len(found) == 2 and abs(found[1].begin - begin) <= 5
    return {name: count / trials for name, count in tally.items()}
