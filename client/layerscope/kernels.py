"""Decides between a compiled kernel and its Python twin, for the client and for the server. Not for applications."""

import importlib
import os
from collections.abc import Callable

SPAN_KERNEL = "layerscope._span_kernel"

_PURE_PYTHON = os.environ.get("LAYERSCOPE_PURE_PYTHON", "") not in ("", "0")


def use_compiled(module: str) -> bool:
    """Whether the extension `module` is wanted and can be imported. If not, its twin serves."""
    if _PURE_PYTHON:
        return False
    try:
        __import__(module)
    except ImportError:
        return False
    return True


def span_encoder() -> Callable[[bytes, int, dict[int, bytes], bytearray, bool, bool], tuple[int, int, int, int]]:
    """`layerscope_protocol.span_encoder.encode`, compiled if it can be."""
    module = SPAN_KERNEL if use_compiled(SPAN_KERNEL) else "layerscope_protocol.span_encoder"
    return importlib.import_module(module).encode  # type: ignore[no-any-return]
