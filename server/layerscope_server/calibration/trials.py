"""One runtime's trials, in a process of its own: `python -m ... RUNTIME BYTES THREADS...` prints a line for each.

NumPy's threads are fixed when it is imported, and one runtime's idle threads would spin through another's turn.
"""

import json
import math
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

MEMORY = "memory"
Trial = Callable[[], object]
Result = tuple[int | str, str, float]
"""The threads or a device's name; a data type or `MEMORY`; and operations or bytes in a second."""

_SECONDS, _FEWEST_RUNS = 0.08, 3
_READING_SECONDS = 0.5  # Memory is shared with all else on the machine, so a quiet moment is longer in coming.
_LONG_ENOUGH = 0.008  # seconds. A product of twice the size takes eight times as long.
_SIZES = 256, 512, 1024, 2048, 4096, 8192
_WIDTHS = 1024, 4096  # of the matrix that a vector is multiplied by
_STREAMS = (4, 32768), (8, 8192)  # how many, and the values of each in one product
_DEVICE_BYTES = 1 << 30


def quickest(trial: Trial, seconds: float = _SECONDS) -> float:
    """In seconds. Whatever disturbs a run only makes it slower."""
    best, runs, end = math.inf, 0, time.perf_counter() + seconds
    while runs < _FEWEST_RUNS or time.perf_counter() < end:
        start = time.perf_counter()
        trial()
        best, runs = min(best, time.perf_counter() - start), runs + 1
    return best


def matrix_rate(prepare: Callable[..., Trial], *arguments: object) -> float:
    """`prepare` takes a size and gives a product of square matrices. It is 0 if the runtime cannot do that."""
    best = 0.0
    for size in _SIZES:
        try:
            seconds = quickest(prepare(size, *arguments))
        except Exception:  # The runtimes' errors share no base.
            break
        best = max(best, 2 * size**3 / seconds)
        if seconds > _LONG_ENOUGH:
            break
    return best


def _values(*shape: int) -> Any:
    """A processor may run faster on zeros, as they take less power."""
    return np.resize(np.random.default_rng(0).standard_normal(100_003, np.float32), shape)


def _weights(size: int) -> Any:
    """NumPy asks for huge pages for it, so that no model's weights are quicker to reach."""
    weights = np.empty((size // 4 // _WIDTHS[-1], _WIDTHS[-1]), np.float32)
    weights[:] = _values(_WIDTHS[-1])
    return weights


def _streaming(weights: Any, product: Callable[[Any, Any], object], wrap: Callable[[Any], Any] = np.asarray) -> float:
    """Of a vector times the weights, as in a decode step, whichever way round they are stored."""

    def seconds(matrix: Any) -> float:
        vector = wrap(_values(1, matrix.shape[0]))
        return quickest(lambda: product(vector, matrix))

    stored = [wrap(weights.reshape(-1, width)) for width in _WIDTHS]
    return float(weights.nbytes / min(map(seconds, [*(each.T for each in stored), stored[-1]])))


def _read_through(part: Any) -> object:
    return part.view(np.int32).max()


def _in_streams(parts: Sequence[Any], pool: ThreadPoolExecutor, streams: int, width: int) -> float:
    """Each thread reads at several distant places at once, which keeps more of a core's prefetches in flight."""
    whole = (part.reshape(-1)[: part.size - part.size % (streams * width)] for part in parts)
    stacks, vector = [each.reshape(streams, -1, width).transpose(1, 0, 2) for each in whole], _values(width)
    seconds = quickest(lambda: list(pool.map(lambda stack: stack @ vector, stacks)))
    return float(sum(stack.nbytes for stack in stacks) / seconds)


def with_numpy(size: int, counts: Sequence[int]) -> Iterator[Result]:
    def product(side: int) -> Trial:
        left, right, result = (_values(side, side) for _ in range(3))
        return lambda: np.matmul(left, right, out=result)

    [threads], weights = counts, _weights(size)
    with ThreadPoolExecutor(threads) as pool:  # It is first, as the BLAS's threads spin once they have had work.
        parts = np.array_split(weights, threads)
        yield threads, MEMORY, weights.nbytes / quickest(lambda: list(pool.map(_read_through, parts)), _READING_SECONDS)
        yield threads, MEMORY, max(_in_streams(parts, pool, *shape) for shape in _STREAMS)
    yield threads, MEMORY, _streaming(weights, np.matmul)
    yield threads, "float32", matrix_rate(product)


def with_torch(size: int, counts: Sequence[int]) -> Iterator[Result]:
    import torch

    def product(side: int, dtype: str, device: str = "cpu") -> Trial:
        left, right = (torch.from_numpy(_values(side, side) * 9).to(device, getattr(torch, dtype)) for _ in range(2))
        multiply = torch._int_mm if dtype == "int8" else torch.mm
        wait = torch.cuda.synchronize if device == "cuda" else int
        return lambda: (multiply(left, right.T), wait())

    def convolution(side: int, dtype: str) -> Trial:
        """Of the same work as the product. It runs in oneDNN, which on some processors beats the BLAS by far."""
        tensors = (torch.from_numpy(_values(*shape)) for shape in ((1, side, 16, side // 16), (side, side, 1, 1)))
        image, kernel = (each.to(getattr(torch, dtype), memory_format=torch.channels_last) for each in tensors)
        return lambda: torch.mkldnn_convolution(image, kernel, None, (0, 0), (1, 1), (1, 1), 1)

    weights, dtypes = _weights(size), ("float32", "bfloat16", "float16", "int8")
    for threads in counts:
        torch.set_num_threads(threads)
        yield threads, MEMORY, _streaming(weights, torch.mm, torch.from_numpy)
        yield from ((threads, dtype, matrix_rate(product, dtype)) for dtype in dtypes)
        yield from ((threads, dtype, matrix_rate(convolution, dtype)) for dtype in dtypes[:2])
    if torch.cuda.is_available():
        name = torch.cuda.get_device_name()
        torch.set_float32_matmul_precision("high")  # Convolutions use TF32 unasked, so the ceiling must.
        yield from ((name, dtype, matrix_rate(product, dtype, "cuda")) for dtype in dtypes)
        rows = min(_DEVICE_BYTES, torch.cuda.mem_get_info()[0] // 4) // 4 // _WIDTHS[-1]
        matrix, vector = torch.randn(rows, _WIDTHS[-1], device="cuda"), torch.randn(_WIDTHS[-1], device="cuda")
        # Several go between two waits, so that launching them takes no part of the time.
        seconds = quickest(lambda: ([torch.mv(matrix, vector) for _ in range(10)], torch.cuda.synchronize()))
        yield name, MEMORY, 10 * matrix.nbytes / seconds


def with_onnxruntime(_: int, counts: Sequence[int]) -> Iterator[Result]:
    import onnxruntime

    from layerscope_server.calibration.onnx_product import product_model

    def product(side: int, dtype: str, threads: int) -> Trial:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = threads, 4
        left, right = _values(side, side), _values(side, side)
        if dtype == "int8":
            left, right = (abs(left) * 9).astype(np.uint8), (right * 9).astype(np.int8)
        session = onnxruntime.InferenceSession(product_model(right), options, ["CPUExecutionProvider"])
        return lambda: session.run(None, {"left": left})

    for threads in counts:
        yield from ((threads, dtype, matrix_rate(product, dtype, threads)) for dtype in ("float32", "int8"))


if __name__ == "__main__":
    _trials = {"numpy": with_numpy, "torch": with_torch, "onnxruntime": with_onnxruntime}[sys.argv[1]]
    for _result in _trials(int(sys.argv[2]), list(map(int, sys.argv[3:]))):
        print(json.dumps(_result), flush=True)
