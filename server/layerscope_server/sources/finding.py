"""What a SOURCE names: files, or recordings in the store or an archive. It imports nothing heavy unasked."""

import os
import re
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias

from layerscope_server.archive.location import Location, is_url
from layerscope_server.errors import InputError

if TYPE_CHECKING:
    from layerscope_server.archive.reader import Archived
    from layerscope_server.store.folder import Store
    from layerscope_server.store.recording import Recording

Source: TypeAlias = "Recording | Path | Archived"


def find_sources(store: "Store", text: str, archive: Location | None = None) -> list[Source]:
    """One source, several with commas between, a folder of files, or terms such as `model=v3`.

    Terms select from the `archive` if there is one, and else from the store. A file of that name always wins.
    """
    if is_terms(text):
        from layerscope_server.sources.terms import Terms

        terms = Terms.parse(text)
        if not archive:
            return list(terms.in_store(store))
        try:
            return list(terms.in_archive(archive))
        except InputError as error:
            raise InputError(f"{error}; with --from or LAYERSCOPE_ARCHIVE, terms do not search the store") from None
    sources: list[Source] = []
    for name in _names(text):
        if not name:
            raise InputError(f"a source in {text!r} is empty")
        sources += _files_in(name) if os.path.isdir(name) else [find_source(store, name)]
    # One run counted twice would look like two that agree perfectly.
    if len({os.path.realpath(each) if isinstance(each, Path) else each for each in sources}) < len(sources):
        raise InputError(f"{text} names a recording more than once")
    return with_parts_joined(sources)


def with_parts_joined(sources: list[Source]) -> list[Source]:
    """Files that each hold a part of one run become one source."""
    if len(files := [each for each in sources if isinstance(each, Path)]) < 2:
        return sources
    from layerscope_server.importers.companions import joined

    kept = joined(files)
    return list(filter(None, (kept.get(each) if isinstance(each, Path) else each for each in sources)))


def find_one(store: "Store", text: str, archive: Location | None, why: str) -> Source:
    """For a command that takes a single recording. `why` ends the message if `text` names more."""
    first, *others = find_sources(store, text, archive)
    if others:
        raise InputError(f"{text} is {1 + len(others):,} recordings, and {why}")
    return first


def find_source(store: "Store", name: str) -> Source:
    """A file of that name wins. No id has anything but hex digits, so any other name is a file's.

    An archive's address, a slash and an id is a recording there.
    """
    if os.path.exists(name) and not os.path.isdir(name):
        return Path(name)
    if is_url(name) or _is_in_an_archive(name):
        from layerscope_server.archive.reader import find_archived

        return find_archived(name)
    return Path(name) if name != "latest" and name.strip("0123456789abcdef") else store.find(name)


def is_terms(text: str) -> bool:
    is_a_path = os.path.exists(text) or os.path.exists(text.partition(",")[0]) or _is_in_an_archive(text)
    return bool(re.match(r"[\w.-]+=", text)) and not is_a_path


def _is_in_an_archive(name: str) -> bool:
    folder = os.path.dirname(name)
    return bool(folder) and os.path.isdir(os.path.join(folder, "v1", "commits"))


def _names(text: str) -> list[str]:
    """A comma may also be part of a path, or of a URL before its id."""
    if os.path.exists(text) or (_is_in_an_archive(text) and "," not in os.path.basename(text)):
        return [text]
    names: list[str] = []
    for piece in text.split(","):
        if names and is_url(names[-1]) and not re.search(r"/([0-9a-f-]+|latest)$", names[-1]):
            names[-1] += f",{piece}"
        else:
            names.append(piece)
    return names


def _files_in(folder: str) -> list[Path]:
    if os.path.isdir(os.path.join(folder, "v1", "commits")):
        raise InputError(f"{folder} is an archive: add a slash and an id, or try `layerscope fleet --from`")
    files = sorted(path for path in Path(folder).iterdir() if path.is_file() and not path.name.startswith("."))
    if not files:
        raise InputError(f"there are no files in {folder}")
    return files
