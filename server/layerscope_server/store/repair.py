"""Brings a recording that no writer holds back to sealed segments. Callers hold the capture folder's lock."""

import contextlib
import itertools
import os
from pathlib import Path

from layerscope_protocol.fields import ByteOrder
from layerscope_protocol.framing import Framer, PacketType
from layerscope_server.store.manifest import Manifest
from layerscope_server.store.recording import COMPRESSED, OPEN, SEALED, Recording


def seal(recording: Recording, offset: int) -> None:
    path = recording.segment_path(offset, OPEN)
    if path.stat().st_size:
        path.rename(recording.segment_path(offset, SEALED))
    else:
        path.unlink()


def repair(recording: Recording, manifest: Manifest) -> None:
    """A resumable stream loses whatever is not whole, as its sender still has that. Any other keeps every byte."""
    if manifest.stream_digest:
        _reopen_after_a_hole(recording)
    for offset in recording.segments(OPEN):
        if manifest.stream_digest:
            trim_to_whole_packets(recording.segment_path(offset, OPEN), manifest.byte_order)
        seal(recording, offset)


def _reopen_after_a_hole(recording: Recording) -> None:
    """A power cut can keep a later segment and shorten an earlier one. None of that was confirmed."""
    paths = [
        (offset, path)
        for offset in recording.segments(OPEN, SEALED)
        for suffix in (OPEN, SEALED)
        if (path := recording.segment_path(offset, suffix)).exists()
    ]
    for place, ((offset, path), (following, _)) in enumerate(itertools.pairwise(paths)):
        if offset + path.stat().st_size < following and not recording.segment_path(offset, COMPRESSED).exists():
            for _, later in paths[place + 1 :]:
                later.unlink()
            path.rename(recording.segment_path(offset, OPEN))
            return


def trim_to_whole_packets(path: Path, order: ByteOrder) -> int:
    """Gives the size that is left."""
    framer = Framer(order, watch={PacketType.STREAM_METADATA})
    with path.open("rb") as file:
        raws = (raw for chunk in iter(lambda: file.read(1 << 20), b"") for raw in framer.feed(chunk).packets)
        # Blocks that a power cut left unwritten read as zeros, which look like empty metadata.
        zeros = next((raw.offset for raw in raws if not raw.body), None)
    size = framer.offset if zeros is None else zeros
    if size < path.stat().st_size:
        os.truncate(path, size)
    return size


def stream_size(recording: Recording) -> int:
    parts = recording.parts()
    if not (tail := recording.unindexed(parts)):
        return parts[-1].end if parts else recording.start
    with contextlib.suppress(FileNotFoundError):
        return tail[-1] + recording.segment_path(tail[-1], SEALED).stat().st_size
    from layerscope_server.store.compression import size_inside  # A relay has no zstd.

    return tail[-1] + size_inside(recording.segment_path(tail[-1], COMPRESSED))
