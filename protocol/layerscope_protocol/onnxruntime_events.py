"""Reads the events of an ONNX Runtime profile one at a time, valid JSON or not."""

import itertools
import json
import re
from collections.abc import Iterable, Iterator
from typing import Any

_decode = json.JSONDecoder(strict=False).raw_decode
_BETWEEN = re.compile(r"[\s,\[]*")
# Up to 1.25, the name is written without escaping.
_UNESCAPED = re.compile(r'(\{"cat" : [^{}]{0,200}?"name" :)"(.*?)",\s*"args" : ', re.DOTALL)
_LONGEST_EVENT = 1 << 20


class CutOffError(ValueError):
    """The text ends before the array does."""


def read_events(chunks: Iterable[str]) -> Iterator[dict[str, Any]]:
    """`chunks` start at the array's `[`. Raises `ValueError` at the first event that cannot be read."""
    text, at, chunks = "", 0, iter(chunks)
    while True:
        between = _BETWEEN.match(text, at)
        assert between
        at = between.end()
        if text.startswith("]", at):
            if any('"cat"' in rest for rest in itertools.chain([text[at:]], chunks)):
                raise ValueError("the file holds more than one profile; give each as a file of its own")
            return
        try:
            event, at = _event(text, at)
        except (ValueError, RecursionError):
            text, at = text[at:], 0
            if len(text) <= _LONGEST_EVENT and (chunk := next(chunks, None)) is not None:
                text += chunk
                continue
            if len(text) <= _LONGEST_EVENT and text.count('"cat"') <= 1:
                raise CutOffError("it is cut off") from None
            raise ValueError(f"it is not JSON: {text[:80]!r}") from None
        if not isinstance(event, dict):
            raise ValueError(f"it is not an object: {event!r:.80}")
        yield event


def _event(text: str, at: int) -> tuple[Any, int]:
    try:
        return _decode(text, at)
    except ValueError:
        if not (found := _UNESCAPED.match(text, at)):
            raise
    event = json.loads(found[1] + '""}')
    event["args"], end = _decode(text, found.end())
    if not text.startswith("}", end):
        raise ValueError("the event does not end")
    return event | {"name": found[2]}, end + 1
