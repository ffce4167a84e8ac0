"""The views over one recording, for the questions that look at single spans: explain, diff, exports and the viewer."""

import contextlib
import functools
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from layerscope_server.query.database import Database, open_database
from layerscope_server.query.definitions import Definitions, read_definitions
from layerscope_server.query.durations import Array
from layerscope_server.query.engine import Extent
from layerscope_server.query.summarising import find_cover
from layerscope_server.query.tallies import looseness_of
from layerscope_server.query.views import EXECUTION, Looseness, define_views, has_loose
from layerscope_server.store.captures import no_progress
from layerscope_server.store.snapshot import Snapshot

_PERIOD = """
    SELECT min(since), max(until) FROM (
        SELECT min(start_ns) AS since, max(start_ns + duration_ns) AS until FROM stored_spans
        UNION ALL SELECT min(time_ns), max(time_ns) FROM samples WHERE kind = 0
    )
"""
_UNKNOWN_EXECUTIONS = f"""
    SELECT count(*) FROM spans
    WHERE kind = {EXECUTION} AND layer NOT IN (SELECT id FROM layers WHERE network IS NOT NULL)
"""


class OpenRecording:
    """Its database has the views of `views.py`, and the tables `layers`, `labels` and `counters`."""

    def __init__(self, snapshot: Snapshot, database: Database, known: Looseness | None = None) -> None:
        self.snapshot, self.database = snapshot, database
        [self.definitions] = define_all(database, [snapshot], known)

    @functools.cached_property
    def period(self) -> tuple[int, int]:
        """From the first start or periodic sample to the last end."""
        [(since, until)] = self.database.tuples(_PERIOD)
        return since or 0, until or 0

    def unknown_executions(self) -> int:
        return int(self.database.tuples(_UNKNOWN_EXECUTIONS)[0][0])


@contextlib.contextmanager
def open_recording(snapshot: Snapshot, known: Looseness | None = None, **settings: str) -> Iterator[OpenRecording]:
    with open_database(no_progress, **settings) as database:
        yield OpenRecording(snapshot, database, known)


def define_all(
    database: Database, snapshots: Sequence[Snapshot], known: Looseness | None = None, *, lazily: bool = False
) -> list[Definitions]:
    """In every view and table, `r` is a position in `snapshots`."""
    definitions, extents = read_definitions(database, snapshots), [Extent.whole(each) for each in snapshots]
    database.read("stored_spans", "spans", extents)
    database.read("samples", "samples", extents)
    for name in "layers", "labels", "counters":
        files = database.definition_files(name, [each.index for each in snapshots])
        database.read_files(name, files, range(len(files)), by_name=True)
    define_views(database, definitions, known or _looseness(database, extents, definitions), lazily=lazily)
    return definitions


def self_times(spans: Mapping[str, Array]) -> Array:
    """Of stored rows that are in memory. The views are asked only if one of them may have come after its parent."""
    late = spans["network"] == -1
    if not np.isin(spans["parent"][late], spans["id"]).any():
        return spans["duration_ns"] - spans["children_ns"]
    places = np.arange(len(late))
    with open_database() as database:
        unused = dict.fromkeys(("r", "failed", "inference", "thread"), np.zeros_like(places))
        database.attach("stored_spans", **{**spans, **unused, "task": places})
        define_views(database, [], Looseness(loose=True, amended=True))
        return database.columns("SELECT self_ns FROM spans ORDER BY task")["self_ns"]


def _looseness(database: Database, extents: Sequence[Extent], definitions: Sequence[Definitions]) -> Looseness:
    """Only the parts that have no summary are read."""
    tallies, unsummarised = [], []
    for extent, own in zip(extents, definitions, strict=True):
        for each in find_cover(extent, own):
            if isinstance(each, Extent):
                unsummarised.append(each)
            else:
                tallies += [each.tally, *(seam.correction for seam in each.seams)]
    if unsummarised:
        database.read("unsummarised", "spans", unsummarised)
        if has_loose(database, "unsummarised"):
            return Looseness(loose=True, amended=True)
    known = looseness_of(tallies)
    # A loose span in a summary may have its parent in a part that has none.
    return Looseness(known.loose, known.amended or (known.loose and bool(unsummarised)))
