"""Loads an ONNX model for `layerscope run`, makes inputs for it, and runs it."""

import re
import shlex
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy
import onnxruntime

from layerscope import Client
from layerscope.onnxruntime import InferenceSession
from layerscope_server.errors import InputError

MOST_PROFILED = 500  # runs after the warm-up; ONNX Runtime holds their events in memory
_MOST_GROWTH = 1_000_000_000  # bytes of those events: here there is no application to spare
_FATAL_ONLY = 4  # It would log each error that it also raises.
_TOKENS, _PIXELS, _CHANNELS = 128, 224, 3
_SAMPLES, _SPECTROGRAM = 16_000, (80, 3000)  # a second of speech, and what Whisper takes
_NUMPY_TYPES = {"float": "float32", "double": "float64", "string": "object"}


class Model:
    """An ONNX model in a recorded session, whose first `profiled` runs get node times."""

    def __init__(
        self,
        path: Path,
        providers: Sequence[str],
        threads: int | None,
        profiled: int,
        client: Client,
        *,
        takes_turns: bool = False,
        connections: bool | None = None,
    ) -> None:
        self._path = path
        self._chosen: list[str] = []
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = threads or 0, _FATAL_ONLY
        wanted = [_provider(name) for name in providers or ["cpu"]]
        if takes_turns:  # Its idle threads would spin through the other's turn.
            options.add_session_config_entry("session.force_spinning_stop", "1")
        try:
            self._session = InferenceSession(
                path,
                options,
                wanted,
                profile_runs=profiled,
                profile_bytes=_MOST_GROWTH,
                connections=connections,
                client=client,
            )
        except Exception as error:  # ONNX Runtime's errors share no base
            raise InputError(f"cannot load {path}: {_cause(error)}") from None

    def make_inputs(
        self, dims: dict[str, str], shapes: dict[str, str], files: dict[str, str], say: Callable[[str], None]
    ) -> dict[str, Any]:
        inputs = self._session.get_inputs()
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
        firsts = (each.shape[0] for each in self._session.get_inputs() if each.shape)
        return list(dict.fromkeys(name for name in firsts if isinstance(name, str)))

    def run(self, feed: dict[str, Any]) -> None:
        try:
            self._session.run(None, feed)
        except Exception as error:
            advice = f". Its sizes were guessed, so try others than {' '.join(self._chosen)}" * bool(self._chosen)
            raise InputError(f"cannot run {self._path}: {_cause(error).rstrip('.')}{advice}") from None

    def end_node_times(self) -> None:
        self._session.end_profiling()


def _provider(name: str) -> str:
    available: list[str] = onnxruntime.get_available_providers()
    for each in available:
        if name.lower() in (each.lower(), each.lower().removesuffix("executionprovider")):
            return each
    raise InputError(f"this ONNX Runtime has no provider {name!r}; it has {', '.join(available)}")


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


def _shape(tensor: Any, sizes: dict[str, int], chosen: list[str]) -> list[int]:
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


def _usual_size(tensor: Any, axis: int) -> int:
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


def _fill(tensor: Any, shape: list[int], random: Any) -> Any:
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
    return re.sub(r"^\[ONNXRuntimeError\] : \d+ : \w+ : ", "", " ".join(str(error).split()))
