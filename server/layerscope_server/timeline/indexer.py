"""Reads a runtime's stream in batches: timeline packets through the kernel, the rest through the schemas."""

import dataclasses
import io
import json
import re
import struct
from array import array
from collections.abc import Callable, Iterator
from typing import NamedTuple

from layerscope_protocol.counter_directory import CounterDirectory
from layerscope_protocol.dialect import Dialect
from layerscope_protocol.errors import RemoteProtocolError
from layerscope_protocol.framing import (
    HEADER,
    HEADER_SIZE,
    MAX_BODY,
    OPENING_SIZE,
    PacketType,
    RawPacket,
    byte_order,
    check_header,
    cut_off_error,
)
from layerscope_protocol.handshake import read_metadata
from layerscope_protocol.labels import CLIENT_INFO
from layerscope_protocol.link import LinkLoss
from layerscope_protocol.messages import unreadable_message
from layerscope_protocol.span_encoder import expanded
from layerscope_server.fields import known_fields
from layerscope_server.timeline import codes, kernel
from layerscope_server.timeline.attributes import AttributeRows, Attributes
from layerscope_server.timeline.codes import Fact
from layerscope_server.timeline.definitions import Definitions
from layerscope_server.timeline.entities import Entities
from layerscope_server.timeline.samples import SAMPLE_KINDS, Samples
from layerscope_server.timeline.summary import Summary

_ZEROS = re.compile(rb"\0*+")
_FACT = struct.Struct("=4Q")
_READ_SIZE = 1 << 18  # stays in the processor's cache between the read and the scan
_BATCH_SIZE, _BATCH_SPANS = 1 << 23, 60_000  # The second is for compact packets.


class Batch(NamedTuple):
    """Columns, in the order of `SPAN_COLUMNS` and `SAMPLE_COLUMNS`, and the attributes."""

    inferences: list[bytes]
    other_spans: list[bytes]
    samples: list[bytes]
    attributes: AttributeRows


class Indexer:
    """The results depend only on the stream, not on how it is split. The one exception is which loads are folded."""

    def __init__(self, checkpoint: io.BufferedIOBase | None = None) -> None:
        self.summary = Summary()
        self.definitions = Definitions()
        self._dialect: Dialect | None = None
        self._derailed = False  # by a limit, or by a bad header, after which no packet can be found
        self._unfinished = b""
        self._samples = Samples()
        state = b""
        if checkpoint is not None:
            saved = json.loads(checkpoint.readline().decode(), object_hook=Entities.decode)
            self.summary = known_fields(Summary, saved["summary"])
            self.definitions = Definitions.from_json(saved["definitions"])
            self._dialect = saved["dialect"] and Dialect(**saved["dialect"])
            self._derailed, self._unfinished = saved["derailed"], bytes.fromhex(saved["unfinished"])
            del saved
            state = checkpoint.read()
        self._attributes = Attributes(self.summary)
        self._kernel = kernel.Ingest(codes.ROLE_TEXTS, codes.MAX_OPEN, codes.MAX_SPENT, codes.MAX_INTERVALS, state)

    def checkpoint(self) -> Iterator[bytes]:
        """In pieces: a line of JSON, then the kernel's state."""
        saved = {
            "summary": dataclasses.asdict(self.summary),
            "dialect": self._dialect and dataclasses.asdict(self._dialect),
            "derailed": self._derailed,
            "unfinished": self._unfinished.hex(),
        }
        yield json.dumps(saved).removesuffix("}").encode() + b', "definitions": '
        yield from map(str.encode, self.definitions.to_json())
        yield b"}\n"
        yield self._kernel.state()

    def read(self, readinto: Callable[[memoryview], int]) -> Iterator[Batch]:
        """Go on through the stream until `readinto` gives nothing. Raises if it opens without valid metadata."""
        buffer = memoryview(bytearray(HEADER_SIZE + MAX_BODY + _READ_SIZE))
        held, due = len(self._unfinished), self.summary.bytes + _BATCH_SIZE
        buffer[:held] = self._unfinished
        while count := readinto(buffer[held : held + _READ_SIZE]):
            end = held + count
            used = self._packets(buffer[:end], self.summary.bytes - held)
            self.summary.bytes += count
            self._check_limits(self.definitions.over_limit())
            held = end - used
            if used:
                buffer[:held] = buffer[used:end]
            if self.summary.bytes >= due or self._kernel.waiting() >= _BATCH_SPANS:
                due = self.summary.bytes + _BATCH_SIZE
                yield self._take()
        self._unfinished = bytes(buffer[:held])
        self._sum_up()
        yield self._take()

    @property
    def started(self) -> bool:
        """Whether the metadata has come."""
        return self._dialect is not None

    def _take(self) -> Batch:
        if codes.Counts(*self._kernel.counts()).pinned > codes.MAX_KEPT:
            self._check_limits(f"more than {codes.MAX_KEPT:,} layers and lasting workloads")
        batch = Batch(self._kernel.take(True), self._kernel.take(False), self._samples.take(), self._attributes.take())
        if forgotten := self.definitions.fold_reloads(batch.inferences, batch.other_spans):
            self._kernel.forget(array("Q", forgotten).tobytes())
        self.summary.spans += len(batch.inferences[0]) + len(batch.other_spans[0])
        self.summary.inferences += len(batch.inferences[0])
        return batch

    def _check_limits(self, excess: str | None) -> None:
        if excess and not self._derailed:
            self._derailed, self.summary.over_limit = True, f"the stream has {excess}, which is the limit"
            self.summary.add_problem(
                RemoteProtocolError(self.summary.bytes, f"{self.summary.over_limit}; the rest is not indexed")
            )

    def _sum_up(self) -> None:
        s, held = self.summary, len(self._unfinished)
        counts = codes.Counts(*self._kernel.counts())
        s.evicted_inferences, s.evicted_executions = counts.evicted_inferences, counts.evicted_executions
        s.open_inferences, s.open_executions = counts.open_inferences, counts.open_executions
        s.stray_events, s.open_events = counts.stray_events, counts.open_events
        s.names_requests |= self.definitions.names_requests
        s.has_averages |= self.definitions.has_averages
        s.cut_off = None
        if self._dialect:
            s.undecoded = self._dialect.undecoded
            if held:
                length = HEADER[self._dialect.order].unpack_from(self._unfinished)[1] if held >= HEADER_SIZE else 0
                s.cut_off = str(cut_off_error(s.bytes - held, held, HEADER_SIZE + length))

    def _packets(self, data: memoryview, base: int) -> int:
        """Read the whole packets in `data`, which starts at `base` in the stream. Gives their size."""
        if not self._dialect and len(data) < OPENING_SIZE:
            return 0
        order = self._dialect.order if self._dialect else byte_order(data)
        at = 0
        while not self._derailed and at + HEADER_SIZE <= len(data):
            word0, length = HEADER[order].unpack_from(data, at)
            end = at + HEADER_SIZE + length
            try:
                check_header(word0, length, base + at)
            except RemoteProtocolError as error:
                if not self._dialect:
                    raise
                self._derailed = True
                self.summary.add_problem(RemoteProtocolError(error.offset, f"{error.cause}; the rest is unreadable"))
                break
            if end > len(data):
                break
            raw = RawPacket(base + at, word0, bytes(data[at + HEADER_SIZE : end]))
            if not self._dialect:
                self._open(raw, Dialect(order))
            elif word0 in (PacketType.TIMELINE, PacketType.SPANS) and self._dialect.decodes(raw):
                end = self._scan(data, at, base, self._dialect)
            elif not word0 | length and (zeros := _ZEROS.match(data, at)):
                end = zeros.end() - (zeros.end() - at) % HEADER_SIZE  # as a power cut leaves, by the megabyte
            else:
                try:
                    self._control(raw, self._dialect)
                except RemoteProtocolError as error:
                    self.summary.add_problem(error)
            at = end
        return len(data) if self._derailed else at

    def _open(self, raw: RawPacket, dialect: Dialect) -> None:
        metadata = read_metadata(raw, dialect.layout)
        dialect.decode(raw)
        self._dialect = dialect
        self.definitions.escaped = metadata.info == CLIENT_INFO
        for name in ("info", "software", "hardware", "process", "pid"):
            setattr(self.summary, name, getattr(metadata, name))

    def _scan(self, data: memoryview, at: int, base: int, dialect: Dialect) -> int:
        self.summary.has_timeline = True
        end, facts = self._kernel.scan(data, at, dialect.order == "big", dialect.thread_id_size)
        for fact, first, second, third in _FACT.iter_unpack(facts):
            if fact == Fact.UNREADABLE and third:
                cause = expanded(bytes(data[first:second]))[1]
                self.summary.add_problem(RemoteProtocolError(base + first, f"bad spans packet: {cause}"))
            elif fact == Fact.UNREADABLE:
                self.summary.add_problem(unreadable_message(data[first:second], dialect.layout, base + first))
            else:
                self.definitions.learn(fact, first, second, third, data)
        return end

    def _control(self, raw: RawPacket, dialect: Dialect) -> None:
        if raw.word0 in SAMPLE_KINDS and dialect.decodes(raw):
            self._samples.add(raw, dialect.order)
        elif raw.word0 == PacketType.ATTRIBUTES:
            self._attributes.add(raw)
        elif raw.word0 in (PacketType.COUNTER_DIRECTORY, PacketType.TIMELINE_DIRECTORY, PacketType.LINK_LOSS):
            packet = dialect.decode(raw)
            if isinstance(packet, CounterDirectory):
                self.definitions.add_counters(packet)
            elif isinstance(packet, LinkLoss):
                self.summary.dropped, self.summary.sampled_out = packet.dropped, packet.sampled_out
