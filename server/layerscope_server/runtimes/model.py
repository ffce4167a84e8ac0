"""What all runtimes' models share: inputs are made up for them, and their errors become one line."""

import contextlib
import re
import shlex
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy

from layerscope_server.errors import InputError

_TOKENS, _PIXELS, _CHANNELS = 128, 224, 3
_SAMPLES, _SPECTROGRAM = 16_000, (80, 3000)  # a second of speech, and what Whisper takes
_NUMPY_TYPES = {"float": "float32", "double": "float64", "string": "object"}


class Input(NamedTuple):
    name: str
    shape: Sequence[Any]
    """Each is a size, the name of one, or None."""
    type: str
    """As NumPy or ONNX names it."""


class Model(ABC):
    """A loaded model, whose runs are recorded."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._chosen: list[str] = []

    @abstractmethod
    def inputs(self) -> list[Input]: ...

    @abstractmethod
    def infer(self, feed: dict[str, Any]) -> None:
        """Every call has the same feed."""

    def end_node_times(self) -> None:  # noqa: B027 - a runtime need not be able to
        """Later runs are then timed only as wholes."""

    def make_inputs(
        self, dims: dict[str, str], shapes: dict[str, str], files: dict[str, str], say: Callable[[str], None]
    ) -> dict[str, Any]:
        inputs = self.inputs()
        _check_names("input", [*shapes, *files], [each.name for each in inputs])
        _check_names("dimension", [*dims], [size for each in inputs for size in each.shape if isinstance(size, str)])
        sizes = {name: _sizes(f"--dim {name}", size, r"\d+")[0] for name, size in dims.items()}
        feed = {name: _load(path) for name, path in files.items()}
        given = {name: _sizes(f"--shape {name}", text, r"\d+([x,]\d+)*") for name, text in shapes.items()}
        given |= {name: list(array.shape) for name, array in feed.items()}
        for each in inputs:
            named = zip(each.shape, given.get(each.name, ()), strict=False)
            sizes = {name: size for name, size in named if isinstance(name, str)} | sizes
        random = numpy.random.default_rng(0)
        for each in inputs:
            if each.name not in feed:
                feed[each.name] = _fill(each, given.get(each.name) or _shape(each, sizes, self._chosen), random)
        if self._chosen:
            say(f"The model leaves some sizes open. Taking {' '.join(self._chosen)}")
        return feed

    def batch_dimensions(self) -> list[str]:
        """The names of its inputs' first dimensions."""
        firsts = (each.shape[0] for each in self.inputs() if each.shape)
        return list(dict.fromkeys(name for name in firsts if isinstance(name, str)))

    def run(self, feed: dict[str, Any]) -> None:
        try:
            self.infer(feed)
        except Exception as error:
            advice = f". Its sizes were guessed, so try others than {' '.join(self._chosen)}" * bool(self._chosen)
            raise InputError(f"cannot run {self._path}: {_cause(error).rstrip('.')}{advice}") from None


@contextlib.contextmanager
def failing_as(what: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # a runtime's errors share no base
        raise InputError(f"{what}: {_cause(error)}") from None


def _check_names(kind: str, given: list[str], known: list[str]) -> None:
    for name in given:
        if name not in known:
            raise InputError(
                f"the model has no {kind} named {name!r}; it has {', '.join(dict.fromkeys(known)) or 'none'}"
            )


def _sizes(option: str, text: str, pattern: str) -> list[int]:
    if not re.fullmatch(pattern, text):
        raise InputError(f"{option} takes whole numbers, not {text!r}")
    return [int(size) for size in re.split("[x,]", text)]


def _shape(tensor: Input, sizes: dict[str, int], chosen: list[str]) -> list[int]:
    """`sizes` gets the named dimensions that had to be chosen, and `chosen` the flags that say so."""
    shape = []
    for axis, size in enumerate(tensor.shape):
        if isinstance(size, str) and size not in sizes:
            sizes[size] = _usual_size(tensor, axis)
            chosen.append(f"--dim {shlex.quote(f'{size}={sizes[size]}')}")
        shape.append(_usual_size(tensor, axis) if size is None else sizes.get(size, size))
    if None in tensor.shape:
        chosen.append(f"--shape {shlex.quote(tensor.name)}={'x'.join(map(str, shape))}")
    return shape


def _usual_size(tensor: Input, axis: int) -> int:
    """By the names of the dimension and the input, or else by its place. A decoder starts with an empty cache."""
    name, rank = str(tensor.shape[axis] or "").lower(), len(tensor.shape)
    if "batch" in name or not axis:
        return 1
    if tensor.name.startswith("past") or ("past" in name and not re.search(r"\+|total", name)):
        return 0
    if tensor.name == "input_features" and rank == 3:
        return _SPECTROGRAM[axis - 1]
    if "channel" in name or (rank == 4 and axis == 1 and not {1, 3, 4} & {tensor.shape[3]} and "float" in tensor.type):
        return _CHANNELS
    if rank >= 4:
        return _PIXELS
    return _SAMPLES if rank == 2 and "float" in tensor.type and "mask" not in tensor.name else _TOKENS


def _fill(tensor: Input, shape: list[int], random: Any) -> Any:
    """An integer is likely to be an index, a mask or a length, and 1 suits them all."""
    element = tensor.type.removeprefix("tensor(").removesuffix(")")
    try:
        kind = numpy.dtype(_NUMPY_TYPES.get(element, element))
    except (TypeError, ValueError):
        raise InputError(f"cannot make up the input {tensor.name}, which is a {tensor.type}") from None
    try:
        if kind.kind == "f":
            return random.random(shape, numpy.float32).astype(kind, copy=False)
        return numpy.full(shape, "a" if element == "string" else 1, kind)
    except (MemoryError, ValueError) as error:
        raise InputError(f"cannot make up the input {tensor.name}: {error}") from None


def _load(path: str) -> Any:
    try:
        with open(path, "rb") as file:
            return numpy.lib.format.read_array(file)
    except ValueError as error:
        raise InputError(f"{path} is not a NumPy array file: {error}") from None


def _cause(error: Exception) -> str:
    """Without the runtime's codes, and the places in its source."""
    noise = r"^\[ONNXRuntimeError\] : \d+ : \w+ : |(?:Exception from|Check '.*?' failed at) src/\S+ ?"
    return re.sub(noise, "", " ".join(str(error).split()))
