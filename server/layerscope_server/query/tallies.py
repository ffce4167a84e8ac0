"""The tally of each selected extent: from its summaries where they serve, and else from its spans."""

from collections.abc import Iterator, Sequence

from layerscope_server.archive.storage import in_parallel
from layerscope_server.query.definitions import Definitions
from layerscope_server.query.engine import Extent, OpenEngine
from layerscope_server.query.layer_summary import merge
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
    open_engine: OpenEngine,
    *,
    samples: bool,
) -> Iterator[Tally]:
    """Of all networks. Without `samples`, a tally may lack its counters."""
    for start in range(0, len(extents), _AT_ONCE):
        batch = _Batch(selection, extents[start : start + _AT_ONCE], definitions[start : start + _AT_ONCE], open_engine)
        yield from batch.tallies(samples)


def looseness_of(tallies: Sequence[Tally]) -> Looseness:
    return Looseness(any(each.has_loose for each in tallies), any(each.has_amended for each in tallies))


class _Batch:
    """Extents that are tallied together, in one session of the engine."""

    def __init__(
        self, selection: Selection, extents: Sequence[Extent], definitions: Sequence[Definitions], opener: OpenEngine
    ) -> None:
        self._selection, self._extents, self._definitions, self._open_engine = selection, extents, definitions, opener

    def tallies(self, samples: bool) -> list[Tally]:
        places = range(len(self._extents))
        found = {} if self._selection.by_time or self._selection.by_number else self._from_summaries()
        if self._selection.warmup:
            self._leave_out_warmup({at: tally for at, tally in found.items() if not self._extents[at].start})
        found |= self._from_spans([at for at in places if at not in found], samples or self._selection.by_time)
        return [found[at] for at in places]

    def _from_summaries(self) -> dict[int, Tally]:
        def cover_of(at: int) -> Cover:
            return find_cover(self._extents[at], self._definitions[at])

        places = range(len(self._extents))
        remote = any(extent.snapshot.index.remote for extent in self._extents)
        found = {}
        for at, cover in enumerate(in_parallel(cover_of, places, remote=remote)):
            if cover[1:] or not isinstance(cover[0], Extent):
                found[at] = merge(filled(cover, self._definitions[at])).tally
        return found

    def _from_spans(self, places: list[int], samples: bool) -> dict[int, Tally]:
        if not places:
            return {}
        extents, definitions = self._at(places)
        with self._open_engine() as engine:
            looseness = read_spans(engine, extents, definitions, samples=samples)
            narrow(engine, self._selection, extents, samples=samples)
            return dict(zip(places, tally_selected(engine, definitions, looseness, samples=samples), strict=True))

    def _leave_out_warmup(self, tallies: dict[int, Tally]) -> None:
        """The warm-up's own tally is taken from the whole, and the inference after it becomes the first."""
        if not tallies:
            return
        extents, definitions = self._at(list(tallies))
        count = self._selection.warmup or 0
        with self._open_engine() as engine:
            looseness = read_spans(engine, extents, definitions, looseness_of(list(tallies.values())), samples=False)
            find_opening(engine, count + 1)
            select_opening(engine, 1, count)
            warm = tally_selected(engine, definitions, looseness, samples=False)
            select_opening(engine, count + 1, count + 1)
            following = tally_selected(engine, definitions, looseness, samples=False)
        for tally, left_out, first in zip(tallies.values(), warm, following, strict=True):
            tally.subtract(left_out)
            tally.firsts = first.firsts

    def _at(self, places: list[int]) -> tuple[list[Extent], list[Definitions]]:
        return [self._extents[at] for at in places], [self._definitions[at] for at in places]
