"""What the commits alone tell of a fleet: its recordings, and what a reader must know, counted over all of them."""

from collections import Counter
from collections.abc import Iterator
from datetime import UTC

from layerscope_server.fleet import model
from layerscope_server.query.measurements import Measurements
from layerscope_server.query.selection import Selection
from layerscope_server.store.manifest import Ending
from layerscope_server.text import plural


def notes(selection: Selection, measured: Measurements) -> Iterator[str]:
    sources = selection.sources
    for key in measured.cohorts[0].values:
        if not any(cohort.values[key] for cohort in measured.cohorts):
            yield f"No recording has {key}."
    absent = [each.summary.spans - each.spans for each in sources]
    partial = sum(map(bool, absent))
    if partial and sources[0].cut_by_date:
        yield f"{plural(partial, 'recording')} began before these dates. Their loss is counted from their start."
    elif partial:
        yield f"The archive lacks pieces of {plural(partial, 'recording')}, with {plural(sum(absent), 'span')}."
    if selection.warmup and (late := sum(bool(each.index.parts[0].start) for each in sources)):
        yield f"No warm-up is left out of {plural(late, 'recording')} whose start is not among the pieces."
    counts = {
        "still running at the last piece": sum(each.live for each in sources),
        "cut short by a fault": sum(bool(each.manifest.fault) for each in sources),
        "short, as the end of the capture was lost": sum(bool(each.shortfall) for each in sources),
        "interrupted, as the collector was killed": sum(each.manifest.ending == Ending.INTERRUPTED for each in sources),
        "from a release whose timeline is not decoded": sum(bool(each.summary.undecoded) for each in sources),
        "with no spans": sum(not (each.summary.spans or each.summary.has_averages) for each in sources),
        "with only means, which give no percentiles and no outliers": sum(
            each.summary.has_averages and not each.summary.spans for each in sources
        ),
    }
    yield from (f"{plural(count, 'recording')} {state}." for state, count in counts.items() if count)
    yield from dict.fromkeys(note for each in sources for note in each.manifest.notes)
    shown = {id_: each.common.name for cohort in measured.cohorts for id_, each in cohort.networks.items()}
    for name, count in Counter(shown.values()).items():
        if count > 1:
            yield f"{count:,} networks named {name} differ in their layers or connections, and are shown apart."


def recordings(selection: Selection) -> Iterator[model.Recording]:
    for each in selection.sources:
        yield model.Recording(
            id=each.id,
            url=each.url or "",
            started=each.manifest.started.astimezone(UTC).isoformat(timespec="seconds"),
            **{name: getattr(each.manifest, name) for name in ("state", "process", "software", "host", "tags")},
            pieces=len(each.index.parts),
            spans=each.spans,
        )
