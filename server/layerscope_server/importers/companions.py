"""Finds which files are parts of one run, as TensorRT's profile, times and layer information are."""

from collections.abc import Sequence
from pathlib import Path

from layerscope_server.importers.files import Joined, format_of
from layerscope_server.importers.formats import FORMATS, Format


def joined(paths: Sequence[Path]) -> dict[Path, Path]:
    """What stands for each file. One that has been joined to another is left out.

    The kind of file that comes first in `FORMATS` leads. As many files of another kind pair up with those in order,
    and a single one that is `shared` goes with them all.
    """
    kinds: dict[Format, list[Path]] = {}
    for path in paths:
        if (format_ := format_of(path)) and format_.family:
            kinds.setdefault(format_, []).append(path)
    leaders: dict[str, list[Path]] = {}
    beside: dict[Path, list[Path]] = {path: [] for path in paths}
    for format_ in sorted(kinds, key=FORMATS.index):
        own = kinds[format_]
        if (leading := leaders.setdefault(format_.family, own)) is own:
            continue
        partners = own * len(leading) if format_.shared and not own[1:] else own
        if len(partners) == len(leading):
            for leader, partner in zip(leading, partners, strict=True):
                beside[leader].append(partner)
                beside.pop(partner, None)
    return {path: Joined.of(path, others) if others else path for path, others in beside.items()}
