"""How much of a table of layers is shown, and which rows of a tree are."""

import heapq
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

_TIMES = " \N{MULTIPLICATION SIGN}"
_NEGLIGIBLE = 0.01  # of the whole. What has less is opened only if everything fits.


@dataclass(frozen=True, slots=True)
class Showing:
    """The flags `--tree`, `--depth`, `--top` and `--all`."""

    tree: bool = False
    depth: int | None = None
    top: int | None = None
    everything: bool = False
    efficiency: bool = field(default=False, compare=False)
    memory: bool = field(default=False, compare=False)
    """With either, a report's tables are of that in place of times."""

    @property
    def fits_a_screen(self) -> bool:
        return self == SCREEN

    @property
    def is_ranking(self) -> bool:
        """Whether a flat list of layers was asked for."""
        return not (self.fits_a_screen or self.tree or self.depth)


SCREEN = Showing()


class Line(NamedTuple):
    """A row of a tree as it is shown: one block, or the rest of some siblings together."""

    depth: int
    places: list[int]

    def title(self, label: str = "", twins: int = 1) -> str:
        """`label` and `twins` are the first block's."""
        text = f"({len(self.places):,} more)" if self.places[1:] else label + f"{_TIMES}{twins:,}" * (twins > 1)
        return "  " * self.depth + text


def in_ascii(title: str) -> str:
    return title.replace(_TIMES, " x").replace("\N{PLUS-MINUS SIGN}", "+-")


class Outline:
    """Of blocks in the order of a walk. It opens the heaviest first, and each level that it opens adds up."""

    def __init__(self, depths: Sequence[int], weights: Sequence[float]) -> None:
        self._depths, self._weights = depths, weights
        self._children: dict[int, list[int]] = {-1: []}
        above = [-1]
        for place, depth in enumerate(depths):
            above[depth + 1 :] = [place]
            self._children.setdefault(above[depth], []).append(place)
        for siblings in self._children.values():
            siblings.sort(key=lambda place: -weights[place])

    def lines(self, room: int | None, depth: int | None = None) -> list[Line]:
        """At most `room` of them, and `depth` levels. A model that holds all the rest is no level."""
        tops = self._children[-1]
        deepest = len(self._depths) if depth is None else depth - (len(tops) > 1)
        if room is None or sum(each <= deepest for each in self._depths) <= room:
            shown = {at: len(own) for at, own in self._children.items() if at < 0 or self._depths[at] < deepest}
        else:
            shown = self._heaviest(room, deepest)
        lines, waiting = [], [Line(-1, [-1])]
        while waiting:
            lines.append(line := waiting.pop())
            if not line.places[1:] and (count := shown.get(line.places[0])):
                own = self._children[line.places[0]]
                groups = [*([place] for place in own[:count]), own[count:]]
                waiting += (Line(line.depth + 1, places) for places in reversed(groups) if places)
        return lines[1:]

    def _heaviest(self, room: int, deepest: int) -> dict[int, int]:
        """How many of each block's children have a line of their own."""
        shown: dict[int, int] = {}
        least = _NEGLIGIBLE * sum(self._weights[place] for place in self._children[-1])
        waiting = [(0.0, -1)]
        while waiting:
            _, holder = heapq.heappop(waiting)
            own, count = self._children[holder], shown.get(holder, 0)
            # The first takes a line for the rest as well, and the last takes that line's place.
            cost = (not count) + (count + 1 < len(own))
            if cost > room and (holder >= 0 or count):
                continue
            room, shown[holder] = room - cost, count + 1
            rest, inside = own[count + 1 :], self._children.get(own[count], [])
            if rest and (self._weights[rest[0]] > least or (holder < 0 and not shown.keys() - {holder})):
                claim = max(self._weights[rest[0]], sum(self._weights[place] for place in rest) / 2)
                heapq.heappush(waiting, (-claim, holder))
            if inside and self._depths[inside[0]] <= deepest and (claim := self._claim(own[count], inside[0])) > least:
                heapq.heappush(waiting, (-claim, own[count]))
        return shown

    def _claim(self, holder: int, heaviest: int) -> float:
        """To be opened. A block that is nearly all one layer has little more to tell."""
        whole, part = self._weights[holder], self._weights[heaviest]
        return part if heaviest in self._children or part >= whole else min(part, max(whole - part, part / 10))
