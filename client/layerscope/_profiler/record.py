"""What a profiler keeps of one event."""

from __future__ import annotations

from layerscope._instruments import Measurement


class EventRecord:
    __slots__ = ("backend", "measurements", "name", "parent", "start_ns", "stop_ns")

    def __init__(self, name: str, backend: str, parent: EventRecord | None) -> None:
        self.name = name
        self.backend = backend
        self.parent = parent
        self.measurements: list[Measurement] = []
        self.start_ns = 0
        self.stop_ns: int | None = None
