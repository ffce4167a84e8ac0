"""Opens sources as snapshots, or as the bytes of their streams."""

import contextlib
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from layerscope_server.archive.reader import Archived, ArchivedCapture, Downloads, archived_snapshot
from layerscope_server.archive.storage import in_parallel
from layerscope_server.errors import InputError
from layerscope_server.importers.files import open_file
from layerscope_server.logs import log
from layerscope_server.sources.finding import Source
from layerscope_server.store.captures import Capture, Progress, no_progress, open_capture
from layerscope_server.store.folder import Store
from layerscope_server.store.recording import Recording
from layerscope_server.store.snapshot import LocalIndex, Snapshot, open_snapshot
from layerscope_server.text import printable


@contextlib.contextmanager
def open_sources(sources: Sequence[Source], progress: Progress = no_progress) -> Iterator[list[Snapshot]]:
    """A file is indexed now. An archive's tables are fetched only when a question reads them.

    Among several of a store's recordings, one that is damaged beyond repair is left out, with a warning.
    """
    with contextlib.ExitStack() as stack:
        opened: dict[Source, Snapshot] = {}
        if archived := [source for source in sources if isinstance(source, Archived)]:
            downloads = Downloads(Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="layerscope-"))))
            remote = any(source.inventory.storage.remote for source in archived)
            snapshots = in_parallel(lambda source: archived_snapshot(source, downloads), archived, remote=remote)
            opened.update(zip(archived, snapshots, strict=True))
        if (stored := [source for source in sources if isinstance(source, Recording)])[1:]:
            damaged: dict[Recording, InputError] = {}
            opened.update(_open_each(stack, stored, damaged, progress).items())
            if damaged and not opened:
                raise next(iter(damaged.values()))
            for problem in damaged.values():
                log.warning("%s", printable(f"A recording is left out: {problem}"))
            sources = [source for source in sources if source not in damaged]
        for source in sources:
            if not isinstance(source, Archived) and source not in opened:
                opened[source] = stack.enter_context(open_snapshot(source, progress, open_file))
        yield [opened[source] for source in sources]


@contextlib.contextmanager
def open_store(store: Store, warn: Callable[[str], object]) -> Iterator[list[Snapshot]]:
    """Every recording, newest first. One that is damaged is left out, with a warning."""
    found, damaged = store.listing()
    with contextlib.ExitStack() as stack:
        opened = _open_each(stack, [recording for recording, _ in found], damaged, no_progress)
        for problem in (damaged | store.without_a_manifest()).values():
            warn(f"A recording is left out: {problem}")
        yield list(opened.values())


def _open_each(
    stack: contextlib.ExitStack,
    recordings: Sequence[Recording],
    damaged: dict[Recording, InputError],
    progress: Progress,
) -> dict[Recording, Snapshot]:
    """Damage that cannot be put right is found now, while the others can still do without that recording."""
    opened = {}
    for recording in recordings:
        try:
            snapshot = stack.enter_context(open_snapshot(recording, progress))
            assert isinstance(snapshot.index, LocalIndex)
            snapshot.index.check()
            opened[recording] = snapshot
        except InputError as error:
            damaged[recording] = error
        except FileNotFoundError as error:
            if recording.manifest_path.exists():  # or else it was removed just now
                damaged[recording] = InputError(f"{error.filename} is missing")
    return opened


def open_stream(source: Source) -> contextlib.AbstractContextManager[Capture]:
    if isinstance(source, Archived):
        return contextlib.nullcontext(ArchivedCapture(source))
    return open_capture(source, open_file)
