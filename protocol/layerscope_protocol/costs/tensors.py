"""Tensors as a cost needs them, and the counting rules that all runtimes share."""

import itertools
import math
import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple, TypeVar

from layerscope_protocol.costs.cost import LARGEST, UNKNOWN, Cost

_Rule = TypeVar("_Rule")

# Operations for each element. A function such as `tanh` counts as one.
ELEMENT_WISE, BATCH_NORM, RMS_NORM, LAYER_NORM, SOFTMAX, ROTARY = 1, 2, 4, 5, 5, 3

_ALIASES = {
    "float": "float32",
    "double": "float64",
    "fp32": "float32",
    "fp16": "float16",
    "fp8": "float8",
    "fp4": "float4",
    "bf16": "bfloat16",
    "half": "float16",
    "mlfloat16": "float16",
    "long": "int64",
    "long int": "int64",
    "int": "int32",
    "short int": "int16",
    "signed char": "int8",
    "unsigned char": "uint8",
    "qint8": "int8",
    "quint8": "uint8",
    "qint32": "int32",
}
_BITS = re.compile("[a-z]+([0-9]+)")


class Tensor(NamedTuple):
    shape: tuple[int, ...]
    dtype: str = "float32"
    """As `dtype_named` gives it."""
    held: int | None = None
    """How many elements it has in memory, if broadcasting makes that fewer than its shape says."""

    @property
    def elements(self) -> int:
        return math.prod(self.shape)

    @property
    def bytes(self) -> int:
        bits = int(found[1]) if (found := _BITS.match(self.dtype)) else 8
        return (self.elements if self.held is None else self.held) * bits // 8


def dtype_named(name: str) -> str:
    """From the name that PyTorch, its profiler, ONNX Runtime or TensorRT has for a type."""
    name = name.lower().removeprefix("torch.").removeprefix("c10::")
    return _ALIASES.get(name, name)


def broadcast(shapes: Iterable[Sequence[int]]) -> tuple[int, ...]:
    from_the_end = itertools.zip_longest(*(reversed(shape) for shape in shapes), fillvalue=1)
    return tuple(min(sizes) and max(sizes) for sizes in from_the_end)[::-1]


def attention(query_rows: int, keys: int, query_width: int, value_width: int) -> int:
    """Its two products, in full even if a mask hides half of them. `query_rows` is over all heads and the batch."""
    return 2 * query_rows * keys * (query_width + value_width)


def total_bytes(tensors: Iterable[Tensor]) -> int:
    return sum(tensor.bytes for tensor in tensors)


def counted(flops: int, read: Iterable[Tensor], written: Sequence[Tensor], dtype: str | None) -> Cost:
    """Each tensor passes once, which is the least that the operator could do with."""
    made = total_bytes(written)
    moved = total_bytes(read) + made
    if not (0 <= flops <= LARGEST and 0 <= made <= moved <= LARGEST):
        return UNKNOWN
    return Cost(flops, moved, made, dtype=dtype if flops else None)


FREE = Cost(0, 0, 0)
"""Of a view, or a question about a shape."""


def rules_by_name(*pairs: tuple[str, _Rule]) -> dict[str, _Rule]:
    """Each operator's rule, from pairs of names with spaces between them and the rule that they share."""
    return {name: rule for names, rule in pairs for name in names.split()}
