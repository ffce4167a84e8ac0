"""Lays spans out on tracks, so that on each track a span lies wholly inside its parent and beside its siblings.

A span goes under its parent where it fits. Otherwise it takes the first free track of its thread, task or device.
"""

from dataclasses import dataclass, field
from heapq import heappop, heappush
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from layerscope_server.exports.extract import Spans

_DEEPEST = 200  # Perfetto drops slices that are nested over 255 deep


@dataclass(slots=True)
class _Place:
    """A thread, a task or a device, with its tracks."""

    name: str
    device: bool
    free: list[int] = field(default_factory=list)
    busy: list[tuple[int, int]] = field(default_factory=list)
    """A heap of when each track falls free, and its number."""


class Layout(NamedTuple):
    """The track of each span in a batch."""

    track: Any
    inference: Any
    """The inference's number, for itself and for spans that are not drawn under it. For the rest, -1."""
    new_tracks: dict[int, str]


class Tracks:
    """Takes the batches in order. It remembers only the spans that are still open."""

    def __init__(self) -> None:
        self._places: dict[tuple[int, str | None, bool], _Place] = {}
        self._count = 0
        # By id: the end of the last child, the span's own end, its track, its depth and its place.
        self._open: dict[int, list[Any]] = {}

    def lay_out(self, spans: Spans) -> Layout:
        ends, now = spans.start_ns + spans.duration_ns, int(spans.start_ns[-1])
        places, place_of = self._places_of(spans)
        # The thread that reports a layer need not be the one that ran it, as with ONNX Runtime.
        follows = np.array([subject.kind == "execution" for subject in spans.subjects])[spans.subject]
        parents = pc.index_in(spans.parent_id, pa.array(spans.id)).fill_null(-1).to_numpy()
        # Most spans are laid out in bulk, with their parent or with the span before them. The loop takes the rest.
        plain = _plain_leaves(spans.start_ns, ends, parents, place_of, _are_parents(parents) | (ends >= now))
        may_be_parent = _are_parents(np.where(plain, -1, parents)) | (ends >= now)
        alone = (spans.parent_id == -1) & ~may_be_parent
        leaders, ends = _chains(np.flatnonzero(~plain), spans.start_ns, ends, place_of, alone)
        rest = np.flatnonzero(~plain & (leaders == np.arange(len(ends))))
        whole = spans.id, spans.parent_id, spans.start_ns, ends, follows, may_be_parent, places[place_of]
        columns = (column[rest].tolist() for column in whole)
        opened, tracks, tops, new_tracks = self._open, list[int](), list[int](), dict[int, str]()
        for id_, parent_id, start, end, is_layer, keep, place in zip(*columns, strict=True):
            parent = opened.get(parent_id)
            if (
                parent
                and start >= parent[0]
                and end <= parent[1]
                and (place is parent[4] or (is_layer and place.device == parent[4].device))
                and parent[3] < _DEEPEST
            ):
                parent[0], track = end, parent[2]
                if keep:
                    opened[id_] = [start, end, track, parent[3] + 1, parent[4]]
            else:
                busy, free = place.busy, place.free
                while busy and busy[0][0] <= start:
                    heappush(free, heappop(busy)[1])
                if free:
                    track = heappop(free)
                else:
                    track = self._count = self._count + 1
                    new_tracks[track] = f"{place.name} ({len(busy) + 1})" if busy else place.name
                heappush(busy, (end, track))
                tops.append(len(tracks))
                if keep:
                    opened[id_] = [start, end, track, 0, place]
            tracks.append(track)
        self._open = {id_: span for id_, span in opened.items() if span[1] >= now}
        numbered = spans.id == spans.inference_id
        numbered[rest[tops]] = True
        all_tracks = np.empty(len(ends), np.int64)
        all_tracks[rest] = tracks
        all_tracks = all_tracks[leaders]
        all_tracks[plain] = all_tracks[parents[plain]]
        return Layout(all_tracks, np.where(numbered, spans.inference, -1), new_tracks)

    def _places_of(self, spans: Spans) -> tuple[Any, Any]:
        """The batch's places, and the position of each span's among them."""
        device = np.array([subject.device_time for subject in spans.subjects])[spans.subject]
        threads, tasks = (pa.array(column).dictionary_encode() for column in (spans.thread, spans.task))
        keys = pa.array((threads.indices.to_numpy() * np.int64(len(device)) + tasks.indices.to_numpy()) * 2 + device)
        coded = keys.dictionary_encode()
        places = [
            self._place(int(spans.thread[i]), spans.labels.get(spans.task[i]), bool(device[i]))
            for i in pc.index_in(coded.dictionary, keys).to_pylist()
        ]
        return np.array(places, object), coded.indices.to_numpy()

    def _place(self, thread: int, task: str | None, device: bool) -> _Place:
        key = thread, task, device
        if key not in self._places:
            name = ", ".join(filter(None, (f"thread {thread}", task, "device" * device)))
            self._places[key] = _Place(name, device)
        return self._places[key]


def _are_parents(parents: Any) -> Any:
    """`parents` holds positions in the batch, or -1."""
    return np.bincount(parents + 1, minlength=len(parents) + 1)[1:] > 0


def _chains(among: Any, starts: Any, ends: Any, places: Any, alone: Any) -> tuple[Any, Any]:
    """Spans of one place that are `alone` and follow one another count as one: the first, lasting to the last's end.

    Gives the position of the first of each span's chain, and the ends.
    """
    order = among[np.argsort(places[among], kind="stable")]
    earlier, later = order[:-1], order[1:]
    joined = alone[earlier] & alone[later] & (places[earlier] == places[later]) & (starts[later] >= ends[earlier])
    opens, closes = np.append(True, ~joined), np.append(~joined, True)
    leaders, ends = np.arange(len(ends)), ends.copy()
    leaders[order] = order[opens][np.cumsum(opens) - 1]
    ends[order[opens]] = ends[order[closes]]
    return leaders, ends


def _plain_leaves(starts: Any, ends: Any, parents: Any, places: Any, may_be_parent: Any) -> Any:
    """Which spans are of a family of leaves that follow one another inside their parent."""
    order = np.argsort(parents, kind="stable")
    parent, end = parents[order], ends[order]
    fits = (parent >= 0) & (parent < order) & (places[order] == places[parent]) & ~may_be_parent[order]
    fits &= (end <= ends[parent]) & (ends[parent] < starts[-1])  # so the next batch has no more of its children
    fits[1:] &= (parent[1:] != parent[:-1]) | (starts[order][1:] >= end[:-1])
    spoiled = np.zeros(len(parents) + 1, bool)
    spoiled[parent[~fits]] = True
    return ~spoiled[parents]
