"""Time by layer over an archive's recordings, by cohort, with the devices that stand out."""

import dataclasses
from collections.abc import Iterator

from layerscope_server.fleet import caveats, model
from layerscope_server.fleet.outliers import add_outliers
from layerscope_server.query.caveats import Loss
from layerscope_server.query.durations import Times
from layerscope_server.query.engine import Engine
from layerscope_server.query.grouping import Grouping
from layerscope_server.query.measurements import Measurements
from layerscope_server.query.measuring import measure
from layerscope_server.query.percentiles import APPROXIMATE
from layerscope_server.query.selection import Selection
from layerscope_server.query.structures import Structures
from layerscope_server.report.compute import named_spans, sent_notes
from layerscope_server.report.networks import fill_network
from layerscope_server.sources.terms import DEVICE, device_of
from layerscope_server.store.captures import Progress, no_progress


def build_fleet_report(
    selection: Selection,
    grouping: Grouping,
    *,
    archive: str,
    terms: str,
    exact: bool = True,
    engine: Engine | None = None,
    progress: Progress = no_progress,
) -> model.Report:
    """`archive` and `terms` are what the selection's sources were found by."""
    structures = Structures(merge=True)
    measured = measure(selection, grouping, exact=exact, engine=engine, fleet=structures, progress=progress)

    def by_device(devices: set[str]) -> Measurements:
        sources = (each for each in selection.sources if device_of(each) in devices)
        narrowed = dataclasses.replace(selection.of(*sources), network=None)
        apart = Grouping(keys=[*grouping.keys, DEVICE])
        return measure(narrowed, apart, exact=exact, engine=engine, fleet=structures, progress=progress)

    networks = list(_networks(measured, grouping))
    add_outliers([(network, measured.cohorts[at].networks[network.id]) for at, network in networks], by_device)
    # The variants of a network stand together, and its cohorts are in order.
    networks.sort(key=lambda pair: (pair[1].name, pair[1].structure, pair[0]))
    spans = [
        model.NamedSpan(group=cohort.values, **dataclasses.asdict(span))
        for cohort in measured.cohorts
        for span in named_spans(cohort)
    ]
    return model.Report(
        by=grouping.by,
        percentiles="exact" if exact else "approximate",
        archive=archive,
        selection=terms,
        conditions=selection.describe(),
        group_by=list(grouping.keys),
        warmup=selection.warmup or 0,
        devices=len({device_of(each) for each in selection.sources}),
        loss=Loss.of(selection.sources, sum(cohort.unknown_executions.count for cohort in measured.cohorts)),
        networks=[network for _, network in networks],
        undescribed=list(_undescribed(measured)),
        spans=sorted(spans, key=lambda span: (-span.self_ns, span.name)),
        notes=[*caveats.notes(selection, measured), *sent_notes(measured, set()), *([] if exact else [APPROXIMATE])],
        recordings=list(caveats.recordings(selection)),
    )


def _networks(measured: Measurements, grouping: Grouping) -> Iterator[tuple[int, model.Network]]:
    """Each with the position of its cohort."""
    for at, cohort in enumerate(measured.cohorts):
        for id_, each in cohort.networks.items():
            snapshots = [member.extent.snapshot for member in each.members]
            network = model.Network(
                id=id_,
                name=each.common.name,
                structure=each.common.structure,
                group=cohort.values,
                recordings=len({snapshot.url for snapshot in snapshots}),
                devices=len(set(map(device_of, snapshots))),
            )
            fill_network(network, each, measured.network_names, grouping, judge_first=False)
            yield at, network


def _undescribed(measured: Measurements) -> Iterator[model.Undescribed]:
    for cohort in measured.cohorts:
        inferences, executions = (
            Times(**pool.times()) for pool in (cohort.unknown_inferences, cohort.unknown_executions)
        )
        if inferences.count or executions.count:
            yield model.Undescribed(group=cohort.values, inferences=inferences, executions=executions)
