"""The parts of a report that come from attributes: splits, generation and requests."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from layerscope_protocol.attributes import REQUEST, Key
from layerscope_server.query.conditions import Piece
from layerscope_server.query.durations import Array, times_of
from layerscope_server.query.grouping import Grouping
from layerscope_server.query.measurements import Measurements, Member
from layerscope_server.query.measuring import selected_frames
from layerscope_server.query.requests import Requests, enclosing, read_requests
from layerscope_server.query.selection import Selection
from layerscope_server.query.splitting import pieces_of
from layerscope_server.query.work import SIZES, read_work
from layerscope_server.report import generation, model, routes
from layerscope_server.report.networks import fill_network
from layerscope_server.text import plural

_LARGER = 1.5  # times the median's size, from which a slow first inference may only have had more to do


def splits(
    selection: Selection, grouping: Grouping, key: str, measure: Callable[[Selection], Measurements]
) -> dict[int, list[model.Split]]:
    """By network. Each piece takes a pass over the spans."""
    found: dict[int, list[model.Split]] = {}
    shapes_vary = any(each.has_key(Key.SHAPE) for each in selection.sources)
    for piece in pieces_of(selection, key):
        measured = measure(selection.within(piece))
        for id_, each in measured.cohorts[0].networks.items():
            if each.inferences.count:
                network = model.Network(id=id_, name=each.common.name)
                fill_network(network, each, measured.network_names, grouping, judge_first=False)
                if shapes_vary:
                    forget_shapes(network)
                found.setdefault(id_, []).append(_split(piece, network))
    return found


def forget_shapes(network: model.Network) -> None:
    """A layer's are those of its first call, which need not be among the selected inferences."""
    for layer in network.layers:
        layer.shapes = None


def _split(piece: Piece, breakdown: model.Breakdown) -> model.Split:
    fields = {field.name: getattr(breakdown, field.name) for field in dataclasses.fields(model.Breakdown)}
    return model.Split(value=piece.value, where=list(map(str, piece.conditions)), **fields)


class Served:
    """The requests of the selected recordings that have any. It reads their inferences, and none of their layers."""

    def __init__(self, selection: Selection) -> None:
        self._selection = selection.of(*(each for each in selection.sources if each.has_requests))
        sources = self._selection.sources
        found = (
            zip(read_requests(sources, [*generation.KEYS, *routes.KEYS]), selected_frames(self._selection), strict=True)
            if sources
            else ()
        )
        self._of = {id(snapshot): pair for snapshot, pair in zip(sources, found, strict=True)}

    def routes(self) -> list[model.Route]:
        return routes.routes(self._of.values())

    def notes(self) -> Iterator[str]:
        served = [(requests, selected) for requests, selected in self._of.values() if _serves(requests)]
        if count := sum(_between_requests(requests, selected) for requests, selected in served):
            yield (
                f"{plural(count, 'inference')} ran during requests but in none of them, as on a thread that does not "
                'know its request. "In inference" lacks their time.'
            )

    def generation(self, members: Sequence[Member]) -> dict[int, model.Generation]:
        """By common id."""
        return generation.add_up(
            (member.ids.networks[own].id, found)
            for member, requests, selected in self._among(members)
            for own, found in generation.generated_in(requests, selected)
            if own in member.ids.networks
        )

    def _among(self, members: Sequence[Member]) -> Iterator[tuple[Member, Requests, Array]]:
        """A member may be only some days of its recording."""
        for member in members:
            snapshot = member.extent.snapshot
            if id(snapshot) in self._of and member.period:
                requests, selected = self._of[id(snapshot)]
                starts, (since, until) = requests.work.starts, member.period
                yield member, requests, selected & (starts >= since) & (starts <= until)


def _serves(requests: Requests) -> bool:
    return bool(requests.work.names.equals(REQUEST).any())


def _between_requests(requests: Requests, selected: Array) -> int:
    """How many inferences began while a request was open, and are in none."""
    work = requests.work
    is_request = work.names.equals(REQUEST)
    starts = work.starts[requests.is_top & selected & (enclosing(work, is_request)[0] == -1)]
    opened, closed = np.sort(work.starts[is_request]), np.sort((work.starts + work.durations)[is_request])
    return int((opened.searchsorted(starts, "right") > closed.searchsorted(starts, "right")).sum())


def split_times(selection: Selection, key: str, members: Sequence[Member]) -> dict[int, list[model.Split]]:
    """Like `splits`, but with no layers, so that it reads only inferences."""
    found: dict[int, list[model.Split]] = {}
    works = read_work(selection.sources)
    for piece in pieces_of(selection, key):
        times: dict[int, list[tuple[Array, int]]] = {}
        for member, work, selected in zip(members, works, selected_frames(selection.within(piece)), strict=True):
            for own, common in member.ids.networks.items():
                if (rows := selected & work.is_inference & (work.networks == own)).any():
                    times.setdefault(common.id, []).append((work.durations[rows], int(work.failed[rows].sum())))
        for id_, own_times in times.items():
            durations, failures = zip(*own_times, strict=True)
            figures = times_of(np.concatenate(durations), sum(failures))
            inferences = model.Inferences(**dataclasses.asdict(figures), rest=figures)
            found.setdefault(id_, []).append(_split(piece, model.Breakdown(inferences=inferences)))
    return found


def first_had_more_to_do(member: Member, network: int) -> bool:
    """Whether the first inference of a recording's own `network` was larger than most, or of another kind."""
    [work] = read_work([member.extent.snapshot], [*SIZES, Key.PHASE, Key.MODULE])
    own = np.flatnonzero(work.is_inference & (work.networks == network))
    first, sizes = own[work.starts[own].argmin()], work.sizes()
    kinds = (work.column(key).codes for key in (Key.PHASE, Key.MODULE))
    if any((codes[own] == codes[first]).mean() < 0.5 for codes in kinds):
        return True
    return not np.isnan(sizes[first]) and bool(sizes[first] > _LARGER * np.nanmedian(sizes[own]))
