"""Makes each call of `generate`, or of a pipeline, a named span around the inferences that serve it.

The methods are replaced on their classes, for the reason that `Module.__call__` is: the model stays untouched.
"""

import contextlib
import functools
import inspect
import sys
import weakref
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import torch

from layerscope._client import Client
from layerscope._shared_client import serving
from layerscope._spans.kernel import Span
from layerscope.torch._internals import in_compiler, missing
from layerscope.torch._work import Generation, generation
from layerscope_protocol.attributes import GENERATE, PIPELINE, Key

_request: ContextVar[Span | None] = ContextVar("layerscope request", default=None)
_UNWATCHED = object()
_PROMPTS = "inputs", "input_ids", "input_features"
_SPECULATIVE = "assistant_model", "prompt_lookup_num_tokens", "assistant_early_exit"


class Requests:
    """`client_for` gives the client that records a model, or None."""

    def __init__(self, client_for: Callable[[Any], Client | None]) -> None:
        self._client_for = client_for
        self._replaced: dict[tuple[type, str], tuple[Any, Any]] = {}
        """By class and name, the original method and ours."""
        self._requests_of = weakref.WeakKeyDictionary[Any, tuple[Client, Span]]()
        """For each streamer, the HTTP request that made it."""
        self._inherited: Any = _UNWATCHED
        """The `__init_subclass__` that `Module` had, if any."""

    def watch_generate(self, kind: type) -> None:
        for base in kind.__mro__:
            self._replace(base, "generate", self._generate)

    def watch_pipelines(self) -> None:
        """Those of `transformers`, and its streamers, if they have been imported."""
        if streamer := getattr(sys.modules.get("transformers.generation.streamers"), "TextStreamer", None):
            self._replace(streamer, "__init__", self._streamer)
        if base := getattr(sys.modules.get("transformers.pipelines.base"), "Pipeline", None):
            self._replace(base, "__call__", self._pipeline)

    def watch_every_module(self) -> None:
        """A model is first seen when its first module is called, by which time its first request has begun."""
        if self._inherited is not _UNWATCHED:
            return
        inherited = self._inherited = vars(torch.nn.Module).get("__init_subclass__")

        def on_subclass(kind: type, /, **keywords: Any) -> None:
            if inherited:
                inherited.__func__(kind, **keywords)
            else:
                super(torch.nn.Module, kind).__init_subclass__(**keywords)  # type: ignore[misc]
            self.watch_generate(kind)

        torch.nn.Module.__init_subclass__ = classmethod(on_subclass)
        kinds: list[type] = [torch.nn.Module]
        while kinds:
            self.watch_generate(kind := kinds.pop())
            kinds += type.__subclasses__(kind)

    def restore(self) -> None:
        inherited, self._inherited = self._inherited, _UNWATCHED
        if inherited is None:
            del torch.nn.Module.__init_subclass__
        elif inherited is not _UNWATCHED:
            torch.nn.Module.__init_subclass__ = inherited
        while self._replaced:
            (kind, name), (original, ours) = self._replaced.popitem()
            if vars(kind).get(name) is ours:
                setattr(kind, name, original)

    def _replace(self, kind: type, name: str, around: Callable[..., Any]) -> None:
        """A generator or a coroutine returns before its work is done, so it is left as it is."""
        method = vars(kind).get(name)
        if missing or not inspect.isfunction(method) or (kind, name) in self._replaced:
            return
        lazy = inspect.isgeneratorfunction, inspect.iscoroutinefunction, inspect.isasyncgenfunction
        if any(test(method) for test in lazy):
            return

        @functools.wraps(method)
        def as_a_request(self: Any, /, *arguments: Any, **keywords: Any) -> Any:
            if in_compiler():
                return method(self, *arguments, **keywords)
            return around(functools.partial(method, self, *arguments, **keywords), self)

        with contextlib.suppress(AttributeError, TypeError):  # a metaclass may refuse
            setattr(kind, name, as_a_request)
            self._replaced[kind, name] = method, as_a_request

    def _streamer(self, call: Callable[[], Any], streamer: Any) -> Any:
        """A handler makes it, and hands it to a `generate` on a new thread, which knows nothing else of the request."""
        if request := serving.get():
            with contextlib.suppress(TypeError):
                self._requests_of[streamer] = request
        return call()

    def _generate(self, call: "functools.partial[Any]", model: Any) -> Any:
        def counted() -> Any:
            token = generation.set(steps := Generation())
            try:
                output = call()
            finally:
                generation.reset(token)
            # Beam search runs several rows for each sequence that it gives.
            sequences = getattr(output, "sequences", output)
            is_a_batch = isinstance(sequences, torch.Tensor) and sequences.dim() == 2
            if is_a_batch and 0 < len(sequences) < steps.batch and (request := _request.get()):
                request.set(Key.SEQUENCES.value, len(sequences))
            if is_a_batch and (request := _request.get()) and is_outermost:
                _count_tokens(request, call, model, sequences)
            return output

        if not (client := self._client_for(model)):
            return call()
        is_outermost, parent = _request.get() is None, None
        with contextlib.suppress(TypeError, KeyError):
            theirs, span = self._requests_of[call.keywords["streamer"]]
            parent = span if theirs is client and not serving.get() else None
        return _in_a_request(client, GENERATE, {}, counted, parent)

    def _pipeline(self, call: Callable[[], Any], pipeline: Any) -> Any:
        client = self._client_for(getattr(pipeline, "model", None))
        task = {Key.PIPELINE.value: getattr(pipeline, "task", None) or type(pipeline).__name__}
        return _in_a_request(client, PIPELINE, task, call) if client else call()


def _count_tokens(request: Span, call: "functools.partial[Any]", model: Any, sequences: Any) -> None:
    """In speculative decoding a step gives any number of tokens. It takes one sequence at a time."""
    prompt = next((each for each in (*call.args[1:2], *map(call.keywords.get, _PROMPTS)) if each is not None), None)
    if isinstance(prompt, torch.Tensor) and any(call.keywords.get(name) is not None for name in _SPECULATIVE):
        # An encoder-decoder's output starts with one token that it was given, and not with its prompt.
        has_encoder = getattr(getattr(model, "config", None), "is_encoder_decoder", False)
        request.set(Key.NEW_TOKENS.value, sequences.shape[1] - (1 if has_encoder else prompt.shape[-1]))
        if not has_encoder:
            request.set(Key.PROMPT_TOKENS.value, prompt.shape[-1])


def _in_a_request(
    client: Client, name: str, attributes: dict[str, str], call: Callable[[], Any], parent: Span | None = None
) -> Any:
    """Only the outermost call is one. A pipeline calls `generate`, and Whisper's `generate` calls its base class's."""
    if _request.get() is not None:
        return call()
    with client.span(name, parent=parent, attributes=attributes) as span:
        token = _request.set(span)
        try:
            return call()
        finally:
            _request.reset(token)
