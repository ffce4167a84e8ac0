"""Saves a recording's summaries by layer in its store: one for each part, and roll-ups of those."""

import itertools

from layerscope_server.sources.retrying import searched_on_failure, with_another_try
from layerscope_server.store.checking import summary_of
from layerscope_server.store.files import locked, replacing
from layerscope_server.store.recording import Part, Recording
from layerscope_server.store.snapshot import indexed_snapshot

FEWEST_SPANS = 50_000
"""A whole recording with fewer, in one part, is as quickly read as its summary would be."""
_MOST_LAYERS = 20_000
"""With more, a summary is little quicker to read than the spans, and making it takes a gigabyte."""
_FAN_IN = 16  # so 4,096 parts, which hold a billion spans, are covered by at most 45 summaries


def summarise(recording: Recording) -> None:
    while summarise_next(recording):
        pass


def summarise_next(recording: Recording) -> bool:
    """Save one summary. False if none was waiting. Like the steps of indexing, it may be killed at any point."""
    with locked(recording.capture):
        parts, live = recording.parts(), recording.manifest().ending is None
        if not parts or not (live or _is_large(recording, parts)):
            return False
        return with_another_try(lambda: _save_next(recording, parts, live))


def _is_large(recording: Recording, parts: list[Part]) -> bool:
    is_all = len(parts) == 1 and not parts[0].start and not recording.unindexed(parts)
    return not is_all or summary_of(parts[0]).spans >= FEWEST_SPANS


def _save_next(recording: Recording, parts: list[Part], live: bool) -> bool:
    # DuckDB is loaded late, as most runs of `record` never need it here.
    from layerscope_server.query import summarising
    from layerscope_server.query.database import open_engine
    from layerscope_server.query.definitions import read_definitions
    from layerscope_server.query.engine import Extent
    from layerscope_server.query.layer_summary import merge

    snapshot = indexed_snapshot(recording, parts)
    with searched_on_failure([snapshot]), open_engine() as database:
        database.read_files("definitions", database.definition_files("layers", [snapshot.index]), [0])
        if database.tuples("SELECT count(*) FROM definitions")[0][0] > _MOST_LAYERS:
            return False
        [definitions] = read_definitions(database, [snapshot])
        # While definitions may still come, summaries that they have put out of date are left as they are.
        cover = summarising.find_cover(Extent.whole(snapshot), None if live else definitions)
        saved = summarising.before_any_hole(cover)
        borders = summarising.borders(saved)
        runs = (list(run) for _, run in itertools.groupby(saved, lambda each: len(each.borders)))
        if equals := next((run for run in runs if len(run) >= _FAN_IN), None):
            summary = merge(equals[:_FAN_IN])
        elif (place := len(borders)) < len(parts):
            summary = summarising.summarise(database, Extent(snapshot, range(place, place + 1)), definitions, borders)
        else:
            return False
    path = recording.layer_summary_path(summary.start, summary.end)
    path.parent.mkdir(exist_ok=True)
    with replacing(path, durably=False) as draft:  # it has a checksum, and is made again if that fails
        draft.write_bytes(summary.encode())
    return True
