"""The parameters that each layer of a model holds."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch

from layerscope.torch._tree import ModuleLayer
from layerscope_protocol.costs.cost import Cost


def weights_of(model: Any, members: Mapping[int, ModuleLayer]) -> dict[ModuleLayer, Cost]:
    """A module that is no layer counts towards the layer around it. A shared weight counts for its first holder."""
    counts = {member: [0, 0] for member in members.values()}
    holders: dict[str, ModuleLayer] = {}
    seen: dict[int, Any] = {}
    for path, module in model.named_modules():
        holder = holders[path] = members.get(id(module)) or holders[path.rpartition(".")[0]]
        for tensor, is_parameter in _held_by(module):
            if id(tensor) not in seen:
                seen[id(tensor)] = tensor
                counts[holder][0] += tensor.numel() * is_parameter
                counts[holder][1] += tensor.numel() * tensor.element_size()
    return {member: Cost(parameters=own[0], weight_bytes=own[1]) for member, own in counts.items()}


def _held_by(module: Any) -> Iterator[tuple[Any, bool]]:
    """A lazy module that has not run holds nothing yet."""
    is_lazy = torch.nn.parameter.is_lazy
    yield from ((each, True) for each in module.parameters(recurse=False) if not is_lazy(each))
    yield from ((each, False) for each in module.buffers(recurse=False) if not is_lazy(each))
    if isinstance(vars(module).get("_packed_params"), torch.ScriptObject) and hasattr(module, "_weight_bias"):
        # Unpacking copies them, so only their shapes are kept.
        for each in filter(torch.is_tensor, module._weight_bias()):
            yield torch.empty((*each.shape, 1), dtype=_OF_SIZE[each.element_size()], device="meta"), True


_OF_SIZE = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
