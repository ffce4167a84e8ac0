"""An ONNX model of one matrix product, written without the `onnx` package. The numbers are those of `onnx.proto`."""

from typing import Any

from layerscope_server.exports.protobuf import field

_FLOAT, _UINT8, _INT8, _INT32 = 1, 2, 3, 6
_FLOATS, _INTEGERS = ("MatMul", _FLOAT, _FLOAT, _FLOAT), ("MatMulInteger", _UINT8, _INT8, _INT32)
_IR_VERSION, _OPSET = 8, 17


def product_model(weights: Any) -> bytes:
    """Its input `left` is multiplied by `weights`, which are constant, so that ONNX Runtime packs them."""
    operator, left, right, result = _INTEGERS if weights.dtype.kind == "i" else _FLOATS
    node = field(1, "left") + field(1, "right") + field(2, "result") + field(4, operator)
    header = b"".join(field(1, length) for length in weights.shape) + field(2, right) + field(8, "right")
    ends = field(11, _value("left", left)) + field(12, _value("result", result))
    graph = field(1, node) + field(2, "product") + ends + field(5, header + field(9, weights.tobytes()))
    return field(1, _IR_VERSION) + field(8, field(2, _OPSET)) + field(7, graph)


def _value(name: str, element_type: int) -> bytes:
    return field(1, name) + field(2, field(1, field(1, element_type)))
