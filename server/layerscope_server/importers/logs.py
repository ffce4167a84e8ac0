"""Takes off what a log adds to a program's output: colour codes, and a stamp at the start of each line."""

import io
import itertools
import re
from collections.abc import Iterable, Iterator

_LONGEST_STAMP = 200
BETWEEN = rf'(?:\s*+|[ \t]*+\n\s*+[^\n{{}}"]{{1,{_LONGEST_STAMP}}}+)'
"""For an opening: what may stand before a `{` or a `"`, which is space or the next line's stamp."""

_COLOUR = re.compile(r"\x1b\[[0-?]{0,64}[ -/]{0,4}[@-~]")
_NUMBER = re.compile(r" *\d+")
_NAMES_IN_DATES = "Jan|Feb|Mar|Apr|May|Jun|Jul|Aug|Sep|Oct|Nov|Dec|Mon|Tue|Wed|Thu|Fri|Sat|Sun|AM|PM"
_NAME_IN_A_DATE = re.compile(rf"\b(?:{_NAMES_IN_DATES})\b")
_UP_TO_A_TIME = re.compile(r".*?\d:\d\d:\d\d")
_BRIEF_LOGCAT = re.compile(r"[VDIWEF]/[^\n(]{1,64}\( *\d+\):")
_LINES_TRIED = 3
_HEAD = 1 << 12


def plain(chunks: Iterable[str]) -> Iterator[str]:
    """Without colours, and with `\\n` for each line's end. No chunk ends between that and the end of a stamp."""
    newlines, held = io.IncrementalNewlineDecoder(None, translate=True), ""
    for chunk in chunks:
        text = held + newlines.decode(chunk)
        tail = max(len(text) - _HEAD, 0)
        cut = next((at for mark in "\n\x1b" if (at := text.rfind(mark, tail)) >= 0), len(text))
        held = text[cut:]
        yield _without_colours(text[:cut])
    yield _without_colours(held + newlines.decode("", final=True))


def _without_colours(text: str) -> str:
    return _COLOUR.sub("", text) if "\x1b" in text else text


def unstamped(prefix: str, chunks: Iterator[str]) -> Iterator[str]:
    """`prefix` came before `chunks` on their first line. If the next lines start alike, but for numbers, it is a stamp.

    A line with such a stamp from another source, as logcat mixes in, is left empty.
    """
    head = ""
    while len(head) < _HEAD and (chunk := next(chunks, None)) is not None:
        head += chunk
    chunks = itertools.chain([head], chunks)
    if not prefix.strip() or len(prefix) > _LONGEST_STAMP or prefix[-1].isdigit():
        return chunks
    stamp = _shape(prefix.rstrip()) + r"[ \t]?" * prefix[-1].isspace()
    following = itertools.islice(filter(None, head.split("\n")[1:]), _LINES_TRIED)
    if not any(re.match(stamp, line) for line in following):
        return chunks
    starts = [stamp]
    if time := _UP_TO_A_TIME.match(prefix):
        starts.append(f"{_shape(time[0])}.*")
    elif _BRIEF_LOGCAT.match(prefix):
        starts.append(f"{_BRIEF_LOGCAT.pattern}.*")
    line_start = re.compile(rf"\n(?:{'|'.join(starts)})")
    return (line_start.sub("\n", chunk) for chunk in chunks)


def _shape(text: str) -> str:
    """Any number may stand for a number, and any name of a month or a day for one of those."""
    stretches = (_NAME_IN_A_DATE.split(stretch) for stretch in _NUMBER.split(text))
    return r" *+\d++".join(f"(?:{_NAMES_IN_DATES})".join(map(re.escape, words)) for words in stretches)
