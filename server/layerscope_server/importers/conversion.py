"""What an importer is given, and what it gives back."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace

from layerscope_protocol.labels import CLIENT_INFO, escape_text
from layerscope_protocol.metadata import ARMNN_PACKET_VERSIONS, COMPACT_PACKET_VERSIONS, StreamMetadata
from layerscope_protocol.packets import encode
from layerscope_server.errors import InputError
from layerscope_server.importers.stream import StreamWriter


@dataclass(frozen=True, slots=True, kw_only=True)
class ProfileText:
    """A file's text from the opening of a profile on. A program's log may come before that."""

    name: str
    """The file's, for messages."""
    lines_before: int
    remarks: list[str]
    """What the format's `remark` matched in those lines."""
    chunks: Iterator[str]
    """These end anywhere, even within a line. A log's colours and stamps have been taken off."""

    def bad_line(self, at: int, cause: Exception) -> InputError:
        """`at` counts from 0, at the opening of the profile."""
        return InputError(f"cannot read line {self.lines_before + at + 1:,} of {self.name}: {cause}")


@dataclass(slots=True, kw_only=True)
class Conversion:
    """A file that has been read whole and found good."""

    software: str
    write: Callable[[StreamWriter], Iterator[float]]
    """Now and then it yields the share that it has written."""
    pid: int = 0
    notes: list[str] = field(default_factory=list)
    """Complete once `write` has ended."""
    is_compact: bool = False
    """Whether its spans go in compact packets, which are much quicker to store by the million."""

    def packets(self, process: str, progress: Callable[[float], None]) -> Iterator[bytes]:
        """The whole stream. `progress` is told the share that has been written."""
        name = escape_text(process[:255])
        about = StreamMetadata(pid=self.pid & 0xFFFFFFFF, info=CLIENT_INFO, software=self.software, process=name)
        versions = COMPACT_PACKET_VERSIONS if self.is_compact else ARMNN_PACKET_VERSIONS
        yield encode(replace(about, packet_versions=versions))
        writer = StreamWriter(is_compact=self.is_compact)
        for share in self.write(writer):
            if writer.full:
                yield writer.take()
                progress(share)
        yield writer.take()
