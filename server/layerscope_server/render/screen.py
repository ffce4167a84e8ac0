"""Fits an outline on one screen: its tables share the lines that the prose leaves, and minor topics go."""

import textwrap
from collections.abc import Iterable, Iterator
from dataclasses import replace

from layerscope_server.render.sections import Section, presentable
from layerscope_server.text import a_few

HEIGHT = 40
FINDINGS = "findings"
"""The topic that goes only when the main ones have been made brief."""
_FEWEST_ROWS, _FEWEST_MAIN_ROWS = 4, 12  # The second is for the weightiest table, unless it has rivals.
_NAME_WIDTH = 24
_MORE = "more figures"


def fitted(sections: Iterable[Section], width: int) -> list[Section]:
    for kept, left_out in _ever_shorter(list(sections)):
        rooms = {id(section): _FEWEST_ROWS for section in kept if section.rows_for}
        if sum(bool(section.brief) for section in kept) <= 1 and _MORE not in left_out:
            for main in sorted((each for each in kept if each.rows_for), key=lambda each: each.weight)[-1:]:
                rooms[id(main)] = _FEWEST_MAIN_ROWS
        for section in kept:
            section.rows = section.rows_for(rooms[id(section)]) if section.rows_for else section.rows
        if (spare := HEIGHT + 1 - _height(_with_remark(kept, left_out), width)) >= 0:
            break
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


def _ever_shorter(kept: list[Section]) -> Iterator[tuple[list[Section], list[str]]]:
    """With what each lacks. In each step, the lightest gives way first. The weightiest stays, whatever that takes."""
    by_weight, left_out = sorted(kept, key=lambda each: each.weight), list[str]()
    mains = [each for each in by_weight if each.brief]
    topics = dict.fromkeys(each.topic for each in by_weight if each.topic not in ("", FINDINGS))
    minor = [topic for topic in topics if all(topic != main.topic for main in mains)]

    def put(gone: list[Section], brief: Section | None, name: str) -> tuple[list[Section], list[str]]:
        nonlocal kept, left_out
        others = {id(each): None for each in gone} | {id(gone[0]): brief}
        kept = [found for each in kept if (found := others.get(id(each), each))]
        left_out = list(dict.fromkeys([name, *left_out]))
        return kept, left_out

    def about(topic: str) -> list[Section]:
        return [each for each in kept if each.topic == topic]

    yield kept, left_out
    for topic in minor if mains else minor[:-1]:
        yield put(about(topic), None, topic)
    for main in mains:
        yield put(about(main.topic), main.brief and replace(main.brief, topic=main.topic, weight=main.weight), _MORE)
    for findings in (each for each in by_weight if each.topic == FINDINGS):
        yield put([findings], None, FINDINGS)
    for main in mains[:-1]:
        [brief] = about(main.topic)
        yield put([brief], replace(brief, rows=[], rows_for=None), _MORE)
    for main in mains[:-1]:
        yield put(about(main.topic), None, main.topic)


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
