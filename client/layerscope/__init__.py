"""What a runtime imports: a client that streams spans to a collector, and a profiler that needs none."""

from typing import TYPE_CHECKING

from layerscope._client import Client, Stats, connect
from layerscope._instruments import CpuTime, Instrument, Measurement, WallClock
from layerscope._network import Layer, Network
from layerscope._profiler.events import event
from layerscope._profiler.profiler import Profiler
from layerscope._spans.counters import Counter
from layerscope._spans.kernel import Span
from layerscope._version import VERSION

if TYPE_CHECKING:
    from layerscope._in_process import Run, profile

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
    "Run",
    "Span",
    "Stats",
    "WallClock",
    "connect",
    "event",
    "profile",
]


def __getattr__(name: str) -> object:
    """These load on first use, since they import their runtimes, or much of the standard library."""
    import importlib

    if name in ("Run", "profile"):
        return getattr(importlib.import_module(f"{__name__}._in_process"), name)
    if name not in ("asgi", "torch", "onnxruntime"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return importlib.import_module(f"{__name__}.{name}")
