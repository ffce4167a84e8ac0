"""One runtime's stream on the device's disk, until a collector has confirmed it."""

import bisect
import contextlib
import dataclasses
import io
import itertools
import secrets
import shutil
import threading
from pathlib import Path

from layerscope_protocol.fields import ByteOrder
from layerscope_protocol.framing import Framer
from layerscope_protocol.link import STREAM_ID_SIZE
from layerscope_server.logs import log
from layerscope_server.relay.definition_finder import DefinitionFinder
from layerscope_server.store.files import append_whole, read_json, write_json
from layerscope_server.store.manifest import Ending, Manifest, check_format
from layerscope_server.store.repair import trim_to_whole_packets
from layerscope_server.text import plural

OVERHEAD = 16 << 10
"""What a spool's folder and small files are taken to use."""
# How many eighths of the budget may be in use.
_ALL = 8
_SPANS_FIT = 7  # the last eighth is kept for definitions, and for new runtimes
_GAP_ENDS = 6  # a gap goes on until there is room to spare, or a full spool would keep only scraps of inferences
_ROOMY = 4  # past this, the collector is asked to confirm at once

_REFUSED = "The relay's spool was full, so "
_INTERRUPTED = "The relay was killed while this runtime was attached. All that it had received is here."


class SpoolBudget:
    """The bytes that all spools share."""

    def __init__(self, limit: int) -> None:
        self.limit, self.used = limit, 0
        self.segment_bytes = min(4 << 20, limit // 16)

    def has_room(self, size: int, eighths: int = _ALL) -> bool:
        return self.used + size <= self.limit * eighths // _ALL


class Spool:
    """A relay's `Sink`: a folder of segments, with a second copy of the stream's definitions.

    Segments are named by their offset in what the runtime sent, less any gaps. If the collector cannot resume, the
    stream starts again: the definitions, and then the segments from `_base` on. Offsets that pass in and out of
    here are the stream's, and all others are the segments'.
    """

    def __init__(self, folder: Path, manifest: Manifest, opening: bytes, budget: SpoolBudget) -> None:
        self.path = folder / secrets.token_hex(6)
        self.manifest, self.opening, self._budget = manifest, opening, budget
        self.manifest_changed = False
        self.id_unsaved = False
        self._saving = threading.Lock()
        self.stream_id = secrets.token_bytes(STREAM_ID_SIZE)
        self.size = 0
        self.is_compact = False  # whether its runtime has been told that it may send compact packets
        self.refused = 0  # later runtimes that the relay had no room for
        self._base = 0  # where the current stream starts in the segments
        self._prelude = 0  # how many bytes of definitions it opens with
        self._confirmed = 0
        self._definitions_size = 0
        self._segments = [0]
        self._file: io.FileIO | None = None
        self._finder = DefinitionFinder(manifest.byte_order)
        self._in_gap = False
        budget.used += OVERHEAD

    def create(self) -> None:
        self.path.mkdir(0o700)  # the stream's id is a secret
        self._definitions.touch()
        self._segment(0).touch()
        self.save_manifest()

    @classmethod
    def load(cls, path: Path, budget: SpoolBudget) -> "Spool":
        """One that an earlier relay left."""
        saved = read_json(path / "spool.json")
        check_format(saved["manifest"].get("format"), path)
        manifest = Manifest(**saved["manifest"])
        segments, size = _repair_segments(path, manifest.byte_order)
        definitions_size = trim_to_whole_packets(path / "definitions.bin", manifest.byte_order)
        self = cls(path.parent, manifest, bytes.fromhex(saved["opening"]), budget)
        self.path = path
        self.stream_id = bytes.fromhex(saved["stream_id"])
        self.size = size
        self.refused, self.is_compact = saved["refused"], saved.get("compact", False)
        self._base, self._prelude = saved["base"], saved["prelude"]
        self._confirmed = max(segments[0], self._base)
        self._definitions_size = definitions_size
        self._segments = segments
        budget.used += size - segments[0] + definitions_size
        if manifest.ending is None:
            manifest.ending = Ending.INTERRUPTED
            manifest.notes.append(_INTERRUPTED)
        return self

    @property
    def id(self) -> str:
        return self.path.name

    @property
    def _definitions(self) -> Path:
        return self.path / "definitions.bin"

    def _segment(self, offset: int) -> Path:
        return _segment_path(self.path, offset)

    def _to_stream(self, segment_offset: int) -> int:
        return segment_offset - self._base + self._prelude

    def _from_stream(self, stream_offset: int) -> int:
        return stream_offset - self._prelude + self._base

    # The runtime's side.

    def append(self, packets: bytes | memoryview) -> None:
        """After the metadata, this never raises: what cannot be kept is a gap, and definitions go last."""
        data = bytes(packets)
        whole = len(Framer(self.manifest.byte_order, watch=()).feed(data).data)
        data = data[:whole]  # the runtime may have died in mid-packet
        definitions = self._finder.find(data)
        eighths = _GAP_ENDS if self._in_gap else _SPANS_FIT
        if self._budget.has_room(len(data), eighths) and self._write(data):
            if self._in_gap:
                log.info("%s: the spool has room again", self.id)
            self._in_gap = False
        elif self._budget.has_room(2 * len(definitions)) and self._write(definitions):  # twice, with their copy
            self._note_gap(len(data) - len(definitions))
        else:
            self._note_gap(len(data))
        if definitions and self._budget.has_room(len(definitions)):
            with contextlib.suppress(OSError), io.FileIO(self._definitions, "a") as file:
                append_whole(file, definitions)
                self._definitions_size += len(definitions)
                self._budget.used += len(definitions)

    def _write(self, data: bytes) -> bool:
        try:
            if self.size - self._segments[-1] >= self._budget.segment_bytes:
                self._start_segment()
            self._file = self._file or io.FileIO(self._segment(self._segments[-1]), "a")
            append_whole(self._file, data)
        except OSError as error:
            if not self.size:
                raise
            if not self._in_gap:
                log.error("%s: cannot write to the spool: %s", self.id, error.strerror)
            return False
        self.size += len(data)
        self._budget.used += len(data)
        return True

    def _start_segment(self) -> None:
        self._segment(self.size).touch()
        self.close()
        self._segments.append(self.size)

    def _note_gap(self, size: int) -> None:
        if size and not self._in_gap:
            log.warning("%s: the spool is full, so the recording will have a gap", self.id)
            self._in_gap = True
            self.manifest.gaps += 1
        self.manifest.gap_bytes += size
        self.manifest_changed |= size > 0

    def note_refusal(self) -> None:
        self.refused += 1
        note = f"{_REFUSED}{plural(self.refused, 'later runtime')} went unrecorded."
        other_notes = [each for each in self.manifest.notes if not each.startswith(_REFUSED)]
        self.manifest.notes = [*other_notes, note]

    def seal_if_due(self) -> None:
        """Segments here are cut by size alone."""

    def save_manifest(self) -> None:
        with self._saving:  # both sides call this, each on a thread
            self.manifest_changed = False
            saved = {
                "stream_id": self.stream_id.hex(),
                "opening": self.opening.hex(),
                "base": self._base,
                "prelude": self._prelude,
                "refused": self.refused,
                "compact": self.is_compact,
                "manifest": dataclasses.asdict(self.manifest),
            }
            write_json(self.path / "spool.json", saved)

    def finish(self, ending: Ending, fault: str | None = None) -> None:
        if fault:
            self.manifest.notes.append(f"The relay ended the recording early: {fault}.")
        self.manifest.ending = ending
        self.save_manifest()

    def close(self) -> None:
        if self._file:
            self._file.close()
            self._file = None

    # The collector's side.

    @property
    def start(self) -> int:
        """The lowest offset that can still be sent."""
        return 0 if self._segments[0] <= self._base else self._to_stream(self._segments[0])

    @property
    def end(self) -> int:
        return self._to_stream(self.size)

    @property
    def short_of_room(self) -> bool:
        """Whether a confirm would help, now rather than in its own time."""
        return self._confirmed < self.size and not self._budget.has_room(0, _ROOMY)

    def locate(self, offset: int) -> tuple[Path, int, int]:
        """The file that has the stream at `offset`, the position there, and how much of the stream follows in it."""
        if offset < self._prelude:
            return self._definitions, offset, self._prelude - offset
        wanted = self._from_stream(offset)
        following = bisect.bisect_right(self._segments, wanted)
        segment_start = self._segments[following - 1]
        segment_end = self._segments[following] if following < len(self._segments) else self.size
        return self._segment(segment_start), wanted - segment_start, segment_end - wanted

    def confirm(self, offset: int) -> None:
        """The collector has the stream up to `offset`, so the segments before that can go."""
        self._confirmed = max(self._confirmed, min(self.size, self._from_stream(offset)))
        with contextlib.suppress(OSError):  # the next confirm tries again
            # Many quiet runtimes, each with a segment that never fills, must not use up the budget.
            if self._confirmed == self.size > self._segments[-1] and not self._budget.has_room(0, _ROOMY):
                self._start_segment()
            while len(self._segments) > 1 and self._segments[1] <= self._confirmed:
                self._segment(self._segments[0]).unlink()
                first = self._segments.pop(0)
                self._budget.used -= self._segments[0] - first

    def start_new_stream(self) -> None:
        """The caller saves the manifest before the new id is used."""
        self.id_unsaved = True
        self.stream_id = secrets.token_bytes(STREAM_ID_SIZE)
        self._base = self._confirmed
        self._prelude = self._definitions_size if self._confirmed else 0

    def remove(self) -> None:
        self.close()
        with contextlib.suppress(OSError):
            (self.path / "spool.json").unlink()
        shutil.rmtree(self.path, ignore_errors=True)
        self._budget.used -= OVERHEAD + self.size - self._segments[0] + self._definitions_size


def _segment_path(folder: Path, offset: int) -> Path:
    return folder / f"{offset:016d}.bin"


def _repair_segments(folder: Path, order: ByteOrder) -> tuple[list[int], int]:
    """Gives the offsets of the segments that join up, and where their whole packets end."""
    offsets = sorted(int(file.stem) for file in folder.glob("[0-9]*.bin"))
    if not offsets:
        raise ValueError("it has no segments")
    joined = offsets[:1]
    for offset, following in itertools.pairwise(offsets):
        if offset + _segment_path(folder, offset).stat().st_size < following:
            break  # a power cut can shorten any of them
        joined.append(following)
    last = joined[-1]
    return joined, last + trim_to_whole_packets(_segment_path(folder, last), order)
