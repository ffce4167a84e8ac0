"""The costs of ONNX's operators and ONNX Runtime's own, from the shapes in a profile.

A profile leaves out the optional inputs that a node lacks, and the weights that ONNX Runtime has packed. So a rule
cannot go by an input's place, and works a packed weight out from the other shapes.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from layerscope_protocol.costs import tensors
from layerscope_protocol.costs.cost import LARGEST, UNKNOWN, Cost
from layerscope_protocol.costs.tensors import Tensor, attention, counted, total_bytes

_VIEWS = "Constant Flatten Identity If Loop Reshape Scan Shape Size Squeeze Unsqueeze"
_ELEMENT_WISE = """
    Abs Add And Ceil Celu Clip Cos DequantizeLinear Div Elu Equal Erf Exp FastGelu Floor Gelu Greater GreaterOrEqual
    HardSigmoid HardSwish IsInf IsNaN LeakyRelu Less LessOrEqual Log Max Mean Min Mish Mod Mul Neg Not Or Pow PRelu
    QLinearAdd QLinearLeakyRelu QLinearMul QLinearSigmoid QLinearWhere QuantizeLinear QuickGelu Reciprocal Relu Round
    Selu Sigmoid Sign Sin Softplus Softsign Sqrt Sub Sum Swish Tanh Where Xor
"""
_REDUCTIONS = """
    ArgMax ArgMin AveragePool CumSum DynamicQuantizeLinear GlobalAveragePool GlobalMaxPool MaxPool NhwcMaxPool
    QLinearAveragePool QLinearGlobalAveragePool ReduceL1 ReduceL2 ReduceLogSumExp ReduceMax ReduceMean ReduceMin
    ReduceProd ReduceSum ReduceSumSquare TopK
"""
_COPIES = """
    Cast CastLike Concat ConstantOfShape DepthToSpace Dropout Expand MemcpyFromHost MemcpyToHost NonZero Pad
    QLinearConcat Range ReorderInput ReorderOutput Resize ScatterElements ScatterND SpaceToDepth Split Tile Transpose
    Trilu Upsample
"""
_MOST_SEARCHED = 10  # inputs, among which the constant ones are looked for


class Operands(NamedTuple):
    """Of one run of a node."""

    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]
    constant_bytes: int = 0
    """Of those among `inputs` that are the model's own."""
    weight: Tensor | None = None
    """Its largest constant, if the graph has been read."""


class _Counted(NamedTuple):
    cost: Cost
    packed: Sequence[Tensor] = ()


_Rule = Callable[[Operands], _Counted]


@functools.lru_cache(4096)
def cost_of(op: str, operands: Operands) -> Cost:
    try:
        cost, packed = _RULES[op](operands)
    except (ArithmeticError, LookupError, StopIteration, ValueError):
        return Cost(activation_bytes=min(total_bytes(operands.outputs), LARGEST))
    weights = [each for each in (*_constants(operands), *packed) if each.elements > 1 and each.dtype != "int64"]
    if cost == UNKNOWN or total_bytes(weights) > LARGEST:
        return cost
    return cost._replace(parameters=sum(each.elements for each in weights), weight_bytes=total_bytes(weights))


def _constants(operands: Operands) -> Iterable[Tensor]:
    """The profile gives only their size in all. They are usually the last."""
    inputs = operands.inputs[::-1][:_MOST_SEARCHED] if operands.constant_bytes else ()
    subsets = (each for count in range(len(inputs), 0, -1) for each in itertools.combinations(inputs, count))
    return next((each for each in subsets if total_bytes(each) == operands.constant_bytes), ())


def _with_packed(flops: int, operands: Operands, dtype: str, *packed: Tensor) -> _Counted:
    return _Counted(counted(flops, (*operands.inputs, *packed), operands.outputs, dtype), packed)


def _product(operands: Operands, weights: str | None = None) -> _Counted:
    """Either side may be transposed. `weights` is the type of a quantised one."""
    a, out = operands.inputs[0], operands.outputs[0]
    rows, columns = (1, 1, *out.shape)[-2:]
    if len(a.shape) > 1 and a.shape[-2] != rows == a.shape[-1] and len(out.shape) >= len(a.shape):
        depth = a.shape[-2]
    else:
        depth = a.shape[-1]
    seen = any(sorted(each.shape[-2:]) == sorted((depth, columns)) for each in operands.inputs[1:])
    seen = seen or any(each.shape == (depth,) for each in operands.inputs[1:] if len(out.shape) < len(a.shape))
    packed = [] if seen else [Tensor((depth, columns), weights or a.dtype)]
    return _with_packed(2 * out.elements * depth, operands, "int8" if weights else a.dtype, *packed)


def _few_bits(operands: Operands) -> _Counted:
    """Its weights have 4 bits, unless the graph says otherwise."""
    a, out, stored = operands.inputs[0], operands.outputs[0], operands.weight
    shape = a.shape[-1], out.shape[-1]
    weight = Tensor(shape, f"int{8 * stored.bytes // math.prod(shape) if stored else 4}")
    others = tuple(each for each in operands.inputs if len(each.shape) < 3 or each is a)
    return _with_packed(2 * out.elements * shape[0], operands._replace(inputs=others), a.dtype, weight)


def _convolution(operands: Operands, transposed: bool = False) -> _Counted:
    x, out = operands.inputs[0], operands.outputs[0]
    seen = next((each for each in operands.inputs[1:] if len(each.shape) == len(x.shape)), None)
    # A convolution that has taken in an addition has a further input, like its output.
    is_packed = seen is None or (seen.shape == out.shape and operands.weight not in (None, seen))
    if not (weight := operands.weight if is_packed else seen):
        raise LookupError("only the graph has the size of a packed kernel")
    flops = 2 * (x if transposed else out).elements * math.prod(weight.shape[1:])
    return _with_packed(flops, operands, x.dtype.replace("uint8", "int8"), *[weight] * is_packed)


def _keys(operands: Operands, otherwise: int) -> int:
    """Those of the cache that it gives back, which has the new ones too."""
    return next((each.shape[-2] for each in operands.outputs[1:] if len(each.shape) > 3), otherwise)


def _attention(operands: Operands, weights: str | None = None) -> _Counted:
    """ONNX Runtime's has the projection of its input in it. The standard's is given queries, keys and values."""
    x, out = operands.inputs[0], operands.outputs[0]
    if len(operands.inputs) > 2 and all(len(each.shape) == len(x.shape) for each in operands.inputs[1:3]):
        return _projected_attention(operands)
    rows, width = math.prod(x.shape[:-1]), out.shape[-1]
    weight = Tensor((x.shape[-1], 3 * width), weights or x.dtype)
    flops = 2 * rows * weight.elements + attention(rows, _keys(operands, x.shape[-2]), width, width)
    seen = any(each.shape == weight.shape for each in operands.inputs[1:])
    return _with_packed(flops, operands, "int8" if weights else x.dtype, *[weight] * (not seen))


def _projected_attention(operands: Operands) -> _Counted:
    query, out = operands.inputs[0], operands.outputs[0]
    key = next((each for each in operands.inputs[1:2] if len(each.shape) > 2), query)
    keys = _keys(operands, key.shape[-2 if len(key.shape) == 4 else 1])
    width = out.shape[-1]
    return _with_packed(attention(out.elements // width, keys, width, width), operands, query.dtype)


def _recurrent(operands: Operands, gates: int, weights: str | None = None) -> _Counted:
    x, out = operands.inputs[0], operands.outputs[0]
    directions, hidden = out.shape[1 if len(out.shape) == 4 else 0], out.shape[-1]
    matrices = [Tensor((directions, gates * hidden, width), weights or x.dtype) for width in (x.shape[-1], hidden)]
    packed = [each for each in matrices if all(each.shape != given.shape for given in operands.inputs[1:])]
    flops = 2 * math.prod(x.shape[:-1]) * sum(each.elements for each in matrices)
    return _with_packed(flops, operands, "int8" if weights else x.dtype, *packed)


def _each(flops: int) -> _Rule:
    return lambda operands: _with_packed(flops * operands.outputs[0].elements, operands, operands.outputs[0].dtype)


def _reduction(operands: Operands) -> _Counted:
    return _with_packed(operands.inputs[0].elements, operands, operands.inputs[0].dtype)


def _lookup(operands: Operands, tables: int = 1, flops: int = 0) -> _Counted:
    """It reads only what it picks."""
    out = operands.outputs[0]
    return _Counted(counted(flops * out.elements, [out] * tables, operands.outputs, out.dtype))


_RULES: dict[str, _Rule] = tensors.rules_by_name(
    (_VIEWS, lambda _: _Counted(tensors.FREE)),
    (_ELEMENT_WISE, _each(tensors.ELEMENT_WISE)),
    ("BiasGelu BiasAdd", _each(2 * tensors.ELEMENT_WISE)),
    (_REDUCTIONS, _reduction),
    (_COPIES, _each(0)),
    ("Gather GatherBlockQuantized GatherElements GatherND Slice", _lookup),
    ("EmbedLayerNormalization", functools.partial(_lookup, tables=3, flops=2 + tensors.LAYER_NORM)),
    ("MatMul FusedMatMul Gemm FusedGemm", _product),
    ("DynamicQuantizeMatMul MatMulInteger MatMulIntegerToFloat", functools.partial(_product, weights="int8")),
    ("QGemm QLinearMatMul", functools.partial(_product, weights="int8")),
    ("MatMulNBits", _few_bits),
    ("Conv FusedConv NhwcConv NhwcFusedConv ConvInteger QLinearConv", _convolution),
    ("ConvTranspose", functools.partial(_convolution, transposed=True)),
    ("Attention", _attention),
    ("QAttention", functools.partial(_attention, weights="int8")),
    ("MultiHeadAttention GroupQueryAttention", _projected_attention),
    ("LSTM", functools.partial(_recurrent, gates=4)),
    ("DynamicQuantizeLSTM", functools.partial(_recurrent, gates=4, weights="int8")),
    ("GRU", functools.partial(_recurrent, gates=3)),
    ("RNN", functools.partial(_recurrent, gates=1)),
    ("BatchNormalization", _each(tensors.BATCH_NORM)),
    ("LayerNormalization GroupNorm GroupNormalization InstanceNormalization", _each(tensors.LAYER_NORM)),
    ("SkipLayerNormalization", _each(1 + tensors.LAYER_NORM)),
    ("RMSNormalization SimplifiedLayerNormalization LpNormalization", _each(tensors.RMS_NORM)),
    ("SkipSimplifiedLayerNormalization", _each(1 + tensors.RMS_NORM)),
    ("Softmax LogSoftmax QLinearSoftmax BiasSoftmax", _each(tensors.SOFTMAX)),
    ("RotaryEmbedding", _each(tensors.ROTARY)),
)
