"""What a runtime imports: a client that streams spans to a collector, and a profiler that needs none."""

from layerscope._client import Client, Stats, connect
from layerscope._instruments import CpuTime, Instrument, Measurement, WallClock
from layerscope._network import Layer, Network
from layerscope._profiler.events import event
from layerscope._profiler.profiler import Profiler
from layerscope._spans.counters import Counter
from layerscope._spans.kernel import Span
from layerscope._version import VERSION

__version__ = VERSION

__all__ = [
    "Client",
    "Counter",
    "CpuTime",
    "Instrument",
    "Layer",
    "Measurement",
    "Network",
    "Profiler",
    "Span",
    "Stats",
    "WallClock",
    "connect",
    "event",
]


def __getattr__(name: str) -> object:
    """These modules load on first use, since two of them import their runtimes."""
    if name not in ("asgi", "torch", "onnxruntime"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    import importlib

    return importlib.import_module(f"{__name__}.{name}")
