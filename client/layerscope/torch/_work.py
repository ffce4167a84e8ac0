"""The attributes of a model's call: its inputs' shapes, and for a decoder, which step of a sequence it is.

Only shapes are read, never values, so a device is not made to wait.
"""

import itertools
from collections.abc import Iterable, Mapping
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch

from layerscope.torch._tree import shape_of, tensors_in
from layerscope_protocol.attributes import Key, Phase
from layerscope_protocol.layers import format_tensors

Work = dict[str, str | int]

# Plain strings, which the span kernel sends without calling Python.
_SHAPE, _BATCH, _MODULE = Key.SHAPE.value, Key.BATCH.value, Key.MODULE.value
_PHASE, _TOKENS, _CONTEXT = Key.PHASE.value, Key.TOKENS.value, Key.CONTEXT.value
_CACHE = Key.CACHE.value
_TOKEN_INPUTS = ("decoder_input_ids", "decoder_inputs_embeds", "input_ids", "inputs_embeds")
_MAIN_INPUTS = (*_TOKEN_INPUTS, "input_features", "input_values", "pixel_values")
"""These go first, as `generate` passes keywords in an order of its own."""
_CACHES = ("past_key_values", "cache_params")
"""Under any other name, such as the `cache` of later releases of `transformers`, one is known by its method."""


@dataclass(slots=True)
class Generation:
    """How far one call of `generate` has come."""

    steps: int = 0
    tokens: int = 0
    batch: int = 0


generation: ContextVar[Generation | None] = ContextVar("layerscope generation", default=None)


class Call:
    """What a module was given. Make it before the call, which adds to the cache."""

    def __init__(self, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> None:
        self._arguments, self._keywords = arguments, keywords
        main = [keywords[name] for name in _MAIN_INPUTS if name in keywords]
        others = [value for name, value in keywords.items() if name not in _MAIN_INPUTS and name not in _CACHES]
        tensors = list(tensors_in([*arguments, *main, *others]))
        shapes = [shape_of(tensor) for tensor in tensors]
        self.work: Work = {_SHAPE: format_tensors(shapes)} if shapes else {}
        self._tokens: int | None = None
        if shapes and shapes[0] and isinstance(batch := shapes[0][0], int):
            self.work[_BATCH] = batch
            is_text = not tensors[0].is_floating_point() or any(keywords.get(n) is tensors[0] for n in _TOKEN_INPUTS)
            self._tokens = tensors[0].shape[1] if is_text and shapes[0][1:] else None
        if self._tokens is not None and keywords.get("input_ids") is tensors[0]:
            self.work[_TOKENS] = self._tokens

    def of_a_part(self, path: str, *, is_encoder: bool) -> None:
        """It is a call of one module on its own."""
        self.work[_MODULE] = path
        if is_encoder:
            self.work[_PHASE] = Phase.ENCODE.value
            self.work |= {} if self._tokens is None else {_TOKENS: self._tokens}

    def of_the_model(self, *, has_encoder: bool) -> None:
        keywords, steps = self._keywords, generation.get()
        if steps and has_encoder and "decoder_input_ids" in keywords and keywords.get("encoder_outputs") is None:
            self.work[_PHASE] = Phase.ENCODE.value  # Whisper tells the language so, and nearly all of it is encoding.
            return
        cache = _cache_in(keywords, self._arguments)
        if self._tokens is None or (cache is None and not steps):
            return
        context = 0 if cache is None else _length_of(cache)
        if steps:
            context = steps.tokens if context is None else context
            is_first = not steps.steps
            steps.steps, steps.tokens, steps.batch = steps.steps + 1, context + self._tokens, int(self.work[_BATCH])
        else:
            is_first = context == 0 or self._tokens > 1
        self.work |= {_PHASE: (Phase.PREFILL if is_first else Phase.DECODE).value, _TOKENS: self._tokens}
        self.work |= {} if context is None else {_CONTEXT: context}
        self.work |= {_CACHE: size} if context and (size := _bytes_of(cache)) else {}

    def further_work(self, outputs: Any) -> Work:
        """The first call of a hand-written loop is given no cache, and shows what it was by returning one."""
        if _PHASE in self.work or _MODULE in self.work or self._tokens is None:
            return {}
        made_a_cache = isinstance(outputs, Mapping) and _cache_in(outputs) is not None
        return {_PHASE: Phase.PREFILL.value, _TOKENS: self._tokens, _CONTEXT: 0} if made_a_cache else {}


def _cache_in(named: Mapping[str, Any], others: Iterable[Any] = ()) -> Any:
    by_name = (value for name, value in named.items() if name in _CACHES and value is not None)
    by_method = (value for value in (*named.values(), *others) if hasattr(type(value), "get_seq_length"))
    return next(itertools.chain(by_name, by_method), None)


def _length_of(cache: Any) -> int | None:
    """None if it does not say, or could only say by waiting for a device."""
    try:
        if isinstance(cache, tuple | list):
            return int(cache[0][0].shape[-2]) if cache else 0
        length = cache.get_seq_length()
        return None if isinstance(length, torch.Tensor) and length.device.type != "cpu" else int(length)
    except Exception:
        return None


def _bytes_of(cache: Any) -> int:
    """Of its keys and values, or 0 if it keeps them in some other way."""
    try:
        if isinstance(cache, tuple | list):
            return sum(tensor.nbytes for tensor in tensors_in(cache))
        if hasattr(cache, "cross_attention_cache"):
            return _bytes_of(cache.self_attention_cache) + _bytes_of(cache.cross_attention_cache)
        return sum(layer.keys.nbytes + layer.values.nbytes for layer in cache.layers if layer.keys is not None)
    except Exception:
        return 0
