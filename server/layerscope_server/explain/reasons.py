"""What held an inference up: garbage collection, time off the CPU, page faults, or other inferences."""

from collections.abc import Iterator, Mapping

import numpy as np

from layerscope_protocol.attributes import Usage
from layerscope_server.explain.model import Activity, Reason
from layerscope_server.query.durations import Array
from layerscope_server.query.work import read_work
from layerscope_server.store.snapshot import Snapshot
from layerscope_server.text import duration, plural

_LEAST_SHARE = 0.25  # of the excess
_LONGEST_TURN_NS = 10_000_000  # that a preempted thread waits for its core
_FEWEST_FAULTS, _DEAREST_FAULT_NS = 50, 200_000  # the second is to clear a huge page


def reasons(snapshot: Snapshot, ours: Array, theirs: Array, excess: int, meanwhile: list[Activity]) -> list[Reason]:
    """Why the inferences with the ids `ours` took `excess` longer than `theirs`."""
    found: list[Reason] = []
    if excess > 0 and snapshot.summary.attribute_rows > snapshot.summary.attributes:
        [work] = read_work([snapshot], usage=True)
        used, usual = (
            {key: int(np.median(values[work.places(ids)])) for key, values in (work.usage or {}).items()}
            for ids in (ours, theirs)
        )
        found += _from_usage(used, usual, excess)
    if excess > 0 and (others := [each for each in meanwhile if each.kind == "inference" and each.unusual]):
        overlap, usual_share = sum(each.overlap_ns for each in others), sum(each.usual_share for each in others)
        usual_ns = round(usual_share * overlap / sum(each.share for each in others))
        text = "Other inferences ran at the same time, and competed with it."
        found.append(Reason(kind="concurrent", text=text, value=overlap, usual=usual_ns))
    return found


def _why_off(more: Mapping[Usage, int], all_waits: int) -> str:
    """The system counts how often a thread left the CPU for either reason, and not for how long."""
    preemptions, waits = more[Usage.PREEMPTIONS], more[Usage.WAITS]
    if all_waits and preemptions * _LONGEST_TURN_NS < _LEAST_SHARE * more[Usage.OFF_CPU]:
        return f", {'probably ' * (not waits)}asleep or waiting for a lock, the GIL, I/O or a device"
    if not all_waits:
        return ", waiting for a core"
    blocked = f"blocked {plural(waits, 'more time')}" if waits else "may have blocked for longer"
    return f": it lost its core {plural(preemptions, 'more time')} than usual, and {blocked}"


def _from_usage(used: Mapping[str, int], usual: Mapping[str, int], excess: int) -> Iterator[Reason]:
    more = {key: max(used[key] - usual[key], 0) for key in Usage}

    def reason(kind: str, key: Usage, text: str) -> Reason:
        return Reason(kind=kind, text=text, value=used[key], usual=usual[key])

    def time(key: Usage) -> str:
        return f"{duration(used[key])} (usually {duration(usual[key]) if usual[key] else 'none'})"

    if more[Usage.GC] >= _LEAST_SHARE * excess:
        yield reason("gc", Usage.GC, f"Python's garbage collection took {time(Usage.GC)}.")
    # A collection on another thread keeps this one off the CPU as well.
    if more[Usage.OFF_CPU] - more[Usage.GC] >= _LEAST_SHARE * excess:
        why = _why_off(more, used[Usage.WAITS])
        yield reason("off_cpu", Usage.OFF_CPU, f"Its thread was off the CPU for {time(Usage.OFF_CPU)}{why}.")
    faults, unexplained = more[Usage.PAGE_FAULTS], excess - max(more[Usage.GC], more[Usage.OFF_CPU])
    are_many = faults >= max(_FEWEST_FAULTS, usual[Usage.PAGE_FAULTS])
    if are_many and min(unexplained, faults * _DEAREST_FAULT_NS) >= _LEAST_SHARE * excess:
        counts = f"{plural(used[Usage.PAGE_FAULTS], 'page fault')} (usually {usual[Usage.PAGE_FAULTS]:,})"
        yield reason("page_faults", Usage.PAGE_FAULTS, f"It had {counts}, from touching new memory.")
