"""The times of one network in one recording, which is all that a comparison needs of it."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from layerscope_server.diff.matching import Graph
from layerscope_server.query.caveats import Loss
from layerscope_server.query.conditions import Piece
from layerscope_server.query.definitions import DeclaredLayer
from layerscope_server.query.durations import Array
from layerscope_server.query.machine import Setting

Row = tuple[Array, Array]
"""Places among a run's inferences, in order, and a time in each."""
Clocked = tuple[int, bool]
"""A node's index, and whether it is device time."""


class Inputs(NamedTuple):
    """What each inference was given, as a code for all its shapes, one for its first input's, and its size."""

    shapes: Array
    first_shapes: Array
    sizes: Array


class Means(NamedTuple):
    """Of a run whose layers were not timed in single inferences."""

    inferences: int
    whole_ns: int
    """Of all its layers, chosen or not."""
    layers: Mapping[int, int]
    """By a node's index, its self time in one inference."""
    partial: bool

    def together(self, keys: Iterable[Clocked]) -> int | None:
        found = [self.layers[index] for index, device in keys if not device and index in self.layers]
        return sum(found) if found else None


@dataclass(frozen=True, slots=True)
class NetworkRun:
    """Each array has an entry for each inference that counts."""

    id: int
    graph: Graph
    backends: list[str | None]
    numbers: Array
    durations: Array
    timed: Array
    """Whether its layers' times were read."""
    layers: dict[Clocked, Row] = field(default_factory=dict)
    """Self times."""
    inputs: Inputs | None = None
    first_input: str = ""
    """Of its first inference, in words."""
    held_up: Array | None = None
    """For how long other work kept its thread off the CPU. Not a number if the thread also waited by itself."""
    pauses: Array | None = None
    """Of decode steps: the time since the step before, or not a number."""
    has_all_layers: bool = True
    piece: Piece | None = None
    """If it is only some of the network's inferences."""
    is_minor: bool = False
    """They are too few to compare, and took next to no time."""
    means: Means | None = None

    def only(self, wanted: Array) -> "NetworkRun":
        """`wanted` has a flag for each inference."""
        moved = wanted.cumsum() - 1
        return replace(
            self,
            numbers=self.numbers[wanted],
            durations=self.durations[wanted],
            timed=self.timed[wanted],
            layers={key: (moved[at[wanted[at]]], times[wanted[at]]) for key, (at, times) in self.layers.items()},
            inputs=self.inputs and Inputs(*(each[wanted] for each in self.inputs)),
            held_up=None if self.held_up is None else self.held_up[wanted],
            pauses=None if self.pauses is None else self.pauses[wanted],
        )

    def divided(self, factors: Array) -> "NetworkRun":
        """With all the times of each inference divided by its factor."""
        layers = {key: (at, times / factors[at]) for key, (at, times) in self.layers.items()}
        pauses = None if self.pauses is None else self.pauses / factors
        return replace(self, durations=self.durations / factors, layers=layers, pauses=pauses)

    def together(self, keys: Iterable[Clocked]) -> Row:
        """Their sum, in the inferences that any of them ran in."""
        return added([self.layers[key] for key in keys if key in self.layers])


def added(rows: Sequence[Row]) -> Row:
    if len(rows) < 2:
        return rows[0] if rows else (np.zeros(0, np.int64), np.zeros(0))
    places, values = map(np.concatenate, zip(*rows, strict=True))
    used = np.flatnonzero(np.bincount(places))
    return used, np.bincount(places, values)[used]


class Round(NamedTuple):
    """Of a paired run, in which the sides took turns."""

    check: str
    number: str


@dataclass(frozen=True, slots=True)
class Run:
    """One recording."""

    id: str
    process: str
    networks: list[NetworkRun]
    loss: Loss
    notes: list[str]
    network_names: Mapping[int, str]
    fingerprint: tuple[int, ...] = ()
    """The same for two copies of one recording, whatever their names."""
    layers: Sequence[DeclaredLayer] = ()
    round: Round | None = None
    warmup: int | None = None
    settings: Mapping[int, Setting] = field(default_factory=dict)
    """Of the networks that ran, by id."""
