"""The work that follows appending: recovering, indexing and compressing a recording's segments.

Each step takes the lock on the capture folder, and ends in one rename. So any number of processes may
take steps, and any of them may be killed. Only compression waits for the disk, and it syncs the segment's
part too; so a power cut can damage only the parts of segments that are not yet compressed.
"""

import os
import shutil
import time
from collections.abc import Callable

from layerscope_server.logs import log
from layerscope_server.store.checking import summary_of
from layerscope_server.store.compression import OPTIONS, zstd
from layerscope_server.store.files import locked, replacing, sync
from layerscope_server.store.making import make_part
from layerscope_server.store.manifest import Ending, Manifest
from layerscope_server.store.recording import COMPRESSED, OPEN, SEALED, Recording
from layerscope_server.store.repair import repair
from layerscope_server.timeline.summary import Summary


def recover(recording: Recording) -> None:
    """Close a recording whose writer was killed, and discard the parts that a power cut may have damaged."""
    with locked(recording.capture):
        booted = time.time() - time.monotonic()
        for offset in recording.segments(SEALED):
            for part in recording.index.glob(f"{offset:016d}-*"):
                if part.stat().st_mtime < booted:
                    shutil.rmtree(part)
        manifest = recording.manifest()
        if manifest.ending is None:
            return
        repair(recording, manifest)
        if Manifest.read(recording.manifest_path).ending is None:
            manifest.write(recording.manifest_path)
            log.info("%s: recovered, as it was %s", recording.id, Ending.INTERRUPTED)


def index_next(recording: Recording, on_indexed: Callable[[Summary, Summary], None] = lambda *_: None) -> bool:
    """Index one sealed segment, and tell of the summaries before and after it. False if none was waiting."""
    with locked(recording.capture):
        parts = recording.parts()
        waiting = recording.unindexed(parts)[:1]
        if not waiting or recording.segment_path(waiting[0], OPEN).exists():
            return False
        draft = recording.index / "draft"
        shutil.rmtree(draft, ignore_errors=True)
        draft.mkdir(parents=True)
        indexer = make_part(recording, parts, waiting[0], draft)
        draft.rename(recording.part_path(waiting[0], indexer.summary.bytes))
        recording.remove_outdated()
        previous = parts[-1] if parts else recording.base
        before = summary_of(previous) if previous else Summary()
    on_indexed(before, indexer.summary)
    for problem in indexer.summary.problems[len(before.problems) :]:
        log.warning("%s: %s", recording.id, problem)
    return True


def note_a_limit(recording: Recording) -> None:
    """A live sender is refused as it meets a limit. One that had already gone must not look as if all was well."""
    with locked(recording.capture):
        manifest, parts = recording.manifest(), recording.parts()
        if manifest.ending == Ending.CLOSED and parts and (limit := summary_of(parts[-1]).over_limit):
            manifest.ending, manifest.fault = Ending.FAULT, limit
            manifest.write(recording.manifest_path)


def compress_next(recording: Recording) -> bool:
    """Compress one sealed segment. False if none was waiting."""
    with locked(recording.capture):
        for draft in recording.capture.glob(".*.draft"):
            draft.unlink()
        for offset in recording.segments(SEALED)[:1]:
            for path in recording.index.glob(f"{offset:016d}-*/*"):
                sync(path)
            plain = recording.segment_path(offset, SEALED)
            with (
                replacing(recording.segment_path(offset, COMPRESSED)) as draft,
                plain.open("rb") as source,
                zstd.ZstdFile(draft, "w", options=OPTIONS) as target,
            ):
                shutil.copyfileobj(source, target, 1 << 20)
            written = plain.stat().st_mtime  # which is what pruning goes by
            os.utime(recording.segment_path(offset, COMPRESSED), (written, written))
            sync(recording.capture)
            plain.unlink()
            return True
    return False
