"""Decides between a compiled kernel and its Python twin, for the client and for the server. Not for applications."""

import os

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
