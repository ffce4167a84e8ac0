"""The span kernel in use: the compiled one, or its Python twin."""

from layerscope.kernels import SPAN_KERNEL, use_compiled

__all__ = ["COMPILED", "Queue", "Site", "Span", "encode"]

COMPILED = use_compiled(SPAN_KERNEL)

if COMPILED:
    from layerscope._span_kernel import Queue, Site, Span, encode
else:
    from layerscope._spans.twin import Queue, Site, Span
    from layerscope_protocol.span_encoder import encode
