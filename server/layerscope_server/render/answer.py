"""An answer in each format."""

import csv
import dataclasses
import json
import sys
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, TextIO

from layerscope_server.render import markdown
from layerscope_server.render.screen import fitted
from layerscope_server.render.sections import Section
from layerscope_server.text import spreadsheet_text, with_nulls

Row = dict[str, object]


@dataclass(frozen=True, slots=True)
class Answer:
    """What a question gives to be shown. Only what the chosen format needs is worked out."""

    model: Any
    """A dataclass. Its fields are the JSON."""
    outline: Callable[[], Iterable[Section]]
    heading_level: int = 2
    """In Markdown, of an opening section."""
    columns: Sequence[str] = ()
    rows: Callable[[], Iterable[Row]] = tuple
    """For CSV."""
    asides: Sequence[str] = ()
    """What a reader of the CSV must also be told, as it has no place for findings, loss or notes."""
    narrow: bool = False
    """Whether its tables keep to the width of a terminal even in a pipe."""
    one_screen: bool = False


def write(answers: Sequence[Answer], format_: str, file: TextIO) -> None:
    """Several answers of one kind follow each other, in CSV under one line of headings."""
    if format_ == "json":
        models = (dataclasses.asdict(answer.model, dict_factory=with_nulls) for answer in answers)
        file.writelines(json.dumps(model, indent=2) + "\n" for model in models)
    elif format_ == "csv":
        _write_csv(answers, file)
    elif format_ == "markdown":
        for answer in answers:
            sections = fitted(answer.outline(), sys.maxsize) if answer.one_screen else answer.outline()
            markdown.write_sections(sections, file, answer.heading_level)
    else:
        from layerscope_server.render import table  # Rich takes long to load

        for number, answer in enumerate(answers):
            file.write("\n" * bool(number))
            table.write_sections(answer.outline(), file, narrow=answer.narrow, one_screen=answer.one_screen)


def _write_csv(answers: Sequence[Answer], file: TextIO) -> None:
    writer = csv.DictWriter(file, answers[0].columns, lineterminator="\n")
    writer.writeheader()
    for row in (with_nulls(row.items()) for answer in answers for row in answer.rows()):
        writer.writerow({key: spreadsheet_text(cell) if isinstance(cell, str) else cell for key, cell in row.items()})
