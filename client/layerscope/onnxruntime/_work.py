"""The attributes of a run: its inputs' shapes, and for a decoder with a cache, which step of a sequence it is."""

from collections.abc import Mapping, Sequence
from typing import Any

from layerscope_protocol.attributes import Key, Phase
from layerscope_protocol.layers import format_tensors

Work = dict[str, str | int]
_Shapes = Mapping[str, Sequence[int]]

# The names that Optimum, ONNX Runtime's own tools and Transformers.js give to a decoder's inputs and outputs.
_TOKEN_INPUTS = ("decoder_input_ids", "input_ids", "inputs_embeds")
_PAST, _PRESENT = "past", "present"


class Inputs:
    """Of one model. The cache is in no `shape`, as `context` says all that differs in it."""

    def __init__(self, session: Any) -> None:
        names = [each.name for each in session.get_inputs()]
        cache = [name for name in names if name.startswith(_PAST) and name != "past_sequence_length"]
        self._tokens = next((name for name in _TOKEN_INPUTS if name in names), None)
        self._shown = sorted((name for name in names if name not in cache), key=lambda name: name != self._tokens)
        # What attends to an encoder's output has a cache too, which does not grow.
        self._cache = next((name for name in cache if "encoder" not in name and "cross" not in name), None)
        self._is_decoder = bool(cache) or any(each.name.startswith(_PRESENT) for each in session.get_outputs())
        self._has_encoder = any("encoder" in name for name in names)
        self._caches = cache
        self._read = [*self._shown, *filter(None, [self._cache])]
        self._latest: tuple[object, Work] = None, {}

    def work(self, feed: Any) -> Work | None:
        """None if the feed is not one that the session could take. It is for the session to say so."""
        try:
            shapes = {name: _shape_of(feed[name]) for name in self._read if name in feed}
            if self._is_decoder and "use_cache_branch" in feed and not any(feed["use_cache_branch"]):
                shapes.pop(self._cache or "", None)  # A merged decoder is then given one that it ignores.
            latest = self._latest
            if shapes != latest[0]:
                work = self._work({name: shape for name, shape in shapes.items() if shape is not None})
                if work.get(Key.CONTEXT) and (size := sum(_bytes_of(feed.get(name)) for name in self._caches)):
                    work[Key.CACHE.value] = size
                latest = self._latest = shapes, work
            return latest[1]
        except Exception:
            return None

    def _work(self, shapes: _Shapes) -> Work:
        shown = [shapes[name] for name in self._shown if name in shapes]
        work: Work = {Key.SHAPE.value: format_tensors(shown)} if shown else {}
        if shown and shown[0]:
            work[Key.BATCH.value] = shown[0][0]
        if len(given := shapes.get(self._tokens or "", ())) > 1:
            work[Key.TOKENS.value] = tokens = given[1]
            if self._is_decoder:
                work[Key.CONTEXT.value] = context = self._context(shapes, tokens)
                work[Key.PHASE.value] = (Phase.DECODE if context and tokens == 1 else Phase.PREFILL).value
        return work

    def _context(self, shapes: _Shapes, tokens: int) -> int:
        """A cache may have a fixed size, and then only the mask tells how much of it is in use."""
        cache, mask = shapes.get(self._cache or "", ()), shapes.get("attention_mask", ())
        held = cache[-2] if len(cache) > 1 else 0
        return min(held, max(mask[1] - tokens, 0)) if len(mask) == 2 and not self._has_encoder else held


def _shape_of(value: Any) -> Any:
    """Of an array or an `OrtValue`. A list has none."""
    shape = getattr(value, "shape", None)
    return shape() if callable(shape) else shape


def _bytes_of(value: Any) -> int:
    return int(value.tensor_size_in_bytes() if hasattr(value, "tensor_size_in_bytes") else getattr(value, "nbytes", 0))
