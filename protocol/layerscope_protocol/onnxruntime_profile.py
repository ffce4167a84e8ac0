"""An ONNX Runtime profile's runs and the nodes in each, for a live session and for the importer.

Events have no run id, and releases order them by end or by start. So all are kept, in arrays, and placed by time.
"""

import bisect
from array import array
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

from layerscope_protocol.labels import restore_backslashes
from layerscope_protocol.layers import format_shapes

_NODE_SUFFIX = "_kernel_time"
_LOADS = ("model_loading_", "session_initialization")
_WITH_SUBGRAPHS = {"If", "Loop", "Scan", "BeamSearch", "GreedySearch", "Sampling", "WhisperBeamSearch"}
_NS = 1000
_LATEST_US = 1 << 52  # a start plus a duration then fits 63 bits of nanoseconds


class Node(NamedTuple):
    """A node of the optimised graph, or a GPU kernel of one."""

    name: str
    op: str
    provider: str
    shapes: str
    device: bool = False
    """It is a kernel that a node launched."""


class Interval(NamedTuple):
    """When something ran, and on which thread."""

    start_ns: int
    end_ns: int
    thread: int


class Execution(NamedTuple):
    """One run of a node, with the subgraph's nodes or the kernels that ran inside it."""

    node: int
    """An index into `Profile.nodes`."""
    time: Interval
    children: list["Execution"]


class Profile:
    """Takes a profile's events in any order, and then gives each run with its nodes."""

    def __init__(self) -> None:
        self.pid = 0
        self.nodes: list[Node] = []
        self.runs: list[Interval] = []
        self.loads: list[Interval] = []
        self.strays = 0
        """Nodes that `placed` found in no run."""
        self._numbers: dict[tuple[object, ...], int] = {}
        self._node, self._start, self._end, self._thread = (array("q") for _ in range(4))
        self._latest: dict[str, int] = {}
        self._kernels: defaultdict[int, list[Execution]] = defaultdict(list)

    def add(self, event: dict[str, Any]) -> None:
        """Raises `ValueError` if the event lacks a field, or has one of the wrong type."""
        try:
            name = event.get("name", "")
            if name.endswith(_NODE_SUFFIX):
                self._add_node(name, event.get("args", {}), *_times(event))
            elif event.get("cat") == "Kernel" and (parent := event.get("args", {}).get("parent_name")) in self._latest:
                self._add_kernel(name, self._latest[parent], Interval(*_times(event)))
            elif name == "model_run":
                self.runs.append(Interval(*_times(event)))
                self.pid = int(event.get("pid", 0))
            elif name.startswith(_LOADS):
                self.loads.append(Interval(*_times(event)))
        except KeyError as error:
            raise ValueError(f"it has no {error}") from None
        except (AttributeError, TypeError, OverflowError) as error:
            raise ValueError(f"a field has the wrong type: {error}") from None

    def _add_node(self, name: str, args: dict[str, Any], start: int, end: int, thread: int) -> None:
        op = args.get("op_name", "")
        number = self._numbers.setdefault((name, args.get("node_index"), op), len(self.nodes))
        if number == len(self.nodes):
            inputs, outputs = (
                [map(int, shape) for tensor in args.get(f"{side}_type_shape") or () for shape in tensor.values()]
                for side in ("input", "output")
            )
            title = restore_backslashes(name.removesuffix(_NODE_SUFFIX))
            self.nodes.append(Node(title, str(op), str(args.get("provider", "")), format_shapes(inputs, outputs)))
        self._latest[name] = len(self._node)
        self._node.append(number)
        self._start.append(start)
        self._end.append(end)
        self._thread.append(thread)

    def _add_kernel(self, name: str, launcher: int, time: Interval) -> None:
        number = self._numbers.setdefault((name, self._node[launcher]), len(self.nodes))
        if number == len(self.nodes):
            self.nodes.append(Node(str(name), "", self.nodes[self._node[launcher]].provider, "", device=True))
        self._kernels[launcher].append(Execution(number, time._replace(thread=self._thread[launcher]), []))

    def placed(self) -> Iterator[tuple[Interval, list[Execution]]]:
        """Each run in order of start, with its outermost nodes."""
        runs = sorted(self.runs)
        starts = [run.start_ns for run in runs]
        by_thread: defaultdict[int, list[int]] = defaultdict(list)
        for number, run in enumerate(runs):
            by_thread[run.thread].append(number)
        members = [array("q") for _ in runs]
        for event, (start, thread) in enumerate(zip(self._start, self._thread, strict=True)):
            number = bisect.bisect_right(starts, start) - 1
            # Runs on several threads overlap. Only a pool's worker, which has no runs, goes by time alone.
            if own := by_thread.get(thread):
                place = bisect.bisect_right(own, number) - 1
                number = own[place] if place >= 0 else -1
            if number >= 0 and start <= runs[number].end_ns:
                members[number].append(event)
            else:
                self.strays += 1
        for run, events in zip(runs, members, strict=True):
            yield run, self._nested(events)

    def _nested(self, events: "array[int]") -> list[Execution]:
        """Times are whole microseconds, so neighbours can seem to nest. Only a node with a subgraph has children."""
        start, end = self._start, self._end
        outermost: list[Execution] = []
        open_nodes: defaultdict[int, list[Execution]] = defaultdict(list)
        for event in sorted(events, key=lambda event: (start[event], end[event] > start[event], -end[event])):
            time = Interval(start[event], end[event], self._thread[event])
            execution = Execution(self._node[event], time, [*self._kernels.get(event, ())])
            around = open_nodes[time.thread]
            while around and around[-1].time.end_ns <= time.start_ns:
                around.pop()
            (around[-1].children if around else outermost).append(execution)
            if self.nodes[execution.node].op in _WITH_SUBGRAPHS:
                around.append(execution)
        return outermost


def _times(event: dict[str, Any]) -> tuple[int, int, int]:
    start, length = event["ts"], event["dur"]
    numbers = type(start) in (int, float) and type(length) in (int, float)
    if not (numbers and 0 <= start < _LATEST_US and 0 <= length < _LATEST_US):
        raise ValueError(f"ts {start!r} and dur {length!r} are not a start and a duration in microseconds")
    return round(start * _NS), round((start + length) * _NS), int(event.get("tid", 0)) & 0xFFFFFFFF
