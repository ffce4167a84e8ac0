"""How an answer's rows and tables are divided. Every command and page says so in this one way."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Protocol

from layerscope_server.sources.terms import DATE, date_of_part, value_of
from layerscope_server.store.snapshot import Snapshot

NO_GROUP = "(none)"
CohortKey = tuple[str | None, ...]
"""A value for each of a grouping's keys."""


class Groupable(Protocol):
    """A layer."""

    @property
    def id(self) -> int: ...

    @property
    def parent(self) -> int | None: ...


@dataclass(frozen=True, slots=True)
class Grouping:
    """What an answer's rows stand for, and which recordings share a table."""

    by: str = "layer"
    """What a row stands for: a `layer`, or all the layers of one `op` or `backend`."""
    keys: Sequence[str] = ()
    """Recordings that differ in any of these, such as a tag, are in different cohorts, each with its own tables."""
    split: str | None = None
    """An attribute. The inferences that differ in it are also shown apart."""

    def groups(self, layers: Iterable[Groupable]) -> dict[int, str | None]:
        """Each layer's group, by id. A part of a layer, with no operator or backend of its own, goes with the layer."""
        names: dict[int, str | None] = {}
        for layer in layers:
            inherited = None if layer.parent is None else names.get(layer.parent)
            names[layer.id] = getattr(layer, self.by) or inherited
        return names

    def cohorts(self, snapshot: Snapshot) -> list[tuple[CohortKey, range]]:
        """Its parts, by cohort. Only the date can differ between them."""
        count = len(snapshot.index.parts)
        dates = [date_of_part(snapshot, part) for part in range(count)] if DATE in self.keys else [""]
        starts = [part for part, date in enumerate(dates) if not part or date != dates[part - 1]]
        found = []
        for start, end in zip(starts, [*starts[1:], count], strict=True):
            key = tuple(dates[start] if key == DATE else value_of(snapshot, key) for key in self.keys)
            found.append((key, range(start, end)))
        return found


BY_LAYER = Grouping()


def natural_order(key: CohortKey) -> list[tuple[bool, list[tuple[int, str]]]]:
    """So that v10 comes after v9, and recordings that have no value come last."""
    order = []
    for value in key:
        runs = re.split(r"([0-9]+)", value or "")
        order.append((value is None, [(len(run.lstrip("0")) if at % 2 else 0, run) for at, run in enumerate(runs)]))
    return order
