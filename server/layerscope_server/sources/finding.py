"""What a SOURCE names: a file, a recording in the store, or one in an archive. It imports nothing heavy unasked."""

import os
from pathlib import Path
from typing import TYPE_CHECKING

from layerscope_server.archive.location import is_url

if TYPE_CHECKING:
    from layerscope_server.store.folder import Store
    from layerscope_server.store.recording import Recording


def find_source(store: "Store", source: str) -> "Recording | Path":
    """A file of that name wins. No id has anything but hex digits, so any other name is a file's.

    An archive's address, a slash and an id is a recording there.
    """
    if os.path.exists(source) and not os.path.isdir(source):
        return Path(source)
    folder = os.path.dirname(source)
    if is_url(source) or (folder and os.path.isdir(os.path.join(folder, "v1", "commits"))):
        from layerscope_server.archive.reader import find_archived

        return find_archived(source)
    return Path(source) if source != "latest" and source.strip("0123456789abcdef") else store.find(source)
