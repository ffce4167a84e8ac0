"""Opens a user's file as a capture, whichever kind its content shows it to be."""

import contextlib
import io
import itertools
import os
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path, PosixPath
from typing import IO, Any

import webencodings

from layerscope_server.errors import InputError
from layerscope_server.importers import formats, logs
from layerscope_server.importers.conversion import Conversion, ProfileText
from layerscope_server.importers.formats import LONGEST_MAGIC, LONGEST_OPENING, BinaryFormat, Format, recognise
from layerscope_server.importers.sheets import Sheets
from layerscope_server.store.captures import STANDARD_INPUT, CaptureFile, Input, Progress, no_progress, open_input
from layerscope_server.store.compression import OPTIONS, zstd

_LONGEST_LOG = 100_000_000
"""Characters before a profile. A small compressed file can hold any number, and each takes time to search."""
_READING_SHARE = 0.75  # of a conversion's time
_STEPS = 1000
_WORKERS = zstd.CompressionParameter.nb_workers
_BESIDE = {**OPTIONS, _WORKERS: min(_WORKERS.bounds()[1], 1)}
"""The original is compressed on a thread of zstd's own, while this one parses it."""


class Joined(PosixPath):
    """A file, with the others that tell of the same run."""

    beside: Sequence[Path] = ()

    @classmethod
    def of(cls, path: Path, beside: Sequence[Path]) -> "Joined":
        self = cls(path)
        self.beside = beside
        return self


@contextlib.contextmanager
def open_file(path: Path, progress: Progress = no_progress, *, keep_original: bool = False) -> Iterator[CaptureFile]:
    with contextlib.ExitStack() as stack:
        source = stack.enter_context(open_input(path, progress))
        if _is_a_capture(source):
            yield CaptureFile(source)
            return
        source.progress = lambda done, total: progress(done, total and round(total / _READING_SHARE))
        original = stack.enter_context(tempfile.TemporaryFile()) if keep_original else None
        with zstd.ZstdFile(original, "w", options=_BESIDE) if original else contextlib.nullcontext() as copy:
            found = _read(source, copy)
        if isinstance(found, Sheets) and isinstance(path, Joined):
            names = [other.name for other in path.beside if _join(found, other)]
            found.networks[0].notes += [f"It is joined with {' and '.join(names)}."] * bool(names)
        conversion = found.conversion(source.name) if isinstance(found, Sheets) else found

        def written(share: float) -> None:
            progress(round(_STEPS * (_READING_SHARE + share * (1 - _READING_SHARE))), _STEPS)

        packets = _PiecesAsFile(conversion.packets(os.path.basename(source.name), written))
        converted = Input(source.name, io.BufferedReader(packets), fault=source.fault)
        yield CaptureFile(converted, conversion.notes, original)


def format_of(path: Path) -> Format | None:
    """Of a profile that is text, in a file that can be read again. Any fault is told when it is read."""
    with contextlib.suppress(InputError, OSError):
        if path != STANDARD_INPUT and path.is_file():
            with open_input(path) as source:
                return None if _is_a_capture(source) else _open_text(source.name, source.chunks())[0]
    return None


def _is_a_capture(source: Input) -> bool:
    """One opens with a packet's header, whose first two bytes are 0."""
    return not source.peek(2).strip(b"\0") and not formats.recognise_binary(source.peek(LONGEST_MAGIC))


def _join(sheets: Sheets, path: Path) -> bool:
    with open_input(path) as source:
        other = _read(source, None)
    first = sheets.networks[0]
    if (
        isinstance(other, Sheets)
        and not (sheets.networks[1:] or other.networks[1:])
        and first.take_in(other.networks[0])
    ):
        first.notes += filter(None, [source.fault])
        return True
    first.notes.append(f"Left out: {path.name}, which is not of the same layers.")
    return False


def _read(source: Input, copy: IO[bytes] | zstd.ZstdFile | None) -> Conversion | Sheets:
    def blocks() -> Iterator[bytes]:
        for block in source.chunks():
            if copy:
                copy.write(block)
            yield block

    if binary := formats.recognise_binary(source.peek(LONGEST_MAGIC)):
        return binary.read(source.name, _whole(source.name, binary, blocks()))
    format_, text = _open_text(source.name, blocks())
    return format_.read(text)


def _whole(name: str, format_: BinaryFormat, blocks: Iterator[bytes]) -> bytes:
    held = io.BytesIO()
    for block in blocks:
        if held.write(block) and held.tell() > format_.longest:
            raise InputError(f"{name} is too long: {format_.title} may have {format_.longest:,} bytes")
    return held.getvalue()


def _open_text(name: str, blocks: Iterator[bytes]) -> tuple[Format, ProfileText]:
    # A kernel's name can hold any bytes.
    chunks, _ = webencodings.iter_decode(blocks, "utf-8", errors="replace")
    where = f"in its first {_LONGEST_LOG:,} characters; if a profile comes later, cut off the log before it"
    allowance = _Allowance(_LONGEST_LOG, f"{_unknown(name)} {where}")
    format_, text = _find_profile(name, logs.plain(allowance.spend(chunks)))
    limit = f"{format_.title} may have {format_.longest:,} characters, with the log after it"
    allowance.left, allowance.refusal = format_.longest, f"{name} is too long: {limit}; profile fewer inferences"
    return format_, text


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
    *others, last = ["a capture", *dict.fromkeys(each.title for each in formats.FORMATS)]
    return f"{name} is not {', '.join(others)} or {last}"


def _find_profile(name: str, chunks: Iterator[str]) -> tuple[Format, ProfileText]:
    """Skip whatever comes before the first opening."""
    text, lines = "", 0
    remarks: dict[Format, list[str]] = {each: [] for each in formats.text_formats()}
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
            raise InputError(_unknown(name) + (_hint(name) or "; text must be UTF-8, or UTF-16 with a byte-order mark"))
    raise InputError(_unknown(name) + _hint(name))


def _hint(name: str) -> str:
    is_a_model = {".onnx", ".xml"} & set(Path(name).suffixes) and not name.endswith(".json")
    return "; for a model, use `layerscope run`" if is_a_model else ""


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
