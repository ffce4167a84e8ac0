"""Any program's trace, as named spans."""

import contextlib
import math
from collections.abc import Iterator

import msgspec
import numpy as np

from layerscope_protocol.span_records import EXECUTION
from layerscope_protocol.torch_trace import NONE, nest
from layerscope_server.errors import InputError
from layerscope_server.importers.conversion import Conversion
from layerscope_server.importers.stream import StreamWriter
from layerscope_server.importers.traces.events import UNUSABLE
from layerscope_server.importers.traces.forest import Forest
from layerscope_server.importers.traces.table import MOST_WITH_ARGUMENTS, Table, as_number, by_track_and_time, runs_of
from layerscope_server.text import plural

_MOST_ATTRIBUTES = 16


def convert(name: str, table: Table, notes: list[str]) -> Conversion:
    kind, track, start, end = map(table.take, ("kind", "track", "start", "end"))
    rows = by_track_and_time(np.flatnonzero(end != UNUSABLE).astype(np.int32), track, start, end)
    if not len(rows):
        raise InputError(f"{name} has no spans: no event in it has both a start and an end")
    if lacking := len(kind) - len(rows) + table.stray_ends:
        notes.append(f"Left out: {plural(lacking, 'span')} without a start or an end.")
    if table.points:
        notes.append(f"Left out: {plural(table.points, 'instant or counter event')}.")
    if len(kind) > MOST_WITH_ARGUMENTS:
        notes.append(f"Only the first {MOST_WITH_ARGUMENTS:,} spans in the file have attributes.")
    kind, track, start, end = kind[rows], track[rows], start[rows], end[rows]
    parent = np.empty(len(rows), np.int32)
    for run in runs_of(track):
        parents = np.frombuffer(nest(start[run].data, end[run].data), np.int32)
        parent[run] = np.where(parents == NONE, NONE, parents + run.start)
    forest = Forest(parent=parent, start=start, end=end, thread=table.thread_numbers()[track], subject=kind)
    tracks, kinds = list(table.tracks), list(table.kinds)

    def write(writer: StreamWriter) -> Iterator[float]:
        def describe(row: int, span: int) -> None:
            process, thread, *_ = tracks[track[row]]
            attributes = {
                "category": kinds[kind[row]][0],
                "process": table.process_names.get(process, process if isinstance(process, str) else None),
                "thread": table.thread_names.get((process, thread), thread if isinstance(thread, str) else None),
            }
            given = {key: value for key, value in attributes.items() if value}
            writer.set(span, _plain_values(table.arguments[rows[row]]) | given)

        subjects = [(writer.span_name(name or ""), EXECUTION, False) for _, name in kinds]
        return forest.write(writer, subjects, rows < len(table.arguments), describe)

    pid = as_number(tracks[track[0]][0]) or 0
    return Conversion(software="Chrome trace", write=write, pid=pid, notes=notes, is_compact=True)


def _plain_values(arguments: bytes) -> dict[str, str | int | float | bool]:
    with contextlib.suppress(msgspec.MsgspecError):
        if isinstance(given := msgspec.json.decode(arguments), dict):
            plain = [(key, value) for key, value in given.items() if _is_plain(value)]
            return dict(plain[:_MOST_ATTRIBUTES])
    return {}


def _is_plain(value: object) -> bool:
    return isinstance(value, str | int) or (isinstance(value, float) and math.isfinite(value))
