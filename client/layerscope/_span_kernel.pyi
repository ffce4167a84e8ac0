# The compiled kernel has the interface of its twin, where it is documented.
from layerscope._spans.twin import Queue as Queue
from layerscope._spans.twin import Site as Site
from layerscope._spans.twin import Span as Span
from layerscope_protocol.span_encoder import encode as encode

def time_collection(phase: str, info: dict[str, int], /) -> None: ...
