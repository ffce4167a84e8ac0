"""What feeds each node of the optimised graph, and which module of the model it came from.

ONNX Runtime shows that graph only by saving it, and a session that saves keeps a second copy of its weights for life.
So a session is made for that alone, and is gone before the application's own is made.
"""

import os
import tempfile
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import onnxruntime

from layerscope._network import Layer, Network
from layerscope.onnxruntime._onnx_file import FileNode, mapped, nodes_in, size_with_weights, weights_in
from layerscope_protocol.costs.tensors import Tensor

MOST_BYTES = 500_000_000
"""A larger model is loaded twice only on request."""
_CPU = "CPUExecutionProvider"
_FATAL_ONLY = 4
_LONGEST_FUSION = 3
_Session: Any = onnxruntime.InferenceSession


class Graph:
    """`model` is a path or bytes. If it cannot be read, `problem` says why."""

    def __init__(self, model: Any, options: Any, providers: Iterable[Any] | None, *, any_size: bool) -> None:
        self.problem: str | None = None
        self.weights: dict[str, Tensor] = {}
        """The largest of each node, by its name."""
        self._nodes: list[FileNode] = []
        self._paths: list[str] = []
        self._placed: set[Layer] = set()
        try:
            with mapped(model) as data:
                if not any_size and size_with_weights(data) > MOST_BYTES:
                    raise ValueError(f"it is over {MOST_BYTES // 10**6} MB. LAYERSCOPE_CONNECTIONS=1 lifts that limit")
                originals = nodes_in(data)
            self._nodes, weights = _optimised(model, options, providers)
            for node in self._nodes:
                if node.name and (own := [weights[name] for name in node.inputs if name in weights]):
                    self.weights[node.name] = max(own, key=lambda weight: (len(weight.shape), weight.elements))
            self._paths = list(_paths(self._nodes, originals))
        except Exception as error:  # ONNX Runtime's errors share no base
            self._nodes, self.problem = [], str(error).partition("\n")[0][:200]

    def describe(self, network: Network, layers: Sequence[tuple[Layer, str]]) -> None:
        """`layers` are the nodes that have run, each with its operator, in the order that they first did."""
        producers: dict[str, list[Layer]] = {}
        for node, path, layer in zip(self._nodes, self._paths, self._match(layers), strict=False):
            sources = list(dict.fromkeys(source for name in node.inputs for source in producers.get(name, ())))
            # A node that never ran, as when another provider has fused it, passes its inputs on.
            producers |= dict.fromkeys(filter(None, node.outputs), [layer] if layer else sources)
            if layer and layer not in self._placed:
                self._placed.add(layer)
                network._place(layer, path)
                network._connect(sources, layer)

    def _match(self, layers: Sequence[tuple[Layer, str]]) -> Iterator[Layer | None]:
        """The profile calls a node with no name by its operator and a number. Those run in the saved order."""
        names = {node.name for node in self._nodes}
        waiting: dict[tuple[str, str], list[Layer]] = {}
        for layer, op in layers:
            if layer.name in names or layer.name.removeprefix(f"{op}_").isdecimal():
                waiting.setdefault((layer.name if layer.name in names else "", op), []).append(layer)
        queues = {key: iter(own) for key, own in waiting.items()}
        return (next(queues.get((node.name, node.op), iter(())), None) for node in self._nodes)


def _optimised(model: Any, theirs: Any, providers: Iterable[Any] | None) -> tuple[list[FileNode], dict[str, Tensor]]:
    """Another provider may take minutes to compile, so the graph is then taken as all providers get it."""
    options, levels = onnxruntime.SessionOptions(), onnxruntime.GraphOptimizationLevel
    others = {each if isinstance(each, str) else each[0] for each in providers or ()} - {_CPU}
    level = theirs.graph_optimization_level
    options.graph_optimization_level = level
    if others & set(onnxruntime.get_available_providers()) - {"AzureExecutionProvider"}:
        options.graph_optimization_level = min(level, levels.ORT_ENABLE_BASIC, key=int)
    options.intra_op_num_threads, options.log_severity_level = 1, _FATAL_ONLY
    options.add_session_config_entry("session.disable_prepacking", "1")
    options.add_session_config_entry("session.optimized_model_external_initializers_file_name", "weights")
    with tempfile.TemporaryDirectory(prefix="layerscope-") as folder:
        options.optimized_model_filepath = saved = os.path.join(folder, "graph.onnx")
        _Session(model, options, [_CPU], enable_fallback=0)
        with mapped(saved) as data:
            return nodes_in(data), weights_in(data)


def _paths(nodes: Sequence[FileNode], originals: Sequence[FileNode]) -> Iterator[str]:
    """Each is empty where the node's own name tells as much, or nothing is known."""
    by_name = {node.name: node for node in originals if node.name}
    by_output = {name: node for node in originals for name in node.outputs}
    seen = Counter[str]()
    for node in nodes:
        origin = by_name.get(node.name) or _fused_from(node, by_name, by_output)
        if not origin or (origin.scope is None and (origin.name == node.name or "/" not in origin.name)):
            yield ""
            continue
        scope = origin.name.rpartition("/")[0] if origin.scope is None else origin.scope
        path = f"{scope}/{node.op}"
        yield f"{path}_{seen[path]}" if seen[path] else path
        seen[path] += 1


def _fused_from(node: FileNode, by_name: dict[str, FileNode], by_output: dict[str, FileNode]) -> FileNode | None:
    """The optimisers name a new node after a node or a tensor that it replaces, or keep its output's name."""
    stem = node.name
    while "Fusion" in stem and "/" in stem:
        if (stem := stem.rpartition("/")[0]) in by_name:
            return by_name[stem]
    last = next(filter(None, map(by_output.get, [node.name.removesuffix("_nchwc"), *node.outputs])), None)
    # A convolution that has taken in its activation belongs where the convolution was.
    earlier = last
    for _ in range(_LONGEST_FUSION):
        if not earlier or earlier.op == node.op.removeprefix("Fused"):
            return earlier or last
        earlier = next(filter(None, map(by_output.get, earlier.inputs)), None)
    return last
