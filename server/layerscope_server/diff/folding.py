"""Says each change once: twins that changed together go by their block."""

from collections.abc import Sequence
from dataclasses import replace

from layerscope_server.diff.layout import Line
from layerscope_server.diff.model import BlockChange, Change, Kind

_MOST = 0.5  # of a block's change. What has more is its cause.


def folded(lines: Sequence[Line], *, edits_fail: bool) -> list[Change]:
    """What fails the check comes first, and then the largest. A block that others explain is left unmarked."""
    named = {
        id(x.change): x.change for x in lines if x.change.kind in (Kind.LAYER, Kind.REPLACED) and x.change.has_changed
    }
    owner: dict[int, Change] = {}
    blocks = [
        (x.change, x.members, x.added_ns) for x in lines if isinstance(x.change, BlockChange) and x.change.twins > 1
    ]
    for block, twins, added in sorted(blocks, key=lambda each: -each[0].depth):
        if not block.has_changed:
            continue
        rows = [row for twin in twins for row in twin]
        inside = {id(each): each for row in rows if id(each := owner.get(id(row), row)) in named}
        alike = [each for each in inside.values() if each.verdict == block.verdict]
        size = abs(block.added_ns)
        in_one_twin = max(abs(sum(row.added_ns for row in twin)) for twin in twins) > _MOST * size
        in_blocks = sum(abs(each.added_ns) for each in alike if each.kind == Kind.BLOCK) > _MOST * size
        any_fails = any(each.regressed for each in alike)
        if max(added) > _MOST * size and block.added_ns > 0 and (edits_fail or not block.regressed):
            block.regressed = False  # One twin got a new layer, which the edits tell of.
            continue
        if (in_one_twin or in_blocks or any_fails > block.regressed) and block.regressed <= any_fails:
            block.regressed = False
            continue
        for each in alike:
            del named[id(each)]
        named[id(block)] = block
        owner |= {id(row): block for row in rows if id(owner.get(id(row), row)) not in named}
    # A block's own title is only its label.
    found = [replace(each, title=each.name) if each.kind == Kind.BLOCK else each for each in named.values()]
    return sorted(found, key=lambda each: (not each.regressed, -abs(each.added_ns)))
