"""The tally of each selected extent: from its summaries where they serve, and else from its spans."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from layerscope_server.archive.storage import in_parallel
from layerscope_server.query.database import Database
from layerscope_server.query.definitions import Definitions
from layerscope_server.query.engine import Engine, Extent
from layerscope_server.query.layer_summary import LayerSummary, merge
from layerscope_server.query.narrowing import find_opening, narrow, select_opening
from layerscope_server.query.selection import Selection
from layerscope_server.query.summarising import Cover, filled, find_cover
from layerscope_server.query.tally import Tally
from layerscope_server.query.tallying import read_spans, tally_selected
from layerscope_server.query.views import Looseness

_AT_ONCE = 500  # extents, whose tallies are in memory together


def tally_each(
    selection: Selection,
    extents: Sequence[Extent],
    definitions: Sequence[Definitions],
    local: Database,
    engine: Engine,
    *,
    samples: bool,
) -> Iterator[Tally]:
    """Of all networks. `local` fills the holes between summaries. Without `samples`, a tally may lack its counters."""
    for start in range(0, len(extents), _AT_ONCE):
        some = slice(start, start + _AT_ONCE)
        yield from _Batch(selection, extents[some], definitions[some], local, engine).tallies(samples)


def looseness_of(tallies: Sequence[Tally]) -> Looseness:
    return Looseness(any(each.has_loose for each in tallies), any(each.has_amended for each in tallies))


@dataclass(frozen=True, slots=True)
class _Batch:
    """Extents that are tallied together. A place is a position among them."""

    selection: Selection
    extents: Sequence[Extent]
    definitions: Sequence[Definitions]
    local: Database
    engine: Engine

    def tallies(self, samples: bool) -> list[Tally]:
        places = range(len(self.extents))
        summaries = {} if self.selection.with_warmup().is_narrowed else self._summaries()
        if self.selection.warmup:
            self._leave_out_warmup({at: each for at, each in summaries.items() if not self.extents[at].start})
        found = {at: summary.tally for at, summary in summaries.items()}
        found |= self._from_spans([at for at in places if at not in found], samples or self.selection.by_time)
        return [found[at] for at in places]

    def _summaries(self) -> dict[int, LayerSummary]:
        """One for each extent that has any."""

        def cover_of(at: int) -> Cover:
            extent = self.extents[at]
            by_request = self.selection.warms_up_by_request(extent.snapshot)
            return [extent] if by_request else find_cover(extent, self.definitions[at])

        places = range(len(self.extents))
        remote = any(extent.snapshot.index.remote for extent in self.extents)
        found = {}
        for at, cover in enumerate(in_parallel(cover_of, places, remote=remote)):
            if cover[1:] or not isinstance(cover[0], Extent):
                found[at] = merge(filled(self.local, cover, self.definitions[at]))
        return found

    def _from_spans(self, places: list[int], samples: bool) -> dict[int, Tally]:
        if not places:
            return {}
        extents, definitions = [self.extents[at] for at in places], [self.definitions[at] for at in places]
        looseness = read_spans(self.engine, extents, definitions, samples=samples)
        narrow(self.engine, self.selection, extents, samples=samples)
        return dict(zip(places, tally_selected(self.engine, definitions, looseness, samples=samples), strict=True))

    def _leave_out_warmup(self, summaries: dict[int, LayerSummary]) -> None:
        """The warm-up's own tally is taken from the whole, and the inference after it becomes the first."""
        if not summaries:
            return
        engine, count = self.engine, self.selection.warmup or 0
        tallies = [summary.tally for summary in summaries.values()]
        extents = [_opening(self.extents[at], summary, count + 1) for at, summary in summaries.items()]
        definitions = [self.definitions[at] for at in summaries]
        looseness = read_spans(engine, extents, definitions, looseness_of(tallies), samples=False)
        find_opening(engine, count + 1)
        select_opening(engine, 1, count)
        warm = tally_selected(engine, definitions, looseness, samples=False)
        select_opening(engine, count + 1, count + 1)
        following = tally_selected(engine, definitions, looseness, samples=False)
        for tally, left_out, first in zip(tallies, warm, following, strict=True):
            tally.subtract(left_out)
            tally.firsts = first.firsts


def _opening(extent: Extent, summary: LayerSummary, count: int) -> Extent:
    """The first parts, which hold each network's first `count` inferences and all that is in them."""
    seen, latest_start = Counter[int](), dict[int, int]()
    inferences_end = summary.borders[0].end
    for border in summary.borders:
        for network, ran, first_ns, last_ns in border.inferences:
            # One that began earlier may have ended later.
            if seen[network] < count or first_ns <= latest_start[network]:
                if seen[network] < count:
                    latest_start[network] = max(last_ns, latest_start.get(network, last_ns))
                seen[network] += ran
                inferences_end = border.end
    return extent.between(extent.start, max(each.end for each in summary.borders if each.needs_from < inferences_end))
