"""Adds a capture file to a store."""

import shutil
from pathlib import Path

from layerscope_protocol.framing import Framer
from layerscope_server.store.appender import Appender
from layerscope_server.store.captures import Opener, Progress, no_progress, open_capture_file
from layerscope_server.store.files import replacing
from layerscope_server.store.folder import Store
from layerscope_server.store.indexing import compress_next, index_next
from layerscope_server.store.manifest import Ending, Manifest
from layerscope_server.store.recording import Recording

ORIGINAL = "original.zst"


def import_capture(
    store: Store,
    path: Path,
    progress: Progress = no_progress,
    opener: Opener = open_capture_file,
    *,
    made_here: str | None = None,
) -> Recording:
    """Every byte of the file is kept, unreadable ones too. If this raises, there is no recording.

    `made_here` is the name to list it under, if this process has only just recorded the file.
    """
    with opener(path, progress) as capture:
        store.create()
        manifest = Manifest.for_stream(capture.metadata, capture.name)
        if made_here:
            manifest.peer, manifest.process = "run", made_here
            manifest.note_this_host()
        appender = Appender(store, manifest, _catch_up)
        try:
            framer = Framer(watch=())
            for chunk in capture.chunks():
                if framer.error:
                    appender.append(chunk)
                    continue
                held = framer.pending
                whole = framer.feed(chunk).data
                appender.append(held + chunk if framer.error else whole)
            appender.append(framer.pending)
            appender.manifest.notes += capture.notes
            if capture.original:
                capture.original.seek(0)
                with replacing(appender.recording.path / ORIGINAL) as draft, draft.open("wb") as kept:
                    shutil.copyfileobj(capture.original, kept)
            appender.finish(Ending.CLOSED if made_here else Ending.IMPORTED, capture.fault)
            _catch_up(appender.recording)
        except BaseException:
            appender.close()
            shutil.rmtree(appender.recording.path)
            raise
    return appender.recording


def _catch_up(recording: Recording) -> None:
    while index_next(recording) or compress_next(recording):
        pass
