"""Tells the workers of one service from the other processes that a command has started."""

from collections.abc import Sequence
from typing import NamedTuple

from layerscope_protocol.attributes import Key
from layerscope_server.query.grouping import BY_LAYER
from layerscope_server.query.measurements import Member
from layerscope_server.query.measuring import measure
from layerscope_server.query.selection import Selection
from layerscope_server.store.snapshot import Snapshot


class _Process(NamedTuple):
    """What workers are known by. All are of one machine, so their clocks agree."""

    name: str
    serves: bool
    networks: frozenset[int]
    """By the ids that networks of one structure share."""
    network_names: frozenset[str]
    period: tuple[int, int] | None
    """None if it ran nothing, as a server does that only loads the model before it forks."""

    @classmethod
    def of(cls, member: Member) -> "_Process":
        snapshot, networks = member.extent.snapshot, member.ids.networks.values()
        ids, names = frozenset(each.id for each in networks), frozenset(each.name for each in networks)
        period = member.period if member.inferences else None
        serves = snapshot.has_key(Key.REQUEST) and bool(member.definitions.span_names)  # llama.cpp's have no spans.
        return cls(snapshot.manifest.process, serves, ids, names, period)

    def works_with(self, other: "_Process") -> bool:
        """A server's workers may take turns, or replace one another. Any others have to be at work together."""
        if self.name != other.name:
            return False
        if not (ours := self.period) or not (theirs := other.period):
            return (self.serves and other.serves) or bool(self.network_names & other.network_names)
        if self.serves or other.serves:
            return (self.serves and other.serves) or bool(self.networks & other.networks)
        return ours[0] < theirs[1] and theirs[0] < ours[1] and bool(self.networks & other.networks)


def group_workers(snapshots: Sequence[Snapshot]) -> list[list[Snapshot]]:
    """In their order. A process that is no other's fellow worker is a group of one."""
    processes = list(map(_Process.of, measure(Selection(snapshots), BY_LAYER, exact=False).members))
    groups: list[list[int]] = []
    for place, process in enumerate(processes):
        joined = [group for group in groups if any(process.works_with(processes[other]) for other in group)]
        groups = [group for group in groups if group not in joined]
        groups.append(sorted([place, *(other for group in joined for other in group)]))
    return [[snapshots[place] for place in group] for group in sorted(groups)]
