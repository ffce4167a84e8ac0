"""Covers parts with the fewest summaries, and makes those that are missing."""

from collections.abc import Iterator, Sequence

from layerscope_server.query.database import Database
from layerscope_server.query.definitions import Definitions
from layerscope_server.query.engine import Extent
from layerscope_server.query.layer_summary import Border, LayerSummary
from layerscope_server.query.narrowing import narrow
from layerscope_server.query.seams import border_of, find_seam
from layerscope_server.query.selection import Selection
from layerscope_server.query.tallying import read_spans, tally_selected
from layerscope_server.store.snapshot import Index

Cover = list[LayerSummary | Extent]
"""Consecutive stretches of a recording. An `Extent` stands where there is no summary that can be used."""


def find_cover(extent: Extent, definitions: Definitions | None) -> Cover:
    """Without `definitions`, it also takes the summaries that later definitions have put out of date."""
    if extent.snapshot.missing_spans:  # a seam may reach into a gap, or across it
        return [extent]
    cover: Cover = []
    part = extent.parts.start
    while part < extent.parts.stop:
        if found := next(_usable(extent, part, definitions), None):
            cover.append(found)
            part += len(found.borders)
            continue
        if cover and isinstance(hole := cover[-1], Extent):
            cover[-1] = Extent(extent.snapshot, range(hole.parts.start, part + 1))
        else:
            cover.append(Extent(extent.snapshot, range(part, part + 1)))
        part += 1
    return cover


def _usable(extent: Extent, part: int, definitions: Definitions | None) -> Iterator[LayerSummary]:
    for summary in saved_from(extent.snapshot.index, part):
        is_current = definitions is None or summary.definitions in (None, definitions.size)
        if is_current and part + len(summary.borders) <= extent.parts.stop and summary.fits(extent.start):
            yield summary


def saved_from(index: Index, part: int) -> Iterator[LayerSummary]:
    """The summaries of this part and any that follow it, the longest first."""
    for summary in filter(None, map(LayerSummary.decode, index.layer_summaries(part))):
        held = index.parts[part : part + len(summary.borders)]
        if [(each.start, each.end) for each in held] == [each[:2] for each in summary.borders]:
            yield summary


def before_any_hole(cover: Cover) -> list[LayerSummary]:
    summaries = []
    for each in cover:
        if isinstance(each, Extent):
            break
        summaries.append(each)
    return summaries


def filled(database: Database, cover: Cover, definitions: Definitions) -> list[LayerSummary]:
    """With a summary made, in memory, for each stretch that has none."""
    summaries: list[LayerSummary] = []
    for each in cover:
        summaries.append(
            summarise(database, each, definitions, borders(summaries)) if isinstance(each, Extent) else each
        )
    return summaries


def borders(summaries: Sequence[LayerSummary]) -> list[Border]:
    return [border for summary in summaries for border in summary.borders]


def summarise(database: Database, extent: Extent, definitions: Definitions, earlier: Sequence[Border]) -> LayerSummary:
    """`earlier` are the borders of the parts before it. It gets one border, so only that of one part is saved."""
    looseness = read_spans(database, [extent], [definitions], samples=True)
    narrow(database, Selection([extent.snapshot]), [extent], samples=True)
    [tally] = tally_selected(database, [definitions], looseness, samples=True)
    border = border_of(database, extent)
    seam = find_seam(database, extent, definitions, border, earlier)
    unknown = any(subject.is_unknown_layer for subject in tally.durations)
    if seam:
        border = border._replace(needs_from=seam.needs_from)
    known = definitions.size if unknown else None
    return LayerSummary([border], tally, [seam] if seam else [], known, 0 if earlier else extent.start)
