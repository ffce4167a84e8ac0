"""Opens sources as snapshots, or as the bytes of their streams."""

import contextlib
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

from layerscope_server.archive.index import Downloads
from layerscope_server.archive.reader import Archived, ArchivedCapture, archived_snapshot
from layerscope_server.archive.storage import in_parallel
from layerscope_server.errors import InputError, UnreadableError
from layerscope_server.importers.files import open_file
from layerscope_server.logs import log
from layerscope_server.sources.finding import Source
from layerscope_server.sources.retrying import searched_on_failure, tries
from layerscope_server.store.captures import STANDARD_INPUT, Capture, Progress, no_progress, open_capture
from layerscope_server.store.folder import Store
from layerscope_server.store.missing import lost_files
from layerscope_server.store.recording import Recording
from layerscope_server.store.snapshot import LocalIndex, Snapshot, open_snapshot
from layerscope_server.store.verifying import verify_some
from layerscope_server.text import printable


@contextlib.contextmanager
def open_sources(sources: Sequence[Source], progress: Progress = no_progress) -> Iterator[list[Snapshot]]:
    """A file is indexed now. An archive's tables are fetched only when a question reads them.

    Among several recordings, one that is damaged beyond repair is left out, with a warning.
    """
    if any(isinstance(source, Path) and (source == STANDARD_INPUT or not source.is_file()) for source in sources):
        tries().may_repeat = False
    with contextlib.ExitStack() as stack:
        opened: dict[Source, Snapshot] = {}
        damaged: dict[Source, InputError] = {}
        if archived := [source for source in sources if isinstance(source, Archived)]:
            opened |= _open_archived(stack, archived, damaged)
        if (stored := [source for source in sources if isinstance(source, Recording)]) and sources[1:]:
            opened |= _open_each(stack, stored, damaged, progress)
        for source in sources:
            if not isinstance(source, Archived) and source not in opened and source not in damaged:
                opened[source] = stack.enter_context(open_snapshot(source, progress, open_file))
        if damaged and not opened:
            raise next(iter(damaged.values()))
        _tell_of_damage(opened, damaged, lambda line: log.warning("%s", printable(line)))
        with searched_on_failure(snapshots := [opened[source] for source in sources if source in opened]):
            yield snapshots


@contextlib.contextmanager
def open_store(store: Store, warn: Callable[[str], object]) -> Iterator[list[Snapshot]]:
    """Every recording, newest first. One that is damaged is left out, with a warning."""
    found, unreadable = store.listing()
    damaged = dict[Source, InputError](unreadable.items())
    with contextlib.ExitStack() as stack:
        opened = _open_each(stack, [recording for recording, _ in found], damaged, no_progress)
        _tell_of_damage(opened, damaged, warn)
        with searched_on_failure(snapshots := list(opened.values())):
            yield snapshots


def _tell_of_damage(opened: Iterable[Source], damaged: dict[Source, InputError], warn: Callable[[str], object]) -> None:
    lost = filter(None, (lost_files(source) for source in opened if isinstance(source, Recording)))
    lines = [f"A recording is left out: {problem}" for problem in damaged.values()]
    lines += (f"The index answers, but could not be rebuilt: {problem}" for problem in lost)
    for line in filter(tries().is_news, lines):
        warn(line)


def _open_archived(
    stack: contextlib.ExitStack, archived: Sequence[Archived], damaged: dict[Source, InputError]
) -> dict[Source, Snapshot]:
    downloads = Downloads(Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="layerscope-"))))
    known = tries().beyond_repair

    def open_one(source: Archived) -> Snapshot | InputError:
        try:
            return known.get(source.url) or archived_snapshot(source, downloads)
        except UnreadableError as error:
            return error

    remote = any(source.inventory.storage.remote for source in archived)
    results = list(zip(archived, in_parallel(open_one, archived, remote=remote), strict=True))
    damaged.update((source, result) for source, result in results if isinstance(result, InputError))
    return {source: result for source, result in results if isinstance(result, Snapshot)}


def _open_each(
    stack: contextlib.ExitStack,
    recordings: Sequence[Recording],
    damaged: dict[Source, InputError],
    progress: Progress,
) -> dict[Source, Snapshot]:
    """Damage that cannot be put right is found now, while the others can still do without that recording."""
    opened: dict[Source, Snapshot] = {}
    verify_some(recordings)
    for recording in recordings:
        try:
            if known := tries().beyond_repair.get(recording.id):
                raise known
            snapshot = stack.enter_context(open_snapshot(recording, progress, verifying=False))
            assert isinstance(snapshot.index, LocalIndex)
            snapshot.index.check()
            opened[recording] = snapshot
        except InputError as error:
            damaged[recording] = error
        except FileNotFoundError as error:
            if recording.path.exists():  # or else it was removed just now
                damaged[recording] = InputError(f"{error.filename} is missing")
    return opened


def open_stream(source: Source) -> contextlib.AbstractContextManager[Capture]:
    if isinstance(source, Archived):
        return contextlib.nullcontext(ArchivedCapture(source))
    return open_capture(source, open_file)
