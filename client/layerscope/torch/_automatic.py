"""Instruments each model when it is first called: for `record --auto`, and inside `layerscope.profile()`."""

import sys
import threading
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch

from layerscope._client import Client
from layerscope._log import Warnings
from layerscope._shared_client import shared_client
from layerscope.torch import _calls
from layerscope.torch._calls import Instrumentation, instrument, models, requests
from layerscope.torch._origin import origin_of
from layerscope.torch._tree import type_name

_MOST_NETWORKS = 256
"""A program that makes a new kind for every request must not fill the report, or its own memory."""
_TOO_MANY = f"{_MOST_NETWORKS} models have been called, and no further ones are recorded."
_warnings = Warnings()


class Automatic:
    """It is at work from when it is made until `stop`. One that was at work before has to wait for that."""

    def __init__(self, client: Callable[[], Client] = shared_client, operators: bool | None = None) -> None:
        # Now, not in the first call: an import under `torch.profiler`, with stacks on, corrupts that profile.
        import layerscope._sending.sender
        import layerscope._sending.tls  # noqa: F401

        self.client, self._operators = client, operators
        self._made: list[Instrumentation] = []
        self._namesakes = Counter[str]()
        self._vacant: dict[str, list[Instrumentation]] = {}
        """Those whose model has died, by its origin. The next model of that kind, such as `layers[:2]`, gets one."""
        self._adopting = threading.RLock()
        self._outer = _calls.hand_over_to(self)
        for each in self._outer._made if isinstance(self._outer, Automatic) else ():
            each._step_aside()
        requests.watch_every_module()

    def stop(self) -> None:
        for each in self._made:
            each.remove()
        for each in self._outer._made if isinstance(self._outer, Automatic) else ():
            each._come_back()
        _calls.hand_over_to(self._outer)

    def adopt(self, module: Any) -> Instrumentation | None:
        """Instrument the model that an unknown module is, or is part of."""
        if len(self._made) >= _MOST_NETWORKS:
            return None
        try:
            model = _caller_holding(module)
            # A loss or an activation on its own is no model.
            if not (model._modules or model._parameters or isinstance(model, torch.jit.ScriptModule)):
                return None
            with self._adopting:  # The threads of a server all come with their first call at once.
                return models.get(id(model)) or self._take_on(model)
        except Exception as error:
            _warnings.once("cannot instrument a %s: %r", type(module).__name__, error)
            return None

    def _take_on(self, model: Any) -> Instrumentation:
        vacant = self._vacant.setdefault(origin_of(model, None), [])
        if vacant:
            (instrumentation := vacant.pop())._attach(model)
            return instrumentation
        name = type_name(model)
        self._namesakes[name] += 1
        if self._namesakes[name] > 1:
            name = f"{name} #{self._namesakes[name]}"
        instrumentation = instrument(model, name=name, operators=self._operators, client=self.client())
        instrumentation._when_vacant = vacant.append
        self._made.append(instrumentation)
        if len(self._made) == _MOST_NETWORKS:
            _warnings.once(_TOO_MANY)
            instrumentation._network._note(_TOO_MANY)
        return instrumentation


def _caller_holding(module: Any) -> Any:
    """In `model.forward(x)`, the first module to be called is only a part of the model."""
    frame: Any = sys._getframe(4)  # the caller of `_call`
    while frame and frame.f_code.co_varnames[:1] == ("self",):
        caller = frame.f_locals.get("self")
        if isinstance(caller, torch.nn.Module) and any(each is module for each in caller.modules()):
            module = caller
        frame = frame.f_back
    return module
