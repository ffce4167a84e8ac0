"""What a network ran on, as its facts tell it. They come from a peer, so whatever makes no sense is unknown."""

from collections.abc import Mapping
from typing import Any, NamedTuple

MACHINE_KEYS = "host", "cpu", "cpu_id", "cores", "calibration"
"""These hold for a whole stream, which tells them once, among the facts of its first network."""
_LONGEST_TEXT, _MOST_ENTRIES, _LARGEST = 200, 64, 1e30


class Rates(NamedTuple):
    """The most that a machine did in a second."""

    flops_per_second: dict[str, float]
    """By data type."""
    bytes_per_second: float


class Calibration(NamedTuple):
    """What `layerscope calibrate` found."""

    by_threads: dict[int, Rates]
    devices: dict[str, Rates]
    """By the device's name."""

    def to_json(self) -> dict[str, Any]:
        parts: dict[str, Mapping[Any, Rates]] = {"threads": self.by_threads, "devices": self.devices}
        return {name: {str(key): each._asdict() for key, each in part.items()} for name, part in parts.items()}

    @classmethod
    def from_json(cls, saved: object) -> "Calibration | None":
        parts = _entries(saved)
        by_text, devices = _rates_by_key(parts.get("threads")), _rates_by_key(parts.get("devices"))
        by_threads = {int(key): each for key, each in by_text.items() if key.isdecimal() and int(key)}
        return cls(by_threads, devices) if by_threads or devices else None


class Environment(NamedTuple):
    """Each field is also the key of a fact."""

    runtime: str | None = None
    runtime_version: str | None = None
    threads: int | None = None
    """That share the work of one operator."""
    interop_threads: int | None = None
    """That may run different operators at once."""
    device: str | None = None
    """The name of its accelerator."""
    host: str | None = None
    cpu: str | None = None
    cpu_id: str | None = None
    """Tells apart processors that have the same name."""
    cores: float | None = None
    """That the process may use, by its affinity and its CPU quota."""
    calibration: Calibration | None = None

    @classmethod
    def of(cls, facts: Mapping[str, object]) -> "Environment":
        texts = {
            key: _text(facts.get(key)) for key in ("runtime", "runtime_version", "device", "host", "cpu", "cpu_id")
        }
        counts = {key: _count(facts.get(key)) for key in ("threads", "interop_threads")}
        fields: dict[str, Any] = {**texts, **counts, "cores": _positive(facts.get("cores"))}
        return cls(**fields, calibration=Calibration.from_json(facts.get("calibration")))


def _text(value: object) -> str | None:
    return value[:_LONGEST_TEXT] if isinstance(value, str) and value else None


def _count(value: object) -> int | None:
    return value if type(value) is int and 0 < value < 1 << 31 else None


def _positive(value: Any) -> float | None:
    return value if type(value) in (int, float) and 1 / _LARGEST < value < _LARGEST else None


def _entries(value: object) -> dict[str, Any]:
    pairs = list(value.items())[:_MOST_ENTRIES] if isinstance(value, dict) else []
    return {key[:_LONGEST_TEXT]: each for key, each in pairs}


def _rates_by_key(saved: object) -> dict[str, Rates]:
    found = {}
    for key, each in _entries(saved).items():
        fields = _entries(each)
        flops = {dtype: rate for dtype, rate in _entries(fields.get("flops_per_second")).items() if _positive(rate)}
        if flops and (bandwidth := _positive(fields.get("bytes_per_second"))):
            found[key] = Rates(flops, bandwidth)
    return found
