"""What a recording's bytes cannot tell."""

import dataclasses
import socket
import time
from dataclasses import dataclass, field
from datetime import datetime
from enum import StrEnum
from pathlib import Path

from layerscope_protocol.fields import ByteOrder
from layerscope_protocol.metadata import StreamMetadata
from layerscope_server.errors import InputError
from layerscope_server.fields import known_fields
from layerscope_server.store.files import read_json, write_json

FORMAT, COMPACT_FORMAT = 1, 2
"""A recording that may have compact packets has the second, as the first release would find no spans in those."""


class OtherFormatError(InputError):
    """A later release wrote it, so it is not damaged, and must be left alone."""


class Ending(StrEnum):
    """How a recording ended."""

    CLOSED = "closed"  # by the runtime
    DISCONNECTED = "disconnected"  # the link broke, and the sender may resume
    STOPPED = "stopped"  # by the collector, as it shut down
    FAULT = "fault"  # bad bytes, or a store that could not be written
    INTERRUPTED = "interrupted"  # the writer was killed
    IMPORTED = "imported"


@dataclass(slots=True, kw_only=True)
class Manifest:
    """What is known of a recording that its stream does not tell."""

    format: int = FORMAT
    peer: str
    started_unix_ns: int = field(default_factory=time.time_ns)
    # The runtime's host, and one moment on both of its clocks, where those are known.
    host: str | None = None
    clock_unix_ns: int | None = None
    clock_monotonic_ns: int | None = None
    tags: dict[str, str] = field(default_factory=dict)
    machine: dict[str, object] = field(default_factory=dict)
    """The processor and its calibration, for a runtime on the collector's host that does not tell them itself."""
    # From the metadata, so that a listing reads no capture.
    process: str
    pid: int
    software: str
    byte_order: ByteOrder = "little"
    stream_digest: str | None = None
    """The SHA-256 of a resumable stream's secret id."""
    resumes: int = 0
    counters_chosen: bool = False
    gaps: int = 0
    gap_bytes: int = 0
    dropped: int = 0
    sampled_out: int = 0
    ending: str | None = None
    fault: str | None = None
    notes: list[str] = field(default_factory=list)
    stream_bytes: int | None = None
    """The stream's size when its writer finished, by which a lost end is noticed."""
    folds_loads: bool = True
    """False if the first release began it. A part that is made again must have the ids that it had."""

    def shortfall(self, found_bytes: int) -> str | None:
        if self.ending and self.stream_bytes and found_bytes < self.stream_bytes:
            return f"the last {self.stream_bytes - found_bytes:,} of its {self.stream_bytes:,} bytes are missing"
        return None

    @property
    def state(self) -> str:
        return self.ending or "live"

    @property
    def is_local(self) -> bool:
        """Whether it came over Arm NN's socket."""
        return self.peer.startswith("local ")

    @property
    def started(self) -> datetime:
        """In the local time zone."""
        return datetime.fromtimestamp(self.started_unix_ns // 10**9).astimezone()

    @classmethod
    def for_stream(cls, metadata: StreamMetadata, peer: str) -> "Manifest":
        format_ = COMPACT_FORMAT if metadata.offers_compact else FORMAT
        return cls(format=format_, peer=peer, process=metadata.process, pid=metadata.pid, software=metadata.software)

    @classmethod
    def for_connection(cls, metadata: StreamMetadata, peer: str, order: ByteOrder, tags: dict[str, str]) -> "Manifest":
        self = cls.for_stream(metadata, peer)
        self.byte_order, self.tags = order, dict(tags)
        if self.is_local:
            self.note_this_host()
        return self

    def note_this_host(self) -> None:
        self.host = socket.gethostname()
        self.clock_unix_ns, self.clock_monotonic_ns = time.time_ns(), time.monotonic_ns()

    @classmethod
    def read(cls, path: Path) -> "Manifest":
        saved = read_json(path)
        check_format(saved.get("format"), path)
        try:
            return known_fields(cls, {"folds_loads": False} | saved)
        except TypeError as error:
            raise InputError(f"{path} is damaged: {error}") from None

    def write(self, path: Path, *, durably: bool = True) -> None:
        write_json(path, dataclasses.asdict(self), durably=durably)


def check_format(found: object, path: Path, newest: int = COMPACT_FORMAT) -> None:
    if not isinstance(found, int):
        raise InputError(f"{path} is damaged: it states no format")
    if not FORMAT <= found <= newest:
        raise OtherFormatError(
            f"{path} has store format {found!r}, and this layerscope reads up to {newest}: upgrade layerscope"
        )
