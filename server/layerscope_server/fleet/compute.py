"""Time by layer over an archive's recordings, by cohort, with the devices that stand out."""

import dataclasses
from collections.abc import Callable, Iterator

from layerscope_protocol.attributes import Key
from layerscope_server.fleet import caveats, model
from layerscope_server.fleet.outliers import add_outliers
from layerscope_server.query.caveats import Loss, about_own_work
from layerscope_server.query.durations import Times
from layerscope_server.query.engine import Engine
from layerscope_server.query.grouping import Grouping
from layerscope_server.query.measurements import Measurements
from layerscope_server.query.measuring import measure
from layerscope_server.query.percentiles import APPROXIMATE
from layerscope_server.query.selection import Selection
from layerscope_server.query.splitting import pieces_of
from layerscope_server.query.structures import Structures
from layerscope_server.report.by_work import Served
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

    def measured_for(narrowed: Selection, apart: Grouping = grouping) -> Measurements:
        return measure(narrowed, apart, exact=exact, engine=engine, fleet=structures, progress=progress)

    measured = measured_for(selection)
    distinct = {id_: each.common for cohort in measured.cohorts for id_, each in cohort.networks.items()}
    declared = [layer for network in distinct.values() for layer in network.layers]
    grouping.check(declared)
    notes = grouping.caveats(declared)
    if grouping.split:  # It is one more key, whose cohorts are of inferences and not of recordings.
        networks = []
        for piece in pieces_of(selection, grouping.split):
            narrowed = selection.within(piece)
            for at, network in _networks(narrowed, grouping, measured_for(narrowed), measured_for):
                network.group = network.group | {grouping.split: piece.value}
                networks += [(at, network)] * bool(network.inferences.count)
    else:
        networks = _networks(selection, grouping, measured, measured_for)
        if exact:
            _add_generation(networks, Served(selection), measured)
        elif any(each.has_key(Key.PHASE) for each in selection.sources):
            notes.append("Tokens are counted only with --percentiles exact. --split phase shows the phases apart.")
    # The variants of a network stand together, and its cohorts are in order.
    networks.sort(key=lambda pair: (pair[1].name, pair[1].structure, pair[0]))
    spans = [
        model.NamedSpan(group=cohort.values, **dataclasses.asdict(span))
        for cohort in measured.cohorts
        for span in named_spans(cohort)
    ]
    notes += about_own_work(selection.sources, ((span.name, span.total_ns) for span in spans))
    notes += [] if exact else [APPROXIMATE]
    return model.Report(
        by=grouping.by,
        percentiles="exact" if exact else "approximate",
        archive=archive,
        selection=terms,
        conditions=selection.describe(),
        group_by=list(dict.fromkeys([*grouping.keys, *filter(None, [grouping.split])])),
        warmup=selection.warmup or 0,
        warmup_unit=selection.warmup_unit,
        devices=len({device_of(each) for each in selection.sources}),
        loss=Loss.of(selection.sources, sum(cohort.unknown_executions.count for cohort in measured.cohorts)),
        networks=[network for _, network in networks],
        undescribed=list(_undescribed(measured)),
        spans=sorted(spans, key=lambda span: (-span.self_ns, span.name)),
        notes=[*caveats.notes(selection, measured), *sent_notes(measured, set()), *notes],
        recordings=list(caveats.recordings(selection)),
    )


def _networks(
    selection: Selection,
    grouping: Grouping,
    measured: Measurements,
    measured_for: Callable[[Selection, Grouping], Measurements],
) -> list[tuple[int, model.Network]]:
    """Each with the position of its cohort."""

    def by_device(devices: set[str]) -> Measurements:
        sources = (each for each in selection.sources if device_of(each) in devices)
        narrowed = dataclasses.replace(selection.of(*sources), network=None)
        return measured_for(narrowed, Grouping(keys=[*grouping.keys, DEVICE]))

    networks = list(_filled(measured, grouping))
    add_outliers([(network, measured.cohorts[at].networks[network.id]) for at, network in networks], by_device)
    return networks


def _add_generation(networks: list[tuple[int, model.Network]], served: Served, measured: Measurements) -> None:
    for at, network in networks:
        network.generation = served.generation(measured.cohorts[at].networks[network.id].members).get(network.id)


def _filled(measured: Measurements, grouping: Grouping) -> Iterator[tuple[int, model.Network]]:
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
