"""What each file of a part should be like, so that damage is found before anything reads it."""

import os
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from layerscope_server.errors import InputError
from layerscope_server.store.files import read_json, write_json

NAME = "checksums.json"
_PARQUET_END = b"PAR1"


class Checksum(NamedTuple):
    size: int
    modified_ns: int
    crc32: int


def write(folder: Path) -> None:
    found = {}
    for path in sorted(folder.glob("[!.]*")):  # Another process may be writing the same, with its own draft.
        stat = path.stat()
        found[path.name] = Checksum(stat.st_size, stat.st_mtime_ns, crc32_of(path))
    found.pop(NAME, None)
    write_json(folder / NAME, found, durably=False)


def read(folder: Path) -> dict[str, Checksum] | None:
    """None for a part of the first release, which has none. If they are damaged, no file is listed."""
    try:
        return {name: Checksum(*values) for name, values in read_json(folder / NAME).items()}
    except FileNotFoundError:
        return None
    except (InputError, TypeError):
        return {}


def always(_size: int) -> bool:
    return True


def is_sound(path: Path, listed: dict[str, Checksum] | None, worth_reading: Callable[[int], bool]) -> bool:
    """A file that has not been touched is read only if `worth_reading` says so, given its size."""
    try:
        stat = path.stat()
        if listed is None:
            return path.suffix != ".parquet" or _ends_as_parquet(path, stat.st_size)
        if not (expected := listed.get(path.name)) or expected.size != stat.st_size:
            return False
        is_trusted = expected.modified_ns == stat.st_mtime_ns and not worth_reading(stat.st_size)
        return is_trusted or expected.crc32 == crc32_of(path)
    except FileNotFoundError:
        return False


def _ends_as_parquet(path: Path, size: int) -> bool:
    with path.open("rb") as file:
        return os.pread(file.fileno(), len(_PARQUET_END), max(size - len(_PARQUET_END), 0)) == _PARQUET_END


def crc32_of(path: Path) -> int:
    crc = 0
    with path.open("rb", buffering=0) as file:
        while block := file.read(1 << 20):
            crc = zlib.crc32(block, crc)
    return crc
