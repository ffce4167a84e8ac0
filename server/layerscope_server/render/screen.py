"""Fits an outline on one screen: its tables share the lines that the prose leaves, and minor topics go."""

import textwrap
from collections.abc import Iterable

from layerscope_server.render.sections import Section, presentable
from layerscope_server.text import a_few

HEIGHT = 40
_FEWEST_ROWS, _FEWEST_MAIN_ROWS = 4, 12  # The second is for the weightiest table.
_NAME_WIDTH = 24


def fitted(sections: Iterable[Section], width: int) -> list[Section]:
    kept, left_out = list(sections), list[str]()
    rooms = {id(section): _FEWEST_ROWS for section in kept if section.rows_for}
    for main in sorted((each for each in kept if each.rows_for), key=lambda each: each.weight)[-1:]:
        rooms[id(main)] = _FEWEST_MAIN_ROWS
    for section in kept:
        section.rows = section.rows_for(rooms[id(section)]) if section.rows_for else section.rows
    # The weightiest topic stays, whatever that takes.
    *minor, _ = dict.fromkeys(each.topic for each in sorted(kept, key=lambda each: each.weight) if each.topic) or [""]
    while (spare := HEIGHT + 1 - _height(_with_remark(kept, left_out), width)) < 0 and minor:
        left_out.insert(0, minor.pop(0))
        kept = [section for section in kept if section.topic != left_out[0]]
    growing = [section for section in kept if section.rows_for]
    while growing:
        section = max(growing, key=lambda each: each.weight / rooms[id(each)])
        rooms[id(section)] += 1
        rows = section.rows_for(rooms[id(section)]) if section.rows_for else []
        if (more := len(rows) - len(section.rows)) > spare or rooms[id(section)] > len(rows) + _FEWEST_ROWS:
            growing = [each for each in growing if each is not section]
        else:
            section.rows, spare = rows, spare - more
    for section in kept:
        section.rows_for = None
    return _with_remark(kept, left_out)


def _with_remark(sections: list[Section], left_out: list[str]) -> list[Section]:
    """It goes ahead of the last, which is the next thing to try."""
    if not left_out:
        return sections
    names = [name if len(name) <= _NAME_WIDTH else f"...{name[3 - _NAME_WIDTH :]}" for name in left_out]
    return [*sections[:-1], Section("", [f"--all also shows {a_few(names, 2)}."]), sections[-1]]


def _height(sections: list[Section], width: int) -> int:
    """With a blank line after each."""
    lines = 0
    for section in map(presentable, sections):
        prose = (len(textwrap.wrap(line, width, break_on_hyphens=False)) for line in (section.title, *section.lines))
        lines += sum(prose) + len(section.rows) + bool(section.rows) + 1
    return lines
