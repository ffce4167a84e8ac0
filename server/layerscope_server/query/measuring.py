"""Answers "how long did everything take" for a selection. A recording is a fleet of one."""

import dataclasses

import numpy as np

from layerscope_server.query import averages
from layerscope_server.query.choosing import left_out
from layerscope_server.query.costs import add_costs, has_costs, has_figures_of_inferences
from layerscope_server.query.database import Database, open_engine
from layerscope_server.query.definitions import read_counters, read_definitions
from layerscope_server.query.durations import Array
from layerscope_server.query.engine import Engine, Extent
from layerscope_server.query.grouping import CohortKey, Grouping, natural_order
from layerscope_server.query.measurements import Cohort, Measurements, Member
from layerscope_server.query.narrowing import narrow
from layerscope_server.query.percentiles import Refinement
from layerscope_server.query.selection import Selection
from layerscope_server.query.structures import Structures
from layerscope_server.query.tallies import looseness_of, tally_each
from layerscope_server.query.tally import Samples
from layerscope_server.query.tallying import define_subjects, read_spans
from layerscope_server.query.views import EXECUTION, Looseness
from layerscope_server.query.work import read_work
from layerscope_server.sources.terms import device_of
from layerscope_server.store.captures import Progress, no_progress


def measure(
    selection: Selection,
    grouping: Grouping,
    *,
    exact: bool,
    engine: Engine | None = None,
    fleet: Structures | None = None,
    costs: bool = False,
    progress: Progress = no_progress,
) -> Measurements:
    """Definitions and summaries are read in this process. So are spans, unless another `engine` is given.

    With the structures of a `fleet`, inferences are also kept by device, and ids agree with its other answers.
    `costs` takes one more pass over the spans, and needs a grouping with no keys.
    """
    with open_engine(progress) as local:
        measurements = _measure(selection, grouping, local, engine or local, fleet)
        members = measurements.members
        refinement = Refinement([pool for cohort in measurements.cohorts for pool in cohort.pools()] if exact else [])
        of_layers = costs and has_costs(members)
        of_inferences = (exact or costs) and not (engine or fleet) and has_figures_of_inferences(members)
        if refinement.is_needed or of_layers or of_inferences:
            _select_again(selection, members, engine or local, amend=of_layers)
        if refinement.is_needed:
            define_subjects(engine or local, [each.definitions for each in members])
            refinement.run(engine or local)
        if of_layers or of_inferences:
            add_costs(local, measurements, of_layers=of_layers)
    return dataclasses.replace(measurements, exact=exact)


def _measure(
    selection: Selection, grouping: Grouping, local: Database, engine: Engine, fleet: Structures | None
) -> Measurements:
    sources = selection.sources
    alone = len(sources) == 1 and not fleet
    structures = fleet or Structures(merge=len(sources) > 1)
    declared = read_definitions(local, sources)
    declared_counters = read_counters(local, sources[0]) if alone else {}
    keys, extents, definitions = [], [], []
    for snapshot, own in zip(sources, declared, strict=True):
        for key, parts in grouping.cohorts(snapshot):
            keys.append(key)
            extents.append(Extent(snapshot, parts))
            definitions.append(own)

    cohorts: dict[CohortKey, Cohort] = {
        key: Cohort(dict(zip(grouping.keys, key, strict=True))) for key in sorted(set(keys), key=natural_order)
    }
    members, counters = [], dict[int, Samples]()
    for r, tally in enumerate(tally_each(selection, extents, definitions, local, engine, samples=alone)):
        ran = {subject.network for subject in tally.durations if subject.is_inference}
        ids = structures.add(definitions[r], ran)
        counts = {network: each.count for network, each in tally.inferences().items()}
        slowest = {network: each.max_ns or each.times()["max_ns"] for network, each in tally.inferences().items()}
        has_means = extents[r].snapshot.summary.has_averages and not extents[r].start
        means = averages.selected_averages(selection, definitions[r]) if has_means else {}
        for network, own_means in means.items():
            averages.add_to(tally, network, own_means, has_spans=network in counts)
        member = Member(extents[r], definitions[r], ids, counts, slowest, tally.period, looseness_of([tally]), means)
        cohorts[keys[r]].add(r, member, tally, device_of(extents[r].snapshot) if fleet else None)
        members.append(member)
        counters = tally.counters if alone else counters

    names = {network.id: network.name for network in structures.networks.values()}
    [wanted] = selection.networks([names])
    for cohort in cohorts.values():
        cohort.keep(wanted)
    return Measurements(list(cohorts.values()), members, names, counters, declared_counters, exact=False)


def selected_frames(selection: Selection) -> list[Array]:
    """For each source, whether each frame of its `Work` is selected, whatever its network."""
    sources, works = selection.sources, read_work(selection.sources)
    if not (
        selection.by_time or selection.by_number or (selection.warmup and not all(s.has_requests for s in sources))
    ):
        return [~np.isin(work.ids, ids) for work, ids in zip(works, left_out(selection, sources), strict=True)]
    with open_engine() as database:
        extents = [Extent.whole(each) for each in sources]
        read_spans(database, extents, read_definitions(database, sources), samples=selection.by_time)
        narrow(database, selection, extents, samples=False)
        found = database.columns(f"SELECT r, id FROM selected WHERE kind != {EXECUTION}")
    return [np.isin(work.ids, found["id"][found["r"] == r]) for r, work in enumerate(works)]


def _select_again(selection: Selection, members: list[Member], engine: Engine, *, amend: bool) -> None:
    extents, definitions = [each.extent for each in members], [each.definitions for each in members]
    # Amending changes no duration. It only moves late spans into inferences, which matters if some are left out.
    amended = (amend or selection.is_narrowed) and any(each.looseness.amended for each in members)
    read_spans(engine, extents, definitions, Looseness(amended, amended), samples=selection.by_time)
    narrow(engine, selection, extents, samples=False)
