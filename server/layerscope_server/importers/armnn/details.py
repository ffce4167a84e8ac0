"""The shapes and the cost of a workload, from its entry in a profile's `Graph`."""

import math
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from layerscope_protocol.costs import tensors
from layerscope_protocol.costs.cost import UNKNOWN, Cost
from layerscope_protocol.costs.tensors import Tensor, counted, total_bytes
from layerscope_protocol.layers import format_shapes

_QUANTISED = {"QAsymmU8": "int8", "QAsymmS8": "int8", "QSymmS8": "int8", "QSymmS16": "int16", "Signed32": "int32"}
_OPERATOR = re.compile(r"(?:Ref|Neon|Cl|GpuFsa|TosaRef)(\w+?)(?:Float)?(?:Workload)?_Construct")
_WITH_WEIGHTS: dict[str, Callable[[Tensor, Sequence[int], Tensor], int]] = {
    "Convolution2d": lambda _, weight, out: out.elements * math.prod(weight[1:]),
    "Convolution3d": lambda _, weight, out: out.elements * math.prod(weight[:-1]),
    "DepthwiseConvolution": lambda _, weight, out: out.elements * weight[1] * weight[2],
    "DepthwiseConvolution2d": lambda _, weight, out: out.elements * weight[1] * weight[2],
    "TransposeConvolution2d": lambda x, weight, _: x.elements * math.prod(weight[:-1]),
    "FullyConnected": lambda _, weight, out: out.elements * math.prod(weight) // out.shape[-1],
}
"""Each gives the multiply-adds."""
_FOR_EACH_ELEMENT = {
    **dict.fromkeys(
        ["Activation", "Addition", "Division", "Maximum", "Minimum", "Multiplication"], tensors.ELEMENT_WISE
    ),
    **dict.fromkeys(["Mean", "Pooling2d", "Pooling3d", "Prelu", "Reduce", "Subtraction"], tensors.ELEMENT_WISE),
    **dict.fromkeys(["Concat", "Pad", "Permute", "Reshape", "Resize", "StridedSlice", "Transpose"], 0),
    **dict.fromkeys(("Softmax", "LogSoftmax"), tensors.SOFTMAX),
    "BatchNormalization": tensors.BATCH_NORM,
    "InstanceNormalization": tensors.LAYER_NORM,
    "L2Normalization": tensors.RMS_NORM,
}


class Details(NamedTuple):
    shapes: str = ""
    cost: Cost = UNKNOWN


NO_DETAILS = Details()


def details_of(entry: dict[str, Any]) -> Details:
    keys = sorted(entry, key=lambda key: (len(key), key))
    inputs, outputs, weights, bias = (
        [_tensor(dict(entry[key])) for key in keys if re.fullmatch(side, key)]
        for side in (r"Input \d+", r"Output \d+", "Weights", "Bias")
    )
    shapes = format_shapes([each.shape for each in inputs], [each.shape for each in outputs])
    found = _OPERATOR.fullmatch(str(entry.get("Name")))
    try:
        return Details(shapes, _cost(found[1], inputs, outputs, weights + bias) if found else UNKNOWN)
    except (ArithmeticError, LookupError):
        return Details(shapes)


def _tensor(fields: dict[str, Any]) -> Tensor:
    dtype = str(fields.get("DataType", "Float32"))
    sizes = re.findall(r"\d{1,18}", fields.get("Shape", ""))
    return Tensor(tuple(map(int, sizes)), _QUANTISED.get(dtype, dtype.lower()))


def _cost(operator: str, inputs: list[Tensor], outputs: list[Tensor], apart: list[Tensor]) -> Cost:
    """Older releases list the weights `apart`, and newer ones as further inputs, or both."""
    x, out = inputs[0], outputs[0]
    if operator not in _WITH_WEIGHTS:
        return counted(_FOR_EACH_ELEMENT[operator] * max(x.elements, out.elements), inputs, outputs, x.dtype)
    weights = inputs[1:] or apart
    cost = counted(2 * _WITH_WEIGHTS[operator](x, weights[0].shape, out), [x, *weights], outputs, x.dtype)
    parameters = sum(each.elements for each in weights)
    return cost if cost == UNKNOWN else cost._replace(parameters=parameters, weight_bytes=total_bytes(weights))
