"""What an archive needs of the place that holds it, and a folder that does that."""

import contextlib
import os
import shutil
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import BinaryIO, Protocol, TypeVar

from layerscope_server.archive.location import Location
from layerscope_server.errors import InputError, UnreadableError
from layerscope_server.store.files import replacing, sync

REQUESTS = 16
"""At once. An object store answers each in tens of milliseconds, however small."""

_Given = TypeVar("_Given")
_Result = TypeVar("_Result")


class StorageError(InputError):
    """The archive cannot be reached, or refuses. It says nothing about any one recording."""


class MissingError(UnreadableError):
    """The archive answers, and has no such object."""


class Storage(Protocol):
    """Objects by key."""

    location: Location
    remote: bool
    """Whether reading an object takes a request."""

    def put(self, key: str, content: BinaryIO) -> None:
        """The object appears whole or not at all, and is durable when this returns."""

    def get(self, key: str) -> bytes: ...

    def local_file(self, key: str, downloads: Path) -> Path:
        """The object as a file. If it has to be fetched, that is done once, into the folder `downloads`."""

    def keys(self, prefix: str) -> list[str]:
        """All that start with `prefix`, which need not end at a slash."""

    def folders(self, prefix: str) -> list[str]:
        """The names directly under `prefix`, which is empty or ends in a slash."""


def lacks(location: Location, key: str) -> MissingError:
    return MissingError(f"{location} is damaged: it lacks {key}")


def in_parallel(
    work: Callable[[_Given], _Result], items: Iterable[_Given], at_once: int = REQUESTS, *, remote: bool = True
) -> Iterator[_Result]:
    """In order. An error, or Ctrl-C, drops what has not yet begun. Unless it is `remote`, threads would not pay."""
    if not remote:
        yield from map(work, items)
        return
    pool = ThreadPoolExecutor(at_once)
    try:
        yield from pool.map(work, items)
    finally:
        pool.shutdown(cancel_futures=True)


class Folder:
    """Storage in a local or shared folder."""

    remote = False

    def __init__(self, location: Location) -> None:
        self.location, self._root = location, Path(location.path)

    def put(self, key: str, content: BinaryIO) -> None:
        path = self._root / key
        with self._errors():
            new = [folder for folder in path.parents if not folder.exists()]
            path.parent.mkdir(parents=True, exist_ok=True)
            with replacing(path) as draft, draft.open("wb") as file:
                shutil.copyfileobj(content, file, 1 << 20)
            for entry in path, *new:
                sync(entry.parent)

    def get(self, key: str) -> bytes:
        with self._errors(key):
            return (self._root / key).read_bytes()

    def local_file(self, key: str, downloads: Path) -> Path:
        path = self._root / key
        with self._errors(key):
            path.stat()
        return path

    def keys(self, prefix: str) -> list[str]:
        folder, slash, start = prefix.rpartition("/")
        keys = []
        for entry in self._entries(folder):
            if entry.name.startswith(start):
                key = folder + slash + entry.name
                keys += self.keys(f"{key}/") if entry.is_dir() else [key]
        return keys

    def folders(self, prefix: str) -> list[str]:
        return [entry.name for entry in self._entries(prefix) if entry.is_dir()]

    def _entries(self, folder: str) -> list[os.DirEntry[str]]:
        with self._errors(), contextlib.suppress(FileNotFoundError):
            return list(os.scandir(self._root / folder))
        return []

    @contextlib.contextmanager
    def _errors(self, read: str | None = None) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if read and isinstance(error, FileNotFoundError):
                raise lacks(self.location, read) from None
            raise StorageError(f"cannot use {self.location}: {error.strerror or error}") from None
