"""Mean times, from a source that has no single runs of its layers. They are facts, and join the spans only here."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from layerscope_protocol.averages import LayerAverages, NetworkAverages
from layerscope_server.query.definitions import DeclaredLayer, Definitions
from layerscope_server.query.durations import Durations
from layerscope_server.query.selection import Selection
from layerscope_server.query.tally import NONE, Share, Subject, Tally, Use
from layerscope_server.timeline.codes import SpanKind


class MeanLayer(NamedTuple):
    declared: DeclaredLayer
    times: LayerAverages
    self_ns: int
    """In one inference."""


@dataclass(frozen=True, slots=True)
class MeanNetwork:
    """The average inference of one network in one recording."""

    over: NetworkAverages
    layers: list[MeanLayer]

    @property
    def weight(self) -> int:
        """How many inferences it counts as."""
        return self.over.inferences or 1

    def count(self, layer: MeanLayer) -> int:
        return max(round(layer.times.calls * self.weight), 1)

    @property
    def mean_ns(self) -> int:
        """Of its layers together. What ran between them is unknown."""
        return sum(layer.self_ns for layer in self.layers)


def averages_in(definitions: Definitions) -> dict[int, MeanNetwork]:
    """By network."""
    found = {}
    for network in definitions.networks:
        if over := NetworkAverages.decode(network.facts):
            timed = [(x, own) for x in definitions.layers_of(network.id) if (own := LayerAverages.decode(x.facts))]
            inside = Counter[int | None]()
            for layer, own in timed:
                inside[layer.parent] += own.mean_ns
            layers = [MeanLayer(layer, own, max(own.mean_ns - inside[layer.id], 0)) for layer, own in timed]
            found[network.id] = MeanNetwork(over, layers)
    return found


def selected_averages(selection: Selection, definitions: Definitions) -> dict[int, MeanNetwork]:
    """A mean cannot be narrowed to some of its inferences. A warm-up alone is let pass, and `notes` says so."""
    return {} if selection.with_warmup().is_narrowed else averages_in(definitions)


def notes(selection: Selection, found: Iterable[MeanNetwork]) -> Iterator[str]:
    """For a selection with any source that has means. `found` are those that it has kept."""
    if selection.with_warmup().is_narrowed:
        yield "The layers' means are left out, as they cannot be narrowed to some of the inferences."
    elif selection.warmup and any((each.over.warmup or 0) < selection.warmup for each in found):
        yield "--warmup changes nothing in the layers' means."


def add_to(tally: Tally, network: int, means: MeanNetwork, *, has_spans: bool) -> None:
    """With `has_spans`, its inferences were timed one by one, and those stand."""
    weight, over = means.weight, means.over
    for each in means.layers:
        layer, times, self_ns = each
        subject = Subject(SpanKind.EXECUTION, network, layer.id, int(times.device))
        sums = means.count(each), times.mean_ns * weight, self_ns * weight
        tally.durations.setdefault(subject, Durations()).add(Durations.of_sums(*sums, p50_ns=times.p50_ns))
    tally.shares[Share(network, 1, Use.COUNT)] += weight
    if not has_spans:
        total = means.mean_ns * weight
        whole = Durations.of_sums(weight, total, 0, min_ns=over.min_ns, max_ns=over.max_ns)
        tally.durations[Subject(SpanKind.INFERENCE, network, NONE, 0)] = whole
    if over.load_ns:
        load = Durations.of_one(over.load_ns, over.load_ns, 0)
        tally.durations.setdefault(Subject(SpanKind.LOAD, network, NONE, 0), load)
