"""How a model is being run: on what, and whether with autograd, in training mode, or while it is compiled again.

It is all looked at once for each inference, and never for a module's call.
"""

import contextlib
import sys
import threading
import time
import weakref
from typing import Any

import torch

from layerscope._circumstances import tell_threads
from layerscope._log import Warnings
from layerscope._network import Network
from layerscope._spans.kernel import Span
from layerscope.torch._tree import tensors_in
from layerscope_protocol.attributes import Key

_AUTOGRAD, _TRAINING, _RECOMPILE = Key.AUTOGRAD.value, Key.TRAINING.value, Key.RECOMPILE.value
_SETTLING_CALLS = 4
"""The compiler needs these to find which sizes vary, as from a prompt to the first steps after it."""
_MOST_WATCHED = 4  # modules, of those that training mode changes
_RATES = "dropout", "attention_dropout", "activation_dropout", "dropout_prob", "drop_prob"
_DROPOUTS = tuple(getattr(torch.nn, name) for name in dir(torch.nn) if "Dropout" in name)
_OTHERS = torch.nn.MultiheadAttention, torch.nn.RReLU  # The first has a fused path only for evaluation.
_UNKNOWN = "some findings may be missing, as looking at how a model is run raised %s"
_warnings = Warnings()


class Circumstances:
    """Of one network. Call `before` and `after` around each inference."""

    def __init__(self, network: Network) -> None:
        self._network = network
        self._calls = self._threads = 0
        self._on_cpu = True
        self._crowding: dict[str, int] = {}
        self._watched: dict[int, list[weakref.ref[Any]]] = {}
        self._told: set[str] = set()

    def before(self, key: int, module: Any) -> int:
        """`module` is the model, or the part of it that is called. Gives what `after` needs."""
        try:
            if key not in self._watched:
                self._watched[key] = []
                if not self._calls:
                    self._introduce(module)
                self._watched[key] = _changed_by_training(module)
            self._calls += 1
            if (threads := torch.get_num_threads()) != self._threads:
                self._threads, self._crowding = threads, tell_threads(self._network, threads, on_cpu=self._on_cpu)
            _listen_to_compiler()
        except Exception as error:
            _warnings.once(_UNKNOWN, type(error).__name__)
        return _compiling.again_ns

    def after(self, key: int, inference: Span, outputs: Any, recompiled_ns: int) -> None:
        try:
            for name, value in self._crowding.items():
                self._mark(inference, name, value)
            if torch.is_grad_enabled() and any(each.grad_fn is not None for each in tensors_in(outputs)):
                self._mark(inference, _AUTOGRAD, True)
            for reference in self._watched[key]:
                if (module := reference()) is not None and module.training:
                    self._mark(inference, _TRAINING, True)
                    break
            if _compiling.again_ns != recompiled_ns and self._calls > _SETTLING_CALLS:
                self._mark(inference, _RECOMPILE, _compiling.again_ns - recompiled_ns)
        except Exception as error:  # A tensor's subclass may refuse any question.
            _warnings.once(_UNKNOWN, type(error).__name__)

    def _mark(self, inference: Span, name: str, value: int) -> None:
        if name not in self._told:
            self._told.add(name)
            self._network._tell({name: True})
        inference.set(name, value)

    def _introduce(self, module: Any) -> None:
        facts = {"runtime": "PyTorch", "runtime_version": str(torch.__version__)}
        self._network._tell({**facts, "interop_threads": torch.get_num_interop_threads()})
        if (weight := next(module.parameters(), None)) is not None and weight.device.type != "cpu":
            self._on_cpu, device = False, weight.device
            self._network._tell({"device": torch.cuda.get_device_name(device) if weight.is_cuda else device.type})


def _changed_by_training(model: Any) -> list["weakref.ref[Any]"]:
    """A few stand for all. Those that are in training mode now go first, as a new head on a loaded model is."""
    found = sorted(filter(_is_changed_by_training, model.modules()), key=lambda module: not module.training)
    return [weakref.ref(module) for module in found[: _MOST_WATCHED - 1] + found[_MOST_WATCHED - 1 :][-1:]]


def _is_changed_by_training(module: Any) -> bool:
    own = vars(module)
    if isinstance(module, _DROPOUTS):
        return bool(own.get("p"))
    if isinstance(module, _OTHERS) or own.get("track_running_stats") is True:
        return True
    if isinstance(module, torch.nn.RNNBase):
        return bool(module.dropout) and module.num_layers > 1
    # Many models keep only a rate, and pass that with `self.training` to the function.
    return any(type(rate := own.get(name)) is float and rate > 0 for name in _RATES)


class _Compiling(threading.local):
    since_ns = 0
    again_ns = 0
    """How long this thread has spent on code that had been compiled before."""


_compiling = _Compiling()


def _listen_to_compiler() -> None:
    """The compiler is never imported for this. Its `reset` drops the callbacks."""
    handler = getattr(sys.modules.get("torch._dynamo.callback"), "callback_handler", None)
    if handler is not None and _on_start not in handler.start_callbacks:
        handler.register_start_callback(_on_start)
        handler.register_end_callback(_on_end)


def _on_start(*_: object) -> None:
    _compiling.since_ns = 0
    with contextlib.suppress(Exception):  # It would reach the application as a failure to compile.
        which: Any = torch._guards.CompileContext.current_compile_id()
        _compiling.since_ns = time.monotonic_ns() if which.frame_compile_id else 0


def _on_end(*_: object) -> None:
    if _compiling.since_ns:
        _compiling.again_ns += time.monotonic_ns() - _compiling.since_ns
        _compiling.since_ns = 0
