"""A store: a folder of recordings."""

import contextlib
import fcntl
import secrets
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from layerscope_server.errors import InputError
from layerscope_server.store.files import is_locked, locked, read_json, write_json
from layerscope_server.store.manifest import FORMAT, Manifest, OtherFormatError, check_format
from layerscope_server.store.recording import Recording

LATEST = "latest"
_ID_LENGTH = 12


@dataclass(frozen=True, slots=True)
class Store:
    """Nothing is made on disk until `create`, so reading leaves no trace."""

    path: Path

    @property
    def commands(self) -> Path:
        return self.path / "commands"

    @property
    def _recordings(self) -> Path:
        return self.path / "recordings"

    def create(self) -> None:
        exists = self._check_format()
        for folder in self._recordings, self.commands:
            folder.mkdir(parents=True, exist_ok=True)
        if not exists:
            write_json(self.path / "store.json", {"format": FORMAT})

    def _check_format(self) -> bool:
        path = self.path / "store.json"
        try:
            check_format(read_json(path).get("format"), path, FORMAT)
        except OtherFormatError:
            raise
        except (FileNotFoundError, InputError):  # Each manifest states the format too.
            return False
        return True

    def recording(self, recording_id: str) -> Recording:
        return Recording(self._recordings / recording_id)

    def recording_for(self, stream_digest: str | None) -> Recording:
        """Where a stream belongs. A folder counts as a recording once it has a manifest."""
        return self.recording((stream_digest or secrets.token_hex(_ID_LENGTH))[:_ID_LENGTH])

    def recordings(self) -> list[Recording]:
        self._check_format()
        return sorted((Recording(p.parent) for p in self._recordings.glob("*/manifest.json")), key=lambda r: r.id)

    def listing(self) -> tuple[list[tuple[Recording, Manifest]], dict[Recording, InputError]]:
        """The recordings, newest first, and what is wrong with any that cannot be read."""
        found, damaged = [], {}
        for recording in self.everything():
            try:
                found.append((recording, recording.manifest()))
            except FileNotFoundError:
                if _has_lost_its_manifest(recording):  # or else it was removed just now
                    damaged[recording] = InputError(f"{recording.manifest_path} is missing")
            except InputError as error:
                damaged[recording] = error
        return sorted(found, key=lambda pair: -pair[1].started_unix_ns), damaged

    def everything(self) -> list[Recording]:
        """The recordings, with those that have lost their manifest."""
        self._check_format()
        folders = sorted(map(Recording, self._recordings.glob("*/")), key=lambda recording: recording.id)
        return [each for each in folders if each.manifest_path.exists() or _has_lost_its_manifest(each)]

    def find(self, name: str) -> Recording:
        """The recording with this id or prefix of one, or the latest."""
        if name == LATEST:
            found, damaged = self.listing()
            for recording, error in damaged.items():
                if not found or recording.oldest_write_ns() >= found[0][1].started_unix_ns:
                    other = f"; the latest of the others is {found[0][0].id}" if found else ""
                    raise InputError(f"cannot tell which recording is the latest: {error}{other}")
            if not found:
                raise InputError(f"there are no recordings in {self.path}; `layerscope demo` makes one")
            return found[0][0]
        matches = [recording for recording in self.everything() if name and recording.id.startswith(name)]
        if not matches:
            raise InputError(f"no recording in {self.path} has an id that starts with {name!r}")
        if len(matches) > 1:
            shown = ", ".join(recording.id for recording in matches[:4])
            raise InputError(f"{name!r} starts {len(matches)} ids ({shown}); give more of the one you mean")
        return matches[0]

    def remove(self, recordings: list[Recording], may_go: Callable[[Recording], bool] = lambda _: True) -> None:
        """`may_go` is asked once nothing can change the recording any more."""
        for recording in recordings:
            if is_locked(recording.path):
                raise InputError(f"{recording.id} is still being recorded")
        for recording in recordings:
            # The writer's lock too, or a sender could resume into a folder that is going.
            indexing = locked(recording.capture) if recording.capture.exists() else contextlib.nullcontext()
            with locked(recording.path, fcntl.LOCK_SH | fcntl.LOCK_NB), indexing:
                if may_go(recording):
                    recording.manifest_path.unlink(missing_ok=True)
                    shutil.rmtree(recording.path)


def _has_lost_its_manifest(recording: Recording) -> bool:
    """A folder that a writer is only now making has none either."""
    with contextlib.suppress(FileNotFoundError):
        has_content = any(recording.capture.glob("*")) or any(recording.index.glob("*"))
        return has_content and not is_locked(recording.path) and not recording.manifest_path.exists()
    return False
