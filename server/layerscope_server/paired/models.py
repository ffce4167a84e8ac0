"""A round of models, in this process.

Each round loads them anew. Where its weights happen to lie can make one session a few percent slower than another of
the same model for life, and only a new session draws that lot again.
"""

import contextlib
import itertools
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from layerscope_server.diff.turns import FEWEST_TURNS
from layerscope_server.errors import InputError
from layerscope_server.paired.turns import next_turn
from layerscope_server.runtimes import RUNTIMES, Setup, recorded
from layerscope_server.runtimes.model import Model
from layerscope_server.store.folder import Store
from layerscope_server.store.importing import import_capture
from layerscope_server.store.recording import Recording

WARMUP = 2
THREADS, PROVIDER, RUNTIME, BATCH = "threads", "provider", "runtime", "batch"
_NODE_SECONDS, _MOST_WITH_NODES = 0.25, 40
_BARE_SECONDS, _MOST_BARE = 1.8, 5000
_QUICK_SECONDS = 0.15
"""A model that takes less is also timed without its nodes' times, whose cost would water its changes down."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Candidate(Setup):
    """A model, and a way to run it."""

    name: str = ""
    dims: Mapping[str, str]
    batch: int | None = None

    @property
    def stays_on_its_thread(self) -> bool:
        on_cpu = all(name.lower().startswith("cpu") for name in self.providers)
        return self.threads == 1 and on_cpu and not self.is_for_openvino


def candidates(first: Candidate, paths: Sequence[Path], varied: Mapping[str, Sequence[str]]) -> list[Candidate]:
    """Each model with each combination of the values. The first is the base."""
    names = [path.name for path in paths]
    names = names if len(set(names)) == len(set(paths)) else list(map(str, paths))
    found = []
    models = zip(names, paths, strict=True)
    for (name, path), values in itertools.product(models, itertools.product(*varied.values())):
        settings = list(zip(varied, values, strict=True))
        words = [name] * (len(paths) > 1) + [f"{key}={value}" for key, value in settings]
        each = replace(first, name=", ".join(words), path=path)
        for key, value in settings:
            each = _with(each, key, value)
        found.append(each)
    return found


def _with(candidate: Candidate, key: str, value: str) -> Candidate:
    if key == PROVIDER:
        return replace(candidate, providers=[value])
    if key == RUNTIME:
        if value not in RUNTIMES:
            raise InputError(f"--vary {key} takes {' or '.join(RUNTIMES)}, not {value!r}")
        return replace(candidate, runtime=value)
    if not (value.isascii() and value.isdecimal() and 0 < int(value) <= (1024 if key == THREADS else 1 << 31)):
        raise InputError(f"--vary {key} takes whole numbers from 1, not {value!r}")
    if key == THREADS:
        return replace(candidate, threads=int(value))
    return (
        replace(candidate, batch=int(value))
        if key == BATCH
        else replace(candidate, dims={**candidate.dims, key: value})
    )


@dataclass(slots=True)
class ModelRounds:
    """Call it to play a round. It gives a recording of each candidate."""

    store: Store
    candidates: Sequence[Candidate]
    shapes: dict[str, str]
    files: dict[str, str]
    warmup: int
    say: Callable[[str], None]
    _feeds: list[dict[str, Any]] = field(default_factory=list)
    _said: set[str] = field(default_factory=set)

    def __call__(self, number: int) -> list[Recording]:
        order = [(at + number) % len(self.candidates) for at in range(len(self.candidates))]
        with tempfile.TemporaryDirectory(prefix="layerscope-") as scratch:
            captures = [Path(scratch, f"{at}.bin") for at in range(len(order))]
            with contextlib.ExitStack() as stack:
                models = {at: self._load(self.candidates[at], captures[at], stack, not number) for at in order}
                self._feeds = self._feeds or [self._feed(self.candidates[at], models[at]) for at in order]
                self._play([(models[at], self._feeds[at]) for at in order])
            pairs = zip(self.candidates, captures, strict=True)
            return [import_capture(self.store, capture, made_here=each.name) for each, capture in pairs]

    def _load(self, candidate: Candidate, capture: Path, stack: contextlib.ExitStack, is_first: bool) -> Model:
        model = recorded(candidate, capture, self.warmup, _MOST_WITH_NODES + 1, takes_turns=True, connections=is_first)
        return stack.enter_context(model)

    def _feed(self, candidate: Candidate, model: Model) -> dict[str, Any]:
        dims = dict(candidate.dims)
        if candidate.batch:
            if not (names := model.batch_dimensions()):
                raise InputError(f"the batch of {candidate.path} is fixed: no input's first dimension has a name")
            dims |= dict.fromkeys(names, str(candidate.batch))
        return model.make_inputs(dims, self.shapes, self.files, self._say_once)

    def _say_once(self, text: str) -> None:
        if text not in self._said:
            self._said.add(text)
            self.say(text)

    def _play(self, players: Sequence[tuple[Model, dict[str, Any]]]) -> None:
        _take_turns(players, self.warmup, self.warmup, 0)
        slowest = _take_turns(players, FEWEST_TURNS, _MOST_WITH_NODES, _NODE_SECONDS)
        for model, _ in players:
            model.end_node_times()
        if slowest < _QUICK_SECONDS:
            _take_turns(players, FEWEST_TURNS, _MOST_BARE, _BARE_SECONDS)


def _take_turns(players: Sequence[tuple[Model, dict[str, Any]]], fewest: int, most: int, seconds: float) -> float:
    """Each runs as many inferences. Gives the seconds of the slowest's quickest."""
    done, turn, deadline, quickest = 0, 1, time.monotonic() + seconds, float("inf")
    while done < fewest or (done < most and time.monotonic() < deadline):
        turn, longest = min(turn, most - done), 0.0
        for model, feed in players:
            start = time.monotonic()
            for _ in range(turn):
                model.run(feed)
            longest = max(longest, time.monotonic() - start)
        done, quickest = done + turn, min(quickest, longest / turn)
        turn = next_turn(turn, longest)
    return quickest
