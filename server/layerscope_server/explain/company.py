"""Which inferences the selected ones are set against."""

import dataclasses
from typing import NamedTuple

import numpy as np

from layerscope_protocol.attributes import Key
from layerscope_server.explain.shifts import SHORTEST
from layerscope_server.explain.workload import KINDS, kinds_of
from layerscope_server.query.durations import Array
from layerscope_server.query.inferences import InferenceSeries, selected_indexes
from layerscope_server.query.recording import OpenRecording
from layerscope_server.query.selection import Selection
from layerscope_server.query.work import read_work

_IDENTITIES = (Key.REQUEST, Key.TRACE)
_SMALLEST_PIECE = 5  # of a split, to be its own company


class Company(NamedTuple):
    """Indexes in a series."""

    warmup: Array
    counted: Array


def company_of(selection: Selection, recording: OpenRecording, whole: InferenceSeries) -> tuple[Company, Company]:
    """The selected inferences, and those that tell what is usual. They are the same, unless the selection is narrow.

    Then the second has the whole recording, or all of the phase or the piece that was asked for.
    """

    def of(asked: Selection) -> Company:
        counted = selected_indexes(asked, recording, whole)
        everything = selected_indexes(asked.with_warmup(), recording, whole)
        return Company(np.setdiff1d(everything, counted, assume_unique=True), counted)

    own = of(selection)
    if not len(own.counted) or not selection.with_warmup().is_narrowed:
        return own, own
    wide = dataclasses.replace(
        selection,
        since_ns=None,
        until_ns=None,
        first=None,
        last=None,
        where=tuple(each for each in selection.where if each.key in KINDS),
        piece=tuple(each for each in selection.piece if each.key not in _IDENTITIES),
    )
    others = of(wide)
    if len(others.counted) < _SMALLEST_PIECE and any(each.key not in KINDS for each in wide.piece):
        others = of(dataclasses.replace(wide, piece=()))
    # The steps of one request are slow together, however many they are.
    is_one = any(each.key in _IDENTITIES and each.operator == "=" for each in (*selection.where, *selection.piece))
    is_narrow = is_one or np.count_nonzero(~whole.failed[own.counted]) < SHORTEST
    return own, others if is_narrow or _has_a_lone_kind(recording, whole, own, others) else own


def _has_a_lone_kind(recording: OpenRecording, whole: InferenceSeries, own: Company, others: Company) -> bool:
    """As a range of many steps has, with one prefill among them."""
    if not recording.snapshot.has_attributes:
        return False
    [work] = read_work([recording.snapshot], KINDS)
    kinds = kinds_of(work)[work.places(whole.ids)]
    found, counts = np.unique(kinds[own.counted], return_counts=True)
    return bool(np.isin(kinds[np.setdiff1d(others.counted, own.counted)], found[counts == 1]).any())
