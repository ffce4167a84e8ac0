"""The first runs of a session, during which ONNX Runtime's own profiler is on.

That profiler keeps its events in memory until it is ended, which works once. Only then do the runs get their nodes.
"""

import bisect
import contextlib
import os
import resource
import sys
import tempfile
import threading
import time
import weakref
from collections import Counter
from collections.abc import Callable
from typing import BinaryIO, NamedTuple

from layerscope._client import Client
from layerscope._network import Layer, Network
from layerscope._spans.kernel import Span
from layerscope.onnxruntime._graph import Graph
from layerscope_protocol.costs.cost import Cost
from layerscope_protocol.labels import NODES_AWAITED, OWN_WORK
from layerscope_protocol.onnxruntime_events import read_events
from layerscope_protocol.onnxruntime_profile import Execution, Interval, Node, Profile

_PATIENCE = 2.0
"""Seconds that a thread waits for the runs under way, before it leaves the ending to one of those."""
_CHUNK = 1 << 16
_SKEW_NS = 1_000_000
_READING = f"{OWN_WORK}reading node times"
_GROWN = "Node times ended early, as the process had grown while ONNX Runtime's profiler held them."


class Run(NamedTuple):
    """A finished run that waits for its nodes."""

    time: Interval
    """Its thread is 0 if ONNX Runtime chose it."""
    span: Span


NodeLayers = dict[tuple[Layer | None, Node, int], tuple[Layer, Cost]]
"""By the layer around it, the node without its shapes, and how many such come before. A model's windows share it."""


class ProfileWindow:
    """Counts a session's first runs, then ends the profiler and records their nodes.

    ONNX Runtime can throw in a run that is under way when its profiler ends, so that waits for a gap.
    """

    def __init__(
        self,
        client: Client,
        network: Network,
        size: int,
        most_growth: int,
        file: BinaryIO,
        origin_ns: int | None,
        layers: NodeLayers,
        graph: Graph | None,
    ) -> None:
        self.ended = False
        self._client, self._most_growth = client, most_growth
        self._network, self._size, self._file = network, size, file
        self._origin, self._knows_origin = origin_ns or 0, origin_ns is not None
        self._layers, self._graph = layers, graph
        self._keys: list[tuple[Node, int]] = []
        self._begin()
        _windows.add(self)
        network._note(NODES_AWAITED)

    def _begin(self) -> None:
        self._gate = threading.Condition()
        self._runs: list[Run] = []
        self._admitted = self._running = self._growth = self._peak = 0
        self._closing = False

    @property
    def unused(self) -> bool:
        return not self._admitted and not self.ended

    def enter(self) -> None:
        with self._gate:
            if self._closing:
                self._gate.wait_for(lambda: self.ended, _PATIENCE)
            if not self._running:
                self._peak = _peak_memory()
            self._running += 1
            self._admitted += 1
            self._closing = self._closing or self._admitted >= self._size

    def leave(self, run: Run | None, end_profiling: Callable[[], None]) -> None:
        with self._gate:
            self._running -= 1
            peak = _peak_memory()
            if self._runs:  # The first run sizes the session's own buffers.
                self._growth += peak - self._peak
            self._peak = peak
            if self._growth > self._most_growth and not self._closing:
                self._closing = True
                self._network._note(_GROWN)
            if run and len(self._runs) < self._size:
                self._runs.append(run)
            due = self._closing and not self._running
        if due:
            with self._client.span(_READING):
                self.end(end_profiling)

    def end(self, end_profiling: Callable[[], None], *, patient: bool = True) -> None:
        with self._gate:
            self._closing = True
            if self._running and patient:
                self._gate.wait_for(lambda: self.ended, _PATIENCE)
            if self.ended or self._running:
                return
            try:
                with contextlib.suppress(Exception):  # Reading the file then says what is wrong.
                    end_profiling()
            finally:
                self.ended = True
                self._gate.notify_all()
        try:
            with self._file:
                self._send(self._read())
        except Exception as error:  # This is on the application's thread, and no fault of ours may reach that.
            self._network._note(f"ONNX Runtime's profile could not be read, so node times are missing: {error}.")

    def _read(self) -> Profile:
        profile = Profile()
        self._file.seek(0)
        with open(self._file.fileno(), encoding="utf-8", errors="replace", closefd=False) as text:
            for event in read_events(iter(lambda: text.read(_CHUNK), "")):
                profile.add(event)
        return profile

    def _send(self, profile: Profile) -> None:
        """Match each of the profile's runs to one of ours, by time, and record its nodes there."""
        runs, self._runs = sorted(self._runs, key=lambda run: run.time), []
        if not self._knows_origin:
            # Each of its runs began after one of ours, and the closest pair tells the most.
            pairs = zip(reversed(runs), sorted(profile.runs, reverse=True), strict=False)
            self._origin = max((ours.time.start_ns - theirs.start_ns for ours, theirs in pairs), default=0)
        has_all, seen = len(profile.runs) == len(runs), Counter[Node]()
        for node in (each._replace(shapes="") for each in profile.nodes):
            self._keys.append((node, seen[node]))
            seen[node] += 1
        for theirs, executions in profile.placed():
            middle = self._origin + (theirs.start_ns + theirs.end_ns) // 2
            started = bisect.bisect_right(runs, middle, key=lambda run: run.time.start_ns)
            around = [number for number in range(started) if middle <= runs[number].time.end_ns]
            on_its_thread = [number for number in around if runs[number].time.thread == theirs.thread]
            # The two clocks are lined up to some microseconds, and a run may be shorter than that.
            nearby = (number for number in (started - 1, started) if 0 <= number < len(runs))
            gaps = {n: max(runs[n].time.start_ns - middle, middle - runs[n].time.end_ns) for n in nearby}
            nearest = sorted((number for number in gaps if gaps[number] < _SKEW_NS and has_all), key=gaps.__getitem__)
            if candidates := on_its_thread or around or nearest:
                run = runs.pop(candidates[0])
                self._record(profile, executions, run.span, None)
        for note in profile.notes():
            self._network._note(note)
        if self._graph:
            nodes = [(layer, node.op) for (_, node, _), (layer, _) in self._layers.items() if not node.device]
            self._graph.describe(self._network, nodes)

    def _record(self, profile: Profile, executions: list[Execution], parent: Span, container: Layer | None) -> None:
        for execution in executions:
            number, (start, end, _), children, _ = execution
            node, key = profile.nodes[number], (container, *self._keys[number])
            cost = execution.cost(node.op, self._graph.weights.get(node.name) if self._graph else None)
            if key not in self._layers:
                layer = self._network.layer(
                    node.name, op=node.op, backend=node.provider, shapes=node.shapes, parent=container
                )
                layer._site.on_parents_thread = True
                self._network._add_cost(layer, cost)
                self._layers[key] = layer, cost
            layer, declared = self._layers[key]
            start, end, own = self._origin + start, self._origin + end, cost.differing_from(declared) or None
            with layer.run(parent=parent, start_ns=start, end_ns=end, device_time=node.device, attributes=own) as span:
                self._record(profile, children, span, layer)

    def _after_fork(self) -> None:
        """The child's copy of the profiler would write into the parent's file, so it is given one of its own."""
        self._begin()
        if self.ended:
            return
        with contextlib.suppress(OSError), tempfile.TemporaryFile() as own:
            shared = os.fstat(self._file.fileno())
            for descriptor in map(int, os.listdir("/dev/fd")):
                with contextlib.suppress(OSError):
                    if os.path.samestat(os.fstat(descriptor), shared):
                        os.dup2(own.fileno(), descriptor, inheritable=False)


def on_our_clock(started_ns: int, not_before_ns: int) -> int | None:
    """The profiler's start is in Unix time on Linux, and on a steady clock on macOS. None if it fits neither."""
    for clock in time.CLOCK_REALTIME, time.CLOCK_MONOTONIC_RAW:
        # The thread may be held up between two readings, which only ever makes this difference smaller.
        ahead = max(time.monotonic_ns() - time.clock_gettime_ns(clock) for _ in range(3))
        if not_before_ns <= (start := started_ns + ahead) <= time.monotonic_ns():
            return start
    return None


def _peak_memory() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


_windows: weakref.WeakSet[ProfileWindow] = weakref.WeakSet()


def _renew_all() -> None:
    for window in list(_windows):
        window._after_fork()


os.register_at_fork(after_in_child=_renew_all)
