"""zstd, with a checksum, for sealed segments and checkpoints."""

import os
import sys
from pathlib import Path

from layerscope_server.errors import InputError

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

__all__ = ["OPTIONS", "size_inside", "zstd"]

# Level 1 shrinks a capture nearly as well as the default, in less time.
OPTIONS: dict[int, int] = {
    zstd.CompressionParameter.compression_level: 1,
    zstd.CompressionParameter.checksum_flag: 1,
}


def size_inside(path: Path) -> int:
    """It reads the whole file, and so checks it."""
    try:
        with zstd.ZstdFile(path) as file:
            return file.seek(0, os.SEEK_END)
    except (zstd.ZstdError, EOFError) as error:
        raise InputError(f"{path} is damaged: {error}") from None
