"""What an ONNX Runtime profile lacks, in words for its reader."""

import re
from dataclasses import dataclass
from typing import Any

_MOST_EVENTS = 1_000_000
"""Of the host's. A provider's own are merged in afterwards. Older releases stop here, and say so only in their log."""
_QUEUEING = re.compile(r"(?i)(CUDA|ROCM|MIGraphX|\w*TensorRT|Dml|WebGpu|Js|CANN)\w*ExecutionProvider")
"""The providers whose nodes return before the device has done their work."""


@dataclass(slots=True)
class Caveats:
    """It sees every event, and is told what placing them found."""

    merged_nodes: bool = False
    unclaimed_kernels: bool = False
    _host_events: int = 0
    _dropped: int | None = None
    _webgpu_kernels: bool = False

    def see(self, event: dict[str, Any]) -> None:
        if (category := event.get("cat")) == "Api":
            self._webgpu_kernels |= "cache_key" in event.get("args", ())
        elif category != "Kernel":
            self._host_events += 1
            if event.get("name") == "profile_truncated":
                self._dropped = int(event.get("args", {}).get("dropped_event_count", 0))

    @property
    def truncation(self) -> str | None:
        if self._dropped is not None:
            dropped = f" and dropped {self._dropped:,} more" if self._dropped else ""
            return f"ONNX Runtime's profiler reached its limit of events{dropped}"
        if self._host_events == _MOST_EVENTS:
            return f"ONNX Runtime's profiler reached its limit of {_MOST_EVENTS:,} events"
        return None

    def notes(self, providers_without_kernels: set[str]) -> list[str]:
        notes = []
        if self.truncation:
            notes.append(f"{self.truncation}, so the profile lacks whatever ran later. Profile fewer runs.")
        for provider in sorted(filter(_QUEUEING.fullmatch, providers_without_kernels)):
            notes.append(
                f"The nodes on {provider} were timed on the host, which may only queue their work. "
                'The wait for the device is then in "(no layer)", or in a later node such as a copy.'
            )
        if self._webgpu_kernels:
            notes.append("Left out: WebGPU's own times for its programs, whose clock need not be the profile's.")
        if self.unclaimed_kernels:
            notes.append("The profile does not say which node launched some kernels, so they stand beside the nodes.")
        if self.merged_nodes:
            notes.append("Nodes in a subgraph that have no name and no index are added up by operator.")
        return notes
