"""Makes a part from the capture and the checkpoint before it: for the first time, or again if it is damaged.

Rebuilding takes no lock, as the caller may hold one. Each file is replaced whole and the checksums last, so the
worst that another process can do meanwhile is the same work.
"""

import atexit
import contextlib
import filecmp
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from layerscope_protocol.errors import RemoteProtocolError
from layerscope_server.errors import InputError, UnreadableError
from layerscope_server.logs import log
from layerscope_server.store import checksums
from layerscope_server.store.captures import Progress, Segments, no_progress
from layerscope_server.store.comparing import agrees, decodes
from layerscope_server.store.compression import OPTIONS, zstd
from layerscope_server.store.parts import write_part
from layerscope_server.store.recording import CHECKPOINT, Part, Recording, stand_ins
from layerscope_server.text import printable
from layerscope_server.timeline.indexer import Indexer

_SUMMARISED = "spans.parquet", "samples.parquet"


def index_segments(
    recording: Recording,
    parts: list[Part],
    offsets: list[int],
    folder: Path,
    progress: Progress = no_progress,
) -> Indexer:
    """Write the segments at `offsets`, which follow `parts`, into `folder` as one part."""
    previous = parts[-1] if parts else recording.base
    indexer = resume_indexer(previous) if previous else _first_indexer(recording)
    with contextlib.closing(Segments(recording, indexer.summary.bytes, offsets, progress)) as capture:
        try:
            write_part(folder, indexer, indexer.read(capture.readinto))
        except RemoteProtocolError as error:
            raise InputError(f"recording {recording.id} is damaged: {error}") from None
    return indexer


def _first_indexer(recording: Recording) -> Indexer:
    indexer = Indexer()
    with contextlib.suppress(InputError, FileNotFoundError):  # Without its manifest, it is indexed only to be pruned.
        indexer.definitions.reloads.enabled = recording.manifest().folds_loads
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
    if part.path in stand_ins:
        return stand_ins[part.path]
    recording, parts = _up_to(part)
    place = first = len(parts) - 1
    while first and not parts[first - 1].is_sound(CHECKPOINT):
        first -= 1
    for at in range(first, place + 1):  # Each starts from the checkpoint of the one before.
        try:
            with _made_again(recording, parts[:at], parts[at]) as draft:
                _put_in_place(recording, parts[at], draft)
        except InputError as error:
            raise UnreadableError(
                f"{part.path / damaged} is damaged, and cannot be rebuilt until this is restored from a copy: {error}"
            ) from None
    _tell(part, damaged)
    return stand_ins.get(part.path, part.path)


def check_against_capture(part: Part) -> bool:
    """For one without checksums, which it then gets. Its files stay unless one differs. True if that was so."""
    if part.path in stand_ins:
        return False
    recording, parts = _up_to(part)
    with _made_again(recording, parts[:-1], part) as draft:
        made = (path for path in sorted(draft.iterdir()) if path.name != checksums.NAME)
        if damaged := next((path.name for path in made if not agrees(part.path / path.name, path)), None):
            _put_in_place(recording, part, draft)
            _tell(part, damaged)
        else:
            checksums.write(part.path)
    return bool(damaged)


def rebuild_what_cannot_be_read(parts: list[Part]) -> bool:
    """The thorough search, for when a reader has failed. False if nothing was wrong."""
    found = [(part, name) for part in parts if part.path not in stand_ins and (name := _damaged_table(part))]
    for part, name in found:
        rebuilt(part, name)
    return bool(found)


def _damaged_table(part: Part) -> str | None:
    is_old = checksums.read(part.path) is None
    paths = sorted(part.path.glob("*.parquet"))
    return next((path.name for path in paths if not (decodes(path) if is_old else part.is_sound(path.name))), None)


def _up_to(part: Part) -> tuple[Recording, list[Part]]:
    recording = Recording(part.path.parents[1])
    parts = recording.parts()
    if part not in parts:
        raise FileNotFoundError(2, "it has been pruned or removed meanwhile", str(part.path))
    return recording, parts[: parts.index(part) + 1]


@contextlib.contextmanager
def _made_again(recording: Recording, earlier: list[Part], part: Part) -> Iterator[Path]:
    try:
        draft = Path(tempfile.mkdtemp(".draft", ".", part.path.parent))
    except OSError:
        draft = Path(tempfile.mkdtemp(prefix="layerscope-"))
    try:
        if (end := make_part(recording, earlier, part.start, draft).summary.bytes) != part.end:
            raise InputError(f"the segment at byte {part.start} of {recording.id} ends at {end}, not at {part.end}")
        yield draft
    finally:
        if stand_ins.get(part.path) != draft:
            shutil.rmtree(draft)


def _put_in_place(recording: Recording, part: Part, draft: Path) -> None:
    if not draft.name.endswith(".draft"):
        stand_ins[part.path] = draft
        atexit.register(shutil.rmtree, draft, ignore_errors=True)
        return
    if any(filecmp.cmpfiles(draft, part.path, _SUMMARISED, shallow=False)[1:]):
        recording.remove_layer_summaries(after=part.start)  # They may have been made from the damaged bytes.
    for path in sorted(draft.iterdir(), key=lambda path: path.name == checksums.NAME):
        path.replace(part.path / path.name)


def _tell(part: Part, damaged: str) -> None:
    log.warning("%s was damaged, and is rebuilt from the capture", printable(str(part.path / damaged)))
