"""An outline for a terminal, or as plain aligned text for a pipe."""

import heapq
import os
from collections.abc import Iterable
from typing import NamedTuple, TextIO

from rich.cells import cell_len, set_cell_size
from rich.console import Console
from rich.text import Text

from layerscope_server.render.screen import fitted
from layerscope_server.render.sections import BAR, Cell, Section, presentable
from layerscope_server.render.showing import in_ascii

_BAR_WIDTH = 10
_EIGHTHS = " ▏▎▍▌▋▊▉"
_GAP = "  "
# Where nothing is cut, a longer name sticks out. It does not push every row's figures away.
_WIDEST_LABEL = 72
# Before a name is cut to less than the first, or another label to the second, columns go. An id has 12 characters.
_ENOUGH_FOR_A_NAME, _ENOUGH_FOR_A_LABEL, _NARROWEST_LABEL = 44, 14, 12


class TextConsole(Console):
    """Rich's console, but for what it does when its reader goes away."""

    def on_broken_pipe(self) -> None:
        """Rich would exit with status 1."""
        raise BrokenPipeError


class _Table(NamedTuple):
    rows: list[list[Text]]
    widths: list[int]
    enough: list[int]
    """The width that each column of labels can do with. One name that is longer than the rest can be cut."""

    @classmethod
    def of(cls, section: Section, gone: set[str], ascii_only: bool) -> "_Table":
        headings = section.labels + section.figures
        kept = [at for at, heading in enumerate(headings) if heading not in gone or not at]
        rows = [[Text(headings[at], "dim") for at in kept]]
        rows += [[_cell(row[at], ascii_only, BAR not in gone) for at in kept] for row in section.rows]
        widths = [max(row[at].cell_len for row in rows) for at in range(len(kept))]
        names = max(heapq.nlargest(2, (row[0].cell_len for row in rows))[-1], min(widths[0], 2 * _ENOUGH_FOR_A_LABEL))
        others = (min(widths[at], _ENOUGH_FOR_A_LABEL) for at in range(1, len(kept)) if kept[at] < len(section.labels))
        return cls(rows, widths, [min(names, _ENOUGH_FOR_A_NAME), *others][: len(section.labels)])

    def fits(self, width: int) -> bool:
        return _across(self.enough + self.widths[len(self.enough) :]) <= width


def has_width(console: Console) -> bool:
    """Whether the reader has said how wide a line may be."""
    return console.is_terminal or "COLUMNS" in os.environ


def write_sections(sections: Iterable[Section], file: TextIO, *, narrow: bool, one_screen: bool) -> None:
    """With `narrow`, tables keep to the console's width in a pipe too. Prose does so there only if COLUMNS is set."""
    console = TextConsole(file=file, highlight=False)
    for number, section in enumerate(map(presentable, fitted(sections, console.width) if one_screen else sections)):
        if number:
            console.print()
        if section.title:
            console.print(Text(section.title, "bold yellow" if section.warning else "bold"), soft_wrap=True)
        for line in section.lines:
            console.print(Text(line), soft_wrap=not has_width(console) or section.is_command)
        print_rows(console, section, narrow=narrow)


def print_rows(console: Console, section: Section, *, narrow: bool = False) -> None:
    """Rich's own `Table` takes a millisecond a row, and squeezes figures as readily as names."""
    if not section.rows:
        return
    width = console.width if narrow or has_width(console) else None
    ascii_only = console.options.ascii_only
    table, gone = _Table.of(section, set(), ascii_only), set(section.needs)
    if width and not table.fits(width):
        table = _Table.of(section, gone, ascii_only)
        for heading in sorted(section.needs, key=section.needs.__getitem__, reverse=True):
            if (wider := _Table.of(section, gone - {heading}, ascii_only)).fits(width):
                table, gone = wider, gone - {heading}
    rows, widths, enough = table
    labels = len(enough)
    widths[:labels] = (min(own, width or _WIDEST_LABEL) for own in widths[:labels])
    for least in enough, [_NARROWEST_LABEL] * labels:
        while width and _across(widths) > width and (wide := [at for at in range(labels) if widths[at] > least[at]]):
            widths[max(wide, key=lambda at: widths[at] - least[at])] -= 1
    for row in rows:
        for at, cell in enumerate(row):
            if width and at < labels:
                cell.plain = shortened(cell.plain, widths[at], "~" if ascii_only else "…")
            (cell.pad_right if at < labels else cell.pad_left)(max(0, widths[at] - cell.cell_len))
        line = Text(_GAP).join(row)
        line.rstrip()
        console.print(line, soft_wrap=True)


def shortened(text: str, width: int, mark: str) -> str:
    """The middle goes, as names tend to differ at their ends. An indent stays, unless it would leave too little."""
    if cell_len(text) <= width or width < 1:
        return text * (width > 0)
    name = text.lstrip(" ")
    indent = min(len(text) - len(name), width // 2)
    room = width - indent - 1
    if cell_len(name) <= room + 1:
        return " " * indent + name
    tail = set_cell_size(name[::-1], room - room // 4)[::-1]
    return " " * indent + set_cell_size(name, room // 4) + mark + tail


def _across(widths: list[int]) -> int:
    return sum(widths) + len(_GAP) * (len(widths) - 1)


def _cell(cell: Cell, ascii_only: bool, with_bar: bool) -> Text:
    if isinstance(cell, str):
        return Text(in_ascii(cell) if ascii_only else cell)
    if not with_bar:
        return Text(f"{cell:.1%}")
    if ascii_only:
        bar = "#" * round(cell * _BAR_WIDTH)
    else:
        whole, eighths = divmod(round(cell * _BAR_WIDTH * 8), 8)
        bar = ("█" * whole + _EIGHTHS[eighths])[:_BAR_WIDTH]
    return Text.assemble((bar.ljust(_BAR_WIDTH), "cyan"), f"{cell:7.1%}")
