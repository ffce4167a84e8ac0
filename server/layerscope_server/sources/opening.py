"""Opens sources as snapshots, or as the bytes of their streams."""

import contextlib
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from layerscope_server.archive.reader import Archived, ArchivedCapture, Downloads, archived_snapshot
from layerscope_server.archive.storage import in_parallel
from layerscope_server.errors import InputError
from layerscope_server.importers.files import open_file
from layerscope_server.sources.finding import Source
from layerscope_server.store.captures import Capture, Progress, no_progress, open_capture
from layerscope_server.store.folder import Store
from layerscope_server.store.snapshot import Snapshot, open_snapshot


@contextlib.contextmanager
def open_sources(sources: Sequence[Source], progress: Progress = no_progress) -> Iterator[list[Snapshot]]:
    """A file is indexed now. An archive's tables are fetched only when a question reads them."""
    with contextlib.ExitStack() as stack:
        opened: dict[Source, Snapshot] = {}
        if archived := [source for source in sources if isinstance(source, Archived)]:
            downloads = Downloads(Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="layerscope-"))))
            remote = any(source.inventory.storage.remote for source in archived)
            snapshots = in_parallel(lambda source: archived_snapshot(source, downloads), archived, remote=remote)
            opened.update(zip(archived, snapshots, strict=True))
        for source in sources:
            if not isinstance(source, Archived):
                opened[source] = stack.enter_context(open_snapshot(source, progress, open_file))
        yield [opened[source] for source in sources]


@contextlib.contextmanager
def open_store(store: Store, warn: Callable[[str], object]) -> Iterator[list[Snapshot]]:
    """Every recording, newest first. One that is damaged is left out, with a warning."""
    found, damaged = store.listing()
    with contextlib.ExitStack() as stack:
        snapshots = []
        for recording, _ in found:
            with contextlib.suppress(FileNotFoundError):  # removed just now
                try:
                    snapshots.append(stack.enter_context(open_snapshot(recording)))
                except InputError as error:
                    damaged.append(error)
        for problem in damaged:
            warn(f"A recording is left out: {problem}")
        yield snapshots


def open_stream(source: Source) -> contextlib.AbstractContextManager[Capture]:
    if isinstance(source, Archived):
        return contextlib.nullcontext(ArchivedCapture(source))
    return open_capture(source, open_file)
