"""The nodes of an ONNX file. It steps over the weights, which a protobuf library would copy."""

import ast
import contextlib
import mmap
import os
import zlib
from collections.abc import Iterator
from typing import Any, NamedTuple

from layerscope_protocol.costs.tensors import Tensor

# Field numbers, from onnx.proto.
_GRAPH_OF_MODEL, _NODE_OF_GRAPH, _GRAPH_OF_ATTRIBUTE = 7, 1, 6
_INPUT, _OUTPUT, _NAME, _OP, _ATTRIBUTE, _METADATA = 1, 2, 3, 4, 5, 9
_WEIGHT_OF_GRAPH, _PLACE_OF_WEIGHT = 5, 13
_SIZE_OF_WEIGHT, _TYPE_OF_WEIGHT, _NAME_OF_WEIGHT = 1, 2, 8
_KEY, _VALUE = 1, 2
_TYPES = {1: "float32", 2: "uint8", 3: "int8", 10: "float16", 16: "bfloat16"}

_VARINT, _DELIMITED, _FIXED_SIZES = 0, 2, {1: 8, 5: 4}
_OF_A_WEIGHT, _OF_A_NODE = 1 << 10, 1 << 22  # bytes from each end
_SCOPES = "pkg.torch.onnx.name_scopes"
"""Where PyTorch's newer exporter lists the modules around a node, and then the node itself."""

Data = bytes | mmap.mmap
_Stretch = tuple[int, int]


class FileNode(NamedTuple):
    """Its inputs and outputs are the names of tensors."""

    name: str
    op: str
    inputs: list[str]
    outputs: list[str]
    scope: str | None
    """The path of the module that it came from, if the exporter stored one."""


@contextlib.contextmanager
def mapped(model: Any) -> Iterator[Data]:
    if isinstance(model, bytes):
        yield model
        return
    if not os.path.isfile(model):  # A pipe can be read only once.
        raise ValueError("it is no plain file")
    with open(model, "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        yield data


def nodes_in(data: Data) -> list[FileNode]:
    """In the file's order, with those of a subgraph ahead of the node that holds it."""
    return [node for graph in _graphs(data) for node in _nodes(data, graph)]


def weights_in(data: Data) -> dict[str, Tensor]:
    """By name. ONNX Runtime's own files have a field for each size."""
    found = {}
    for weight in (weight for graph in _graphs(data) for weight in _each(data, graph, _WEIGHT_OF_GRAPH)):
        numbers = [(number, value) for number, value in _all_fields(data, weight) if isinstance(value, int)]
        if dtype := _TYPES.get(dict(numbers).get(_TYPE_OF_WEIGHT, 0)):
            name = "".join(_text(data, each) for each in _each(data, weight, _NAME_OF_WEIGHT))
            found[name] = Tensor(tuple(size for number, size in numbers if number == _SIZE_OF_WEIGHT), dtype)
    return found


def size_with_weights(data: Data) -> int:
    """Weights may be in files of their own."""
    weights = (weight for graph in _graphs(data) for weight in _each(data, graph, _WEIGHT_OF_GRAPH))
    places = (_entries(data, _each(data, weight, _PLACE_OF_WEIGHT)) for weight in weights)
    return len(data) + sum(int(place.get("length", 0)) for place in places)


def graph_checksum(data: Data) -> int:
    """Of every node, and of the ends of each weight, which have its name, type and shape."""
    crc = 0
    for number, (start, end) in (field for graph in _graphs(data) for field in _fields(data, graph)):
        most = _OF_A_WEIGHT if number == _WEIGHT_OF_GRAPH else _OF_A_NODE
        middle = min(start + most, end)
        crc = zlib.crc32(data[start:middle] + data[max(middle, end - most) : end], crc)
    return crc


def _graphs(data: Data) -> list[_Stretch]:
    return _each(data, (0, len(data)), _GRAPH_OF_MODEL)


def _nodes(data: Data, graph: _Stretch) -> Iterator[FileNode]:
    for node in _each(data, graph, _NODE_OF_GRAPH):
        fields: dict[int, list[_Stretch]] = {}
        for number, stretch in _fields(data, node):
            fields.setdefault(number, []).append(stretch)
        for attribute in fields.get(_ATTRIBUTE, ()):
            for subgraph in _each(data, attribute, _GRAPH_OF_ATTRIBUTE):
                yield from _nodes(data, subgraph)
        name, op, inputs, outputs = (
            [_text(data, each) for each in fields.get(number, ())] for number in (_NAME, _OP, _INPUT, _OUTPUT)
        )
        scopes = ast.literal_eval(_entries(data, fields.get(_METADATA, [])).get(_SCOPES, "[]"))
        scope = str(scopes[-2]) if scopes[1:] else None
        # A convolution into which the exporter has folded a normalisation has that one's scope, and its own weights.
        if scope is not None and "batch_norm" in str(scopes[-1]) and "".join(op).startswith("Conv"):
            scope = next((each.removesuffix(".weight") for each in inputs[1:2] if each.endswith(".weight")), scope)
        yield FileNode("".join(name), "".join(op), inputs, outputs, scope)


def _entries(data: Data, pairs: list[_Stretch]) -> dict[str, str]:
    found = ({number: _text(data, stretch) for number, stretch in _fields(data, pair)} for pair in pairs)
    return {pair.get(_KEY, ""): pair.get(_VALUE, "") for pair in found}


def _text(data: Data, stretch: _Stretch) -> str:
    return data[stretch[0] : stretch[1]].decode(errors="replace")


def _each(data: Data, message: _Stretch, wanted: int) -> list[_Stretch]:
    return [stretch for number, stretch in _fields(data, message) if number == wanted]


def _fields(data: Data, message: _Stretch) -> Iterator[tuple[int, _Stretch]]:
    """Those that hold text or a message."""
    return ((number, value) for number, value in _all_fields(data, message) if isinstance(value, tuple))


def _all_fields(data: Data, message: _Stretch) -> Iterator[tuple[int, _Stretch | int]]:
    """With the integers too. Raises `LookupError` if this is no protobuf."""
    at, end = message
    while at < end:
        tag, at = _varint(data, at)
        if tag & 7 == _VARINT:
            value, at = _varint(data, at)
            yield tag >> 3, value
        elif tag & 7 == _DELIMITED:
            size, at = _varint(data, at)
            yield tag >> 3, (at, min(at + size, end))
            at += size
        else:
            at += _FIXED_SIZES[tag & 7]


def _varint(data: Data, start: int) -> tuple[int, int]:
    value = 0
    for place in range(10):
        value |= (data[start + place] & 0x7F) << 7 * place
        if data[start + place] < 0x80:
            return value, start + place + 1
    raise LookupError("a number is too long")
