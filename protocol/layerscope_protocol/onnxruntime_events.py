"""Reads the events of an ONNX Runtime profile one at a time, valid JSON or not."""

import itertools
import json
import re
from collections.abc import Iterable, Iterator
from typing import Any

_decode = json.JSONDecoder(strict=False).raw_decode
_BETWEEN = re.compile(r"[\s,]*")
# Up to 1.25, the name is written without escaping.
_UNESCAPED = re.compile(r'(\{"cat" : [^{}]{0,200}?"name" :)"(.*?)",\s*"args" : ', re.DOTALL)
_LONGEST_EVENT = 1 << 20


class CutOffError(ValueError):
    """The text ends before the array does."""


def read_events(chunks: Iterable[str]) -> Iterator[dict[str, Any]]:
    """`chunks` start at the array's `[`. Raises `ValueError` at the first event that cannot be read."""
    chunks = filter(None, chunks)
    text, at = next(chunks, "").removeprefix("["), 0
    while True:
        between = _BETWEEN.match(text, at)
        assert between
        start = between.end()
        if text.startswith("]", start):
            if any('"cat"' in rest for rest in itertools.chain([text[start:]], chunks)):
                raise ValueError("the file holds more than one profile; give each as a file of its own")
            return
        try:
            event, at = _event(text, start)
        except RecursionError:
            raise ValueError("it is nested too deeply") from None
        except ValueError:
            if len(text) - at <= _LONGEST_EVENT and (chunk := next(chunks, None)) is not None:
                text, at = text[at:] + chunk, 0
                continue
            raise _fault(text[start:], too_long=len(text) - at > _LONGEST_EVENT) from None
        if not isinstance(event, dict):
            raise ValueError(f"it is not an object: {event!r:.80}")
        yield event


def _fault(rest: str, *, too_long: bool) -> ValueError:
    if rest.count('"cat"') > 1 or "\n]" in rest:
        return ValueError(f"it is not JSON: {rest[:80]!r}")
    if too_long:
        return ValueError(f"it does not end within {_LONGEST_EVENT:,} characters: {rest[:80]!r}")
    return CutOffError("it is cut off")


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
