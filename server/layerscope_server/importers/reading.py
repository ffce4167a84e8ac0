"""Reads numbers, rows and JSON as people save them: with another separator or decimal mark, or cut off."""

import csv
import json
import re
from collections.abc import Iterator
from typing import Any

LONGEST_TABLE = 100_000_000
"""Characters, for a format whose whole text is held in memory."""
MILLISECOND, MICROSECOND = 1_000_000, 1000

_MOST_NS = 1 << 60
_SEPARATORS, _MOST_SPARE = ";,\t|", 200
_NUMBER = re.compile(r"[0-9]+(?:\.[0-9]*)?(?:[eE][-+]?[0-9]{1,3})?|\.[0-9]+")
_BETWEEN_ITEMS = re.compile(r"[\s,]*+")
_DECODER = json.JSONDecoder(strict=False)


def number(value: object) -> float:
    """One that is not negative. Of a point and a comma, the last is the decimal mark. Raises `ValueError`."""
    text = "".join(str(value).split()).removesuffix("%")
    if "," in text:
        text = text.replace(".", "").replace(",", ".") if text.rfind(",") > text.rfind(".") else text.replace(",", "")
    if not _NUMBER.fullmatch(text) or float(text) > _MOST_NS:
        raise ValueError(f"{str(value)[:40]!r} is not a time or a count")
    return float(text)


def nanoseconds(value: object, unit: int = MILLISECOND) -> int:
    if (found := round(number(value) * unit)) > _MOST_NS:
        raise ValueError(f"{str(value)[:40]!r} is too long a time")
    return found


def header_pattern(known: str, *needed: str) -> str:
    """Matches a header that has the `needed` columns, in any order and case.

    It starts at a `known` column, or at the line's start if only other cells come first. A log's stamp is no cell.
    """
    column = rf'"? ?(?:{known})(?: \(ms\))? ?"? ?'
    after_others = "|".join(rf"(?:[^\n;,\t|]{{0,30}}+[{x}] ?){{1,8}}?{column}[{x}]" for x in _SEPARATORS)
    start = rf"^(?={after_others})|(?<!\w)(?! )(?={column}[{_SEPARATORS}])"
    has_all = "".join(rf"(?=[^\n]{{0,400}}?\b{name}\b)" for name in needed)
    return rf"(?im:(?:{start}){has_all}[^\n]*)"


def spellings(mark: str) -> tuple[str, ...]:
    return tuple({mark, mark.lower(), mark.upper(), mark.title(), mark.capitalize(), mark[0].upper() + mark[1:]})


def cells(line: str, separator: str) -> list[str]:
    """Without the empty ones at its end. A quote that is left open, as one in a name may be, is taken as text."""
    try:
        found = next(csv.reader([line], delimiter=separator, strict=True), [])
    except csv.Error:
        found = line.split(separator)
    while found and not found[-1].strip():
        found.pop()
    return found


class Columns:
    """A table's header. A column's key is its heading's letters and `%`, in lower case and without a unit."""

    def __init__(self, header: str, loose: str, *needed: str) -> None:
        """The column `loose` may hold the separator, unquoted. Raises `ValueError` if a `needed` one is missing."""
        self.separator = max(_SEPARATORS, key=header.count)
        self.keys = [_key(each) for each in cells(header, self.separator)]
        for name in loose, *needed:
            if (count := self.keys.count(_key(name))) != 1:
                raise ValueError(f"the header has {count or 'no'} column{'s' * bool(count)} called {name!r}")
        self._loose = self.keys.index(_key(loose))

    def readings(self, row: list[str]) -> Iterator[dict[str, str]]:
        """The ways to share out its spare cells: first all to the loose column, and in the end all to the last."""
        join, at, last = self.separator.join, self._loose, len(self.keys) - 1
        for spare in range(min(max(len(row) - len(self.keys), 0), _MOST_SPARE), -1, -1):
            own = [*row[:at], join(row[at : at + spare + 1]), *row[at + spare + 1 :]]
            own = [*own[:last], join(own[last:])] + [""] * last
            yield dict(zip(self.keys, map(str.strip, own), strict=False))


def _key(heading: str) -> str:
    return re.sub(r"\(.*|[^a-z%]", "", heading.lower())


class Items:
    """The values of a JSON array, as far as they are whole. `at` is just after its `[`, and moves on."""

    def __init__(self, text: str, at: int) -> None:
        self.text, self.at = text, at
        self.closed = False

    def __iter__(self) -> Iterator[Any]:
        while True:
            self.at = _BETWEEN_ITEMS.match(self.text, self.at).end()  # type: ignore[union-attr]
            if self.text.startswith("]", self.at):
                self.closed = True
                return
            try:
                value, self.at = _DECODER.raw_decode(self.text, self.at)
            except (ValueError, RecursionError):
                return
            yield value

    def ending(self, whole: str) -> list[str]:
        """A note, if it did not close. `whole` counts what was read."""
        if self.closed:
            return []
        return [f"The file is cut off or damaged after {whole}. All before that is counted."]


def cause(error: Exception) -> str:
    """For what goes wrong in taking a parsed value apart."""
    if isinstance(error, KeyError):
        return f"{error} is missing"
    return str(error) if isinstance(error, ValueError) else "a value is of the wrong kind"


MALFORMED = (ValueError, LookupError, TypeError, AttributeError, ArithmeticError)
