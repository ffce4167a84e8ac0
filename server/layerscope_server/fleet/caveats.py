"""What the commits alone tell of a selection: its recordings, their loss, and what a reader must know."""

import dataclasses
from collections import Counter
from collections.abc import Iterator
from datetime import UTC

from layerscope_server.fleet import model
from layerscope_server.fleet.scope import Scope
from layerscope_server.report.compute import count_loss
from layerscope_server.report.model import Loss
from layerscope_server.sources.terms import Selection
from layerscope_server.store.manifest import Ending
from layerscope_server.store.snapshot import Snapshot
from layerscope_server.text import plural


def total_loss(scope: Scope, executions_without_layer: int) -> Loss:
    total = Counter[str]()
    for entry in scope.entries:
        snapshot = Snapshot(entry.id, [], entry.head.summary, entry.head.manifest, stored=True)
        total.update(dataclasses.asdict(count_loss(snapshot, model.Undescribed(group={}))))
    return Loss(**dict(total, executions_without_layer=executions_without_layer))


def notes(scope: Scope, selection: Selection) -> Iterator[str]:
    for key in scope.cohorts[0]:
        if not any(cohort[key] for cohort in scope.cohorts):
            yield f"No recording has {key}."
    manifests = [entry.head.manifest for entry in scope.entries]
    absent = [entry.head.summary.spans - held for entry, held in zip(scope.entries, scope.spans, strict=True)]
    partial = sum(map(bool, absent))
    if partial and selection.dates:
        yield f"{plural(partial, 'recording')} began before these dates. Their loss is counted from their start."
    elif partial:
        yield f"The archive lacks pieces of {plural(partial, 'recording')}, with {plural(sum(absent), 'span')}."
    if scope.warmup and (late := sum(bool(entry.pieces[0].start) for entry in scope.entries)):
        yield f"No warm-up is left out of {plural(late, 'recording')} whose start is not among the pieces."
    counts = {
        "still running at the last piece": sum(manifest.ending is None for manifest in manifests),
        "cut short by a fault": sum(bool(manifest.fault) for manifest in manifests),
        "interrupted, as the collector was killed": sum(m.ending == Ending.INTERRUPTED for m in manifests),
        "from a release whose timeline is not decoded": sum(bool(e.head.summary.undecoded) for e in scope.entries),
        "with no spans": sum(not entry.head.summary.spans for entry in scope.entries),
    }
    yield from (f"{plural(count, 'recording')} {state}." for state, count in counts.items() if count)
    yield from dict.fromkeys(note for manifest in manifests for note in manifest.notes)
    for name, count in Counter(network.name for network in scope.structures.networks.values()).items():
        if count > 1:
            yield f"{count:,} networks named {name} differ in their layers or connections, and are shown apart."


def recordings(scope: Scope) -> Iterator[model.Recording]:
    for entry, spans in zip(scope.entries, scope.spans, strict=True):
        manifest = entry.head.manifest
        yield model.Recording(
            id=entry.id,
            url=f"{scope.catalog.storage.location}/{entry.name}",
            started=manifest.started.astimezone(UTC).isoformat(timespec="seconds"),
            **{name: getattr(manifest, name) for name in ("state", "process", "software", "host", "tags")},
            pieces=len(entry.pieces),
            spans=spans,
        )
