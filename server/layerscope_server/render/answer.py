"""Writes a comparison or an explanation: as JSON, or as sections for a terminal or a pull request."""

import dataclasses
import json
from collections.abc import Iterable, Iterator
from typing import TextIO

from layerscope_server.diff.model import Diff
from layerscope_server.explain.model import Explanation
from layerscope_server.render import markdown as as_markdown
from layerscope_server.report.model import Loss
from layerscope_server.report.outline import Section, describe_loss
from layerscope_server.text import duration


def write(answer: Diff | Explanation, sections: Iterable[Section], format_: str, file: TextIO) -> None:
    """`format_` is `table`, `markdown` or `json`, which has the answer's every field and no use for its sections."""
    if format_ == "json":
        file.write(json.dumps(dataclasses.asdict(answer), indent=2) + "\n")
    elif format_ == "markdown":
        as_markdown.write_sections(sections, file, level=2)
    else:
        from layerscope_server.render import table as as_table

        as_table.write_sections(sections, file)


def signed(nanoseconds: int) -> str:
    return f"{'-' if nanoseconds < 0 else '+'}{duration(abs(nanoseconds))}"


def lost(loss: Loss) -> Iterator[str]:
    """One line, if anything was."""
    if line := describe_loss(loss):
        yield line
