"""The selected inferences of each network, with what the client noted of them: attributes, and the process's memory."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from layerscope_server.query.durations import Array, rows_by
from layerscope_server.query.measurements import Measurements, Member
from layerscope_server.query.measuring import selected_frames
from layerscope_server.query.selection import Selection
from layerscope_server.query.work import Work, read_work
from layerscope_server.store.snapshot import Snapshot

_MOST_UNASKED = 200_000
"""Inferences. Of more, an answer from summaries does not wait for them to be read."""


class Selected(NamedTuple):
    """One recording's selected inferences of one network."""

    member: Member
    work: Work
    places: Array
    """In order of start."""


def can_read(measured: Measurements) -> bool:
    snapshots = [member.extent.snapshot for member in measured.members]
    is_quick = sum(each.inferences for each in snapshots) <= _MOST_UNASKED
    return measured.exact or (is_quick and not any(each.index.remote for each in snapshots))


def _has_more(snapshot: Snapshot, attributes_count: bool) -> bool:
    return snapshot.summary.attribute_rows > (0 if attributes_count else snapshot.summary.attributes)


def selected_inferences(
    selection: Selection, measured: Measurements, keys: Sequence[str]
) -> Iterator[tuple[int, Selected]]:
    """With the network's common id. Without `keys`, a recording that has no usage is passed over."""
    members = [each for each in measured.members if each.inferences and _has_more(each.extent.snapshot, bool(keys))]
    if not (sources := [each.extent.snapshot for each in members]):
        return
    works = read_work(sources, keys, usage=True)
    for member, work, selected in zip(members, works, selected_frames(selection.of(*sources)), strict=True):
        places = np.flatnonzero(selected & work.is_inference)
        places = places[np.argsort(work.starts[places], kind="stable")]
        for own, rows in rows_by(work.networks[places]).items():
            if own in member.ids.networks:
                yield member.ids.networks[own].id, Selected(member, work, places[rows])
