"""The span kernel in use: the compiled one, or its Python twin."""

import gc
import sys

from layerscope.kernels import SPAN_KERNEL, use_compiled

__all__ = ["COMPILED", "Queue", "Site", "Span", "encode", "time_collections"]

COMPILED = use_compiled(SPAN_KERNEL)

if COMPILED:
    from layerscope._span_kernel import Queue, Site, Span, encode, time_collection
else:
    from layerscope._spans.twin import Queue, Site, Span
    from layerscope_protocol.span_encoder import encode

    if "t" in getattr(sys, "abiflags", ""):
        from layerscope._spans.twin_lock import serialise

        serialise()


def time_collections() -> None:
    """From now on, an inference's usage includes Python's garbage collections. The twin does without."""
    if COMPILED and time_collection not in gc.callbacks:
        gc.callbacks.append(time_collection)
