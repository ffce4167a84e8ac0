"""Arm NN's profiling events, from either of its formats, as networks, layers and spans."""

import re
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field

from layerscope_protocol.span_records import EXECUTION, INFERENCE, LOAD
from layerscope_server.importers.armnn.details import NO_DETAILS, Details
from layerscope_server.importers.stream import StreamWriter

INFERENCE_EVENT, EXECUTE_EVENT, LOAD_EVENT = "EnqueueWorkload", "Execute", "LoadedNetwork"

_LOADING = re.compile(r"Optimizer(_.*)?|LoadedNetwork|LoadNetwork_.*|.*_CreateWorkload", re.DOTALL)
_AROUND_LAYERS = ("PrepareInputs", "PrepareOutputs")
_BACKENDS = {
    "Ref": "CpuRef",
    "Neon": "CpuAcc",
    "Cl": "GpuAcc",
    "EthosN": "EthosNAcc",
    "GpuFsa": "GpuFsa",
    "TosaRef": "TosaRef",
}
_WORKLOAD = re.compile(
    rf"(?:(?P<name>.*)_)?(?P<type>(?:(?P<prefix>{'|'.join(_BACKENDS)})(?=[A-Z]))?(?P<op>[A-Z][A-Za-z0-9]*?)(?:Workload)?)"
    r"_Execute",
    re.DOTALL,
)
_LATEST = 1 << 62
_DEEPEST = 200


@dataclass(slots=True)
class Event:
    """One scope that Arm NN timed, in nanoseconds, with those inside it."""

    label: str
    start: int
    duration: int
    key: Hashable
    """Tells it from its siblings, and is the same in every inference."""
    backend: str = ""
    details: Details = NO_DETAILS
    device: bool = False
    children: list["Event"] = field(default_factory=list)


def nanoseconds(value: float, scale: int) -> int:
    if not abs(value * scale) < _LATEST // 4:
        raise ValueError(f"{value} is not a time")
    return round(value * scale)


def check_depth(depth: int) -> None:
    if depth > _DEEPEST:
        raise ValueError(f"it is nested too deeply, with more than {_DEEPEST} events inside each other")


def count_inferences(events: list[Event]) -> int:
    return sum(1 if _is_inference(event) else count_inferences(event.children) for event in events)


def has_results(events: list[Event]) -> bool:
    """layerscope's own profiler may have named events and no inference."""
    return any(not _LOADING.fullmatch(event.label) for event in events)


def has_times(events: list[Event]) -> bool:
    return any(event.duration or has_times(event.children) for event in events)


def has_load(events: list[Event]) -> bool:
    return any(event.label.startswith((LOAD_EVENT, "LoadNetwork_")) for event in events)


def with_load(events: list[Event], duration: int) -> list[Event]:
    """The load ends where the events start. The workloads that were made outside any inference are part of it."""
    rest = [event for event in events if not event.label.endswith("_CreateWorkload")]
    return [Event(LOAD_EVENT, _earliest(rest) - duration, duration, LOAD_EVENT), *rest]


def _is_inference(event: Event) -> bool:
    # The asynchronous API has only the second.
    return event.label == INFERENCE_EVENT or (event.label == EXECUTE_EVENT and bool(event.children))


def _earliest(events: list[Event]) -> int:
    return min(
        (min(each.start, _earliest(each.children)) if each.children else each.start for each in events), default=0
    )


class NetworkWriter:
    """Writes one profile's events as a network, and declares each layer when it first runs."""

    def __init__(self, writer: StreamWriter, events: list[Event]) -> None:
        self._writer, self._events = writer, events
        self._shift = max(0, -_earliest(events))
        self._guid = 0
        self._device_busy_until = -_LATEST
        self._layers: dict[tuple[int, Hashable], tuple[int, str]] = {}

    def write(self) -> Iterator[None]:
        for event in self._events:
            self._outside(event, 0)
            yield

    def _network(self) -> int:
        self._guid = self._guid or self._writer.network()
        return self._guid

    def _outside(self, event: Event, parent: int) -> None:
        if _LOADING.fullmatch(event.label):
            span = self._start(LOAD, self._network(), parent, event)
        elif _is_inference(event):
            span = self._start(INFERENCE, self._network(), parent, event)
            self._device_busy_until = -_LATEST
            self._inside(event.children, span, 0, "")
        else:
            span = self._start(EXECUTION, self._writer.span_name(event.label), parent, event)
            for child in event.children:
                self._outside(child, span)
        self._end(span, event)

    def _inside(self, events: list[Event], parent: int, container: int, backend: str) -> None:
        for event in events:
            if event.label == EXECUTE_EVENT and event.children and not container:
                self._inside(event.children, parent, container, backend)
            elif event.label.endswith("_CreateWorkload") or (event.label in _AROUND_LAYERS and not container):
                self._outside(event, parent)
            else:
                if event.device:  # Its start is unknown. A GPU's layer only queues it, behind the earlier layers'.
                    event.start = max(event.start, self._device_busy_until)
                    self._device_busy_until = event.start + event.duration
                key = container, event.key
                layer, its_backend = self._layers.get(key) or self._declare(event, container, backend)
                self._layers[key] = layer, its_backend
                span = self._start(EXECUTION, layer, parent, event)
                self._inside(event.children, span, layer, its_backend)
                self._end(span, event)

    def _declare(self, event: Event, container: int, backend_around: str) -> tuple[int, str]:
        name, op, backend = event.label, "", event.backend or backend_around
        if found := not event.device and _WORKLOAD.fullmatch(event.label):
            name, op = found["name"] or found["type"], found["op"]
            backend = event.backend or _BACKENDS.get(found["prefix"], "")
        shapes, cost = event.details
        return self._writer.layer(self._network(), container, name, op, backend, shapes, cost=cost), backend

    def _start(self, kind: int, subject: int, parent: int, event: Event) -> int:
        return self._writer.start(kind, subject, parent, event.start + self._shift, device=event.device)

    def _end(self, span: int, event: Event) -> None:
        self._writer.end(span, event.start + self._shift + event.duration)
