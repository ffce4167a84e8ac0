"""The traces of torch.profiler: steps become inferences, and modules, operators and kernels become layers."""

import re
from collections.abc import Iterator

import numpy as np

from layerscope_protocol.span_records import EXECUTION, INFERENCE
from layerscope_protocol.torch_trace import (
    GPU_BUSY,
    GPU_IDLE,
    GPUS,
    NONE,
    PYTHON,
    Kind,
    Placing,
    Role,
    device_named,
    layer_name,
)
from layerscope_server.errors import InputError
from layerscope_server.importers.conversion import Conversion
from layerscope_server.importers.stream import StreamWriter
from layerscope_server.importers.traces.events import UNUSABLE, Array
from layerscope_server.importers.traces.forest import Forest
from layerscope_server.importers.traces.idleness import Idleness
from layerscope_server.importers.traces.operator_costs import OperatorCosts
from layerscope_server.importers.traces.table import Table, as_number, by_track_and_time, runs_of
from layerscope_server.text import plural

_ITS_OWN = {"cpu_op", "user_annotation", "cuda_runtime", "cuda_driver", "gpu_memcpy", "gpu_memset", PYTHON}
_INSTANCE = re.compile(r"_\d+\Z")
_NO_STEPS = "The trace has no steps, so it is one inference. For steps, give the profiler a schedule and call step()."


def wrote(table: Table) -> bool:
    """Other profilers also have a category `Operator`."""
    return any(
        category in _ITS_OWN or (category == "Operator" and (name or "").startswith(("aten::", "ProfilerStep#")))
        for category, name in table.kinds
    )


def convert(name: str, table: Table, notes: list[str], cut_among: str | None) -> Conversion:
    """`cut_among` is the category of the last event, if the file is cut off."""
    try:
        trace = _Trace(table, notes, cut_among)
    except ValueError as error:
        raise InputError(f"cannot use {name}: {error}") from None
    return Conversion(software="torch.profiler trace", write=trace.write, pid=trace.pid, notes=notes, is_compact=True)


class _Trace:
    """The rows of its forest are the host's events, the kernels, a holder for each with no launch, and the steps."""

    def __init__(self, table: Table, notes: list[str], cut_among: str | None) -> None:
        self._notes, self._tracks = notes, list(table.tracks)
        self._kinds = [Kind.of(category, name or "") for category, name in table.kinds]
        self._kind, self._track, self._start, self._end = map(table.take, ("kind", "track", "start", "end"))
        role = np.array([kind.role for kind in self._kinds], np.int8)[self._kind]
        self._leave_out(np.count_nonzero(role[self._end == UNUSABLE]), "with no usable times")
        role[self._end == UNUSABLE] = Role.NOTHING
        if not role.any():
            raise ValueError("it has no steps, operators or kernels")
        self._find_steps(role, cut_among)
        self.pid = as_number(self._tracks[self._step_track[0]][0]) or 0
        kernels = np.flatnonzero(role == Role.KERNEL)
        devices = [str(track[0]).removesuffix(".0") for track in self._tracks]
        times = self._start[kernels], self._end[kernels]
        self._idleness = Idleness(devices, self._track[kernels], *times, self._step_start, self._step_end)
        notes[:0] = self._idleness.notes()
        rows, placing = self._place(role, table.take("correlation"))
        self._places = placing.places
        self._backend = device_named(self._kinds)
        self._forest, rows = self._grow(rows, placing, table.thread_numbers())
        kind, inputs = self._kind[rows], table.take("inputs")[rows]
        del self._kind, self._track, self._start, self._end, placing, rows
        self._costs = OperatorCosts(self._forest, self._places, self._kinds, kind, list(table.inputs), inputs)

    def _leave_out(self, count: int, reason: str) -> None:
        if count:
            self._notes.append(f"Left out: {plural(int(count), 'event')} {reason}.")

    def _find_steps(self, role: Array, cut_among: str | None) -> None:
        steps = np.flatnonzero(role == Role.STEP)
        steps = steps[np.argsort(self._start[steps], kind="stable")]
        if len(processes := {self._tracks[track][0] for track in self._track[steps].tolist()}) > 1:
            raise ValueError(f"it has the steps of {len(processes):,} processes; give each one's trace as a file")
        if cut_among is not None:
            self._notes.append("Modules and kernels come late in such a file, so they may be missing.")
        if cut_among in ("cpu_op", "user_annotation", "Operator") and len(steps) > 1:
            steps = steps[:-1]  # Only some of its operators have been read.
        if len(steps):
            self._step_start, self._step_end = self._start[steps], self._end[steps]
        else:
            self._notes.append(_NO_STEPS)
            counted = role != Role.NOTHING
            self._step_start, self._step_end = self._start[counted].min()[None], self._end[counted].max()[None]
            steps = np.argmax(counted)[None]
        self._step_track = self._track[steps]

    def _step_at(self, times: Array) -> Array:
        step = np.searchsorted(self._step_start, times, "right").astype(np.int32) - 1
        step[times > self._step_end[step]] = NONE
        return step

    def _place(self, role: Array, correlation: Array) -> tuple[Array, Placing]:
        """Gives the table's row for each event that was placed."""
        step = self._step_at(self._start)
        on_host = (role > Role.STEP) & (role < Role.KERNEL)
        is_outside = on_host & (step == NONE)
        # What is opened around `step()` would swallow the operators of the steps after its own.
        blocks = np.flatnonzero(on_host & (role < Role.OPERATOR) & (step != NONE) & (step < len(self._step_end) - 1))
        following = step[blocks] + 1
        outlasts = self._end[blocks] > self._step_start[following]
        is_outside[blocks] = outlasts & (self._track[blocks] == self._step_track[following])
        is_launch = (role == Role.CALL) & (correlation != 0)
        kernels = np.flatnonzero(role == Role.KERNEL).astype(np.int32)
        is_kept = np.isin(correlation[kernels], correlation[is_launch & ~is_outside])
        is_kept |= (step[kernels] != NONE) & ~np.isin(correlation[kernels], correlation[is_launch & is_outside])
        self._leave_out(np.count_nonzero(is_outside) + np.count_nonzero(~is_kept), "in no whole step")
        host, kernels = np.flatnonzero(on_host & ~is_outside).astype(np.int32), kernels[is_kept]
        host, placing = by_track_and_time(host, self._track, self._start, self._end), Placing(self._kinds)
        for rows in (host[run] for run in runs_of(self._track[host])):
            columns = self._kind[rows], self._start[rows], self._end[rows], correlation[rows] * is_launch[rows]
            placing.add_thread(*(column.data for column in columns))
        placing.add_kernels(self._kind[kernels].data, correlation[kernels].data)
        return np.concatenate([host, kernels]), placing

    def _grow(self, rows: Array, placing: Placing, threads: Array) -> tuple[Forest, Array]:
        """Also gives the table's rows for the first of its own."""
        parent, place = np.frombuffer(placing.parent_of, np.int32), np.frombuffer(placing.place_of, np.int32)
        is_kept = place != NONE
        renumbered = np.append(np.cumsum(is_kept, dtype=np.int32) - 1, np.int32(NONE))
        rows, parent, place = rows[is_kept], renumbered[parent[is_kept]], place[is_kept]
        around = np.array([each.parent for each in self._places], np.int32)
        orphans = np.flatnonzero((parent == NONE) & (around[place] != NONE))
        parent[orphans] = len(rows) + np.arange(len(orphans))
        moments, steps = self._start[rows[orphans]], len(self._step_start)
        forest = Forest(
            parent=np.concatenate([parent, np.full(len(orphans) + steps, NONE, np.int32)]),
            start=np.concatenate([self._start[rows], moments, self._step_start]),
            end=np.concatenate([self._end[rows], moments, self._step_end]),
            thread=threads[np.concatenate([self._track[rows], self._track[rows[orphans]], self._step_track])],
            subject=np.concatenate([place, around[place[orphans]], np.full(steps, len(self._places), np.int32)]),
        )
        self._first_step = len(forest.parent) - steps
        outermost = np.flatnonzero(forest.parent[: self._first_step] == NONE)
        forest.parent[outermost] = self._first_step + self._step_at(forest.start[outermost])
        return forest, rows

    def write(self, writer: StreamWriter) -> Iterator[float]:
        gpus = len(self._idleness.devices)
        network = writer.network(self._title(), {GPUS: gpus} if gpus else None)
        layers: list[int] = []
        names: list[str] = []
        for number, (parent, kind) in enumerate(self._places):
            names.append(layer_name(kind, "" if parent == NONE else names[parent]))
            backend = self._backend if kind.role == Role.KERNEL else "" if gpus else "cpu"
            holder, (shapes, cost) = 0 if parent == NONE else layers[parent], self._costs.of_place(number)
            layers.append(writer.layer(network, holder, names[-1], _operator(kind), backend, shapes, cost=cost))

        def describe(row: int, span: int) -> None:
            if row < self._first_step:
                writer.ran_at(span, layers[self._forest.subject[row]], self._costs.of_row(row))
            else:
                busy, idle = self._idleness.of_step(row - self._first_step)
                writer.set(span, {GPU_BUSY: busy, GPU_IDLE: idle})

        described = self._costs.unusual_rows()
        described[self._first_step :] = bool(gpus)
        on_device = (place.kind.role == Role.KERNEL for place in self._places)
        subjects = [(layer, EXECUTION, device) for layer, device in zip(layers, on_device, strict=True)]
        return self._forest.write(writer, [*subjects, (network, INFERENCE, False)], described, describe)

    def _title(self) -> str:
        """The type of the model, if just one is seen."""
        in_a_module, models = {NONE: False}, set()
        for number, (parent, kind) in enumerate(self._places):
            in_a_module[number] = in_a_module[parent] or kind.role == Role.MODULE
            if in_a_module[number] and not in_a_module[parent]:
                models.add(_operator(kind))
        return models.pop() if len(models) == 1 else "PyTorch"


def _operator(kind: Kind) -> str:
    if kind.role == Role.MODULE:
        return _INSTANCE.sub("", kind.name)
    return "" if kind.role == Role.KERNEL else kind.name
