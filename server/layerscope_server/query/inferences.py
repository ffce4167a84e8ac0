"""Each network's inferences in order, as arrays: what comparing and explaining both start from."""

import itertools
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from layerscope_server.query.caveats import about_the_stream
from layerscope_server.query.database import Database
from layerscope_server.report.compute import count_loss, declared_networks
from layerscope_server.report.model import Loss, Network, Times, Undescribed
from layerscope_server.store.snapshot import Snapshot
from layerscope_server.timeline.codes import SpanKind

Array: TypeAlias = Any

_INFERENCES = f"""
    SELECT network, id, start_ns, duration_ns, failed = 1 AS failed, children_ns > 0 AS layered
    FROM spans WHERE kind = {SpanKind.INFERENCE}
"""
# Layers that are sent after their inference has ended, as ONNX Runtime's are, are not in its `children_ns`.
_LAYERED = f"SELECT DISTINCT inference FROM spans WHERE kind = {SpanKind.EXECUTION}"
_UNKNOWN = f"""
    SELECT count(*) AS count FROM spans
    WHERE kind = {SpanKind.EXECUTION} AND layer NOT IN (SELECT id FROM layers WHERE network IS NOT NULL)
"""
_NAMED = "SELECT id, name FROM layers WHERE network IS NULL"


@dataclass(frozen=True, slots=True)
class Series:
    """An inference's number is its index here, plus 1."""

    network: Network
    """With its layers, but none of their times."""
    ids: Array
    starts: Array
    durations: Array
    failed: Array
    layered: Array
    """Whether each has layer times."""


def read_series(database: Database) -> list[Series]:
    """Of each network that has run, even one that was never described."""
    found = database.columns(_INFERENCES)
    order = np.lexsort((found["id"], found["start_ns"], found["network"]))
    for name in found:
        found[name] = found[name][order]
    if not found["layered"].all():
        found["layered"] = np.isin(found["id"], database.columns(_LAYERED)["inference"])
    networks, series, unknown = declared_networks(database), [], 0
    for id_, rows in groups(found["network"]):
        if id_ not in networks:
            unknown += 1
            networks[id_] = Network(id=id_, name=f"undescribed network {unknown}")
        columns = (found[name][rows] for name in ("id", "start_ns", "duration_ns", "failed", "layered"))
        series.append(Series(networks[id_], *columns))
    return series


def groups(keys: Array) -> list[tuple[int, slice]]:
    """Each run of equal keys."""
    edges = [0, *(np.flatnonzero(keys[1:] != keys[:-1]) + 1).tolist(), len(keys)] if len(keys) else []
    return [(int(keys[start]), slice(start, end)) for start, end in itertools.pairwise(edges)]


def span_names(database: Database) -> dict[int, str]:
    return {row["id"]: row["name"] for row in database.rows(_NAMED)}


def caveats(snapshot: Snapshot, database: Database) -> tuple[Loss, list[str]]:
    """What a report would say was lost, and its notes on the stream."""
    unknown = Times(count=database.rows(_UNKNOWN)[0]["count"])
    return count_loss(snapshot, Undescribed(executions=unknown)), list(about_the_stream(snapshot))
