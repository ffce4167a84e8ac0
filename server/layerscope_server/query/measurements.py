"""The tallies of a selection, merged by cohort and network. The report, the fleet and the viewer all start here."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from layerscope_server.query.averages import MeanNetwork
from layerscope_server.query.cost_tables import Runs
from layerscope_server.query.definitions import Definitions
from layerscope_server.query.durations import Durations
from layerscope_server.query.engine import Extent
from layerscope_server.query.percentiles import Pool
from layerscope_server.query.structures import CommonIds, CommonNetwork, Placement
from layerscope_server.query.tally import NONE, First, Samples, Subject, Tally, Use
from layerscope_server.query.views import Looseness
from layerscope_server.timeline.codes import SpanKind


@dataclass(frozen=True, slots=True)
class Member:
    """One recording's part in a cohort."""

    extent: Extent
    definitions: Definitions
    ids: CommonIds
    inferences: dict[int, int]
    slowest_ns: dict[int, int]
    """How many are selected, and the longest of them, by its own ids of networks."""
    period: tuple[int, int] | None
    looseness: Looseness
    averages: Mapping[int, MeanNetwork] = field(default_factory=dict)
    """By its own ids of networks. `inferences` does not count what they were taken over."""


@dataclass(slots=True)
class MeasuredNetwork:
    """Its keys are common ids."""

    common: CommonNetwork
    members: list[Member] = field(default_factory=list)
    """Those that have it, whether or not it ran."""
    placements: set[Placement] = field(default_factory=set)
    inferences: Pool = field(default_factory=Pool)
    later_inferences: Pool = field(default_factory=Pool)
    """All but the `firsts`."""
    by_device: defaultdict[str, Pool] = field(default_factory=lambda: defaultdict(Pool))
    layers: defaultdict[tuple[int, int], Pool] = field(default_factory=lambda: defaultdict(Pool))
    """By layer and whether it is device time."""
    shares: Counter[tuple[int, int, int]] = field(default_factory=Counter)
    """By the fields of a `Share` after its network."""
    averages: list[MeanNetwork] = field(default_factory=list)
    """Of the members that have only means of its layers. The pools include them."""
    loads: list[int] = field(default_factory=list)
    firsts: list[Durations] = field(default_factory=list)
    """The first inference of each member that has its start."""
    first_total_ns: Counter[tuple[int, int]] = field(default_factory=Counter)
    """In those, by layer and whether it is device time."""
    first_self_ns: Counter[tuple[int, int, int]] = field(default_factory=Counter)
    """In those, by the first three fields of a `FirstPart`."""
    # `costs.py` fills in the rest, if it is asked to.
    runs: list[Runs] = field(default_factory=list)
    busy_ns: int = 0
    """The time in which at least one of its inferences ran, in each recording."""
    cache_bytes: int | None = None
    cache_growth: int | None = None
    counted: int = 0
    counting_ns: int = 0
    """How many inferences, apart from a first, were slowed by counting their operations, and by how much."""


@dataclass(slots=True)
class Cohort:
    """The recordings that have the same value for each key of the grouping."""

    values: dict[str, str | None]
    networks: dict[int, MeasuredNetwork] = field(default_factory=dict)
    named_spans: dict[str, Pool] = field(default_factory=dict)
    unknown_inferences: Pool = field(default_factory=Pool)
    unknown_executions: Pool = field(default_factory=Pool)
    _unsorted: defaultdict[tuple[int, str | None], Pool] = field(default_factory=lambda: defaultdict(Pool))
    """Named spans and unknown layers, by network and name, until `keep` knows which networks are wanted."""

    def add(self, r: int, member: Member, tally: Tally, device: str | None) -> None:
        """`r` is the member's position. With a `device`, each network's inferences are also kept by that."""
        networks = {own: self._network(common) for own, common in member.ids.networks.items()}
        for own, placement in member.ids.placements.items():
            networks[own].placements.add(placement)
        for network in {id(each): each for each in networks.values()}.values():
            network.members.append(member)
        for own, means in member.averages.items():
            networks[own].averages.append(means)
        for subject, durations in tally.durations.items():
            self._add_durations(r, member, subject, durations, networks.get(subject.network), device)
        for (host, layered, use, other), value in tally.shares.items():
            if host in networks:
                networks[host].shares[layered, use, _common_id(networks, other)] += value
        for own, first in () if member.extent.start else tally.firsts.items():
            _add_first(networks[own], first, member.ids, networks)

    def _network(self, common: CommonNetwork) -> MeasuredNetwork:
        if common.id not in self.networks:
            self.networks[common.id] = MeasuredNetwork(common)
        return self.networks[common.id]

    def _add_durations(
        self,
        r: int,
        member: Member,
        subject: Subject,
        durations: Durations,
        network: MeasuredNetwork | None,
        device: str | None,
    ) -> None:
        kind, _, layer, device_time = subject
        owner = network.common.id if network else NONE
        if kind == SpanKind.EXECUTION and network and layer != NONE:
            network.layers[member.ids.layers[layer], device_time].include(r, subject, durations)
        elif kind == SpanKind.EXECUTION:
            self._unsorted[owner, None].include(r, subject, durations)
        elif kind == SpanKind.NAMED and layer in member.definitions.span_names:
            self._unsorted[owner, member.definitions.span_names[layer]].include(r, subject, durations)
        elif kind == SpanKind.LOAD and network and layer == NONE and durations.count:
            network.loads.append(_one_load(durations, member.definitions.repeated.get(subject.network, 1)))
        elif kind == SpanKind.INFERENCE and network:
            network.inferences.include(r, subject, durations)
            network.later_inferences.include(r, subject, durations)
            if device is not None:
                network.by_device[device].include(r, subject, durations)

    def keep(self, wanted: set[int]) -> None:
        """Once all members are in: drop the other networks, and take together what was never described."""
        for (owner, name), pool in self._unsorted.items():
            if pool.count and (owner == NONE or owner in wanted):
                (self.unknown_executions if name is None else self.named_spans.setdefault(name, Pool())).absorb(pool)
        self.networks = {id_: network for id_, network in self.networks.items() if id_ in wanted}
        for id_, network in list(self.networks.items()):
            if network.common.described:
                network.later_inferences.exclude(network.firsts)
            else:
                self.unknown_inferences.absorb(self.networks.pop(id_).inferences)

    def pools(self) -> Iterator[Pool]:
        yield from (self.unknown_inferences, self.unknown_executions, *self.named_spans.values())
        for each in self.networks.values():
            yield from (each.inferences, each.later_inferences, *each.by_device.values(), *each.layers.values())


@dataclass(frozen=True, slots=True)
class Measurements:
    """How long everything in a selection took."""

    cohorts: list[Cohort]
    """In the natural order of their values."""
    members: list[Member]
    network_names: dict[int, str]
    """Of all networks, selected or not, by common id."""
    counters: dict[int, Samples]
    declared_counters: dict[int, dict[str, Any]]
    """These two are empty unless just one recording is selected, as counters are not merged."""
    exact: bool


def _one_load(spans: Durations, loads: int) -> int:
    """The mean. A load may be several spans, and not all loads need be selected."""
    return spans.total_ns * max(round(spans.count / loads), 1) // spans.count


def _common_id(networks: Mapping[int, MeasuredNetwork], own: int) -> int:
    return networks[own].common.id if own in networks else NONE


def _add_first(network: MeasuredNetwork, first: First, ids: CommonIds, networks: Mapping[int, MeasuredNetwork]) -> None:
    network.firsts.append(Durations.of_one(first.duration_ns, first.self_ns, first.failed))
    for use, what, device_time, total_ns, self_ns in first.parts:
        common = ids.layers[what] if use == Use.LAYER else _common_id(networks, what)
        network.first_self_ns[use, common, device_time] += self_ns
        if use == Use.LAYER:
            network.first_total_ns[common, device_time] += total_ns
