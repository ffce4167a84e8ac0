"""An outline for a pull request or a wiki."""

import re
from collections.abc import Iterable
from typing import TextIO

from layerscope_server.render.sections import Cell, Section, presentable

# Markup, and what GitHub would turn into a link, a mention, maths or an emoji. An `_` inside a word is safe.
_SPECIAL = re.compile(r"[\\`*\[\]<>|&~#@$!]|(?<![^\W_])_|_(?![^\W_])|:(?=\S)|(?<=www)\.|^[-+=]|^\d+[.)](?= )")


def write_sections(sections: Iterable[Section], file: TextIO, level: int) -> None:
    """`level` is that of an opening section's heading."""
    for section in map(presentable, sections):
        if section.title:
            print(f"{'#' * (level + (not section.opening))} {escape(section.title)}\n", file=file)
        if section.lines:
            print(*(f"- {escape(line)}" for line in section.lines), "", sep="\n", file=file)
        if section.rows:
            rules = ["---"] * len(section.labels) + ["--:"] * len(section.figures)
            rows = [section.labels + section.figures, rules, *(map(_cell, row) for row in section.rows)]
            print(*(f"| {' | '.join(row)} |" for row in rows), "", sep="\n", file=file)


def escape(text: str) -> str:
    return _SPECIAL.sub(lambda found: f"{found[0][:-1]}\\{found[0][-1]}", text)


def _cell(cell: Cell) -> str:
    """A table would drop the spaces that indent a tree."""
    if not isinstance(cell, str):
        return f"{cell:.1%}"
    indent = (len(cell) - len(cell.lstrip(" "))) // 2 * 2
    return "&ensp;" * indent + escape(cell[indent:])
