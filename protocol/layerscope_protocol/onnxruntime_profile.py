"""An ONNX Runtime profile's runs and the nodes in each, for a live session and for the importer.

Events have no run id, and releases order them by end or by start. So all are kept, in arrays, and placed by time.
"""

import bisect
import sys
from array import array
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

from layerscope_protocol.costs.cost import UNKNOWN, Cost
from layerscope_protocol.costs.onnx import Operands, cost_of
from layerscope_protocol.costs.tensors import Tensor, dtype_named
from layerscope_protocol.labels import restore_backslashes
from layerscope_protocol.layers import format_shapes
from layerscope_protocol.onnxruntime_caveats import Caveats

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
    operands: Operands | None = None
    """None for a kernel, and in a profile that has no shapes."""

    def cost(self, op: str, weight: Tensor | None = None) -> Cost:
        if not self.operands:
            return UNKNOWN
        return cost_of(op, self.operands._replace(weight=weight) if weight else self.operands)


class _Kernel(NamedTuple):
    """A kernel's event, before it is known where it belongs."""

    name: str
    time: Interval
    parent_name: str
    launcher: int | None
    """The node's event, if the file's order shows it."""


class Profile:
    """Takes all of a profile's events in any order, and then gives each run with its nodes."""

    def __init__(self) -> None:
        self.pid = 0
        self.runs: list[Interval] = []
        self.loads: list[Interval] = []
        self.strays = self.stray_kernels = 0
        """Nodes and kernels that `placed` found in no run."""
        self._nodes: list[Node] = []
        self._numbers: dict[tuple[object, ...], int] = {}
        self._node, self._start, self._end, self._thread = (array("q") for _ in range(4))
        self._operands: list[Operands | None] = []
        self._latest_operands: dict[int, tuple[object, Operands | None]] = {}
        self._known_operands: dict[Operands | None, Operands | None] = {}
        self._events_named: defaultdict[str, array[int]] = defaultdict(lambda: array("q"))
        self._unnamed: dict[int, Node] = {}
        self._previous_node: tuple[str, str] | None = None
        self._kernels: list[_Kernel] = []
        self._launched: defaultdict[int, list[Execution]] = defaultdict(list)
        self._unclaimed: defaultdict[int, list[Execution]] = defaultdict(list)
        self._members: list[array[int]] | None = None
        self._caveats = Caveats()

    def add(self, event: dict[str, Any]) -> None:
        """Raises `ValueError` if the event lacks a field, or has one of the wrong type."""
        try:
            if not isinstance(name := event.get("name", ""), str):
                raise ValueError(f"its name is not text: {name!r:.60}")
            self._caveats.see(event)
            if event.get("cat") == "Kernel":
                self._add_kernel(name, event.get("args", {}), Interval(*_times(event)))
                return
            self._previous_node = None
            if name.endswith(_NODE_SUFFIX):
                self._add_node(name, event.get("args", {}), *_times(event))
            elif name == "model_run":
                self.runs.append(Interval(*_times(event)))
                self.pid = int(event.get("pid", 0))
            elif name.startswith(_LOADS):
                self.loads.append(Interval(*_times(event)))
        except KeyError as error:
            raise ValueError(f"it has no {error}") from None
        except (AttributeError, TypeError, OverflowError) as error:
            raise ValueError(f"a field has the wrong type: {error}") from None

    @property
    def nodes(self) -> list[Node]:
        self._place()
        return self._nodes

    @property
    def truncation(self) -> str | None:
        """A clause that says why ONNX Runtime stopped recording, if it did."""
        return self._caveats.truncation

    def notes(self) -> list[str]:
        """What a reader of the nodes' times must know."""
        providers = {node.provider for node in self.nodes}
        return self._caveats.notes(providers - {node.provider for node in self.nodes if node.device})

    def placed(self) -> Iterator[tuple[Interval, list[Execution]]]:
        """Each run in order of start, with its outermost nodes, and then the kernels that belong to no node."""
        members = self._place()
        for number, run in enumerate(self.runs):
            yield run, self._nested(members[number]) + self._unclaimed.get(number, [])

    def _add_node(self, name: str, args: dict[str, Any], start: int, end: int, thread: int) -> None:
        op, index = args.get("op_name", ""), args.get("node_index", args.get("graph_index"))
        number = self._numbers.setdefault((name, index, op), len(self._nodes))
        if number == len(self._nodes):
            self._nodes.append(_describe(name, index, args))
        if name == _NODE_SUFFIX and index is None:
            self._unnamed[len(self._node)] = _describe(name, index, args)
        self._previous_node = name, op
        self._events_named[name].append(len(self._node))
        self._node.append(number)
        self._start.append(start)
        self._end.append(end)
        self._thread.append(thread)
        # Most nodes have the same shapes as in their last run, and comparing those is much quicker than reading them.
        shapes = args.get("input_type_shape"), args.get("output_type_shape")
        if (latest := self._latest_operands.get(number)) is None or latest[0] != shapes:
            operands = _operands(args)
            latest = self._latest_operands[number] = shapes, self._known_operands.setdefault(operands, operands)
        self._operands.append(latest[1])

    def _add_kernel(self, name: str, args: dict[str, Any], time: Interval) -> None:
        """ONNX Runtime lists a node's kernels right after it. Older releases give them only its operator."""
        parent_name, launcher = sys.intern(args.get("parent_name") or ""), None
        if self._previous_node:
            its_name, its_op = self._previous_node
            if parent_name == its_name or (not parent_name and its_op and args.get("op_name") == its_op):
                launcher = len(self._node) - 1
        self._kernels.append(_Kernel(sys.intern(name), time, parent_name, launcher))

    def _number(self, key: tuple[object, ...], node: Node) -> int:
        number = self._numbers.setdefault(key, len(self._nodes))
        if number == len(self._nodes):
            self._nodes.append(node)
        return number

    def _place(self) -> "list[array[int]]":
        """The nodes' events in each run. It is worked out once, and adds the nodes that only placing can tell."""
        if self._members is not None:
            return self._members
        self.runs.sort()
        finder = _RunFinder(self.runs)
        self._members = [array("q") for _ in self.runs]
        for event, (start, thread) in enumerate(zip(self._start, self._thread, strict=True)):
            if (number := finder.find(start, thread)) is None:
                self.strays += 1
            else:
                self._members[number].append(event)
        for events in self._members if self._unnamed else ():
            self._tell_apart(events)
        self._place_kernels(finder)
        return self._members

    def _tell_apart(self, events: "array[int]") -> None:
        """A node with no name and no index is known by its turn in the run. In a loop, turns would be iterations."""
        turns, subgraph_end = Counter[int](), 0
        for event in sorted(events, key=self._start.__getitem__):
            number, inside = self._node[event], self._start[event] < subgraph_end
            if event in self._unnamed and inside:
                self._caveats.merged_nodes = True
            elif event in self._unnamed:
                turns[number] += 1
                self._node[event] = self._number((number, turns[number]), self._unnamed[event])
            if self._nodes[number].op in _WITH_SUBGRAPHS:
                subgraph_end = max(subgraph_end, self._end[event])

    def _place_kernels(self, finder: "_RunFinder") -> None:
        start_of = self._start.__getitem__
        parents = {kernel.parent_name for kernel in self._kernels if kernel.launcher is None}
        namesakes = {name: sorted(self._events_named.get(name, ()), key=start_of) for name in parents}
        for name, time, parent_name, listed_after in self._kernels:
            launcher = listed_after
            if launcher is None and (events := namesakes[parent_name]):
                # The device's clock can be a little behind, so that a kernel seems to start before any launch.
                launcher = events[max(bisect.bisect_right(events, time.start_ns, key=start_of) - 1, 0)]
            if launcher is not None:
                parent, thread = self._node[launcher], self._thread[launcher]
                number = self._number((name, parent), Node(name, "", self._nodes[parent].provider, "", device=True))
                self._launched[launcher].append(Execution(number, time._replace(thread=thread), []))
                self.stray_kernels += finder.find(start_of(launcher), thread) is None
            elif (run := finder.find(time.start_ns, time.thread)) is not None:
                number = self._number((name,), Node(name, "", "", "", device=True))
                self._unclaimed[run].append(Execution(number, time._replace(thread=self.runs[run].thread), []))
                self._caveats.unclaimed_kernels = True
            else:
                self.stray_kernels += 1
        self._kernels.clear()

    def _nested(self, events: "array[int]") -> list[Execution]:
        """Times are whole microseconds, so neighbours can seem to nest. Only a node with a subgraph has children."""
        start, end = self._start, self._end
        outermost: list[Execution] = []
        open_nodes: defaultdict[int, list[Execution]] = defaultdict(list)
        for event in sorted(events, key=lambda event: (start[event], end[event] > start[event], -end[event])):
            time = Interval(start[event], end[event], self._thread[event])
            execution = Execution(self._node[event], time, [*self._launched.get(event, ())], self._operands[event])
            around = open_nodes[time.thread]
            while around and around[-1].time.end_ns <= time.start_ns:
                around.pop()
            (around[-1].children if around else outermost).append(execution)
            if self._nodes[execution.node].op in _WITH_SUBGRAPHS:
                around.append(execution)
        return outermost


class _RunFinder:
    """Tells which of the runs, in order of start, something began in."""

    def __init__(self, runs: list[Interval]) -> None:
        self._runs, self._starts = runs, [run.start_ns for run in runs]
        self._by_thread: defaultdict[int, list[int]] = defaultdict(list)
        for number, run in enumerate(runs):
            self._by_thread[run.thread].append(number)

    def find(self, start: int, thread: int) -> int | None:
        number = bisect.bisect_right(self._starts, start) - 1
        # Runs on several threads overlap. Only a pool's worker, which has no runs, goes by time alone.
        if own := self._by_thread.get(thread):
            place = bisect.bisect_right(own, number) - 1
            number = own[place] if place >= 0 else -1
        return number if number >= 0 and start <= self._runs[number].end_ns else None


def _describe(name: str, index: object, args: dict[str, Any]) -> Node:
    op = str(args.get("op_name", ""))
    inputs, outputs = ([each.shape for each in _tensors(args, side)] for side in ("input", "output"))
    title = restore_backslashes(name.removesuffix(_NODE_SUFFIX)) or (op if index is None else f"{op}_{index}")
    return Node(title, op, str(args.get("provider", "")), format_shapes(inputs, outputs))


def _operands(args: dict[str, Any]) -> Operands | None:
    constant = str(args.get("parameter_size", ""))
    inputs, outputs = (_tensors(args, side) for side in ("input", "output"))
    return Operands(inputs, outputs, int(constant) if constant.isdecimal() else 0) if outputs else None


def _tensors(args: dict[str, Any], side: str) -> tuple[Tensor, ...]:
    pairs = (pair for tensor in args.get(f"{side}_type_shape") or () for pair in tensor.items())
    return tuple(Tensor(tuple(map(int, shape)), dtype_named(dtype)) for dtype, shape in pairs)


def _times(event: dict[str, Any]) -> tuple[int, int, int]:
    start, length = event["ts"], event["dur"]
    numbers = type(start) in (int, float) and type(length) in (int, float)
    if not (numbers and 0 <= start < _LATEST_US and 0 <= length < _LATEST_US):
        raise ValueError(f"ts {start!r} and dur {length!r} are not a start and a duration in microseconds")
    return round(start * _NS), round((start + length) * _NS), int(event.get("tid", 0)) & 0xFFFFFFFF
