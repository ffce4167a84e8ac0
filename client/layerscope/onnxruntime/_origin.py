"""What tells a collector that a session is another load of the same model, run in the same way."""

import contextlib
from typing import Any

from layerscope.onnxruntime._onnx_file import graph_checksum, mapped

_END = 1 << 16  # bytes from each end of a model, which may have gigabytes
_OPTIONS = "intra_op_num_threads", "inter_op_num_threads", "graph_optimization_level", "execution_mode"


def origin_of(model: Any, session: Any) -> tuple[object, ...]:
    content: list[object] = []
    with contextlib.suppress(OSError, ValueError, LookupError), mapped(model) as data:
        content += len(data), data[:_END], data[-_END:]
        if data[4:8] != b"ORTM":  # ONNX Runtime's own format is no protobuf.
            content.append(graph_checksum(data))
    inputs = [(each.name, each.type, each.shape) for each in session.get_inputs()]  # with any overridden dimensions
    options = [getattr(session.get_session_options(), name) for name in _OPTIONS]
    return content, inputs, session.get_providers(), session.get_provider_options(), options
