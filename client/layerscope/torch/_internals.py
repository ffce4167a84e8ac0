"""The parts of PyTorch that recording needs, of which some are private. Without any one, nothing is recorded."""

import contextlib
import functools
import sys
from collections.abc import Callable
from typing import Any

import torch

missing: list[str] = []


def _part(path: str) -> Any:
    try:
        return functools.reduce(getattr, path.split("."), torch)
    except AttributeError:
        missing.append(f"torch.{path}")
        return None


in_compiler = _part("compiler.is_dynamo_compiling")
# Its getter is not used: in 2.6, that gives away a reference that it does not own, and in the end Python aborts.
swap_compiler_callback = _part("_C._dynamo.eval_frame.set_eval_frame")
_is_compiling, _is_tracing = _part("compiler.is_compiling"), _part("jit.is_tracing")
_backward_pass = _part("_C._current_graph_task_id")
_part("nn.Module._compiled_call_impl")
_OF_AN_EXPORT = "torch.onnx._internal.exporter._flags", "torch.onnx._globals"
_OF_THE_OLD_EXPORTER = "torch.onnx._internal.torchscript_exporter._globals"


def is_no_real_call() -> bool:
    """Whether a model is being traced or exported, or checkpointing is calling its modules again."""
    exporter, tracer = sys.modules.get("torch.onnx"), sys.modules.get("torch.fx._symbolic_trace")
    # Asking imports the exporter's flags, and an import under `torch.profiler` corrupts that profile. An export in
    # any release has loaded one of these modules, or else is the old exporter's, whose flag can be read as it is.
    may_export = exporter and any(name in sys.modules for name in _OF_AN_EXPORT)
    is_exported = may_export and getattr(exporter, "is_in_onnx_export", bool)()
    old_flags = getattr(sys.modules.get(_OF_THE_OLD_EXPORTER), "GLOBALS", None)
    is_exported = is_exported or getattr(old_flags, "in_onnx_export", False)
    is_exported = is_exported or getattr(tracer, "_is_fx_tracing_flag", False)
    return bool(_is_compiling() or _is_tracing() or _backward_pass() != -1 or is_exported)


def keep_from_compiler(function: Callable[..., Any], *, with_its_calls: bool) -> None:
    """Older releases have no such switch."""
    with contextlib.suppress(AttributeError):
        frames = torch._C._dynamo.eval_frame
        skip, inside = frames._FrameAction.SKIP, frames._FrameAction.DEFAULT
        frames.set_code_exec_strategy(
            function.__code__, frames._FrameExecStrategy(skip, skip if with_its_calls else inside)
        )
