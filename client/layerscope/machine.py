"""This machine's processor, cores and calibration, for the client and for the server. Not for applications."""

import contextlib
import functools
import json
import os
import sys
import zlib
from collections.abc import Iterator

from layerscope_protocol.environment import Calibration

if sys.platform == "darwin":  # Not later: the sender's thread, which asks for the processor, must import nothing.
    import ctypes

_MOST_READ = 1 << 18
_CFS = "quota", "period"
_IDENTIFYING = ("vendor_id", "cpu family", "model", "model name", "CPU implementer", "CPU part", "cpu", "uarch")


def describe(pid: int | None = None) -> dict[str, object]:
    """The `MACHINE_KEYS`, for this process or another."""
    name, id_ = processor()
    calibration = saved_calibration()
    facts = {"host": os.uname().nodename, "cpu": name, "cpu_id": id_, "cores": usable_cores(pid)}
    return {**facts, "calibration": calibration and calibration.to_json()}


@functools.cache
def processor() -> tuple[str, str]:
    """Its name, and an id. Virtual machines give several generations one name, which the id tells apart."""
    lines = (line.partition(":") for line in _read("/proc/cpuinfo").splitlines())
    pairs = sorted({(key.strip(), " ".join(value.split())) for key, _, value in lines if key.strip() in _IDENTIFYING})
    fields, architecture = dict(pairs), os.uname().machine
    # Linux on Arm gives only numbers, and one chip may have several kinds of core.
    parts = "+".join(value for key, value in pairs if key == "CPU part")
    numbers = f"{architecture}, implementer {fields.get('CPU implementer')}, part {parts}" if parts else None
    name = numbers or fields.get("model name") or fields.get("cpu") or _brand_on_macos() or architecture
    return name, f"{zlib.crc32(repr((name, pairs, os.cpu_count())).encode()):08x}"


def _brand_on_macos() -> str | None:
    if sys.platform == "darwin":
        text, size = ctypes.create_string_buffer(256), ctypes.c_size_t(255)
        ask = ctypes.CDLL(None).sysctlbyname
        ask(b"machdep.cpu.brand_string", text, ctypes.byref(size), None, ctypes.c_size_t(0))
        return text.value.decode(errors="replace")
    return None


@functools.cache
def physical_cores() -> int | None:
    """Of the whole machine. The hardware threads of one core count once."""
    folders = (f"/sys/devices/system/cpu/cpu{number}/topology" for number in range(os.cpu_count() or 0))
    return len({_read(f"{folder}/thread_siblings_list") for folder in folders} - {""}) or os.cpu_count()


def usable_cores(pid: int | None = None, proc: str = "/proc") -> float | None:
    """The CPUs that a process may run on, or its CPU quota if that is less."""
    folder = f"{proc}/{pid or 'self'}"
    cpus: set[int] = set()
    # OpenMP may have pinned each thread to one CPU, so no single thread's affinity tells.
    with contextlib.suppress(OSError):
        for thread in os.listdir(f"{folder}/task"):
            with contextlib.suppress(OSError):
                cpus |= os.sched_getaffinity(int(thread))
            if len(cpus) == os.cpu_count():
                break
    allowed = len(cpus) or (None if pid else os.cpu_count())
    return min([allowed, *_quotas(folder)]) if allowed else None


def _quotas(process: str) -> Iterator[float]:
    """In cores, of its control group and each one above that."""
    groups = [line.split(":", 2) for line in _read(f"{process}/cgroup").splitlines() if line.count(":") >= 2]
    for line in _read(f"{process}/mountinfo").splitlines():
        mount, _, system = (part.split() for part in line.partition(" - "))
        if len(mount) < 5 or len(system) < 3 or system[0] not in ("cgroup", "cgroup2"):
            continue
        controller = "cpu" if system[0] == "cgroup" else ""
        if controller and controller not in system[2].split(","):
            continue
        root, point = (each.replace("\\040", " ").replace("\\134", "\\").rstrip("/") for each in mount[3:5])
        for _, controllers, path in groups:
            if controller in controllers.split(",") and f"{path}/".startswith(f"{root}/") and "/.." not in path:
                steps = path[len(root) :].rstrip("/").split("/")
                folders = (point + "/".join(steps[: depth + 1]) for depth in range(len(steps)))
                yield from filter(None, map(_quota, folders))


def _quota(folder: str) -> float | None:
    fields = (_read(f"{folder}/cpu.max") or " ".join(_read(f"{folder}/cpu.cfs_{x}_us") for x in _CFS)).split()
    if len(fields) == 2 and all(each.isdecimal() and int(each) for each in fields):
        return round(int(fields[0]) / int(fields[1]), 3)
    return None


def calibration_path() -> str:
    """Each processor has its own file, as machines may share a home folder."""
    state = os.environ.get("XDG_STATE_HOME", "")
    state = state if os.path.isabs(state) else os.path.expanduser("~/.local/state")
    return os.path.join(state, "layerscope", f"calibration-{processor()[1]}.json")


def saved_calibration() -> Calibration | None:
    try:
        return Calibration.from_json(json.loads(_read(calibration_path())))
    except (ValueError, RecursionError):
        return None


def _read(path: str) -> str:
    try:
        with open(path, encoding="utf-8", errors="replace") as file:
            return file.read(_MOST_READ)
    except OSError:
        return ""
