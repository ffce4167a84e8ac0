"""What the web server and its worker send each other."""

from pathlib import Path
from typing import Any, NamedTuple


class Question(NamedTuple):
    name: str
    recording: str | None
    given: dict[str, Any]


class Reply(NamedTuple):
    status: int
    body: bytes
    """JSON, unless there is a download."""
    download: Path | None = None
    """A file for the receiver to remove."""
