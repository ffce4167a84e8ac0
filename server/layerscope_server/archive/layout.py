"""The names and the commits of format 1. Archives outlive every release, so nothing here may ever change.

A piece is one segment of a recording. Its objects are written first and its commit last, and only a commit makes
it exist. Every name follows from the recording alone, so writers need no lock: whoever comes second writes the
same thing again. Names hold only digits and hex; hosts and tags, which may be any text, are inside the commit.
"""

import dataclasses
import hashlib
import json
import re
from dataclasses import dataclass
from typing import NamedTuple

from layerscope_server.errors import InputError, UnreadableError
from layerscope_server.fields import known_fields
from layerscope_server.store.manifest import Manifest
from layerscope_server.store.recording import LAYER_SUMMARY_VERSION
from layerscope_server.timeline.summary import Summary

FORMAT = 1
ROOT = f"v{FORMAT}"
COMMITS = f"{ROOT}/commits/"
GROWING = ("spans", "samples")
DEFINED = ("networks", "layers", "counters", "labels", "adoptions")

ID = re.compile(r"[0-9a-f]{12}")
_DIGEST = re.compile(r"[0-9a-f]{32}")
_COMMIT = re.compile(
    COMMITS + r"date=(\d{4}-\d\d-\d\d)/recording=([0-9a-f]{12}-[0-9a-f]{12})/(\d{16})-(\d{16})-(\d{10})\.json", re.ASCII
)


def name_of(recording_id: str, manifest: Manifest) -> str:
    """An id has 48 bits, which a fleet's recordings would share now and then. Copies of one stream share this."""
    origin = manifest.stream_digest or str(manifest.started_unix_ns)
    return f"{recording_id}-{hashlib.sha256(origin.encode()).hexdigest()[:12]}"


def revision_of(manifest: Manifest) -> int:
    """It rises each time a recording ends or is resumed, and is odd while it has ended."""
    return 2 * manifest.resumes + (manifest.ending is not None)


def digest_of(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:32]


class Piece(NamedTuple):
    """All that a commit's name tells."""

    recording: str
    start: int
    end: int
    revision: int
    date: str

    @classmethod
    def parse(cls, key: str) -> "Piece | None":
        found = _COMMIT.fullmatch(key)
        if not found or int(found[3]) >= int(found[4]):
            return None
        return cls(found[2], int(found[3]), int(found[4]), int(found[5]), found[1])

    @property
    def id(self) -> str:
        return self.recording.partition("-")[0]

    @property
    def commit(self) -> str:
        return self._key("commits", f"{self._range}-{self.revision:010d}.json")

    @property
    def capture(self) -> str:
        return self._key("captures", f"{self._range}.bin.zst")

    @property
    def original(self) -> str:
        return self._key("captures", "original.zst")

    @property
    def layer_summary(self) -> str:
        return self._key("summaries", f"{self._range}.v{LAYER_SUMMARY_VERSION}.zst")

    @property
    def day_summary(self) -> str:
        """The roll-up of this piece's day so far. It is replaced as the day goes on, and lists its pieces."""
        return self._key("summaries", f"day.v{LAYER_SUMMARY_VERSION}.zst")

    def table(self, name: str) -> str:
        return self._key(name, f"{self._range}.parquet")

    def definitions(self, name: str, digest: str) -> str:
        """Named by content, so that the pieces of one day share what has not changed."""
        return self._key(name, f"{digest}.parquet")

    @property
    def _range(self) -> str:
        return f"{self.start:016d}-{self.end:016d}"

    def _key(self, folder: str, name: str) -> str:
        return f"{ROOT}/{folder}/date={self.date}/recording={self.recording}/{name}"


@dataclass(frozen=True, slots=True, kw_only=True)
class Commit:
    """The object that makes a piece exist, with what its store knew of it."""

    format: int = FORMAT
    manifest: Manifest
    before: Summary
    summary: Summary
    """Like `before`, it counts from the start of the stream."""
    definitions: dict[str, str]
    """The digest of each table, as it stood at the piece's end."""
    checksums: dict[str, int] = dataclasses.field(default_factory=dict)
    """The CRC-32 of each of the piece's own tables. The first release wrote none."""

    def encode(self) -> bytes:
        return json.dumps(dataclasses.asdict(self)).encode() + b"\n"

    @classmethod
    def decode(cls, content: bytes, where: str) -> "Commit":
        try:
            saved = json.loads(content)
            if saved["format"] != FORMAT:
                raise InputError(f"{where} has archive format {saved['format']!r}: upgrade layerscope")
            definitions = {name: saved["definitions"][name] for name in DEFINED}
            if not all(map(_DIGEST.fullmatch, definitions.values())):
                raise ValueError("a digest is not 32 hex digits")
            return cls(
                manifest=known_fields(Manifest, saved["manifest"]),
                before=known_fields(Summary, saved["before"]),
                summary=known_fields(Summary, saved["summary"]),
                definitions=definitions,
                checksums=dict(saved.get("checksums", {})),
            )
        except (ValueError, TypeError, KeyError, AttributeError) as error:
            raise UnreadableError(f"{where} is damaged: {type(error).__name__}: {error}") from None
