"""Reads a capture: a recording's segments joined, or a user's file."""

import contextlib
import io
import os
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, TypeAlias, cast

from xopen import xopen

from layerscope_protocol.errors import RemoteProtocolError
from layerscope_protocol.framing import Framer, PacketType
from layerscope_protocol.handshake import read_metadata
from layerscope_protocol.messages import Layout
from layerscope_protocol.metadata import StreamMetadata
from layerscope_server.errors import InputError
from layerscope_server.store.compression import zstd
from layerscope_server.store.recording import COMPRESSED, SUFFIXES, Recording

Progress: TypeAlias = Callable[[int, int | None], None]
"""Told how much is done, and of how much if that is known."""

STANDARD_INPUT = Path("-")
_READ_SIZE = 1 << 18


def no_progress(done: int, total: int | None) -> None:
    pass


class Capture:
    """A stream's bytes, to be read once from the start."""

    def readinto(self, buffer: memoryview) -> int:
        raise NotImplementedError

    def chunks(self) -> Iterator[bytes]:
        buffer = memoryview(bytearray(_READ_SIZE))
        while count := self.readinto(buffer):
            yield bytes(buffer[:count])


class Segments(Capture):
    """The segments at `offsets`, as one stream from `start`. Of a live one, it gives what is there."""

    def __init__(self, recording: Recording, start: int, offsets: list[int], progress: Progress = no_progress):
        self._recording, self._position, self._offsets, self._progress = recording, start, offsets, progress
        self._file: io.BufferedIOBase | None = None
        self._opened = 0
        self._on_last = False

    def readinto(self, buffer: memoryview) -> int:
        while self._file or self._open_next():
            assert self._file
            try:
                count = self._file.readinto(buffer)
            except (zstd.ZstdError, EOFError) as error:
                raise InputError(f"{self._path} is damaged: {error}") from None
            if count:
                self._position += count
                return count
            self.close()
        return 0

    def close(self) -> None:
        if self._file:
            self._file.close()
            self._file = None

    def _open_next(self) -> bool:
        if not self._offsets or self._position > self._offsets[-1] or self._on_last:
            return False
        for suffix in SUFFIXES:
            self._path = self._recording.segment_path(self._position, suffix)
            with contextlib.suppress(FileNotFoundError):
                self._file = zstd.ZstdFile(self._path) if suffix == COMPRESSED else self._path.open("rb")
                self._on_last = self._position == self._offsets[-1]
                self._progress(self._opened, len(self._offsets))
                self._opened += 1
                return True
        raise InputError(f"recording {self._recording.id} lacks the segment at byte {self._position}")


@dataclass
class Input(Capture):
    """A file's bytes, decompressed."""

    name: str
    _file: io.BufferedIOBase
    _raw: io.BufferedReader | None = None
    progress: Progress = no_progress
    fault: str | None = None
    """Set if its compression ends early. What came before is still read."""

    def __post_init__(self) -> None:
        self._size = os.fstat(self._raw.fileno()).st_size if self._raw and self._raw.seekable() else None
        self._held = b""
        self._position = 0

    def peek(self, count: int) -> bytes:
        held = b""
        while len(held) < count and (chunk := next(self.chunks(), b"")):
            held += chunk
        self.put_back(held)
        return held[:count]

    def put_back(self, data: bytes) -> None:
        self._held = data + self._held

    def readinto(self, buffer: memoryview) -> int:
        if self._held:
            count = min(len(buffer), len(self._held))
            buffer[:count], self._held = self._held[:count], self._held[count:]
            return count
        if not self._raw:
            return self._file.readinto1(buffer)
        try:
            count = self._file.readinto1(buffer)
        except EOFError:
            self.fault = f"the compressed file is cut off, after {self._position} bytes"
            return 0
        except Exception as error:  # each decompressor has errors of its own
            raise InputError(f"cannot read {self.name}: {error}") from None
        self._position += count
        self.progress(self._raw.tell() if self._size else self._position, self._size)
        return count


@dataclass
class CaptureFile(Capture):
    """An input that is known to open with valid metadata."""

    _input: Input
    notes: list[str] = field(default_factory=list)
    original: IO[bytes] | None = None
    """The profile file that it was made from, compressed with zstd."""

    def __post_init__(self) -> None:
        self.name = self._input.name
        self.metadata = self._read_metadata()

    @property
    def fault(self) -> str | None:
        return self._input.fault

    def readinto(self, buffer: memoryview) -> int:
        return self._input.readinto(buffer)

    def _read_metadata(self) -> StreamMetadata:
        framer, opening = Framer(watch={PacketType.STREAM_METADATA}), b""
        try:
            for chunk in self.chunks():
                opening += chunk
                if packets := framer.feed(chunk).packets:
                    assert framer.order
                    self._input.put_back(opening)
                    return read_metadata(packets[0], Layout(framer.order))
                if framer.error:
                    raise framer.error
            if error := framer.cut_off():
                raise error
        except RemoteProtocolError as error:
            if opening.startswith(PacketType.ACK.to_bytes(4, "little") + bytes(4)):
                raise InputError(
                    f"{self.name} holds what a collector sent; give the runtime's outgoing capture file"
                ) from None
            raise InputError(f"{self.name} is not a capture: {error}") from None
        raise InputError(f"cannot read {self.name}: {self.fault}" if self.fault else f"{self.name} is empty")


@contextlib.contextmanager
def open_input(path: Path, progress: Progress = no_progress) -> Iterator[Input]:
    """Plain or compressed, from a file, a pipe or standard input."""
    piped = path == STANDARD_INPUT
    with (
        open(sys.stdin.fileno() if piped else path, "rb", closefd=not piped) as raw,
        xopen(raw, "rb", threads=0) as file,
    ):
        yield Input("standard input" if piped else str(path), cast(io.BufferedIOBase, file), raw, progress)


@contextlib.contextmanager
def open_capture_file(path: Path, progress: Progress = no_progress) -> Iterator[CaptureFile]:
    with open_input(path, progress) as source:
        yield CaptureFile(source)


Opener: TypeAlias = Callable[[Path, Progress], contextlib.AbstractContextManager[CaptureFile]]
"""`open_capture_file`, or the importers' function that also takes profile files."""


def open_capture(
    source: Recording | Path, opener: Opener = open_capture_file
) -> contextlib.AbstractContextManager[Capture]:
    if isinstance(source, Path):
        return opener(source, no_progress)
    if source.start:
        raise InputError(
            f"the first {source.start} bytes of {source.id} were pruned, and a capture cannot do without them"
        )
    return contextlib.closing(Segments(source, 0, source.segments()))
