"""Reads saved JSON into a dataclass, whichever release wrote it."""

import dataclasses
import functools
from types import UnionType
from typing import Any, TypeVar, get_origin

_Saved = TypeVar("_Saved")
_CHECKED = (int, str, list, dict, int | None, str | None)


def known_fields(kind: type[_Saved], saved: dict[str, Any]) -> _Saved:
    """A later release may add fields, which are passed over. One of the wrong type raises `TypeError`."""
    hashable: Any = kind
    types, values = _types(hashable), {}
    for name, value in saved.items():
        if name in types:
            if not isinstance(value, types[name]):
                raise TypeError(f"{name} is of the wrong type")
            values[name] = value
    return kind(**values)


@functools.cache
def _types(kind: Any) -> dict[str, Any]:
    types = {}
    for field in dataclasses.fields(kind):
        declared = field.type if isinstance(field.type, type | UnionType) else get_origin(field.type)
        types[field.name] = declared if declared in _CHECKED else object
    return types
