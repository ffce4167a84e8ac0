"""A stream: the collector's commands in, packets out, and no I/O."""

from __future__ import annotations

import os
import sys
import time
from collections import deque
from collections.abc import Iterable
from typing import NamedTuple

from layerscope._sending.counter_sampler import CounterSampler
from layerscope._sending.describer import Describer
from layerscope._sending.outbox import Outbox, SpanLedger
from layerscope._spans import kernel
from layerscope._spans.counters import CounterTable
from layerscope._spans.declarations import Declarations
from layerscope._version import VERSION
from layerscope_protocol import link, packets
from layerscope_protocol.labels import CLIENT_INFO, escape_text
from layerscope_protocol.messages import TimelineDirectory
from layerscope_protocol.metadata import COMPACT_PACKET_VERSIONS, LINK_PACKET_VERSIONS, StreamMetadata
from layerscope_protocol.span_records import GUID_STRIDE, RECORD

FILE_PERIOD_US = 100_000
"""Nobody selects counters for a capture file, so it gets all of them, as often as the collector would."""
_MAX_BACKLOG = 1 << 16
"""Bytes that are read while a command waits for its answer, in search of the confirm that makes room for it."""


class StreamSource(NamedTuple):
    """What the application's threads fill, and streams draw on."""

    queue: kernel.Queue
    declarations: Declarations
    counters: CounterTable
    batch: int
    """How many records are encoded at a time."""
    batch_bytes: int
    """What they usually come to."""
    window: int
    """The bound on encoded bytes in memory."""


class Stream:
    """The packets of one recording, which may outlive its connections."""

    def __init__(self, source: StreamSource, ledger: SpanLedger, metadata: StreamMetadata, *, to_file: bool) -> None:
        self.metadata = metadata
        self.id = os.urandom(link.STREAM_ID_SIZE)
        self.unix_ns, self.monotonic_ns = max(time.time_ns(), 0), time.monotonic_ns()
        self.outbox = Outbox(ledger, len(packets.encode(metadata)), source.window)
        self.sampler = CounterSampler(source.counters, source.queue)
        self.commands: deque[packets.Command] = deque()
        self.begun = self.finished = False
        self.is_compact = False
        """Whether spans go in compact packets from here on."""
        self._source = source
        self._queue = source.queue
        self._ledger = ledger
        self._to_file = to_file
        self._floor = ledger.passed
        """Spans whose root is below this GUID began on an earlier stream."""
        self._backlog = 0
        self._takes_attributes = False
        self._loss_before = ledger.reported
        self._describer = Describer(source.declarations)

    @property
    def resumable(self) -> bool:
        return self.outbox.awaits_confirms

    @property
    def limit_met(self) -> str | None:
        return self._describer.allowance.limit_met

    @property
    def has_room(self) -> bool:
        """Whether another batch fits the window."""
        return self.outbox.held + self._source.batch_bytes <= self._source.window

    @property
    def takes_input(self) -> bool:
        """A collector that asks and never reads or confirms must not use up memory."""
        return not self.commands or self.finished or self._backlog < _MAX_BACKLOG

    @property
    def is_owed(self) -> bool:
        """Whether its collector still lacks some packets, or the counters' last samples."""
        unsampled = bool(self._source.counters.all) and not self.finished
        return self.resumable and (self.outbox.confirmed < self.outbox.end or unsampled)

    def note_input(self, size: int) -> None:
        if self.finished:
            self.commands.clear()
        self._backlog = self._backlog + size if self.commands else 0

    def begin(self, *, linked: bool, takes_attributes: bool) -> None:
        """Act on an ack. Only the first starts anything. A collector that is not layerscope's gets no attributes."""
        if not self.begun:
            self._takes_attributes = takes_attributes
            self.begun, self.outbox.awaits_confirms = True, linked
            self._list_counters()
            self._begin_timeline()

    def fill(self) -> bool:
        """Add the answer to one command, or else what is due, and say whether that took all the queue had."""
        if self.commands:
            self._obey(self.commands.popleft())
            return False
        self._list_new_counters()
        self._add(self.sampler.captures())
        return self._add_spans()

    def finish(self) -> None:
        """Add the last samples."""
        if not self.finished:
            self.finished = True
            self._list_new_counters()
            self._add(self.sampler.last_captures(of_all=self.resumable or self._to_file))

    def loss(self) -> link.LinkLoss:
        """What to tell the collector. Once the stream is finished, whatever is not in it is dropped."""
        queue, ledger = self._queue, self._ledger
        if self.finished:
            dropped = queue.recorded - ledger.sent - ledger.unconfirmed - self.outbox.spans
        else:
            dropped = queue.dropped + ledger.lost
        sampled_out = queue.sampled_out
        ledger.reported = dropped, sampled_out
        dropped_before, sampled_out_before = self._loss_before
        return link.LinkLoss(dropped - dropped_before, sampled_out - sampled_out_before)

    def abandon(self) -> None:
        """Undo the collector's commands, and count what it has not confirmed."""
        self.outbox.abandon()
        self._queue.active, self._queue.on_job = True, None

    def successor(self) -> Stream:
        self.abandon()
        return Stream(self._source, self._ledger, self.metadata, to_file=self._to_file)

    def _obey(self, command: packets.Command) -> None:
        match command:
            case packets.RequestDirectory():
                self._add([self.sampler.directory(), TimelineDirectory()])
            case packets.PeriodicSelection():
                self._add([self.sampler.select(command), *self.sampler.captures()])
            case packets.PerJobSelection():
                self._add([self.sampler.select_job(command)])
            case packets.DeactivateTimeline():
                self._queue.active = False
            case packets.ActivateTimeline() if not self._queue.active:
                self._queue.active = True
                self._begin_timeline()

    def _begin_timeline(self) -> None:
        self._describer.begin(with_machine=self._takes_attributes)
        self.outbox.add(self._describer.take())

    def _list_new_counters(self) -> None:
        if self.sampler.has_unlisted:
            self._list_counters()

    def _list_counters(self) -> None:
        self._add([self.sampler.directory()])
        if self._to_file:
            self.sampler.select_all(FILE_PERIOD_US)

    def _add_spans(self) -> bool:
        queue, ledger, describer = self._queue, self._ledger, self._describer
        describer.note_unloaded(queue)
        # The records come first: then whatever they refer to is already declared.
        emptied = len(queue) <= self._source.batch
        records = queue.take(self._source.batch)
        batch = self.outbox.lend_buffer()
        backends = self._source.declarations.backends
        form = self._takes_attributes, self.is_compact
        size, ended, left_out, highest = kernel.encode(records, self._floor, backends, batch, *form)
        ledger.lost += left_out
        ledger.passed = max(ledger.passed, highest + GUID_STRIDE)
        if size or queue.active:
            describer.catch_up(queue.lanes_used)
            self.outbox.add(describer.take())
        self.outbox.add_spans(batch, size, ended)
        describer.end_unloaded(len(records) // RECORD.size, active=queue.active)
        self.outbox.add(describer.take())
        return emptied

    def _add(self, values: Iterable[packets.Packet]) -> None:
        self.outbox.add(b"".join(map(packets.encode, values)))


def process_metadata(*, to_file: bool) -> StreamMetadata:
    """Nobody can tell what a file's reader will understand, so that has plain packets."""
    return StreamMetadata(
        pid=os.getpid(),
        info=CLIENT_INFO,
        software=f"layerscope {VERSION}",
        process=escape_text(_process_name()[:255]),
        packet_versions=LINK_PACKET_VERSIONS if to_file else COMPACT_PACKET_VERSIONS,
    )


def _process_name() -> str:
    """The module after `-m`, or the script's file name, or the interpreter's."""
    spec = getattr(sys.modules.get("__main__"), "__spec__", None)
    if spec and spec.name != "__main__":
        return str(spec.name).removesuffix(".__main__")
    script = str(sys.argv[0]) if getattr(sys, "argv", None) else ""
    if script in ("", "-", "-c"):
        return os.path.basename(sys.executable or "python")
    return os.path.basename(script)
