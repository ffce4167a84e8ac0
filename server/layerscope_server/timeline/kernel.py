"""The ingest kernel in use: the compiled one, or its Python twin."""

from layerscope.kernels import use_compiled

__all__ = ["COMPILED", "Ingest"]

COMPILED = use_compiled("layerscope_server.timeline._ingest_kernel")

if COMPILED:
    from layerscope_server.timeline._ingest_kernel import Ingest
else:
    from layerscope_server.timeline.twin import Ingest
