"""Runs each installed runtime's trials, keeps the best of every figure, and saves those."""

import contextlib
import importlib.util
import json
import math
import os
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from layerscope import machine
from layerscope_protocol.environment import Calibration, Rates
from layerscope_server.calibration import trials
from layerscope_server.errors import InputError
from layerscope_server.store.files import write_json

RUNTIMES = {"numpy": "NumPy", "torch": "PyTorch", "onnxruntime": "ONNX Runtime"}
_THREAD_VARIABLES = "OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "VECLIB_MAXIMUM_THREADS"
_BEYOND_CACHES, _LEAST_BYTES, _MOST_BYTES = 8, 1 << 28, 1 << 32
_IDLE_SECONDS, _LEAST_IDLE = 0.2, 0.75
_UNITS = {"K": 10, "M": 20}


def installed() -> list[str]:
    return [name for name in RUNTIMES if importlib.util.find_spec(name)]


def usable_threads() -> int:
    return math.ceil(machine.usable_cores() or 1)


def likely_threads() -> list[int]:
    """One; one for each physical core, as runtimes choose unasked; and all that can run at once."""
    most = usable_threads()
    return sorted({1, min(machine.physical_cores() or most, most), most})


def working_set() -> int:
    """Bytes: several times all the last-level caches together, if the machine's memory allows."""
    caches: dict[tuple[str, str], int] = {}
    for folder in Path("/sys/devices/system/cpu").glob("cpu[0-9]*/cache/index*"):
        with contextlib.suppress(OSError, ValueError, LookupError):
            level, shared, size = ((folder / x).read_text().strip() for x in ("level", "shared_cpu_list", "size"))
            caches[level, shared] = int(size[:-1]) << _UNITS[size[-1]]
    last = max((level for level, _ in caches), default="")
    cached = sum(size for (level, _), size in caches.items() if level == last)
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return min(max(_BEYOND_CACHES * cached, _LEAST_BYTES), _MOST_BYTES, memory // 8)


def is_busy(threads: int) -> bool:
    """Whether other programs leave too few cores idle for so many threads. False where the system does not say."""

    def idle_seconds() -> float:
        with open("/proc/stat") as file:
            return sum(map(int, file.readline().split()[4:6])) / os.sysconf("SC_CLK_TCK")

    with contextlib.suppress(OSError, ValueError):
        before = idle_seconds()
        time.sleep(_IDLE_SECONDS)
        return (idle_seconds() - before) / _IDLE_SECONDS < _LEAST_IDLE * threads
    return False


def calibrate(counts: Sequence[int], runtimes: Sequence[str], size: int, warn: Callable[[str], None]) -> Calibration:
    """Reads `size` bytes for the bandwidth."""
    best = defaultdict[int | str, dict[str, float]](dict)
    for runtime in runtimes:
        for together in [[count] for count in counts] if runtime == "numpy" else [list(counts)]:
            for on, what, rate in _run_trials(runtime, size, together, warn):
                # More threads can always do what fewer did.
                for key in [on] if isinstance(on, str) else [count for count in counts if count >= on]:
                    if rate > best[key].get(what, 0):
                        best[key][what] = rate
    rates: dict[Any, Rates] = {}
    for key, figures in best.items():
        rounded = {what: float(f"{rate:.4g}") for what, rate in figures.items()}
        if (bandwidth := rounded.pop(trials.MEMORY, None)) and rounded:
            rates[key] = Rates(rounded, bandwidth)
    if not rates.keys() >= set(counts):
        raise InputError("no runtime finished its trials, so nothing was saved")
    return Calibration({count: rates.pop(count) for count in counts}, rates)


def _run_trials(runtime: str, size: int, counts: list[int], warn: Callable[[str], None]) -> Iterator[trials.Result]:
    threads = dict.fromkeys(_THREAD_VARIABLES, str(max(counts)))
    command = [sys.executable, "-P", "-m", trials.__name__, runtime, str(size), *map(str, counts)]
    environment = os.environ | threads | {"LAYERSCOPE_DISABLE": "1"}
    done = subprocess.run(command, env=environment, capture_output=True, text=True, errors="replace", check=False)
    if done.returncode:
        cause = "".join(done.stderr.strip().splitlines()[-1:]) or f"status {done.returncode}"
        warn(f"{RUNTIMES[runtime]} did not finish its trials: {cause}")
    for line in done.stdout.splitlines():
        with contextlib.suppress(ValueError, TypeError):  # A library may print too.
            on, what, rate = json.loads(line)
            yield on, what, rate


def save(found: Calibration) -> Path:
    """What was found before for other thread counts and devices is kept."""
    earlier, path = machine.saved_calibration() or Calibration({}, {}), Path(machine.calibration_path())
    by_threads = dict(sorted((earlier.by_threads | found.by_threads).items()))
    path.parent.mkdir(parents=True, exist_ok=True)
    write_json(path, Calibration(by_threads, earlier.devices | found.devices).to_json())
    return path
