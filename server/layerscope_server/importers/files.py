"""Opens a user's file as a capture, whichever kind its content shows it to be."""

import contextlib
import io
import itertools
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from layerscope_server.errors import InputError
from layerscope_server.importers.conversion import Conversion, ProfileText
from layerscope_server.importers.formats import FORMATS, LONGEST_OPENING, Format, recognise
from layerscope_server.store.captures import CaptureFile, Input, Progress, no_progress, open_input
from layerscope_server.store.compression import OPTIONS, zstd

_CHUNK = 1 << 16
_READING_SHARE = 0.75  # of a conversion's time
_STEPS = 1000


@contextlib.contextmanager
def open_file(path: Path, progress: Progress = no_progress, *, keep_original: bool = False) -> Iterator[CaptureFile]:
    with contextlib.ExitStack() as stack:
        source = stack.enter_context(open_input(path, progress))
        # A capture opens with a packet's header, whose first two bytes are 0.
        if not source.peek(2).strip(b"\0"):
            yield CaptureFile(source)
            return
        source.progress = lambda done, total: progress(done, total and round(total / _READING_SHARE))
        original = stack.enter_context(tempfile.TemporaryFile()) if keep_original else None
        with zstd.ZstdFile(original, "w", options=OPTIONS) if original else contextlib.nullcontext() as copy:
            conversion = _read(source, copy)

        def written(share: float) -> None:
            progress(round(_STEPS * (_READING_SHARE + share * (1 - _READING_SHARE))), _STEPS)

        packets = _PiecesAsFile(conversion.packets(os.path.basename(source.name), written))
        converted = Input(source.name, io.BufferedReader(packets), fault=source.fault)
        yield CaptureFile(converted, conversion.notes, original)


def _read(source: Input, copy: IO[bytes] | zstd.ZstdFile | None) -> Conversion:
    def blocks() -> Iterator[bytes]:
        for block in source.chunks():
            if copy:
                copy.write(block)
            yield block

    # A kernel's name can hold any bytes.
    with io.TextIOWrapper(io.BufferedReader(_PiecesAsFile(blocks())), encoding="utf-8-sig", errors="replace") as file:
        format_, text = _find_profile(source.name, iter(lambda: file.read(_CHUNK), ""))
        return format_.read(text)


def _find_profile(name: str, chunks: Iterator[str]) -> tuple[Format, ProfileText]:
    """Skip whatever comes before the first opening."""
    text, lines = "", 0
    for chunk in chunks:
        lines += text.count("\n", 0, -LONGEST_OPENING)
        text = text[-LONGEST_OPENING:] + chunk
        if found := recognise(text):
            format_, start = found
            lines += text.count("\n", 0, start)
            prefix = text[:start].rpartition("\n")[2][-LONGEST_OPENING:]
            rest = itertools.chain([text[start:]], chunks)
            return format_, ProfileText(name=name, lines_before=lines, prefix=prefix, chunks=rest)
        if "\0" in chunk:
            hint = "for a model, use `layerscope run`" if ".onnx" in name else "a profile is UTF-8 text"
            raise InputError(f"{name} is not a capture, and not a profile either: {hint}")
    *others, last = ["a capture", *(each.title for each in FORMATS)]
    raise InputError(f"{name} is not {', '.join(others)} or {last}")


class _PiecesAsFile(io.RawIOBase):
    def __init__(self, pieces: Iterator[bytes]) -> None:
        self._pieces = filter(None, pieces)
        self._rest = memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        self._rest = self._rest or memoryview(next(self._pieces, b""))
        count = min(len(buffer), len(self._rest))
        buffer[:count], self._rest = self._rest[:count], self._rest[count:]
        return count
