"""Checks the parts that have no checksums, as the first release wrote them, against the capture."""

import contextlib
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from layerscope_server.errors import InputError
from layerscope_server.store import checksums
from layerscope_server.store.recording import Part, Recording

_A_QUESTION = 256 << 20
"""Bytes of capture that one question waits for. Each part needs this only once, so the next question goes on."""
_LEAST = 2 << 20  # what a small part counts as

_tried: set[Path] = set()
"""Those that stay without checksums, as their capture is damaged or their store cannot be written."""


def verify_some(recordings: Iterable[Recording]) -> None:
    left = _A_QUESTION
    for part in (part for recording in recordings for part in _waiting(recording.parts())):
        if (left := left - max(part.end - part.start, _LEAST)) < 0:
            return
        verify([part])


def verify_next(recording: Recording) -> bool:
    """False if none was waiting."""
    if part := next(_waiting(recording.parts()), None):
        verify([part])
    return bool(part)


def verify(parts: Iterable[Part]) -> bool:
    """Whether any had to be rebuilt. One whose capture is damaged has to be taken as it is."""
    any_rebuilt = False
    for part in _waiting(parts):
        from layerscope_server.store.making import check_against_capture

        with contextlib.suppress(InputError, OSError):
            any_rebuilt |= check_against_capture(part)
        if not (part.path / checksums.NAME).exists():
            _tried.add(part.path)
    return any_rebuilt


def _waiting(parts: Iterable[Part]) -> Iterator[Part]:
    return (part for part in parts if not os.path.exists(f"{part.path}/{checksums.NAME}") and part.path not in _tried)
