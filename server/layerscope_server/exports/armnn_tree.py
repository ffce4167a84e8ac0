"""Sorts spans into the tree of events that Arm NN's profiler would have made of them: one tree for each network."""

import re
from dataclasses import dataclass, field

import pyarrow as pa

from layerscope_server.exports.extract import Extract, Spans, Subject
from layerscope_server.text import plural

_DEEPEST = 100  # JSON readers recurse
_PREFIXES = {
    "CpuRef": "Ref",
    "CpuAcc": "Neon",
    "GpuAcc": "Cl",
    "EthosNAcc": "EthosN",
    "GpuFsa": "GpuFsa",
    "TosaRef": "TosaRef",
}
_BESIDE_EXECUTE = ("PrepareInputs", "PrepareOutputs")
_RESERVED = re.compile("|".join(["(.*_)?Execute", ".*_CreateWorkload", *_BESIDE_EXECUTE]), re.DOTALL)
_RUNS = pa.schema(dict.fromkeys(("node", "root", "serial", "start_ns", "duration_ns"), pa.int64()))


@dataclass(slots=True, eq=False)
class Node:
    """An event, or if `kernel` a measurement of its parent."""

    number: int
    label: str
    parent: "Node | None"
    depth: int
    inference: bool = False
    kernel: bool = False
    guid: int | None = None
    children: dict[tuple[object, ...], "Node"] = field(default_factory=dict)


@dataclass(slots=True)
class _Run:
    """One span of a node."""

    node: Node
    root: int
    """The serial number of the inference around it. A node's values are in this order, and then in their own."""
    serial: int
    start: int
    length: int
    execute: "_Run | None" = None
    """The child of an inference that holds the layers."""


class Forest:
    """Fills the table `runs`. A kernel's row has the serial number of the run that launched it."""

    def __init__(self, extract: Extract) -> None:
        self.documents: dict[int | None, Node] = {}
        self.nodes: list[Node] = []
        self._open: dict[int, _Run] = {}
        self._latest: dict[int | None, _Run] = {}
        self._rows: list[tuple[int, int, int, int, int]] = []
        self._serial = self._left_out = 0
        extract.database.from_arrow(_RUNS.empty_table()).create("runs")
        for spans in extract.spans():
            self._add(spans)
            if self._rows:
                extract.database.from_arrow(pa.table(list(zip(*self._rows, strict=True)), _RUNS)).insert_into("runs")
                self._rows.clear()
        if self._left_out:
            extract.outcome.spans -= self._left_out
            cause = "Arm NN's JSON has no place for layers or device time before a network's first whole inference"
            extract.outcome.notes.append(f"Left out: {plural(self._left_out, 'span')}. {cause}.")

    def _add(self, spans: Spans) -> None:
        columns = spans.subject, spans.id, spans.parent_id, spans.start_ns, spans.duration_ns
        for position, id_, parent_id, start, length in zip(*(column.tolist() for column in columns), strict=True):
            subject, parent = spans.subjects[position], self._open.get(parent_id)
            if subject.kind == "inference":
                node = self._node(self._document(subject.network_id), "inference_measurements")
                node.inference = True
                run = self._run(node, None, start, length)
                self._open[id_] = self._latest[subject.network_id] = self._latest[None] = run
                continue
            if subject.kind == "execution" and not parent:  # its inference was lost, or it ran outside any
                parent = self._latest.get(subject.network_id)
            if parent:
                self._open[id_] = self._inside(parent, subject, start, length)
            elif subject.kind == "execution" or subject.device_time:
                self._left_out += 1
            else:
                label = "loaded_network_measurements" if subject.kind == "load" else subject.name
                node = self._node(self._document(subject.network_id), label, subject.kind)
                self._open[id_] = self._run(node, None, start, length)
        # A device may start on its work after the span that launched it has ended, so spans are kept a batch longer.
        since = int(spans.start_ns[0])
        self._open = {id_: run for id_, run in self._open.items() if run.start + run.length >= since}

    def _inside(self, parent: _Run, subject: Subject, start: int, length: int) -> _Run:
        beside = parent.node.inference and subject.kind == "named" and subject.name in _BESIDE_EXECUTE
        if parent.node.inference and not beside:
            if not parent.execute:
                parent.execute = self._run(self._node(parent.node, "Execute"), parent, parent.start, parent.length)
            parent = parent.execute
        key = subject.kind, subject.name, subject.layer_id, subject.device_time
        if not (node := parent.node.children.get(key)):
            node = parent.node.children[key] = self._new(parent.node, subject.name if beside else _label(subject))
            node.kernel, node.guid = subject.device_time, subject.layer_id
        if node.kernel:
            self._rows.append((node.number, parent.root, parent.serial, start, length))
            return parent
        run = self._run(node, parent, start, length)
        return run if node.depth < _DEEPEST else parent

    def _run(self, node: Node, parent: _Run | None, start: int, length: int) -> _Run:
        serial = self._serial = self._serial + 1
        root = parent.root if parent else serial
        self._rows.append((node.number, root, serial, start, length))
        return _Run(node, root, serial, start, length)

    def _document(self, network: int | None) -> Node:
        if network not in self.documents:
            self.documents[network] = self._new(None, "")
        return self.documents[network]

    def _node(self, parent: Node, label: str, kind: str = "") -> Node:
        if (label, kind) not in parent.children:
            parent.children[label, kind] = self._new(parent, label)
        return parent.children[label, kind]

    def _new(self, parent: Node | None, label: str) -> Node:
        self.nodes.append(Node(len(self.nodes), label, parent, parent.depth + 1 if parent else 0))
        return self.nodes[-1]


def _label(subject: Subject) -> str:
    """A layer's is `NAME_` and the C++ class of its workload, which has the backend and the operator."""
    if subject.kind == "load":
        return "load_CreateWorkload"
    if subject.device_time or not (subject.op or subject.backend in _PREFIXES or _RESERVED.fullmatch(subject.name)):
        return subject.name
    op = re.sub(r"^[^A-Za-z]*|[^A-Za-z0-9]", "", subject.op or "") or "Layer"
    return f"{subject.name}_{_PREFIXES.get(subject.backend or '', '')}{op[0].upper()}{op[1:]}Workload_Execute"
