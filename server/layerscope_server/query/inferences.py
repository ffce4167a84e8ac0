"""Each network's inferences in order, as arrays: what comparing, explaining and charting start from."""

import itertools
from dataclasses import dataclass

import numpy as np

from layerscope_server.query.choosing import left_out
from layerscope_server.query.definitions import DeclaredLayer
from layerscope_server.query.durations import Array, rank_of
from layerscope_server.query.recording import OpenRecording
from layerscope_server.query.selection import Selection
from layerscope_server.query.views import EXECUTION, INFERENCE
from layerscope_server.store.snapshot import Snapshot

_INFERENCES = f"SELECT network, id, start_ns, duration_ns, failed FROM stored_spans WHERE kind = {INFERENCE}"
_LAYERED = f"SELECT DISTINCT inference FROM spans WHERE kind = {EXECUTION}"
_RAN = f"SELECT DISTINCT network FROM stored_spans WHERE kind = {INFERENCE}"


@dataclass(frozen=True, slots=True)
class InferenceSeries:
    """All the inferences of one network. An inference's number is its index here, plus 1."""

    network: int
    name: str
    layers: list[DeclaredLayer]
    ids: Array
    starts: Array
    durations: Array
    failed: Array
    layered: Array
    """Whether each has layer times: whether any execution is in it. None unless that was asked for."""

    def take(self, indexes: Array) -> "InferenceSeries":
        """Only these. Their numbers are then the caller's to remember."""
        columns = self.ids, self.starts, self.durations, self.failed, self.layered
        taken = (None if column is None else column[indexes] for column in columns)
        return InferenceSeries(self.network, self.name, self.layers, *taken)


def read_series(recording: OpenRecording, *, layered: bool = True) -> list[InferenceSeries]:
    """Of each network that has run, even one that was never described. `layered` takes a pass over every span."""
    found = recording.database.columns(_INFERENCES)
    with_layers = recording.database.columns(_LAYERED)["inference"] if layered else None
    if not _is_sorted(found["network"], found["start_ns"]):
        order = np.lexsort((found["id"], found["start_ns"], found["network"]))
        found = {name: column[order] for name, column in found.items()}
    runs = groups(found["network"])
    definitions, series = recording.definitions, []
    names = definitions.network_names(network for network, _ in runs)
    for network, rows in runs:
        ids, starts, durations = (found[name][rows] for name in ("id", "start_ns", "duration_ns"))
        flags = found["failed"][rows].astype(bool), np.isin(ids, with_layers) if layered else None
        layers = definitions.layers_of(network)
        series.append(InferenceSeries(network, names[network], layers, ids, starts, durations, *flags))
    return series


def _is_sorted(networks: Array, starts: Array) -> bool:
    """As one network on one thread is. Looking takes a twentieth of the time that sorting does."""
    return bool((networks == networks[:1]).all() and (starts[1:] > starts[:-1]).all())


def network_names(recording: OpenRecording) -> dict[int, str]:
    """Of those that were described or ran."""
    return recording.definitions.network_names(network for (network,) in recording.database.tuples(_RAN))


def counted_indexes(selection: Selection, snapshot: Snapshot, series: InferenceSeries) -> Array:
    """Those that meet every condition but that on time."""
    first, last = selection.numbers(snapshot, from_start=snapshot.has_its_start)
    indexes = np.arange(len(series.ids))[first - 1 : last]
    [unwanted] = left_out(selection, [snapshot])
    return indexes[~np.isin(series.ids[indexes], unwanted)] if len(unwanted) else indexes


def selected_indexes(selection: Selection, recording: OpenRecording, series: InferenceSeries) -> Array:
    """The inferences of the series that meet the selection's conditions, as `narrowing.py` has them in SQL."""
    indexes = counted_indexes(selection, recording.snapshot, series)
    if not selection.by_time:
        return indexes
    starts = series.starts[indexes] - recording.period[0]
    last_moments = starts + np.maximum(series.durations[indexes] - 1, 0)
    wanted = last_moments >= (selection.since_ns or 0)
    return indexes[wanted if selection.until_ns is None else wanted & (starts < selection.until_ns)]


def percentile(values: Array, percent: int) -> int:
    place = rank_of(percent, len(values)) - 1
    return int(np.partition(values, place)[place])


def groups(keys: Array) -> list[tuple[int, slice]]:
    """Each run of equal keys."""
    edges = [0, *(np.flatnonzero(keys[1:] != keys[:-1]) + 1).tolist(), len(keys)] if len(keys) else []
    return [(int(keys[start]), slice(start, end)) for start, end in itertools.pairwise(edges)]
