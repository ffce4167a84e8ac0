"""JSON for a browser: of a bounded size, with ids as strings and with names that are only text."""

import json
import zlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from layerscope_server.text import Unknown, printable

MOST_BYTES = 1_000_000
# An answer has one page of rows, and up to three lists beside it.
PAGE_BYTES, LIST_BYTES = 600_000, 100_000
_LONGEST_NAME = 300
_LONGEST_PROSE = 2000
_PROSE = {"notes", "text", "error", "loss", "lines", "summary", "where"}
_IDS = {"id", "parent", "inputs", "layers", "layer", "network"}


def encode(value: object) -> bytes:
    return json.dumps(_plain(value, ""), ensure_ascii=False, separators=(",", ":"), allow_nan=False).encode()


def fitting(rows: Iterable[Any], most_bytes: int) -> list[Any]:
    """As many of the first rows as fit."""
    kept = []
    for row in rows:
        if (most_bytes := most_bytes - len(encode(row)) - 1) < 0:
            break
        kept.append(row)
    return kept


def page(
    rows: list[Any], offset: int, most_bytes: int = PAGE_BYTES, shape: Callable[[Any], Any] = lambda row: row
) -> dict[str, Any]:
    kept = fitting(map(shape, rows[offset:]), most_bytes)
    end = offset + max(1, len(kept))
    return {"rows": kept, "total": len(rows), "next": end if end < len(rows) else None}


def block_keys(names: Iterable[str]) -> Iterator[str]:
    """Short names for a URL, which stay the same from one answer to the next."""
    seen = Counter[str]()
    for name in names:
        seen[key := f"{zlib.crc32(printable(name).encode()):x}"] += 1
        yield key if seen[key] == 1 else f"{key}-{seen[key]}"


def _plain(value: object, key: str) -> object:
    if isinstance(value, dict):
        return {printable(name): _plain(item, name) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item, key) for item in value]
    if isinstance(value, str):
        longest, text = _LONGEST_PROSE if key in _PROSE else _LONGEST_NAME, printable(value)
        return text if len(text) <= longest else f"{text[: longest - 41]}…{text[-40:]}"
    if type(value) is Unknown and key.endswith("_ns"):
        return None
    return str(value) if key in _IDS and isinstance(value, int) else value
