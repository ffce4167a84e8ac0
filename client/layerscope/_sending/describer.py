"""Tells one stream what has been declared, each thing once and before the spans that refer to it."""

import os
from collections import deque
from dataclasses import dataclass

from layerscope import machine
from layerscope._sending.allowance import Allowance
from layerscope._spans.declarations import Declarations, NetworkDefinition
from layerscope._spans.kernel import Queue
from layerscope_protocol.costs.cost import encode_facts
from layerscope_protocol.describing import DescriptionWriter
from layerscope_protocol.labels import Known
from layerscope_protocol.packing import END_OF_LIFE, FACTS, LANE_NAMES, NOTE, START_OF_LIFE

_LIMIT_MET = (
    "With this network the recording would have {}, which is the client's limit. "
    "From here on, networks and layers that do not fit are not described, and their spans count as unknown."
)


@dataclass(slots=True)
class _NetworkProgress:
    """How much of one network the stream has been told since its timeline began."""

    announced: bool = False
    layers: int = 0
    tags: int = 0
    connections: int = 0


class Describer:
    """Keeps one stream's place in the declarations, which grow while it reads them."""

    def __init__(self, declarations: Declarations) -> None:
        self._declarations = declarations
        self._writer = DescriptionWriter(declarations.guids)
        self._revision = -1
        self.allowance = Allowance()
        self._told_of_limit = False
        self._owes_machine = False
        self._networks: dict[int, _NetworkProgress] = {}
        self._names_sent = self._failures_sent = self._lanes_sent = 0
        self._taken = 0
        """Records that have left the queue for this stream."""
        self._ends_due: deque[int] = deque()
        """For each of the oldest unloaded networks, what `_taken` must reach before its end is marked."""

    def take(self) -> bytes:
        return self._writer.take()

    def begin(self, *, with_machine: bool) -> None:
        """Open the timeline. After this, `catch_up` describes everything anew: the machine with the first network."""
        self._owes_machine = with_machine
        self._writer.open_timeline()
        self._revision, self._told_of_limit = -1, False
        self._networks = {guid: _NetworkProgress() for guid in self._networks}
        self._names_sent = self._failures_sent = self._lanes_sent = 0

    def catch_up(self, lanes: int) -> None:
        for name in LANE_NAMES[self._lanes_sent : lanes]:
            self._writer.label(name)
        self._lanes_sent = lanes
        declarations = self._declarations
        if self._revision == declarations.revision:
            return
        self._revision = declarations.revision
        networks = declarations.networks.copy()
        self._networks = {guid: progress for guid, progress in self._networks.items() if guid in networks}
        for network in networks.values():
            self._describe(network)
        for workload, name in declarations.names[self._names_sent :]:
            self._writer.span_name(workload, name)
            self._names_sent += 1
        for name in declarations.failures[self._failures_sent :]:
            self._writer.label(name)
            self._failures_sent += 1

    def note_unloaded(self, queue: Queue) -> None:
        """Note the networks that were unloaded since the last call. Their ends wait behind all that is queued."""
        new = len(self._declarations.unloaded) - len(self._ends_due)
        self._ends_due.extend(new * [self._taken + len(queue)])

    def end_unloaded(self, taken: int, *, active: bool) -> None:
        """Mark the ends that are due, now that `taken` more records have gone out."""
        self._taken += taken
        while self._ends_due and self._ends_due[0] <= self._taken:
            self._ends_due.popleft()
            network = self._declarations.unloaded[0]
            if active or network.guid in self._networks:
                self._describe(network)
                if self._networks.pop(network.guid).announced:
                    self._writer.mark(network.guid, END_OF_LIFE, *network.unloaded_at)
            self.allowance.retire(network)
            self._declarations.forget_oldest_unloaded()

    def _describe(self, network: NetworkDefinition) -> None:
        writer = self._writer
        progress = self._networks.setdefault(network.guid, _NetworkProgress())
        # Taken first, as their layers have to be described before them.
        tags, connections = network.tags[progress.tags :], network.connections[progress.connections :]
        layers, note = network.layers[progress.layers :], ""
        if not self.allowance.admits(network):
            if self._told_of_limit:
                return
            self._told_of_limit = True
            layers, tags, connections = [], [], []
            note = _LIMIT_MET.format(self.allowance.limit_met)
        if not progress.announced:
            progress.announced = network.described = True
            writer.network(network.guid)
            writer.mark(network.guid, START_OF_LIFE, *network.loaded_at)
            writer.tag(network.guid, str(os.getpid()), Known.PROCESS_ID)
            writer.tag(network.guid, network.name, Known.NAME)
            if self._owes_machine:
                self._owes_machine = False
                writer.tag(network.guid, encode_facts(machine.describe()), FACTS)
        writer.tag(network.guid, note, NOTE)
        for layer in layers:
            writer.layer(network.guid, layer)
            progress.layers += 1
        for entity, text, attribute in tags:
            writer.tag(entity, text, attribute)
            progress.tags += 1
        for source, target in connections:
            writer.connection(source, target)
            progress.connections += 1
