"""Follows the end of a recording as it grows, at a cost that depends only on what is new."""

import contextlib
import io
import time
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow.parquet as pq

from layerscope_server.store.checking import sound_file
from layerscope_server.store.compression import zstd
from layerscope_server.store.making import resume_indexer
from layerscope_server.store.recording import COMPRESSED, OPEN, SUFFIXES, Recording
from layerscope_server.timeline.codes import SPAN_COLUMNS
from layerscope_server.timeline.indexer import Indexer
from layerscope_server.timeline.samples import SAMPLE_COLUMNS

Columns = dict[str, Any]
"""A table, as an array for each column."""

_LAST_PARTS = 2  # as the very last may be nearly empty


class Follower:
    """It starts from the last parts of the index, and skips to them again whenever it has fallen behind."""

    def __init__(self, recording: Recording) -> None:
        self.indexer = Indexer()
        self.behind = False
        """Whether there was more to read when the time ran out."""
        self.sampled_ns = 0
        """The time of the last counter sample."""
        self.written = time.time()
        """When the capture last grew."""
        self._recording = recording
        self._offset = -1  # of the segment that it is in, or was in last
        self._between = True

    def read(self, deadline: float) -> Iterator[Columns | None]:
        """The spans that have finished since the last call. None stands for a stretch that was skipped."""
        self.behind = False
        while True:
            if self._between:
                if self._exists(self._offset) and not self._exists(self.indexer.summary.bytes):
                    return
                previous = self._offset
                yield from self._move_on()
                if self._offset == previous:
                    return
            with self._open() as (file, growing):
                yield from self._index(file, deadline) if file else ()
            self._between = not (self.behind or growing)
            if not self._between:
                return

    def _exists(self, offset: int) -> bool:
        return any(self._recording.segment_path(offset, suffix).exists() for suffix in SUFFIXES)

    def _move_on(self) -> Iterator[Columns | None]:
        """Only this lists the recording's folders: once for each segment."""
        position = self.indexer.summary.bytes
        parts = [part for part in self._recording.parts()[-_LAST_PARTS:] if part.start >= position]
        last = parts[-1] if parts else self._recording.base
        if last and last.end > position:
            if not parts or parts[0].start > position:
                yield None
            for part in parts:
                with pq.ParquetFile(sound_file(part, "spans.parquet")) as file:
                    table = file.read(use_threads=False)
                yield {name: table[name].to_numpy() for name in SPAN_COLUMNS}
            self.indexer, position = resume_indexer(last), last.end
        self._offset = max((offset for offset in self._recording.segments() if offset <= position), default=-1)

    @contextlib.contextmanager
    def _open(self) -> Iterator[tuple[io.BufferedIOBase | None, bool]]:
        """The segment at the place to read on from, unless it has been pruned, and whether it may still grow."""
        for suffix in SUFFIXES:
            path = self._recording.segment_path(self._offset, suffix)
            try:
                self.written = path.stat().st_mtime
                file = zstd.ZstdFile(path) if suffix == COMPRESSED else path.open("rb")
            except FileNotFoundError:
                continue
            with file:
                file.seek(self.indexer.summary.bytes - self._offset)
                yield file, suffix == OPEN
            return
        yield None, False

    def _index(self, file: io.BufferedIOBase, deadline: float) -> Iterator[Columns]:
        def readinto(buffer: memoryview) -> int:
            count = 0 if self.behind else file.readinto(buffer)
            self.behind |= count == len(buffer) and time.monotonic() >= deadline
            return count

        for batch in self.indexer.read(readinto):
            yield _columns(SPAN_COLUMNS, batch.inferences)
            yield _columns(SPAN_COLUMNS, batch.other_spans)
            self.sampled_ns = int(_columns(SAMPLE_COLUMNS, batch.samples)["time_ns"].max(initial=self.sampled_ns))


def _columns(codes: dict[str, str], data: list[bytes]) -> Columns:
    pairs = zip(codes.items(), data, strict=True)
    return {name: np.frombuffer(column, np.uint8 if code == "B" else np.int64) for (name, code), column in pairs}
