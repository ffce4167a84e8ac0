"""Everything that spans refer to: networks, layers, span names and exception names.

The application's threads only add, and the sender reads at its own pace, so there is no lock.
"""

from __future__ import annotations

import threading
import time
from collections import deque

from layerscope._log import Warnings
from layerscope._spans.kernel import Queue, Site
from layerscope_protocol import packing
from layerscope_protocol.guids import dynamic_guids, static_guid
from layerscope_protocol.labels import MAX_TEXT, UNNAMED, escape_text
from layerscope_protocol.layers import LayerDefinition
from layerscope_protocol.span_records import EXECUTION, RECORD

MAX_NAMES = 16_384
MAX_NAME_CHARACTERS = 1 << 21
"""Names are kept for as long as the client, so ones with a request's id in them need a bound."""
TOO_MANY_NAMES = "<Too many names>"
NO_SLOT = -1
"""The slot of a site that is not an input or output layer."""

_DEFINITION_BYTES = 1024
"""About what a network or a layer holds in memory, besides its text."""


def text_of(value: object) -> str:
    """Any object as a name."""
    try:
        return "" if value is None else str(value)[:MAX_TEXT]
    except Exception:
        return type(value).__name__


class NetworkDefinition:
    """A network as the sender sees it. Its lists only grow."""

    def __init__(self, guid: int, name: str, first_span: int) -> None:
        self.guid = guid
        self.name = name
        self.layers: list[LayerDefinition] = []
        self.tags: list[tuple[int, str, str]] = []
        """What was learnt after declaring: the network or a layer, a text, and its attribute."""
        self.connections: list[tuple[int, int]] = []
        """Those learnt after declaring: a layer, and one that it feeds."""
        self.loaded_at = _moment()
        self.unloaded_at = (0, 0)
        self.first_span = first_span
        """The queue's next GUID at loading."""
        self.described = False
        self.weight = 0
        """The queue's room, in records, that it holds once unloaded."""


def _moment() -> tuple[int, int]:
    """The time, and the calling thread."""
    return time.monotonic_ns(), threading.get_native_id() & 0xFFFFFFFF


class Declarations:
    """All that one client has declared, kept so that it can be described again to a new stream."""

    def __init__(self, queue: Queue, warnings: Warnings) -> None:
        self.guids = dynamic_guids(1)
        self.revision = 0
        """Changes after each addition."""
        self.networks: dict[int, NetworkDefinition] = {}
        self.unloaded: deque[NetworkDefinition] = deque()
        self.names: list[tuple[int, str]] = []
        """Each span name, after the GUID of its workload."""
        self.failures: list[str] = []
        self.backends: dict[int, bytes] = {}
        """The label messages that the workloads of input and output layers repeat."""
        self._queue = queue
        self._capacity = queue.capacity
        self._held = 0
        self._warnings = warnings
        self._failure_labels: dict[str, int] = {}
        self._characters = 0

    def load(self, name: str) -> NetworkDefinition:
        network = NetworkDefinition(next(self.guids), name, self._queue.next_guid)
        if not self._queue.closed:
            self.networks[network.guid] = network
            self._revise()
        return network

    def add_layer(self, network: NetworkDefinition, layer: LayerDefinition) -> None:
        network.layers.append(layer)
        self._revise()

    def add_tag(self, network: NetworkDefinition, entity: int, text: str, attribute: str) -> None:
        network.tags.append((entity, text_of(text), attribute))
        self._revise()

    def add_connection(self, network: NetworkDefinition, source: int, layer: int) -> None:
        network.connections.append((source, layer))
        self._revise()

    def backend_label(self, backend: str) -> int:
        if not backend:
            return 0
        text = escape_text(backend)
        guid = static_guid(text)
        self.backends[guid] = packing.label(guid, text)
        return guid

    def unload(self, network: NetworkDefinition) -> None:
        """Keep the network until its spans are sent. Meanwhile it takes up room in the queue."""
        network.unloaded_at = _moment()
        unheard_of = network.first_span == self._queue.next_guid and not network.described
        if self._queue.closed or (unheard_of and self._held > self._capacity // 8):
            self.networks.pop(network.guid, None)
            return
        text = len(network.name) + sum(len(layer.name) + len(layer.shapes) for layer in network.layers)
        size = text + _DEFINITION_BYTES * (1 + len(network.layers))
        # Capped, or unloading one large network would cost spans even beside a healthy collector.
        network.weight = min(size // RECORD.size, self._capacity // 8)
        self._hold(network.weight)
        self.unloaded.append(network)

    def forget_oldest_unloaded(self) -> None:
        network = self.unloaded.popleft()
        self.networks.pop(network.guid, None)
        self._hold(-network.weight)

    def find_name(self, name: object) -> Site:
        text = self._admit(text_of(name) or UNNAMED, self._queue.names)
        site = self._queue.names.get(text)
        if site is None:
            workload = next(self.guids)
            self.names.append((workload, text))
            self._revise()
            site = self._queue.names.setdefault(text, self._queue.site(EXECUTION, 0, workload, workload, NO_SLOT))
        return site

    def find_failure(self, kind: object) -> int:
        text = self._admit(text_of(getattr(kind, "__name__", kind)) or UNNAMED, self._failure_labels)
        if text not in self._failure_labels:
            self.failures.append(text)
            self._revise()
            self._failure_labels[text] = static_guid(escape_text(text))
        return self._failure_labels[text]

    def _admit(self, text: str, known: dict[str, Site] | dict[str, int]) -> str:
        """`text`, or the stand-in for it if there is no room for another name."""
        if text in known:
            return text
        if len(known) < MAX_NAMES and self._characters + len(text) <= MAX_NAME_CHARACTERS:
            self._characters += len(text)
            return text
        self._warnings.once(
            "too many different span names; new ones, such as %.60r, are recorded as %r", text, TOO_MANY_NAMES
        )
        return TOO_MANY_NAMES

    def _hold(self, records: int) -> None:
        """Take room from the queue, or with a negative count give it back."""
        self._held += records
        self._queue.capacity = self._capacity - self._held if self._held < self._capacity else 0

    def _revise(self) -> None:
        self.revision = next(self.guids)
