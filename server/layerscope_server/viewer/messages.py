"""What the web server and its worker send each other."""

from pathlib import Path
from typing import Any, NamedTuple

FILE, MERGED = "file", "all"
"""In URLs, the names of one source that is not in the store, and of several together."""


class Question(NamedTuple):
    """A request to the API."""

    name: str
    recording: str | None
    given: dict[str, Any]


class Reply(NamedTuple):
    """The API's response to a question."""

    status: int
    body: bytes
    """JSON, unless there is a download."""
    download: Path | None = None
    """A file for the receiver to remove."""
