"""Times module calls, by standing in for `Module.__call__` while any model is instrumented.

Hooks would change what runs: they switch off fused paths, and with those the last bits of the outputs. They would also
live on the modules, and go into every copy and pickle. This way the model is not touched at all.
"""

import contextlib
import threading
import weakref
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, Protocol

import torch

from layerscope._client import Client
from layerscope._shared_client import shared_client, wants_connections
from layerscope.torch._connections import Connections, can_follow
from layerscope.torch._requests import Requests
from layerscope.torch._tree import (
    ModuleLayer,
    declare,
    describe_first_call,
    encoders_of,
    note_if_hidden,
    type_name,
    uncompiled,
)
from layerscope.torch._work import Call

_OUTSIDE = (
    "Modules were called outside a call of the model, as by model.forward(x) in place of model(x), "
    "or on another thread. Each such call counts as an inference, and --split module shows them apart."
)

_FEWEST_CONNECTED = 3  # modules, with the model itself
_NOTHING = contextlib.nullcontext()

_Module = torch.nn.Module
_original = _Module.__call__
_only_forwards = _original is getattr(_Module, "_wrapped_call_impl", None)
_frames = torch._C._dynamo.eval_frame
_in_compiler = torch.compiler.is_dynamo_compiling
_compiler_callback = getattr(_frames, "get_eval_frame_callback", lambda: None)
_backward_pass = torch._C._current_graph_task_id  # where checkpointing calls modules again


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

    def __init__(self, model: Any, name: str | None, depth: int | None, client: Client, connections: bool) -> None:
        self._client = client
        self._network = client.network(type_name(model) if name is None else name)
        self._depth = depth
        self._by_path: dict[str, ModuleLayer] = {}
        self._when_vacant: Callable[[Instrumentation], None] = Instrumentation.remove
        self._connections = Connections(self._network) if connections and can_follow() else None
        self._attach(model)

    def _attach(self, model: Any) -> None:
        self._key = id(model)
        self._members = declare(model, self._network, self._depth, self._by_path)
        self._encoders = encoders_of(model)
        self._finalizer = weakref.finalize(model, self._vacate)
        self._finalizer.atexit = False
        models[self._key] = self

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
        follows = self._connections and not member.seen and len(self._members) >= _FEWEST_CONNECTED
        with (
            self._connections.following() if self._connections and follows else _NOTHING,
            self._network.inference(attributes=call.work if call else None) as inference,
        ):
            outputs = self._call(member, module, arguments, keywords)
        with contextlib.suppress(Exception):
            for name, value in call.further_work(outputs).items() if call else ():
                inference.set(name, value)
        return outputs

    def _call(self, member: ModuleLayer, module: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        connections = self._connections
        is_followed = connections and connections.thread == threading.get_ident()
        if connections and is_followed:
            connections.enter(member.layer, [*arguments, *keywords.values()])
        with member.run():
            outputs = _original(module, *arguments, **keywords)
        if connections and is_followed:
            connections.leave(member.layer, outputs)
        member.is_settled = not connections or connections.thread is None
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
    client: Client | None = None,
) -> Instrumentation:
    """Record each call of `model` as an inference, and each call of a module in it as an execution of a layer.

    `depth` is how many levels below the model get layers. `connections` is whether to find what feeds each, in the
    first call. It defaults to `LAYERSCOPE_CONNECTIONS`, or else to true.
    `client` defaults to one that the process shares.
    """
    if not isinstance(model, _Module):
        raise TypeError(f"instrument takes a torch.nn.Module, not {type(model).__name__}")
    if depth is not None and (not isinstance(depth, int) or depth < 0):
        raise ValueError(f"depth must be None or an integer, 0 or more, not {depth!r}")
    if earlier := models.get(id(model)):
        earlier.remove()
    follows = wants_connections() is not False if connections is None else connections
    instrumentation = Instrumentation(model, name, depth, client or shared_client(), follows)
    _stand_in()
    requests.watch_generate(type(uncompiled(model)))
    requests.watch_pipelines()
    return instrumentation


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
    if _Module.__call__ is _original:
        _Module.__call__ = _call


def _step_down_if_idle() -> None:
    if not models and not _adopter and _Module.__call__ is _call:
        _Module.__call__ = _original
        requests.restore()


def _call(self: Any, /, *arguments: Any, **keywords: Any) -> Any:
    """The module must be called `self`: PyTorch's own profiler crashes if this frame has no such local."""
    if _in_compiler() or _compiler_callback():
        return _original(self, *arguments, **keywords)
    running = _running.get()
    if running is not None and (member := running._members.get(id(self))) is not None and member.is_settled:
        with member.run():
            # All that PyTorch's own `__call__` does, without the cost of its frame.
            if _only_forwards and self._compiled_call_impl is None:
                return self._call_impl(*arguments, **keywords)
            return _original(self, *arguments, **keywords)
    if torch.compiler.is_compiling() or torch.jit.is_tracing() or _backward_pass() != -1:
        return _original(self, *arguments, **keywords)
    owner, key = _find_owner(self, running)
    if owner is None or not (key in owner._members if owner is running else owner._has(key)):
        return _original(self, *arguments, **keywords)
    if key != id(self):
        note_if_hidden(owner._network, self)
    token = _running.set(owner)
    try:
        if owner is running:
            return owner._call(owner._members[key], self, arguments, keywords)
        return owner._infer(key, self, arguments, keywords)
    finally:
        _running.reset(token)


# After a graph break, the compiler would otherwise compile `_call` anew for each module, and soon hit its limit.
with contextlib.suppress(AttributeError):  # older releases have no such switch
    _actions = _frames._FrameAction
    _frames.set_code_exec_strategy(_call.__code__, _frames._FrameExecStrategy(_actions.SKIP, _actions.DEFAULT))
    _frames.set_code_exec_strategy(
        Connections.__torch_dispatch__.__code__, _frames._FrameExecStrategy(_actions.SKIP, _actions.SKIP)
    )


def _find_owner(module: Any, running: Instrumentation | None) -> tuple[Instrumentation | None, int]:
    """The instrumentation that has the module, and the id by which it knows it: it may have been compiled since."""
    for key in id(module), id(uncompiled(module)):
        if running and key in running._members:
            return running, key
        if key in models:
            return models[key], key
        if running:
            continue
        for owner in [*models.values()]:
            if owner._has(key):
                return owner, key
    return _adopter.adopt(module) if _adopter and not running else None, id(module)
