"""The part of a `Selection` that takes attributes to work out: its conditions on them, and a warm-up of requests."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

import numpy as np

from layerscope_server.errors import InputError
from layerscope_server.query.conditions import Condition, all_hold
from layerscope_server.query.durations import Array
from layerscope_server.query.requests import Requests, read_requests
from layerscope_server.query.selection import Selection
from layerscope_server.query.work import Work, read_work
from layerscope_server.store.snapshot import Snapshot
from layerscope_server.text import a_few

_NAMED_KEYS = 12


def left_out(selection: Selection, snapshots: Sequence[Snapshot]) -> list[Array]:
    """For each recording, the ids of the frames that this part of the selection leaves out."""
    read_requests([each for each in snapshots if selection.warms_up_by_request(each)])
    if selection.by_attribute:
        read_work(snapshots, (each.key for each in (*selection.where, *selection.piece)))
    return [_left_out(selection, each) for each in snapshots]


def check_keys(snapshots: Sequence[Snapshot], keys: Iterable[str]) -> None:
    """A slip of the pen must not pass for an answer in which nothing matched. What is live may yet bring the key."""
    if not (keys := list(keys)) or any(each.live for each in snapshots):
        return
    known = sorted(
        {key for work in read_work([each for each in snapshots if each.has_attributes]) for key in work.keys}
    )
    for key in keys:
        if key not in known:
            others = f"there {'are' if known[1:] else 'is'} {a_few(known, _NAMED_KEYS)}" if known else "none has any"
            raise InputError(f"no span has the attribute {key!r}; {others}")


def _left_out(selection: Selection, snapshot: Snapshot) -> Array:
    by_request = selection.warms_up_by_request(snapshot)
    if not selection.by_attribute and not by_request:
        return np.zeros(0, np.int64)
    asked = selection.where, selection.piece, by_request and selection.warmup
    if snapshot.memo.get("left out", (None,))[0] != asked:
        snapshot.memo["left out"] = asked, _work_out(selection, snapshot, by_request)
    return snapshot.memo["left out"][1]


def _work_out(selection: Selection, snapshot: Snapshot, by_request: bool) -> Array:
    [work] = read_work([snapshot])
    kept = _meet(work, selection.where) & _meet(work, selection.piece)
    if selection.by_attribute:
        kept |= _around(work, kept & work.is_inference) & ~work.is_inference
    if by_request:
        kept &= ~_warmup(read_requests([snapshot])[0], selection.warmup or 0)
    return work.ids[~kept]


def _meet(work: Work, conditions: Sequence[Condition]) -> Array:
    by_key = defaultdict[str, list[Condition]](list)
    for condition in conditions:
        by_key[condition.key].append(condition)
    meet = np.ones(len(work.ids), bool)
    for key, own in by_key.items():
        codes, values = work.column(key)
        meet &= np.array([all_hold(own, value) for value in values])[codes]
    return meet


def _around(work: Work, inner: Array) -> Array:
    """Whether each frame has one of the `inner` ones inside it."""
    found, places = np.zeros(len(inner), bool), np.flatnonzero(inner)
    while len(places):
        places = work.outers[places]
        places = places[(places != -1) & ~found[places]]
        found[places] = True
    return found


def _warmup(requests: Requests, count: int) -> Array:
    """Whether each frame is in one of any network's first requests. An inference that is in none counts as one."""
    work = requests.work
    units = np.where(requests.outermost == -1, np.arange(len(work.ids)), requests.outermost)
    inferences = np.flatnonzero(work.is_inference)
    inferences = inferences[np.argsort(work.starts[inferences], kind="stable")]
    first = np.zeros(len(units), bool)
    for network in np.unique(work.networks[inferences]):
        own = units[inferences[work.networks[inferences] == network]]
        first[own[np.sort(np.unique(own, return_index=True)[1])[:count]]] = True
    return first[units]
