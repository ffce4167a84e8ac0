"""Turns a `Selection`'s conditions into the view `selected`."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np

from layerscope_server.query.choosing import left_out
from layerscope_server.query.durations import Array
from layerscope_server.query.engine import Engine, Extent
from layerscope_server.query.selection import Selection
from layerscope_server.query.views import NAMED, SPAN_FIELDS

LATEST = (1 << 63) - 1

_ORIGINS = """
    SELECT r, min(time_ns) FROM (
        SELECT r, start_ns AS time_ns FROM stored_spans UNION ALL SELECT r, time_ns FROM samples WHERE kind = 0
    ) GROUP BY r
"""
# A span of no length is in a range that starts with it.
_IN_RANGE = "s.start_ns < b.until_ns AND s.start_ns + s.duration_ns - sign(s.duration_ns) >= b.since_ns"
_IN_NETWORK = "(b.any_network = 1 OR w.id IS NOT NULL)"
_WANTED = "LEFT JOIN wanted_networks AS w ON s.r = w.r AND s.network = w.id"
_LEFT_OUT = "LEFT JOIN left_out AS l ON s.r = l.r AND s.id = l.id"
_JUDGED = f"""
    SELECT s.r AS r, s.id AS id, s.network AS network, s.number AS number, s.start_ns AS start_ns,
           s.duration_ns AS duration_ns,
           CASE WHEN s.number BETWEEN b.first_number AND b.last_number AND {_IN_RANGE} AND {_IN_NETWORK}
                 AND l.id IS NULL THEN 1 ELSE 0 END AS chosen
    FROM inferences AS s JOIN bounds AS b ON s.r = b.r {_WANTED} {_LEFT_OUT}
"""
_CHOSEN_PERIODS = "SELECT r, min(start_ns), max(start_ns + duration_ns) FROM judged WHERE chosen = 1 GROUP BY r"
_COLUMNS = ", ".join(f"s.{name} AS {name}" for name in SPAN_FIELDS)
# A span goes with its inference. One that has none, or whose inference is not whole, goes by its own time.
_SELECTED = f"""
    SELECT {_COLUMNS} FROM spans AS s LEFT JOIN judged AS j ON s.r = j.r AND s.inference = j.id
    JOIN outer_bounds AS b ON s.r = b.r {_WANTED} {_LEFT_OUT}
    WHERE coalesce(
        j.chosen = 1,
        {_IN_RANGE} AND (s.network = -1 OR {_IN_NETWORK}) AND (s.inference = -1 OR b.by_number = 0) AND l.id IS NULL
        AND (b.by_attribute = 0 OR (s.kind = {NAMED} AND s.inference = -1))
    )
"""
_SELECTED_SAMPLES = """
    SELECT s.r AS r, kind, time_ns, job, counter, value FROM samples AS s JOIN outer_bounds AS b ON s.r = b.r
    WHERE time_ns BETWEEN b.since_ns AND b.until_ns
"""
_OF_THE_OPENING = f"""
    SELECT {_COLUMNS}, o.number AS number FROM spans AS s JOIN opening AS o ON s.r = o.r AND s.inference = o.id
"""


class Bounds(NamedTuple):
    """A selection, for one recording and on its clock."""

    r: int
    first_number: int
    last_number: int
    since_ns: int
    until_ns: int
    by_number: int
    by_attribute: int
    any_network: int


def narrow(
    engine: Engine,
    selection: Selection,
    extents: Sequence[Extent],
    networks: Sequence[Collection[int]] | None = None,
    *,
    samples: bool,
    for_many_queries: bool = False,
) -> None:
    """Define `selected`, and with `samples` also `selected_samples`. A selection by time needs the samples.

    `networks` are the ids that are wanted of each extent. Without them, all are selected, and the caller chooses.
    Unless all is selected, the view `judged` says of each inference whether it is `chosen`.
    """
    if networks is None and not selection.is_narrowed:
        engine.define("selected", "SELECT * FROM spans")
        if samples:
            engine.define("selected_samples", "SELECT * FROM samples")
        return
    origins = dict(engine.tuples(_ORIGINS)) if selection.by_time else {}
    bounds = [_bounds(selection, r, extent, origins.get(r, 0), networks is None) for r, extent in enumerate(extents)]
    engine.give("bounds", Bounds._fields, bounds)
    engine.give("wanted_networks", ["r", "id"], [(r, id_) for r, ids in enumerate(networks or ()) for id_ in ids])
    unwanted = left_out(selection, [extent.snapshot for extent in extents])
    owners = np.repeat(np.arange(len(unwanted)), list(map(len, unwanted)))
    left: Array = np.column_stack([owners, np.concatenate(unwanted)])
    engine.give("left_out", ["r", "id"], left)
    (engine.reuse if for_many_queries else engine.define)("judged", _JUDGED)
    if selection.by_number:  # What is in no inference is then wanted only while the chosen ones ran.
        periods = {r: (since, until) for r, since, until in engine.tuples(_CHOSEN_PERIODS)}
        for r, own in enumerate(bounds):
            since, until = periods.get(r, (LATEST, 0))
            bounds[r] = own._replace(since_ns=max(own.since_ns, since), until_ns=min(own.until_ns, until))
    engine.give("outer_bounds", Bounds._fields, bounds)
    engine.define("selected", _SELECTED)
    if samples:
        engine.define("selected_samples", _SELECTED_SAMPLES)


def find_opening(engine: Engine, count: int) -> None:
    """For `select_opening`: each network's first `count` inferences, and what is in them."""
    engine.keep("opening", f"SELECT r, id, number FROM inferences WHERE number <= {min(count, LATEST):d}")
    engine.reuse("opening_spans", _OF_THE_OPENING)


def select_opening(engine: Engine, first: int, last: int) -> None:
    """Define `selected` as the inferences with these numbers, and what is in them."""
    engine.define("selected", f"SELECT * FROM opening_spans WHERE number BETWEEN {first:d} AND {last:d}")


def _bounds(selection: Selection, r: int, extent: Extent, origin: int, any_network: bool) -> Bounds:
    first, last = selection.numbers(extent.snapshot, from_start=not extent.start)
    return Bounds(
        r=r,
        first_number=min(first, LATEST),
        last_number=LATEST if last is None else min(last, LATEST),
        since_ns=0 if selection.since_ns is None else min(origin + selection.since_ns, LATEST),
        until_ns=LATEST if selection.until_ns is None else min(origin + selection.until_ns, LATEST),
        by_number=int(selection.by_number),
        by_attribute=int(selection.by_attribute),
        any_network=int(any_network),
    )
