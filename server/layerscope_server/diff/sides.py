"""One network over all the runs of a side, and what it measured there."""

import math
import statistics
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from layerscope_server.diff.matching import Graph, match_networks, unite
from layerscope_server.diff.means import mean_of
from layerscope_server.diff.sample import Clocked, NetworkRun, Round, Row
from layerscope_server.query.definitions import titles
from layerscope_server.query.durations import Array
from layerscope_server.query.estimates import FEWEST, Estimate, estimate, slowness

_DISTURBED_RATIO, _DISTURBED_ERROR = 3, 0.01  # of a run's standard error: to that of the median run, and outright
_SAMPLED_LAYERS = 50  # by which a run's steadiness is judged
_SCALE = 1e9  # An estimate is of nanoseconds, and never below 1.


@dataclass(slots=True)
class Side:
    """Its runs all go by the indexes of `graph`."""

    graph: Graph
    titles: list[str]
    backends: list[str | None]
    runs: list[NetworkRun]
    rounds: list[Round | None]
    chosen: bool
    """Whether the selection's network is this one."""

    def keys(self) -> set[Clocked]:
        averaged = {(index, False) for run in self.runs if run.means for index in run.means.layers}
        return {key for run in self.runs for key in run.layers} | averaged


def gather(runs: Sequence[list[NetworkRun]], rounds: Sequence[Round | None], chosen: Sequence[set[int]]) -> list[Side]:
    """`runs` have the networks of each recording, and `chosen` the ids of the selected ones."""
    found: list[list[tuple[NetworkRun, Round | None]]] = []
    wanted = set()
    # Two lone networks are taken for the same across the sides, but within a side they have to be alike.
    for networks, round_, ids in zip(runs, rounds, chosen, strict=True):
        known = match_networks([each.graph for each in networks], [each[0][0].graph for each in found], lone=False)
        for index, each in enumerate(networks):
            place = known.get(index, len(found))
            if place == len(found):
                found.append([])
            found[place].append((each, round_))
            wanted |= {place} if each.id in ids else set()
    return [_side(each, place in wanted) for place, each in enumerate(found)]


def _side(found: list[tuple[NetworkRun, Round | None]], chosen: bool) -> Side:
    nodes, places = unite(run.graph.nodes for run, _ in found)
    backends: list[set[str]] = [set() for _ in nodes]
    runs = []
    for (run, _), place in zip(found, places, strict=True):
        for index, backend in enumerate(run.backends):
            backends[place[index]].update([backend] if backend else [])
        layers = {(place[index], device): row for (index, device), row in run.layers.items()}
        means = run.means and run.means._replace(layers={place[index]: x for index, x in run.means.layers.items()})
        runs.append(replace(run, layers=layers, means=means))
    names = [", ".join(sorted(each)) or None for each in backends]
    graph = Graph(runs[0].graph.name, nodes)
    return Side(graph, titles([node.name for node in nodes]), names, runs, [round_ for _, round_ in found], chosen)


def undisturbed(runs: list[NetworkRun]) -> list[NetworkRun]:
    """Without those that were far less steady than most. How fast a run was plays no part in this."""
    if len(runs) < 3:
        return runs
    noise = {}
    for index, run in enumerate(runs):
        layers = [times for _, times in run.layers.values()]
        rows = run.durations, *layers[:: len(layers) // _SAMPLED_LAYERS + 1]
        if found := [(x.variance, x.variance * len(times)) for times in rows if (x := estimate(times))]:
            noise[index] = np.sqrt(np.median(found, axis=0))  # the second, so that being short is not enough
    if len(noise) < 3:
        return runs
    limit = np.maximum(_DISTURBED_RATIO * np.median(list(noise.values()), axis=0), (_DISTURBED_ERROR, 0))
    return [run for index, run in enumerate(runs) if index not in noise or not all(noise[index] > limit)]


class Measures(NamedTuple):
    """Of a layer, a block or the whole inference, over the runs of a side."""

    inferences: int
    """In which it ran."""
    estimates: list[Estimate | None]
    share: float
    """Of the inferences' time."""

    @property
    def time_ns(self) -> int | None:
        return typical_ns(self.estimates)


def typical_ns(estimates: Sequence[Estimate | None]) -> int | None:
    logs = [each.log for each in estimates if each]
    return round(math.exp(statistics.fmean(logs))) if logs else None


class Gauge:
    """Measures a side's runs. With `steadily`, layers are without the machine's changes of speed within a run."""

    def __init__(
        self, runs: list[NetworkRun], *, fewest: int = FEWEST, widening: float = 1, steadily: bool = False
    ) -> None:
        self.runs, self._fewest, self._widening = runs, fewest, widening
        self._slowness = [self._slowness_of(run) if steadily else None for run in runs]
        self._timed = [run.durations[run.timed] for run in runs]
        self._wholes = list(map(self._estimate, self._timed))
        self._known: dict[frozenset[Clocked], Measures] = {}

    @staticmethod
    def _slowness_of(run: NetworkRun) -> Array | None:
        on_host = [row for (_, device), row in run.layers.items() if not device and len(row[0])]
        return slowness(on_host, len(run.durations)) if on_host else None

    def _estimate(self, times: Array) -> Estimate | None:
        found = estimate(times, self._fewest)
        return found and found._replace(variance=found.variance * self._widening)

    def inference(self, *, bare: bool = False) -> Measures:
        """With `bare`, of those with no layer times, in a run that has enough."""
        own = [
            run.durations[~run.timed] if bare and (~run.timed).sum() >= self._fewest else run.durations
            for run in self.runs
        ]
        count, estimates = sum(map(len, own)), list(map(self._estimate, own))
        for at, run in enumerate(self.runs):
            if run.means and not len(run.durations):
                count, estimates[at] = count + run.means.inferences, mean_of(run.means.whole_ns)
        return Measures(count, estimates, 1.0)

    def token(self) -> Measures:
        """Of decode steps, each with the time since the one before."""
        times = [run.durations[:0] if run.pauses is None else run.durations + run.pauses for run in self.runs]
        times = [each[~np.isnan(each)] for each in times]
        return Measures(sum(map(len, times)), list(map(self._estimate, times)), 1.0)

    def pause_ns(self) -> int:
        pauses = (run.pauses[~np.isnan(run.pauses)] for run in self.runs if run.pauses is not None)
        return typical_ns(list(map(self._estimate, pauses))) or 0

    def layers(self, keys: Collection[Clocked]) -> Measures:
        if (key := frozenset(keys)) not in self._known:
            on_device = any(device for _, device in key)
            found = self._of([run.together(key) for run in self.runs], on_device=on_device)
            self._known[key] = self._with_means(found, key)
        return self._known[key]

    def _with_means(self, found: Measures, keys: Collection[Clocked]) -> Measures:
        """For the runs that have only means."""
        count, estimates, shares = found.inferences, list(found.estimates), [found.share] * bool(found.inferences)
        for at, means in enumerate(run.means for run in self.runs):
            if means and (own := means.together(keys)) is not None:
                count, estimates[at] = count + means.inferences, mean_of(own)
                shares.append(own / max(means.whole_ns, 1))
        return Measures(count, estimates, float(statistics.median(shares or [0])))

    def no_layer(self) -> Measures | None:
        if not any(run.layers and run.has_all_layers for run in self.runs):
            return None
        rows = [self._outside(run, [key for key in run.layers if not key[1]]) for run in self.runs]
        return self._of(rows, on_device=False)

    def stretch(self, keys: Collection[Clocked]) -> Measures:
        """By what factor these layers lengthen the inference. The machine's speed cancels out of that."""
        ratios = [
            _SCALE * timed / self._outside(run, keys)[1].clip(1)
            for run, timed in zip(self.runs, self._timed, strict=True)
        ]
        return Measures(sum(map(len, ratios)), list(map(self._estimate, ratios)), self.layers(keys).share)

    @staticmethod
    def _outside(run: NetworkRun, keys: Collection[Clocked]) -> Row:
        places, times = run.together(keys)
        rest = run.durations.astype(float)
        rest[places] -= times
        return np.flatnonzero(run.timed), rest[run.timed].clip(0)

    def _of(self, rows: list[Row], *, on_device: bool) -> Measures:
        estimates, shares = [], []
        for (places, times), timed, whole, slow in zip(rows, self._timed, self._wholes, self._slowness, strict=True):
            found = self._estimate(times)
            if found and whole:
                shares.append(math.exp(found.log - whole.log) * len(times) / len(timed))
            elif len(times):
                shares.append(times.sum() / max(timed.sum(dtype=float), 1))
            estimates.append(found if slow is None or on_device else self._estimate(times / slow[places]))
        return Measures(sum(len(times) for _, times in rows), estimates, float(statistics.median(shares or [0])))
