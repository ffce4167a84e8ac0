"""Time by layer, for one recording or several."""

import math
from collections.abc import Iterator
from dataclasses import replace

from layerscope_protocol.attributes import Key, Phase
from layerscope_protocol.labels import ARMNN_INFO, NODES_AWAITED, WITH_OPERATORS
from layerscope_server.query import averages, caveats
from layerscope_server.query.caveats import Loss
from layerscope_server.query.conditions import Condition
from layerscope_server.query.durations import Times
from layerscope_server.query.grouping import BY_LAYER, Grouping
from layerscope_server.query.measurements import Cohort, Measurements, Member
from layerscope_server.query.measuring import measure
from layerscope_server.query.percentiles import APPROXIMATE
from layerscope_server.query.selection import Selection
from layerscope_server.query.tally import Samples
from layerscope_server.report import by_work, model
from layerscope_server.report.circumstances import add_circumstances
from layerscope_server.report.cost_findings import counting_notes, memory_bound_decoding
from layerscope_server.report.findings import SLOW_FIRST
from layerscope_server.report.idleness import idle_notes
from layerscope_server.report.networks import fill_network, inferences_of
from layerscope_server.store.captures import Progress, no_progress
from layerscope_server.store.snapshot import Snapshot
from layerscope_server.text import each_once, plural

_MOST_WITH_LAYERS = 20
_DECODING = Condition(Key.PHASE, "=", Phase.DECODE)
_NO_SAMPLES = Samples(0, 0, None, None, None, 0)


def build_report(
    selection: Selection,
    grouping: Grouping = BY_LAYER,
    *,
    exact: bool = True,
    for_a_screen: bool = False,
    costs: bool | None = None,
    progress: Progress = no_progress,
) -> model.Report:
    """A screen has room for the layers of few networks, so `for_a_screen` leaves out those of the lesser ones.

    By default, it has `costs` if it is exact. It has those of decoding then in any case, for a finding.
    """
    with_costs = exact if costs is None else costs

    def measured(narrowed: Selection) -> Measurements:
        is_decoding = _DECODING in narrowed.where
        return measure(narrowed, grouping, exact=exact, costs=with_costs or (exact and is_decoding), progress=progress)

    whole = measured(selection)
    report = report_of(selection, grouping, whole, for_a_screen)
    by_network = by_work.splits(selection, grouping, grouping.split, measured) if grouping.split else {}
    served = by_work.Served(selection)
    report.requests, generation = served.routes(), served.generation(whole.members)
    if not generation:
        phases = {}
    elif grouping.split == Key.PHASE:
        phases = by_network
    elif exact or with_costs:
        phases = by_work.splits(selection, grouping, Key.PHASE, measured)
    else:
        phases = by_work.split_times(selection, Key.PHASE, whole.members)
        report.notes.append("For a table of the layers of each phase, which reads every span, add --split phase.")
    for network in report.networks:
        network.splits, network.generation = by_network.get(network.id, []), generation.get(network.id)
        if network.generation:
            network.generation.phases = phases.get(network.id, [])
            network.findings += memory_bound_decoding(network)
    if generation and (report.loss.sampled_out or report.loss.dropped):
        report.notes.append("Steps are missing, so too few tokens are counted, and too much time outside the model.")
    report.notes += [*served.notes(), *counting_notes(whole)]
    if grouping.split and any(network.averages for network in report.networks):
        report.notes.append("The layers' means cannot be split: leave out --split to see them.")
    return report


def report_of(
    selection: Selection, grouping: Grouping, measured: Measurements, for_a_screen: bool = False
) -> model.Report:
    """All but its splits, generation and requests."""
    [cohort] = measured.cohorts
    networks, declared = [], [layer for each in cohort.networks.values() for layer in each.common.layers]
    grouping.check(declared)
    # A slow first inference is one recording's matter.
    judge_first = selection.has_the_first and len(selection.sources) == 1
    heaviest = sorted(cohort.networks, key=lambda id_: -cohort.networks[id_].inferences.total_ns)
    lesser = set(heaviest[_MOST_WITH_LAYERS:] if for_a_screen else ())
    shares_a_screen = for_a_screen and len(cohort.networks) > 1 and grouping.by == "layer" and not grouping.layers
    for id_, each in cohort.networks.items():
        networks.append(network := model.Network(id=id_, name=each.common.name))
        if id_ in lesser:
            network.inferences = inferences_of(each)
            continue
        # Beside its model's tree, a second one would have no room for the operators.
        is_ranked = shares_a_screen and network.name.endswith(WITH_OPERATORS)
        own = replace(grouping, by="op") if is_ranked else grouping
        fill_network(network, each, measured.network_names, own, judge_first=judge_first)
        if any(finding.kind == SLOW_FIRST for finding in network.findings) and _first_is_unlike(measured, id_):
            network.findings = [finding for finding in network.findings if finding.kind != SLOW_FIRST]
        if selection.by_attribute and any(source.has_key(Key.SHAPE) for source in selection.sources):
            by_work.forget_shapes(network)
    report = model.Report(
        by=grouping.by,
        split=grouping.split,
        percentiles="exact" if measured.exact else "approximate",
        recording=about(selection),
        loss=Loss.of(selection.sources, cohort.unknown_executions.count),
        networks=networks,
        undescribed=model.Undescribed(
            inferences=Times(**cohort.unknown_inferences.times()), executions=Times(**cohort.unknown_executions.times())
        ),
        spans=named_spans(cohort),
        counters=list(_counters(measured)),
    )
    report.notes = [*caveats.of_each(selection.sources, caveats.notes), *_notes(selection, report, measured.members)]
    bare = {id_ for id_, each in cohort.networks.items() if each.inferences.count and not each.common.layers}
    report.notes += [*sent_notes(measured, bare), *grouping.caveats(declared)]
    report.notes += caveats.about_own_work(selection.sources, ((x.name, x.total_ns) for x in report.spans))
    report.notes[:0] = idle_notes(selection, measured)
    add_circumstances(report, selection, measured, cohort.networks.keys() - lesser)
    report.notes += [] if measured.exact else [APPROXIMATE]
    return report


def _first_is_unlike(measured: Measurements, network: int) -> bool:
    """Of one recording. A long one's inferences are not read for this, but a first prefill is sure to be unlike."""
    [member] = measured.members
    snapshot = member.extent.snapshot
    if not measured.exact:
        return snapshot.has_key(Key.PHASE)
    return snapshot.has_attributes and by_work.first_had_more_to_do(member, network)


def about(selection: Selection) -> model.About:
    """Of several recordings, it has the sums, and each text that differs."""
    sources = selection.sources
    pids = {each.manifest.pid for each in sources}
    started = min((each.manifest.started for each in sources if each.stored), default=None)
    return model.About(
        id=",".join(each.id for each in sources),
        process=each_once([each.manifest.process for each in sources]),
        pid=pids.pop() if len(pids) == 1 else 0,
        software=each_once([each.manifest.software for each in sources]),
        state=each_once([each.state for each in sources]),
        started=started.isoformat(timespec="seconds") if started else None,
        bytes=sum(each.summary.bytes for each in sources),
        spans=sum(each.spans for each in sources),
        in_progress=sum(each.summary.open_inferences + each.summary.open_executions for each in sources if each.live),
        warmup=selection.warmup or 0,
        warmup_unit=selection.warmup_unit,
        sources=[each.id for each in sources],
        conditions=selection.describe(),
    )


def named_spans(cohort: Cohort) -> list[model.NamedSpan]:
    spans = [model.NamedSpan(name=name, **pool.times()) for name, pool in cohort.named_spans.items()]
    return sorted(spans, key=lambda span: (-span.self_ns, span.name))


def sent_notes(measured: Measurements, without_layers: set[int]) -> list[str]:
    """What the runtimes said of their networks. That node times are awaited matters only where none has come."""
    shown = {id_ for cohort in measured.cohorts for id_ in cohort.networks}
    notes: dict[str, None] = {}
    for member in measured.members:
        for declared in member.definitions.networks:
            common = member.ids.networks[declared.id]
            repeats = [f"It was loaded {declared.loads:,} times, and all the loads are counted together."]
            for note in declared.notes + repeats * (declared.loads > 1) if common.id in shown else ():
                if note != NODES_AWAITED or common.id in without_layers:
                    notes[f"{common.name}: {note}"] = None
    return list(notes)


def _counters(measured: Measurements) -> Iterator[model.Counter]:
    for id_ in sorted(measured.counters.keys() | measured.declared_counters.keys()):
        samples, declared = measured.counters.get(id_, _NO_SAMPLES), measured.declared_counters.get(id_, {})
        multiplier = declared.get("multiplier", 1.0)
        yield model.Counter(
            id=id_,
            name=declared.get("name", f"counter {id_}"),
            **{key: declared.get(key) for key in ("unit", "category", "device", "core")},
            kind=declared.get("kind", "delta"),
            multiplier=multiplier if math.isfinite(multiplier) else 1.0,  # JSON has no way to write it
            samples=samples.periodic,
            total=samples.total,
            min=samples.min or 0,
            mean=samples.total / max(samples.periodic, 1),
            max=samples.max or 0,
            last=samples.last[1] if samples.last else 0,
            job_samples=samples.job_samples,
        )


def _notes(selection: Selection, report: model.Report, members: list[Member]) -> Iterator[str]:
    """Those that take the figures to tell."""
    armnn = [each for each in selection.sources if each.summary.info == ARMNN_INFO]
    if armnn and report.undescribed.inferences.count:
        yield (
            "A network was never described, so its layers have no names. Arm NN describes only what it loads "
            "after the collector has answered: start the collector first."
        )
    if any(each.summary.has_averages for each in selection.sources):
        yield from averages.notes(selection, [x for each in members for x in each.averages.values()])
    if armnn and len(selection.sources) == 1:
        yield from _uncounted_inferences(armnn[0], report.counters)
    if any(layer.device_time for network in report.networks if not network.averages for layer in network.layers):
        yield "Layers marked (device) were timed on the device, not on the host."
    if selection.warmup and any(each.pruned.bytes for each in selection.sources):
        yield "No warm-up is left out of a recording that lacks its start."
    if not any(each.inferences.count for each in report.networks):
        if selection.with_warmup().is_narrowed:
            yield f"No inference is among those selected: {', '.join(selection.describe())}."
        elif any(map(selection.warms_up_by_request, selection.sources)):
            yield "The warm-up counts whole requests, and leaves none."


def _uncounted_inferences(snapshot: Snapshot, counters: list[model.Counter]) -> Iterator[str]:
    summary = snapshot.summary
    run = sum(counter.total for counter in counters if counter.name == "Inferences run")
    seen = summary.inferences + summary.evicted_inferences + summary.open_inferences
    if summary.has_timeline and run > seen and not snapshot.live:
        yield f"Arm NN counted {plural(run, 'inference')}, and the timeline has {seen:,}: it was off, or lost packets."
