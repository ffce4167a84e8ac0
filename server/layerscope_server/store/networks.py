"""The names of a recording's networks, for lists of many recordings. No span is read."""

import contextlib
import io
from collections.abc import Iterable, Sequence
from pathlib import Path

from layerscope_protocol.errors import RemoteProtocolError
from layerscope_server.errors import InputError
from layerscope_server.store.captures import Segments
from layerscope_server.store.checking import sound_file
from layerscope_server.store.recording import Recording
from layerscope_server.store.snapshot import Snapshot

_MOST_NAMES = 50
_OPENING_BYTES = 1 << 20


def network_names(recording: Recording) -> list[str]:
    """Each once. Until a recording has a part, these are the ones that its first megabyte describes."""
    import pyarrow as pa

    names = []
    with contextlib.suppress(OSError, InputError, RemoteProtocolError, pa.ArrowException):  # A report gives the cause.
        parts = recording.parts()
        names = _in_the_table(sound_file(parts[-1], "networks.parquet")) if parts else _in_the_opening(recording)
    return _each_once(names)


def names_in(snapshots: Sequence[Snapshot]) -> list[str]:
    return _each_once(name for each in snapshots for name in _in_the_table(each.index.definitions("networks")))


def _each_once(names: Iterable[str | None]) -> list[str]:
    return list(dict.fromkeys(filter(None, names)))[:_MOST_NAMES]


def _in_the_table(path: Path) -> list[str | None]:
    import pyarrow.parquet as pq

    with path.open("rb") as file:
        # Reading ahead takes one of Arrow's threads, which aborts the process if it still holds the file at exit.
        return list(pq.ParquetFile(file, pre_buffer=False).read(["name"], use_threads=False)["name"].to_pylist())


def _in_the_opening(recording: Recording) -> list[str | None]:
    from layerscope_server.timeline.indexer import Indexer

    indexer = Indexer()
    with contextlib.closing(Segments(recording, 0, recording.segments()[:1])) as capture:
        size = capture.readinto(memoryview(buffer := bytearray(_OPENING_BYTES)))
    opening = io.BytesIO(buffer[:size])
    for _ in indexer.read(opening.readinto):
        pass
    return [network["name"] for network in indexer.definitions.tables()["networks"]]
