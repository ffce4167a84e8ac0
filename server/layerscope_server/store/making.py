"""Makes a part from the capture and the checkpoint before it: for the first time, or again if it is damaged.

Rebuilding takes no lock, as the caller may hold one. Each file is replaced whole and the checksums last, so the
worst that another process can do meanwhile is the same work.
"""

import atexit
import contextlib
import shutil
import tempfile
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from layerscope_protocol.errors import RemoteProtocolError
from layerscope_server.errors import InputError
from layerscope_server.logs import log
from layerscope_server.store import checksums
from layerscope_server.store.captures import Progress, Segments, no_progress
from layerscope_server.store.compression import OPTIONS, zstd
from layerscope_server.store.parts import write_part
from layerscope_server.store.recording import CHECKPOINT, Part, Recording
from layerscope_server.text import printable
from layerscope_server.timeline.indexer import Indexer

_stand_ins: dict[Path, Path] = {}
"""For the parts of a store that cannot be written."""


def index_segments(
    recording: Recording,
    parts: list[Part],
    offsets: list[int],
    folder: Path,
    progress: Progress = no_progress,
) -> Indexer:
    """Write the segments at `offsets`, which follow `parts`, into `folder` as one part."""
    previous = parts[-1] if parts else recording.base
    indexer = resume_indexer(previous) if previous else Indexer()
    with contextlib.closing(Segments(recording, indexer.summary.bytes, offsets, progress)) as capture:
        try:
            write_part(folder, indexer, indexer.read(capture.readinto))
        except RemoteProtocolError as error:
            raise InputError(f"recording {recording.id} is damaged: {error}") from None
    return indexer


def make_part(recording: Recording, earlier: list[Part], offset: int, folder: Path) -> Indexer:
    """Of the one segment at `offset`, with all that a stored part has."""
    indexer = index_segments(recording, earlier, [offset], folder)
    with zstd.ZstdFile(folder / CHECKPOINT, "w", options=OPTIONS) as checkpoint:
        checkpoint.writelines(indexer.checkpoint())
    checksums.write(folder)
    return indexer


def resume_indexer(part: Part) -> Indexer:
    try:
        return _resumed(
            (part.path if part.is_base or part.is_sound(CHECKPOINT) else rebuilt(part, CHECKPOINT)) / CHECKPOINT
        )
    except (zstd.ZstdError, EOFError, ValueError, TypeError, KeyError, FileNotFoundError) as error:
        if part.is_base and part.path.exists():
            remedy = "it stands for what was pruned, so only a copy can replace it, and the capture needs it"
            raise InputError(f"{part.path / CHECKPOINT} is damaged ({error}); {remedy}") from None
    return _resumed(rebuilt(part, CHECKPOINT) / CHECKPOINT)  # An old part has no checksum that would have told.


def _resumed(path: Path) -> Indexer:
    with zstd.ZstdFile(path) as checkpoint:
        return Indexer(checkpoint)


def rebuilt(part: Part, damaged: str) -> Path:
    """The folder that now has the part's files. `damaged` is the name of one that was not as it should be."""
    if part.path in _stand_ins:
        return _stand_ins[part.path]
    recording = Recording(part.path.parents[1])
    parts = recording.parts()
    if part not in parts:
        raise FileNotFoundError(2, "it has been pruned or removed meanwhile", str(part.path))
    place = first = parts.index(part)
    while first and not parts[first - 1].is_sound(CHECKPOINT):
        first -= 1
    for at in range(first, place + 1):  # Each starts from the checkpoint of the one before.
        try:
            _make_again(recording, parts[:at], parts[at])
        except InputError as error:
            raise InputError(
                f"{part.path / damaged} is damaged, and cannot be rebuilt until this is restored from a copy: {error}"
            ) from None
    log.warning("%s was damaged, and is rebuilt from the capture", printable(str(part.path / damaged)))
    return _stand_ins.get(part.path, part.path)


def _make_again(recording: Recording, earlier: list[Part], part: Part) -> None:
    try:
        draft, writable = Path(tempfile.mkdtemp(".draft", ".", part.path.parent)), True
    except OSError:
        draft, writable = Path(tempfile.mkdtemp(prefix="layerscope-")), False
    try:
        if (end := make_part(recording, earlier, part.start, draft).summary.bytes) != part.end:
            raise InputError(f"the segment at byte {part.start} of {recording.id} ends at {end}, not at {part.end}")
        if writable:
            for path in sorted(draft.iterdir(), key=lambda path: path.name == checksums.NAME):
                path.replace(part.path / path.name)
        else:
            _stand_ins[part.path] = draft
            atexit.register(shutil.rmtree, draft, ignore_errors=True)
    finally:
        if _stand_ins.get(part.path) != draft:
            shutil.rmtree(draft)


def rebuild_what_cannot_be_read(parts: list[Part]) -> bool:
    """The thorough search, for when an engine has complained. False if nothing was wrong."""
    found = [(part, name) for part in parts if (name := _damaged_table(part))]
    for part, name in found:
        rebuilt(part, name)
    return bool(found)


def _damaged_table(part: Part) -> str | None:
    is_old = checksums.read(part.path) is None
    paths = sorted(part.path.glob("*.parquet"))
    return next((path.name for path in paths if not (_decodes(path) if is_old else part.is_sound(path.name))), None)


def _decodes(path: Path) -> bool:
    try:
        with pq.ParquetFile(path) as file:
            return sum(map(len, file.iter_batches())) == int(file.metadata.num_rows)
    except (OSError, ValueError, pa.ArrowException):
        return False
