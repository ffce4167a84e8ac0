"""What tells that a model is another load of the same one: all that makes it, but for its weights' values."""

import contextlib
import dataclasses
import enum
import functools
import hashlib
import itertools
import numbers
import types
from collections.abc import Iterable
from typing import Any

import torch

_OF_EVERY_MODULE = frozenset(vars(torch.nn.Module())) - {"training", "_parameters", "_buffers"}
_OF_THE_CHECKPOINT = frozenset({"name_or_path", "_name_or_path", "_commit_hash"})
"""`transformers` notes where the weights came from."""
_PLAIN = frozenset({type(None), bool, int, float, torch.dtype, torch.device, torch.Size, range})
_SETTINGS = "config", "cfg", "args", "params", "options", "settings", "namespace"
"""How the name of a class ends whose attributes are settings. Any other object counts only by its type."""
_MOST_VALUES, _MOST_ITEMS, _LONGEST_TEXT = 1024, 256, 200  # in one attribute, in one container, in one string


def origin_of(model: Any, depth: int | None) -> str:
    digest = hashlib.sha256(repr((depth, torch.get_num_threads())).encode())
    # Many modules share one config. A value is held so that no other gets its id.
    known: dict[int, tuple[object, bytes]] = {}
    for path, module in model.named_modules():
        found: list[object] = [path, type(module).__qualname__]
        with contextlib.suppress(Exception):
            if isinstance(module, torch.jit.ScriptModule):  # Its weights are not among its attributes.
                found += module.original_name, _flattened(list(module.parameters(recurse=False)))
            found.append(module.extra_repr())
        for name, value in list(vars(module).items()):
            if name in _OF_EVERY_MODULE or name in _OF_THE_CHECKPOINT:
                continue
            if type(value) in _PLAIN:
                found += name, value
                continue
            if id(value) not in known:
                known[id(value)] = value, hashlib.sha256(ascii(_flattened(value)).encode()).digest()
            found += name, known[id(value)][1]
        digest.update(ascii(found).encode())
    return digest.hexdigest()


def _flattened(attribute: object) -> list[object]:
    """Breadth first, and only so far, which also ends a cycle."""
    values, found = [attribute], list[object]()
    for value in itertools.islice(values, _MOST_VALUES):
        try:
            own, inside = _look_at(value)
            values += itertools.islice(inside, _MOST_ITEMS)
        except Exception:  # The program's objects may refuse any question.
            own = type(value).__qualname__
        found.append(own)
    return found


def _look_at(value: Any) -> tuple[object, Iterable[object]]:
    """What it is, and what it holds. No `repr` of the program's is called, as that may be slow or show an address."""
    kind = type(value)
    if kind in _PLAIN:
        return value, ()
    if kind is str:
        return value[:_LONGEST_TEXT], ()
    if issubclass(kind, torch.Tensor):
        return (tuple(value.shape), value.dtype, value.device), ()
    if issubclass(kind, enum.Enum):
        return value.name, ()
    if issubclass(kind, numbers.Real):
        return float(value), ()
    if issubclass(kind, dict):
        pairs = (pair for pair in dict.items(value) if pair[0] not in _OF_THE_CHECKPOINT)
        return len(value), itertools.chain.from_iterable(pairs)
    if issubclass(kind, list | tuple | set | frozenset):
        return len(value), value
    if kind is types.FunctionType:
        code, cells = value.__code__, (cell.cell_contents for cell in value.__closure__ or ())
        held = itertools.chain([code.co_consts, value.__defaults__], cells)
        return (value.__qualname__, code.co_code, code.co_names), held
    if kind is types.MethodType:
        return "method", [value.__func__]
    if kind is functools.partial:
        return "partial", [value.func, value.args, value.keywords]
    if issubclass(kind, type | types.BuiltinFunctionType):
        return value.__qualname__, ()
    has_settings = dataclasses.is_dataclass(kind) or kind.__name__.lower().endswith(_SETTINGS)
    return kind.__qualname__, [vars(value)] if has_settings else ()
