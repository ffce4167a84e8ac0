"""Sends recordings to an archive with their summaries, and rolls each day's up."""

import io
import itertools
import math
import threading
from collections.abc import Iterator, Sequence

from layerscope_server.archive.index import ArchivedIndex
from layerscope_server.archive.layout import Piece
from layerscope_server.archive.reader import Archived
from layerscope_server.archive.storage import Storage
from layerscope_server.archive.writer import Archiver, Sent
from layerscope_server.query import summarising
from layerscope_server.query.database import open_engine
from layerscope_server.query.definitions import read_definitions
from layerscope_server.query.engine import Extent
from layerscope_server.query.layer_summary import Border, LayerSummary, merge
from layerscope_server.sources.opening import open_sources
from layerscope_server.store.recording import Recording
from layerscope_server.upkeep.summaries import summarise_next

_PIECES_AN_HOUR = 12  # at least, as a segment is sealed every five minutes
_summarising = threading.Lock()  # one at a time, for memory's sake


def send(archiver: Archiver, recording: Recording, most: float = math.inf) -> Sent:
    """As `Archiver.send`. A day's roll-up is written again every hour, and when the day or the recording is over."""
    sent = archiver.send(recording, most, _summarise_next)
    pieces = archiver.held(recording) if sent.bytes else []
    known, ended, passed = len(pieces) - sent.pieces, archiver.confirmed(recording) == math.inf, 0
    for day in _days(pieces):
        earlier, passed = max(known - passed, 0), passed + len(day)
        just_over = ended if passed == len(pieces) else passed >= known
        if just_over or len(day) // _PIECES_AN_HOUR > earlier // _PIECES_AN_HOUR:
            _roll_up(archiver.inventory.storage, day)
    return sent


def summarise_archived(source: Archived) -> int:
    """Add the summaries that an archived recording lacks, from its spans. Gives how many pieces got one."""
    storage, pieces, made = source.inventory.storage, source.entry.pieces, 0
    with open_sources([source]) as [snapshot], open_engine() as database:
        if snapshot.missing_spans:  # its summaries would not be used
            return 0
        [definitions] = read_definitions(database, [snapshot])
        borders: list[Border] = []
        for each in summarising.find_cover(Extent.whole(snapshot), definitions):
            if isinstance(each, LayerSummary):
                borders += each.borders
                continue
            for part in each.parts:
                summary = summarising.summarise(database, Extent(snapshot, range(part, part + 1)), definitions, borders)
                storage.put(pieces[part].layer_summary, io.BytesIO(summary.encode()))
                borders += summary.borders
                made += 1
    for day in _days(pieces):
        _roll_up(storage, day, afresh=bool(made))
    return made


def _summarise_next(recording: Recording) -> bool:
    with _summarising:
        return summarise_next(recording)


def _days(pieces: Sequence[Piece]) -> Iterator[list[Piece]]:
    return (list(day) for _, day in itertools.groupby(pieces, lambda piece: piece.date))


def _roll_up(storage: Storage, day: list[Piece], *, afresh: bool = False) -> None:
    """Up to the first piece that has no summary. Unless it is done `afresh`, it adds to the roll-up that is there."""
    index, summaries, part = ArchivedIndex(storage, day), list[LayerSummary](), 0
    while day[1:] and part < len(day):
        saved = (each for each in summarising.saved_from(index, part) if not (afresh and each.borders[1:]))
        if not (found := next(saved, None)) or (summaries and summaries[-1].end != found.start):
            break
        summaries.append(found)
        part += len(found.borders)
    if summaries[1:]:
        storage.put(day[0].day_summary, io.BytesIO(merge(summaries).encode()))
