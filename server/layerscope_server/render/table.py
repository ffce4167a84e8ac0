"""An outline for a terminal, or as plain aligned text for a pipe."""

from collections.abc import Iterable
from typing import TextIO

from rich.cells import cell_len, chop_cells
from rich.console import Console
from rich.text import Text

from layerscope_server.render.sections import Cell, Section, presentable

_BAR_WIDTH = 10
_EIGHTHS = " ▏▎▍▌▋▊▉"
_GAP = "  "
# A longer name wraps on a terminal, and sticks out in a pipe. It does not push every row's figures away.
_WIDEST_LABEL, _NARROWEST_LABEL = 72, 10


class TextConsole(Console):
    """Rich's console, but for what it does when its reader goes away."""

    def on_broken_pipe(self) -> None:
        """Rich would exit with status 1."""
        raise BrokenPipeError


def write_sections(sections: Iterable[Section], file: TextIO) -> None:
    console = TextConsole(file=file, highlight=False)
    for number, section in enumerate(map(presentable, sections)):
        if number:
            console.print()
        if section.title:
            console.print(Text(section.title, "bold yellow" if section.warning else "bold"), soft_wrap=True)
        for line in section.lines:
            console.print(Text(line), soft_wrap=not console.is_terminal)
        print_rows(console, section)


def print_rows(console: Console, section: Section) -> None:
    """Rich's own `Table` takes a millisecond a row, and squeezes figures as readily as names."""
    if not section.rows:
        return
    headings = [Text(heading, "dim") for heading in section.labels + section.figures]
    rows = [headings, *([_cell(cell, console) for cell in row] for row in section.rows)]
    labels = len(section.labels)
    widths = [max(cell_len(row[i].plain) for row in rows) for i in range(len(headings))]
    widths[:labels] = (min(width, _WIDEST_LABEL) for width in widths[:labels])
    while console.is_terminal and sum(widths) + len(_GAP) * (len(widths) - 1) > console.width:
        widest = max(range(labels), key=widths.__getitem__)
        if widths[widest] <= _NARROWEST_LABEL:
            break
        widths[widest] -= 1
    for row in rows:
        pieces = [
            chop_cells(cell.plain, width) or [""] if console.is_terminal else [cell.plain]
            for cell, width in zip(row[:labels], widths, strict=False)
        ]
        for depth in range(max(map(len, pieces))):
            cells = [Text("".join(p[depth : depth + 1]), cell.style) for p, cell in zip(pieces, row, strict=False)]
            cells += [] if depth else row[labels:]
            for i, cell in enumerate(cells):
                (cell.pad_right if i < labels else cell.pad_left)(max(0, widths[i] - cell.cell_len))
            line = Text(_GAP).join(cells)
            line.rstrip()
            console.print(line, soft_wrap=True)


def _cell(cell: Cell, console: Console) -> Text:
    if isinstance(cell, str):
        return Text(cell)
    if console.options.ascii_only:
        bar = "#" * round(cell * _BAR_WIDTH)
    else:
        whole, eighths = divmod(round(cell * _BAR_WIDTH * 8), 8)
        bar = ("█" * whole + _EIGHTHS[eighths])[:_BAR_WIDTH]
    return Text.assemble((bar.ljust(_BAR_WIDTH), "cyan"), f"{cell:7.1%}")
