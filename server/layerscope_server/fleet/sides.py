"""A selection of archived recordings, as one side of `diff`."""

import dataclasses
import random
import tempfile
from pathlib import Path

from layerscope_server.archive.inventory import Entry, Inventory
from layerscope_server.archive.location import Location
from layerscope_server.archive.reader import open_archived
from layerscope_server.archive.storage import in_parallel, open_storage
from layerscope_server.diff.compute import Run, summarise
from layerscope_server.sources.terms import Selection
from layerscope_server.store.captures import Progress, no_progress
from layerscope_server.store.snapshot import open_snapshot

MOST_RUNS = 200
"""Each is fetched and read on its own. More would narrow the intervals little, and take minutes."""
_AT_ONCE = 4


def selected_runs(
    archive: Location, terms: str, warmup: int | None, progress: Progress = no_progress
) -> tuple[list[Run], int]:
    """Also gives how many recordings were selected, which is more if these are a sample."""
    selection, catalog = Selection.parse(terms), Inventory(open_storage(archive))
    entries = selection.find(catalog)
    sample = entries if len(entries) <= MOST_RUNS else random.Random(0).sample(entries, MOST_RUNS)

    def run(entry: Entry) -> Run:
        with (
            tempfile.TemporaryDirectory(prefix="layerscope-") as scratch,
            open_snapshot(open_archived(catalog, entry, Path(scratch))) as snapshot,
        ):
            # Some days of a long recording may be compared with other days of it.
            days = f" ({entry.pieces[0].date}..{entry.pieces[-1].date})" if selection.dates else ""
            return dataclasses.replace(summarise(snapshot, warmup=warmup), id=entry.id + days)

    runs = []
    for each in in_parallel(run, sorted(sample, key=lambda entry: entry.name), _AT_ONCE):
        runs.append(each)
        progress(len(runs), len(sample))
    return runs, len(entries)
