"""The facts in which a runtime's mean times travel. They are no spans, so nothing takes them for single runs."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from layerscope_protocol.costs.cost import LARGEST, decode_facts

KEY = "averages"
MARK = f'"{KEY}":{{'
"""Encoded facts that lack this have no averages."""
MOST_INFERENCES = 10**12


class NetworkAverages(NamedTuple):
    """What a network's means were taken over. What is unknown is None."""

    inferences: int | None = None
    warmup: int | None = None
    """How many ran before those."""
    min_ns: int | None = None
    max_ns: int | None = None
    """Of all its layers together, in one inference."""
    load_ns: int | None = None
    partial: bool = False
    """Whether layers may be missing, as from a file that is cut off."""

    @classmethod
    def decode(cls, facts: Iterable[str] | None) -> "NetworkAverages | None":
        if (found := _fields(facts)) is None:
            return None
        count, *others = (_whole(found.get(name)) for name in cls._fields[:-1])
        return cls._make([count if count and count <= MOST_INFERENCES else None, *others, found.get("partial") is True])


class LayerAverages(NamedTuple):
    """Of one layer."""

    mean_ns: int
    """In one inference: all its calls, with the layers inside it."""
    calls: float = 1
    """In one inference."""
    p50_ns: int | None = None
    """Of one call."""
    device: bool = False

    @classmethod
    def decode(cls, facts: Iterable[str] | None) -> "LayerAverages | None":
        if (found := _fields(facts)) is None or (mean_ns := _whole(found.get("mean_ns"))) is None:
            return None
        calls = found.get("calls")
        calls = calls if isinstance(calls, int | float) and 0 < calls <= MOST_INFERENCES else 1
        return cls(mean_ns, calls, _whole(found.get("p50_ns")), found.get("device") is True)


def as_facts(averages: NetworkAverages | LayerAverages) -> dict[str, object]:
    usual = averages._field_defaults
    return {KEY: {key: value for key, value in averages._asdict().items() if key not in usual or value != usual[key]}}


def _fields(facts: Iterable[str] | None) -> dict[str, Any] | None:
    found = decode_facts(text for text in facts or () if MARK in text).get(KEY)
    return found if isinstance(found, dict) else None


def _whole(value: object) -> int | None:
    return value if type(value) is int and 0 <= value <= LARGEST else None
