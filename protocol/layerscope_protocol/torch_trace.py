"""What the events of torch.profiler mean, and where each stands, for a live model and for the importer.

A trace has no links but one: a kernel has the `correlation` of the call that launched it. The rest is nested by time.
"""

import bisect
import re
from array import array
from collections.abc import Iterable, Sequence
from enum import IntEnum
from typing import NamedTuple

GPU_BUSY, GPU_IDLE = "gpu_busy_ns", "gpu_idle_ns"
"""Attributes of an inference."""
GPUS = "gpus"
"""A fact of a network whose inferences have those: how many did anything."""
PYTHON, MODULE_PREFIX = "python_function", "nn.Module: "
NONE = -1
DEEPEST = 1000
MOST_PLACES = 100_000
NO_LAUNCH = "(no launch)"

_NEVER = 1 << 64
_LONGEST_HOLDER = 200
_STEP = re.compile(r"ProfilerStep#\d+")
_UNCOUNTED = re.compile(r"profiler::_record_function_(enter(_new)?|exit)|aten::(is_leaf|output_nr|_version)")
"""PyTorch's own tables leave these out."""


class Role(IntEnum):
    NOTHING, STEP, MODULE, ANNOTATION, OPERATOR, CALL, KERNEL = range(7)


# Early releases have the spellings with capitals.
_ROLES = {
    "user_annotation": Role.ANNOTATION,
    **dict.fromkeys(["cpu_op", "Operator"], Role.OPERATOR),
    **dict.fromkeys(["cuda_runtime", "cuda_driver", "xpu_runtime", "xpu_driver", "Runtime"], Role.CALL),
    **dict.fromkeys(["privateuse1_runtime", "privateuse1_driver"], Role.CALL),
    **dict.fromkeys(["kernel", "gpu_memcpy", "gpu_memset", "Kernel", "Memcpy", "Memset"], Role.KERNEL),
}


class Kind(NamedTuple):
    """What an event is of. A `CALL` is of the device's runtime, and a copy or a fill on the device is a `KERNEL`."""

    role: Role
    name: str

    @classmethod
    def of(cls, category: str | None, name: str) -> "Kind":
        if category == PYTHON and name.startswith(MODULE_PREFIX):
            return cls(Role.MODULE, name.removeprefix(MODULE_PREFIX))
        role = Role.NOTHING if _UNCOUNTED.fullmatch(name) else _ROLES.get(category or "", Role.NOTHING)
        return cls(Role.STEP if role in (Role.ANNOTATION, Role.OPERATOR) and _STEP.fullmatch(name) else role, name)


class Place(NamedTuple):
    """A layer: all events of one kind that have the same place around them."""

    parent: int
    kind: Kind


def nest(starts: Sequence[int], ends: Sequence[int]) -> "array[int]":
    """Each event's parent. They are of one thread, in order of start, and the longer first.

    Times are rounded, and come from several clocks, so an event need only lie mostly inside its parent.
    """
    parents = array("i", bytes(4 * len(starts)))
    parent, limit, around = NONE, _NEVER, list[tuple[int, int]]()
    for event, (start, end) in enumerate(zip(starts, ends, strict=True)):
        while start >= limit or (end > limit and end - limit > limit - start):
            parent, limit = around.pop()
        parents[event] = parent
        if len(around) < DEEPEST:
            around.append((parent, limit))
            parent, limit = event, end
    return parents


class Placing:
    """Takes the host's threads one by one, and then the kernels. Events are numbered in that order.

    An event's parent comes before it, and so does a place's. It raises `ValueError` beyond `MOST_PLACES`.
    """

    def __init__(self, kinds: Sequence[Kind]) -> None:
        self.places: list[Place] = []
        self.parent_of, self.place_of = array("i"), array("i")
        """For each event. One that only repeats its parent has no place, and is nobody's parent."""
        self._kinds = kinds
        self._inside: dict[int, dict[int, int]] = {NONE: {}}
        self._launchers: dict[int, int] = {}
        self._no_launch = NONE

    def add_thread(
        self, kinds: Sequence[int], starts: Sequence[int], ends: Sequence[int], correlations: Sequence[int]
    ) -> None:
        """Its events are in the order that `nest` needs. `kinds` are indexes, and 0 is no correlation."""
        parent_of, place_of, inside = self.parent_of, self.place_of, self._inside
        first, parents = len(place_of), nest(starts, ends)
        for event, (kind, parent, correlation) in enumerate(zip(kinds, parents, correlations, strict=True)):
            holder = around = NONE
            if parent != NONE:
                if (around := place_of[holder := first + parent]) == NONE:
                    around = place_of[holder := parent_of[holder]]
                # As in `key_averages`, an only child with its parent's name is the same call.
                if kind == kinds[parent] and event == parent + 1 and self._kinds[kind].role >= Role.ANNOTATION:
                    following = bisect.bisect_left(starts, ends[event], event + 1)
                    if following == len(parents) or parents[following] != parent:
                        parent_of.append(holder)
                        place_of.append(NONE)
                        if correlation:
                            self._launchers[correlation] = self._launcher(holder)
                        continue
            place = inside[around].get(kind)
            parent_of.append(holder)
            place_of.append(self._add(around, kind) if place is None else place)
            if correlation:
                self._launchers[correlation] = self._launcher(first + event)

    def add_kernels(self, kinds: Iterable[int], correlations: Iterable[int]) -> None:
        """A kernel whose launch is unknown has no parent, though its place has one, which is called `NO_LAUNCH`."""
        for kind, correlation in zip(kinds, correlations, strict=True):
            launcher = self._launchers.get(correlation, NONE)
            if launcher == self._no_launch == NONE:
                self._no_launch = self._new(Place(NONE, Kind(Role.CALL, NO_LAUNCH)))
            around = self._no_launch if launcher == NONE else self.place_of[launcher]
            place = self._inside[around].get(kind)
            self.parent_of.append(launcher)
            self.place_of.append(self._add(around, kind) if place is None else place)

    def _launcher(self, call: int) -> int:
        """The operator that made the call, or else the call itself."""
        event = call
        while event != NONE and (role := self.places[self.place_of[event]].kind.role) == Role.CALL:
            event = self.parent_of[event]
        return event if event != NONE and role == Role.OPERATOR else call

    def _add(self, around: int, kind: int) -> int:
        place = self._inside[around][kind] = self._new(Place(around, self._kinds[kind]))
        return place

    def _new(self, place: Place) -> int:
        if len(self.places) == MOST_PLACES:
            raise ValueError(f"it has more than {MOST_PLACES:,} different layers")
        self._inside[len(self.places)] = {}
        self.places.append(place)
        return len(self.places) - 1


def layer_name(kind: Kind, holder: str) -> str:
    """One operator runs in many places, so its name goes on from `holder`, which is that of the layer around it."""
    goes_on = holder and kind.role in (Role.OPERATOR, Role.CALL) and len(holder) < _LONGEST_HOLDER
    return f"{holder}/{kind.name}" if goes_on else kind.name


def device_named(kinds: Iterable[Kind]) -> str:
    """The kernels' backend. ROCm's events have the categories of CUDA's, and only its calls tell."""
    calls = [kind.name for kind in kinds if kind.role == Role.CALL]
    for prefix, name in ("hip", "rocm"), ("cu", "cuda"):
        if any(call.startswith(prefix) for call in calls):
            return name
    return "gpu"
