"""What a sender says about a layer, whichever runtime it comes from."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

_MOST_TENSORS = 8
"""Tensors on one side. A cache of keys and values can have hundreds."""


class LayerDefinition(NamedTuple):
    """A layer. It refers to other layers by GUID, with 0 for none, and an empty text is left unsaid."""

    guid: int
    workload: int
    """The entity that its executions are of. 0 for an input or output layer."""
    name: str
    backend: str
    operator: str
    shapes: str
    parent: int
    inputs: tuple[int, ...] = ()


def format_shapes(inputs: Sequence[Iterable[object]], outputs: Sequence[Iterable[object]]) -> str:
    """As in `1x3x224x224, 64x3x7x7 -> 1x64x112x112`."""
    return f"{format_tensors(inputs)} -> {format_tensors(outputs)}".strip() if inputs or outputs else ""


def format_tensors(shapes: Sequence[Iterable[object]]) -> str:
    """As in `1x3x224x224, scalar`."""
    shown = ["x".join(map(str, shape)) or "scalar" for shape in shapes[:_MOST_TENSORS]]
    if len(shapes) > _MOST_TENSORS:
        shown.append("...")
    return ", ".join(shown)
