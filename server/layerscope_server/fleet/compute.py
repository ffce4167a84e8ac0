"""Time by layer, merged over recordings."""

import dataclasses
from collections import Counter
from typing import NamedTuple

from layerscope_server.fleet import caveats, model, queries
from layerscope_server.fleet.outliers import LEAST_DEVICES, ByDevice, add_outliers
from layerscope_server.fleet.scope import Scope
from layerscope_server.query.engine import Table
from layerscope_server.report.compute import group_layers, mark_kernels
from layerscope_server.report.findings import findings
from layerscope_server.report.model import Layer, Times
from layerscope_server.sources.terms import Selection

Networks = dict[tuple[int, int], model.Network]
"""By cohort and slot."""


class _Run(NamedTuple):
    """A network's inferences in one recording and cohort."""

    recording: int
    network: int
    cohort: int
    slot: int
    first_start_ns: int
    first_id: int
    first_ns: int
    childless: int
    childless_ns: int


def build_report(scope: Scope, selection: Selection, by: str = "layer") -> model.Report:
    networks = _networks(scope)
    undescribed = [model.Undescribed(group=group) for group in scope.cohorts]
    runs = [_Run(*row) for row in scope.rows(queries.RUNS)]
    earliest = _earliest(scope, runs)
    devices = _add_inferences(scope, networks, undescribed, earliest)
    spans = _add_parts(scope, networks, undescribed)
    if spans or any(own.executions.count for own in undescribed):
        for cohort, slot, kind, self_ns in scope.rows(queries.OUTSIDE_LAYERS):
            name = "named_spans_ns" if kind == queries.NAMED else "unknown_layers_ns"
            if network := networks.get((cohort, slot)):
                setattr(network.other, name, self_ns)
    _add_loads(scope, networks)
    _add_firsts(scope, networks, earliest)
    _add_coverage(scope, networks, runs)
    add_outliers(scope, networks, devices)
    for network in networks.values():
        mark_kernels(network)
        network.findings = findings(network, warmup=1)  # a slow first inference is one recording's matter
        network.groups = [] if by == "layer" else group_layers(network, by)
    return model.Report(
        by=by,
        archive=str(scope.catalog.storage.location),
        selection=selection.text,
        group_by=list(scope.cohorts[0]),
        warmup=scope.warmup,
        devices=len(scope.devices),
        loss=caveats.total_loss(scope, sum(own.executions.count for own in undescribed)),
        networks=list(networks.values()),
        undescribed=[own for own in undescribed if own.inferences.count or own.executions.count],
        spans=spans,
        notes=[*caveats.notes(scope, selection), *scope.structures.notes],
        recordings=list(caveats.recordings(scope)),
    )


def _networks(scope: Scope) -> Networks:
    """With no times yet. The variants of a network stand together, and its cohorts are in order."""
    dialects, merged = list(scope.structures.dialects.values()), scope.structures.networks.values()
    recordings: dict[tuple[int, int], set[int]] = {}
    devices: dict[tuple[int, int], set[int]] = {}
    for place in set(scope.places.values()):
        for slot in dialects[place.dialect].networks:
            recordings.setdefault((place.cohort, slot), set()).add(place.recording)
            devices.setdefault((place.cohort, slot), set()).add(place.device)
    backends: dict[tuple[int, int], set[str | None]] = {}
    shapes: dict[tuple[int, int], set[str | None]] = {}
    for cohort, dialect in {(place.cohort, place.dialect) for place in scope.places.values()}:
        for slot, row in dialects[dialect].layers:
            backends.setdefault((cohort, slot), set()).add(row["backend"])
            shapes.setdefault((cohort, slot), set()).add(row["shapes"])
    by_slot, networks = {network.slot: network for network in merged}, {}
    for cohort, slot in sorted(recordings, key=lambda key: (by_slot[key[1]].name, key[1], key[0])):
        networks[cohort, slot] = model.Network(
            id=slot,
            name=by_slot[slot].name,
            structure=by_slot[slot].structure,
            group=scope.cohorts[cohort],
            recordings=len(recordings[cohort, slot]),
            devices=len(devices[cohort, slot]),
            layers=[
                Layer(
                    id=layer.slot,
                    name=layer.name,
                    backend=", ".join(sorted(filter(None, backends[cohort, layer.slot]))) or None,
                    op=layer.op,
                    shapes=next(iter(own)) if len(own := shapes[cohort, layer.slot]) == 1 else None,
                    parent=layer.parent,
                    inputs=layer.inputs,
                )
                for layer in by_slot[slot].layers
            ],
        )
    return networks


def _earliest(scope: Scope, runs: list[_Run]) -> list[_Run]:
    """Those that have a network's first inference."""
    whole = (run for run in runs if not scope.entries[run.recording].pieces[0].start)
    latest_first = sorted(whole, key=lambda run: -run.first_start_ns)
    return list({(run.recording, run.network): run for run in latest_first}.values())


def _firsts(earliest: list[_Run]) -> Table:
    rows = [(run.recording, run.first_id, run.cohort, 1) for run in earliest]
    return Table("first_recording first_id first_cohort is_first", rows)


def _add_inferences(
    scope: Scope, networks: Networks, undescribed: list[model.Undescribed], earliest: list[_Run]
) -> ByDevice:
    compared = any(network.devices >= LEAST_DEVICES for network in networks.values())
    sets = Table("set_number", [[queries.ALL], [queries.LATER], *[[queries.OF_DEVICE]] * compared])
    devices: ByDevice = {}
    for series, times in scope.times(queries.INFERENCES, firsts=_firsts(earliest), sets=sets).items():
        rest, own_set = divmod(series, queries.OF_DEVICE + len(scope.devices))
        network = networks.get(key := divmod(rest, scope.structures.slots))
        if own_set == queries.ALL:
            _copy(times, network.inferences if network else undescribed[key[0]].inferences)
        elif network and own_set == queries.LATER:
            network.inferences.rest = times
        elif network:
            devices.setdefault(key, {})[own_set - queries.OF_DEVICE] = times
    return devices


def _add_parts(scope: Scope, networks: Networks, undescribed: list[model.Undescribed]) -> list[model.NamedSpan]:
    layers = {(cohort, layer.id): layer for (cohort, _), network in networks.items() for layer in network.layers}
    names, spans = {slot: name for name, slot in scope.structures.span_names.items()}, []
    for series, times in sorted(scope.times(queries.PARTS).items()):  # so the host's come before the device's
        rest, kind = divmod(series, queries.PART_KINDS)
        key = cohort, slot = divmod(rest, scope.structures.slots)
        if kind == queries.OF_NAME:
            if slot:
                spans.append(
                    model.NamedSpan(name=names[slot], group=scope.cohorts[cohort], **dataclasses.asdict(times))
                )
        elif layer := layers.get(key):
            if kind == queries.ON_DEVICE:
                layer.device_ns, layer.device_time = times.total_ns, not layer.count
            if not layer.count:
                _copy(times, layer)
        else:
            undescribed[cohort].executions = times
    return sorted(spans, key=lambda span: (-span.self_ns, span.name))


def _add_loads(scope: Scope, networks: Networks) -> None:
    loads: dict[tuple[int, int], list[int]] = {}
    for cohort, slot, total_ns in scope.rows(queries.LOADS):
        loads.setdefault((cohort, slot), []).append(total_ns)
    for key in loads.keys() & networks.keys():
        networks[key].load_ns = sum(loads[key]) // len(loads[key])


def _copy(source: Times, target: Times) -> None:
    for name in Times.__dataclass_fields__:
        setattr(target, name, getattr(source, name))


def _add_firsts(scope: Scope, networks: Networks, earliest: list[_Run]) -> None:
    """A `first_ns` is the mean over the recordings whose start is selected."""
    counts, totals = Counter[tuple[int, int]](), Counter[tuple[int, int]]()
    for run in earliest:
        counts[run.cohort, run.slot] += 1
        totals[run.cohort, run.slot] += run.first_ns
    recordings = {run.recording for run in earliest}
    found = scope.rows(queries.LAYERS_AT_FIRST, recordings, queries.IN_A_FIRST, firsts=_firsts(earliest))
    at_first = {tuple(row[:3]): row[3] for row in found}
    for (cohort, slot), count in counts.items():
        networks[cohort, slot].inferences.first_ns = totals[cohort, slot] // count
        for layer in networks[cohort, slot].layers:
            layer.first_ns = at_first.get((cohort, layer.id, layer.device_time), 0) // count


def _add_coverage(scope: Scope, networks: Networks, runs: list[_Run]) -> None:
    bare, bare_ns = Counter[tuple[int, int]](), Counter[tuple[int, int]]()
    for run in runs:
        bare[run.cohort, run.slot] += run.childless
        bare_ns[run.cohort, run.slot] += run.childless_ns
    suspects = {run.recording for run in runs if run.childless}
    for cohort, slot, count, total_ns, late_ns in scope.rows(queries.LATE_LAYERS, suspects):
        bare[cohort, slot] -= count
        bare_ns[cohort, slot] -= total_ns
        networks[cohort, slot].other.unattributed_ns -= late_ns
    for key, network in networks.items():
        network.inferences.with_layers = network.inferences.count - bare[key]
        network.other.without_layers_ns = bare_ns[key] if network.inferences.with_layers else 0
        network.other.unattributed_ns += network.inferences.self_ns - network.other.without_layers_ns
