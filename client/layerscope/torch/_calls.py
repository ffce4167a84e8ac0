"""Times module calls, by standing in for `Module.__call__` while any model is instrumented.

Hooks would change what runs: they switch off fused paths, and with those the last bits of the outputs. They would also
live on the modules, and go into every copy and pickle. This way the model is not touched at all.
"""

import contextlib
import threading
import time
import weakref
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, Protocol

import torch

from layerscope._client import Client, connect
from layerscope._log import Warnings
from layerscope._shared_client import shared_client, wants
from layerscope.torch._circumstances import Circumstances
from layerscope.torch._internals import (
    in_compiler,
    is_no_real_call,
    keep_from_compiler,
    missing,
    swap_compiler_callback,
)
from layerscope.torch._learning import Learning
from layerscope.torch._operators import Window
from layerscope.torch._origin import origin_of
from layerscope.torch._requests import Requests
from layerscope.torch._tree import (
    ModuleLayer,
    declare,
    describe_first_call,
    encoders_of,
    note_if_hidden,
    type_name,
    uncompiled,
    watch_dtype,
)
from layerscope.torch._watcher import Watcher
from layerscope.torch._work import Call

_OUTSIDE = (
    "Modules were called outside a call of the model, as by model.forward(x) in place of model(x), "
    "or on another thread. Each such call counts as an inference, and --split module shows them apart."
)

_CHANGED = (
    "The model was changed in place, as by compiling, quantising or converting it to another type, and its later calls "
    "are a network of their own. The first of those may still be in this one."
)
_MOST_CHANGES = 8  # Beyond that, new modules join the latest network.
_SEARCH_SECONDS = 1.0

_Module = torch.nn.Module
_original = _Module.__call__
_only_forwards = _original is getattr(_Module, "_wrapped_call_impl", None)
_warnings = Warnings()


class Adopter(Protocol):
    """What instruments the models that nobody has asked for."""

    @property
    def client(self) -> Callable[[], Client]: ...

    def adopt(self, module: Any) -> "Instrumentation | None": ...


models: dict[int, "Instrumentation"] = {}
"""By the model's id."""
_running: ContextVar["Instrumentation | None"] = ContextVar("layerscope model", default=None)
_adopter: Adopter | None = None


class Instrumentation:
    """What `instrument` gives. As a context manager, it is removed at the end of the block."""

    def __init__(
        self,
        model: Any,
        name: str | None,
        depth: int | None,
        client: Client,
        connections: bool,
        costs: bool = False,
        operators: bool = False,
    ) -> None:
        self._client, self._wants_operators = client, operators
        self._name, self._depth = type_name(model) if name is None else name, depth
        self._wanted = {"connections": connections, "costs": costs and not client._queue.closed}
        self._when_vacant: Callable[[Instrumentation], None] = Instrumentation.remove
        self._changes, self._searched_at = 0, 0.0
        self._renewing = threading.Lock()
        self._load(self._name)
        self._attach(model)

    def _load(self, name: str) -> None:
        self._network = self._client.network(name)
        self._by_path: dict[str, ModuleLayer] = {}
        self._learning = Learning(self._network, **self._wanted)
        self._watcher = self._learning.watcher
        self._window = Window(self._client, self._network, self._by_path, wanted=self._wants_operators)

    def _declare(self, model: Any) -> None:
        self._members = declare(model, self._network, self._depth, self._by_path)
        self._network._set_origin(lambda: origin_of(model, self._depth))
        self._encoders = encoders_of(model)
        self._circumstances = Circumstances(self._network)
        self._dtype_now = watch_dtype(model)
        self._dtype = self._dtype_now()
        self._declared, self._has_changed = len(self._members), False

    def _attach(self, model: Any) -> None:
        self._key = id(model)
        self._declare(model)
        self._finalizer = weakref.finalize(model, self._vacate)
        self._finalizer.atexit = False
        models[self._key] = self

    def _model(self) -> Any:
        return (self._finalizer.peek() or [None])[0]

    def _look_at(self, member: ModuleLayer, module: Any) -> "Instrumentation":
        """It may have been compiled since it was declared."""
        if not member.hidden_by and (hidden := note_if_hidden(self._network, module)):
            member.hidden_by = hidden
            self._has_changed |= member.seen
        return self

    def _meet(self, module: Any) -> None:
        """An unknown module runs inside the model. It may lie too deep, be made for the call, or have been put in."""
        if time.monotonic() - self._searched_at > _SEARCH_SECONDS and (model := self._model()) is not None:
            self._searched_at = time.monotonic()
            self._has_changed |= id(module) in declare(model, connect(enabled=False).network(), self._depth, {})

    def _up_to_date(self, key: int, module: Any) -> "Instrumentation":
        """Ahead of an inference. A model that was changed in place goes on as another network."""
        if member := self._members.get(key):
            self._look_at(member, module)
        has_changed = self._has_changed or len(self._members) < self._declared  # A module that dies leaves them.
        has_changed |= self._dtype_now() not in (self._dtype, None)
        if has_changed and (model := self._model()) is not None and self._renewing.acquire(blocking=False):
            try:
                self._changes += 1
                if self._changes <= _MOST_CHANGES and any(each.seen for each in self._by_path.values()):
                    self._network._note(_CHANGED)
                    self._network.unload()
                    self._window.close()
                    self._load(f"{self._name} (changed)")
                elif self._changes <= _MOST_CHANGES:  # It has yet to run, so this is the model that the network is of.
                    self._network._forget_origin()
                self._declare(model)
                if member := self._members.get(key):
                    self._look_at(member, module)
            finally:
                self._renewing.release()
        return self

    def _vacate(self) -> None:
        self._step_aside()
        self._when_vacant(self)

    def _step_aside(self) -> None:
        if models.get(self._key) is self:
            del models[self._key]

    def _come_back(self) -> None:
        if self._finalizer.alive:
            models.setdefault(self._key, self)

    def remove(self) -> None:
        """Stop recording the model, and unload its network."""
        self._finalizer.detach()
        self._step_aside()
        self._members.clear()
        self._encoders.clear()
        self._network.unload()
        self._window.close()
        _step_down_if_idle()

    def __enter__(self) -> "Instrumentation":
        return self

    def __exit__(self, *_: object) -> None:
        self.remove()

    def _has(self, key: int) -> bool:
        """An encoder is known even if it lies deeper than the layers go, as `generate` calls it on its own."""
        return key in self._members or key in self._encoders

    def _infer(self, key: int, module: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        """A call from outside the model, of the model or of a part of it."""
        member, call = self._members.get(key) or self._members[self._key], None
        with contextlib.suppress(Exception):  # A tensor's subclass may refuse any question.
            call = Call(arguments, keywords)
            if key == self._key:
                call.of_the_model(has_encoder=bool(self._encoders))
            else:
                call.of_a_part(self._encoders.get(key) or member.layer.name, is_encoder=key in self._encoders)
        if key != self._key and key not in self._encoders:
            self._network._note(_OUTSIDE)
        work = call.work if call else None
        circumstances = self._circumstances
        recompiled_ns = circumstances.before(key, module)
        with self._window.around(member) as profiled, self._learning.around(member, self._members, work) as gained:
            with self._network.inference(attributes=work) as inference:
                if profiled:
                    profiled.inside(inference)
                outputs = self._call(member, module, arguments, keywords)
            further: dict[str, Any] = {}
            with contextlib.suppress(Exception):
                further = call.further_work(outputs) if call else {}
            if further and work is not None:
                work |= further
        for name, value in (further | gained if gained else further).items():
            inference.set(name, value)
        circumstances.after(key, inference, outputs, recompiled_ns)
        if not self._learning.is_weighed:
            with contextlib.suppress(Exception):  # A tensor's subclass may refuse any question.
                self._learning.weigh(self._model(), self._members)
        return outputs

    def _call(self, member: ModuleLayer, module: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        watcher, outputs = self._watcher, None
        if is_watched := watcher.thread == threading.get_ident():
            watcher.enter(member, [*arguments, *keywords.values()])
        try:
            with self._window.run(member):
                outputs = _original(module, *arguments, **keywords)
        finally:
            if is_watched:
                watcher.leave(member, outputs)
        if not member.seen:
            member.seen = True
            with contextlib.suppress(Exception):  # A tensor's subclass may refuse any question.
                describe_first_call(self._network, member, module, [*arguments, *keywords.values()], outputs)
        return outputs


def instrument(
    model: Any,
    *,
    name: str | None = None,
    depth: int | None = None,
    connections: bool | None = None,
    costs: bool | None = None,
    operators: bool | None = None,
    client: Client | None = None,
) -> Instrumentation:
    """Record each call of `model` as an inference, and each call of a module in it as an execution of a layer.

    `depth` is how many levels below the model get layers. `connections` is whether to find what feeds each, in the
    first call. It defaults to `LAYERSCOPE_CONNECTIONS`, or else to true. `costs` is whether to count each one's
    operations and bytes, in a few calls. It defaults to `LAYERSCOPE_COSTS`, or else to true.
    `operators` is whether to show the operators in each, for a few inferences. It defaults to `LAYERSCOPE_OPERATORS`,
    or else to false. `client` defaults to one that the process shares.
    """
    if not isinstance(model, _Module):
        raise TypeError(f"instrument takes a torch.nn.Module, not {type(model).__name__}")
    if depth is not None and (not isinstance(depth, int) or depth < 0):
        raise ValueError(f"depth must be None or an integer, 0 or more, not {depth!r}")
    if earlier := models.get(id(model)):
        earlier.remove()
    follows = wants("connections") is not False if connections is None else connections
    counts = wants("costs") is not False if costs is None else costs
    if not is_supported():
        (idle := Instrumentation(model, name, 0, connect(enabled=False), False)).remove()
        return idle
    looks_inside = bool(wants("operators") if operators is None else operators)
    instrumentation = Instrumentation(model, name, depth, client or shared_client(), follows, counts, looks_inside)
    _stand_in()
    requests.watch_generate(type(uncompiled(model)))
    requests.watch_pipelines()
    return instrumentation


def is_supported() -> bool:
    if missing:
        _warnings.once(
            "PyTorch %s lacks %s, so its models are not recorded; 2.3 or later is needed", torch.__version__, missing[0]
        )
    return not missing


def hand_over_to(adopter: Adopter | None) -> Adopter | None:
    """Gives the one that was at work before."""
    global _adopter
    earlier, _adopter = _adopter, adopter
    _stand_in()
    _step_down_if_idle()
    return earlier


def _client_for(model: Any) -> Client | None:
    """The model may also hold the one that is instrumented."""
    if known := models.get(id(model)):
        return known._client
    if _adopter:
        return _adopter.client()
    parts = model.modules() if isinstance(model, _Module) and models else ()
    return next((known._client for part in parts if (known := models.get(id(part)))), None)


requests = Requests(_client_for)


def _stand_in() -> None:
    if _Module.__call__ is _original and is_supported():
        _Module.__call__ = _call


def _step_down_if_idle() -> None:
    if not models and not _adopter and _Module.__call__ is _call:
        _Module.__call__ = _original
        requests.restore()


def _call(self: Any, /, *arguments: Any, **keywords: Any) -> Any:
    """The module must be called `self`: PyTorch's own profiler crashes if this frame has no such local."""
    if in_compiler():
        return _original(self, *arguments, **keywords)
    if (callback := swap_compiler_callback(None)) is not None:
        swap_compiler_callback(callback)
        if callback:
            return _original(self, *arguments, **keywords)
    running = _running.get()
    member = running._members.get(id(self)) if running is not None else None
    if running and member and member.seen and running._watcher.thread is None and running._window.profiled is None:
        with member.run():
            # All that PyTorch's own `__call__` does, without the cost of its frame.
            if _only_forwards and self._compiled_call_impl is None:
                return self._call_impl(*arguments, **keywords)
            running._look_at(member, self)
            return _original(self, *arguments, **keywords)
    owner = None
    with _warnings.instead_of_faults("a call of a model is not recorded"):
        owner, key = (None, 0) if is_no_real_call() else _find_owner(self, running)
    if owner is None or not (key in owner._members if owner is running else owner._has(key)):
        return _original(self, *arguments, **keywords)
    token = _running.set(owner)
    is_guest = running is not None and owner is not running and running._watcher.thread == threading.get_ident()
    if host := running._watcher if running and is_guest else None:
        host.guests += 1
    try:
        if owner is running:
            return owner._call(owner._members[key], self, arguments, keywords)
        return owner._infer(key, self, arguments, keywords)
    finally:
        _running.reset(token)
        if host:
            host.guests -= 1


# After a graph break, the compiler would otherwise compile `_call` anew for each module, and soon hit its limit.
keep_from_compiler(_call, with_its_calls=False)
keep_from_compiler(Watcher.__torch_dispatch__, with_its_calls=True)


def _find_owner(module: Any, running: Instrumentation | None) -> tuple[Instrumentation | None, int]:
    """The instrumentation that has the module, and the id by which it knows it: it may have been compiled since."""
    for key in id(module), id(uncompiled(module)):
        if running and key in running._members:
            return running._look_at(running._members[key], module), key
        owners = [models[key]] if key in models else [] if running else [*models.values()]
        for owner in owners:
            if owner._has(key):
                return owner._up_to_date(key, module), key
    if running:
        running._meet(module)
    return _adopter.adopt(module) if _adopter and not running else None, id(module)
