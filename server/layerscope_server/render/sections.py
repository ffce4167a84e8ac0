"""An outline: what an answer says to a person, in order. The terminal and Markdown each give it a look."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from layerscope_server.text import printable

Cell = str | float
"""A float is a share, drawn as a bar."""
BAR = "(bar)"
"""Stands for those bars among a section's `needs`."""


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
    is_command: bool = False
    """Its lines are to be copied, so they are never broken."""
    needs: Mapping[str, int] = field(default_factory=dict)
    """The columns that may go where the table is too wide, by heading. The lowest goes first."""
    rows_for: Callable[[int | None], list[list[Cell]]] | None = None
    """In place of `rows`: it gives at most so many, or with None all."""
    topic: str = ""
    """If there is one, the sections that share it may be left off a screen, and are then called by this."""
    weight: float = 0.0
    """Its claim to a screen's lines."""
    brief: "Section | None" = None
    """What stands for all the sections of its topic, where a screen has no room for them. Such a topic goes last."""


def closing(loss: str, notes: Sequence[str], most_notes: int | None = None) -> Iterator[Section]:
    """How every answer ends."""
    if loss:
        yield Section("Loss", [loss], warning=True)
    if notes:
        shown = list(notes[:most_notes])
        more = [f"JSON has {len(notes) - len(shown):,} more."] if len(shown) < len(notes) else []
        yield Section("Notes", shown + more, warning=True)


def with_the_rest(rows: list[list[Cell]]) -> Callable[[int | None], list[list[Cell]]]:
    """For `rows_for`. The last row counts those that have no room."""

    def rows_for(room: int | None) -> list[list[Cell]]:
        if room is None or len(rows) <= room:
            return rows
        return [*rows[: room - 1], [f"({len(rows) - room + 1:,} more)", *[""] * (len(rows[0]) - 1)]]

    return rows_for


def presentable(section: Section) -> Section:
    """A copy with every string printable, and no empty column."""
    rows = section.rows or (section.rows_for(None) if section.rows_for else [])
    rows = [[printable(cell) if isinstance(cell, str) else cell for cell in row] for row in rows]
    lines = list(map(printable, section.lines))
    return without_empty_columns(replace(section, title=printable(section.title), lines=lines, rows=rows))


def without_empty_columns(section: Section) -> Section:
    headings = [*section.labels, *section.figures]
    kept = [i for i in range(len(headings)) if any(row[i] != "" for row in section.rows)]
    section.figures = [headings[i] for i in kept if i >= len(section.labels)]
    section.labels = [headings[i] for i in kept if i < len(section.labels)]
    section.rows = [[row[i] for i in kept] for row in section.rows]
    return section
