"""An outline: what an answer says to a person, in order. The terminal and Markdown each give it a look."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from layerscope_server.text import printable

Cell = str | float
"""A float is a share, drawn as a bar."""


@dataclass(slots=True)
class Section:
    """A title, lines of prose, and then a table."""

    title: str
    lines: list[str] = field(default_factory=list)
    labels: list[str] = field(default_factory=list)
    """The headings of the columns of text, which come first."""
    figures: list[str] = field(default_factory=list)
    rows: list[list[Cell]] = field(default_factory=list)
    warning: bool = False
    opening: bool = False


def closing(loss: str, notes: Sequence[str], most_notes: int | None = None) -> Iterator[Section]:
    """How every answer ends."""
    if loss:
        yield Section("Loss", [loss], warning=True)
    if notes:
        shown = list(notes[:most_notes])
        more = [f"JSON has {len(notes) - len(shown):,} more."] if len(shown) < len(notes) else []
        yield Section("Notes", shown + more, warning=True)


def presentable(section: Section) -> Section:
    """With every string printable, and no empty column."""
    section.title = printable(section.title)
    section.lines = [printable(line) for line in section.lines]
    section.rows = [[printable(c) if isinstance(c, str) else c for c in row] for row in section.rows]
    return without_empty_columns(section)


def without_empty_columns(section: Section) -> Section:
    headings = [*section.labels, *section.figures]
    kept = [i for i in range(len(headings)) if any(row[i] != "" for row in section.rows)]
    section.figures = [headings[i] for i in kept if i >= len(section.labels)]
    section.labels = [headings[i] for i in kept if i < len(section.labels)]
    section.rows = [[row[i] for i in kept] for row in section.rows]
    return section
