"""A model's modules as the layers of a network, and what a report must say about them."""

import contextlib
import functools
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from layerscope._network import Layer, Network
from layerscope_protocol.layers import format_shapes

_OPAQUE = "{} modules are each timed as a whole: nothing inside them can be seen."
_FUSED = "PyTorch ran TransformerEncoderLayer as one fused operation, so the modules inside it have no times."
_HOST_TIME = (
    "Modules ran on {}, and these are the host's times. They show the launching of work and any waiting for it, "
    "not what each module cost the device. With CUDA, --operators shows that."
)
_COMPILED = "Compiled"
_DEEPEST_CONTAINER = 3


class ModuleLayer:
    """A module, known by its id, and its layer."""

    __slots__ = ("children", "hidden_by", "layer", "reference", "run", "seen")

    def __init__(self, layer: Layer) -> None:
        self.layer, self.run = layer, layer.run
        self.reference: weakref.ref[Any] | None = None
        self.children: list[ModuleLayer] = []
        self.hidden_by: str | None = None
        """Why nothing inside it can be seen."""
        self.seen = False

    @property
    def is_compiled(self) -> bool:
        """Then not even its operators can."""
        return self.hidden_by == _COMPILED


def declare(model: Any, network: Network, depth: int | None, by_path: dict[str, ModuleLayer]) -> dict[int, ModuleLayer]:
    """A module that has several places gets the shallowest. Containers that cannot be called are passed through.

    `by_path` has the members that the network has already, and gets the new ones.
    """
    members: dict[int, ModuleLayer] = {}
    visited = set()
    waiting: deque[tuple[str, Any, ModuleLayer | None, int]] = deque([("", model, None, 0)])
    while waiting:
        path, module, parent, level = waiting.popleft()
        if id(module) in visited:
            continue
        visited.add(id(module))
        hidden = note_if_hidden(network, module)
        if parent is None or hidden or _has_forward(module):
            if (member := by_path.get(path)) is None:
                op = type_name(module)
                layer = network.layer(path or op, op=op, parent=parent.layer if parent else None)
                member = by_path[path] = ModuleLayer(layer)
                if parent:
                    parent.children.append(member)
            # An id can be used again once its module is gone.
            member.reference = weakref.ref(module, functools.partial(members.pop, id(module)))
            members[id(module)], member.hidden_by = member, hidden
            parent, level = member, level + 1
        if not hidden and (depth is None or level <= depth):
            for name, child in module.named_children():
                waiting.append((f"{path}.{name}".lstrip("."), child, parent, level))
    return members


def watch_dtype(model: Any) -> Callable[[], object]:
    """Gives what finds the type of the first weight. A reference to the weight itself would stop `swap_tensors`."""
    with contextlib.suppress(Exception):
        for module in model.modules():
            for name, _ in module.named_parameters(recurse=False):
                return functools.partial(_dtype_of, weakref.ref(module), name)
    return lambda: None


def _dtype_of(reference: "weakref.ref[Any]", name: str) -> object:
    try:
        module: Any = reference()
        return module._parameters[name].dtype
    except Exception:  # It has gone, or refuses the question.
        return None


def encoders_of(model: Any) -> dict[int, str]:
    """The path of each module called `encoder` that has a `decoder` beside it, by its id."""
    found = {}
    for path, module in model.named_modules():
        children = vars(module).get("_modules")
        if isinstance(children, dict) and all(children.get(half) is not None for half in ("encoder", "decoder")):
            found[id(children["encoder"])] = f"{path}.encoder".lstrip(".")
    return found


def describe_first_call(network: Network, member: ModuleLayer, module: Any, inputs: Any, outputs: Any) -> None:
    given, made = list(tensors_in(inputs)), list(tensors_in(outputs))
    device = next((tensor.device.type for tensor in made + given), "")
    shapes = format_shapes([*map(shape_of, given)], [*map(shape_of, made)])
    network._amend(member.layer, backend=device, shapes=shapes)
    if device not in ("", "cpu"):
        network._note(_HOST_TIME.format(device))
    note_if_hidden(network, module)
    if isinstance(module, torch.nn.TransformerEncoderLayer) and {child.seen for child in member.children} == {False}:
        network._note(_FUSED)


def type_name(module: Any) -> str:
    if isinstance(module, torch.jit.ScriptModule):
        return str(getattr(module, "original_name", type(module).__name__))
    return type(uncompiled(module)).__name__


def uncompiled(module: Any) -> Any:
    """The module that `torch.compile` has wrapped in this one, or else this one."""
    children = vars(module).get("_modules")
    return children.get("_orig_mod", module) if isinstance(children, dict) else module


def note_if_hidden(network: Network, module: Any) -> str | None:
    if hidden := _hidden_by(module):
        network._note(_OPAQUE.format(hidden))
    return hidden


def _has_forward(module: Any) -> bool:
    return type(module).forward is not torch.nn.Module.forward or "forward" in vars(module)


def _hidden_by(module: Any) -> str | None:
    if isinstance(module, torch.jit.ScriptModule):
        return "Scripted and traced"
    compiled_forward = hasattr(vars(module).get("forward"), "_torchdynamo_orig_callable")
    if compiled_forward or uncompiled(module) is not module or getattr(module, "_compiled_call_impl", None):
        return _COMPILED
    return None


def tensors_in(value: Any, depth: int = 0) -> Iterator[Any]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, tuple | list | Mapping) and depth < _DEEPEST_CONTAINER:
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from tensors_in(item, depth + 1)


def shape_of(tensor: Any) -> list[object]:
    return ["nested"] if tensor.is_nested else list(tensor.shape)
