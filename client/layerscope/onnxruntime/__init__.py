"""A drop-in for ONNX Runtime's `InferenceSession`. See `docs/onnxruntime.md`."""

import onnxruntime  # noqa: F401 - Under `record --auto`, importing this imports the module below, so it goes first.

from layerscope.onnxruntime._session import InferenceSession

__all__ = ["InferenceSession"]
