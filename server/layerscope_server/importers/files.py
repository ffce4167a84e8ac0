"""Opens a user's file as a capture, whichever kind its content shows it to be."""

import contextlib
import io
import itertools
import os
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import webencodings

from layerscope_server.errors import InputError
from layerscope_server.importers import logs
from layerscope_server.importers.conversion import Conversion, ProfileText
from layerscope_server.importers.formats import FORMATS, LONGEST_OPENING, Format, recognise
from layerscope_server.store.captures import CaptureFile, Input, Progress, no_progress, open_input
from layerscope_server.store.compression import OPTIONS, zstd

_LONGEST_LOG = 100_000_000
"""Characters before a profile. A small compressed file can hold any number, and each takes time to search."""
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
    chunks, _ = webencodings.iter_decode(blocks(), "utf-8", errors="replace")
    where = f"in its first {_LONGEST_LOG:,} characters; if a profile comes later, cut off the log before it"
    allowance = _Allowance(_LONGEST_LOG, f"{_unknown(source.name)} {where}")
    format_, text = _find_profile(source.name, logs.plain(allowance.spend(chunks)))
    limit = f"{format_.title} may have {format_.longest:,} characters, with the log after it"
    allowance.left, allowance.refusal = format_.longest, f"{source.name} is too long: {limit}; profile fewer inferences"
    return format_.read(text)


@dataclass
class _Allowance:
    """How many more characters may be read. Those that are then taken off, such as colour codes, count too."""

    left: float
    refusal: str

    def spend(self, chunks: Iterator[str]) -> Iterator[str]:
        for chunk in chunks:
            if self.left <= 0:
                raise InputError(self.refusal)
            self.left -= len(chunk)
            yield chunk


def _unknown(name: str) -> str:
    *others, last = ["a capture", *(each.title for each in FORMATS)]
    return f"{name} is not {', '.join(others)} or {last}"


def _find_profile(name: str, chunks: Iterator[str]) -> tuple[Format, ProfileText]:
    """Skip whatever comes before the first opening."""
    text, lines = "", 0
    remarks: dict[Format, list[str]] = {each: [] for each in FORMATS}
    for chunk in chunks:
        kept = text[-LONGEST_OPENING:]
        lines += text.count("\n", 0, -LONGEST_OPENING)
        text = kept + chunk
        found = recognise(text)
        skipped = text[: found[1]] if found else text
        for each, theirs in remarks.items():
            if each.remark:
                theirs += (match[0] for match in each.remark.finditer(skipped) if match.end() > len(kept))
        if found:
            format_, start = found
            prefix = skipped.rpartition("\n")[2][-LONGEST_OPENING:]
            rest = logs.unstamped(prefix, itertools.chain([text[start:]], chunks))
            lines += skipped.count("\n")
            return format_, ProfileText(name=name, lines_before=lines, remarks=remarks[format_], chunks=rest)
        if "\0" in chunk:
            encodings = "a profile is text in UTF-8, or in UTF-16 with a byte-order mark"
            hint = "for a model, use `layerscope run`" if ".onnx" in name else encodings
            raise InputError(f"{name} is not a capture, and not a profile either: {hint}")
    raise InputError(_unknown(name))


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
