"""Streams a PyTorch model's modules as layers. See `docs/pytorch.md`."""

import torch  # noqa: F401 - Under `record --auto`, importing this imports the module below, so it goes first.

from layerscope.torch._calls import Instrumentation, instrument

__all__ = ["Instrumentation", "instrument"]
