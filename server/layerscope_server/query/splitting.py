"""Divides the selected inferences by an attribute: by each of its values, or by ranges of them."""

import math
from collections import Counter
from collections.abc import Sequence

import numpy as np

from layerscope_protocol.attributes import Key, Phase
from layerscope_server.query.choosing import check_keys, left_out
from layerscope_server.query.conditions import Condition, Piece, Value
from layerscope_server.query.grouping import natural_order
from layerscope_server.query.selection import Selection
from layerscope_server.query.work import read_work
from layerscope_server.store.snapshot import Snapshot

OTHER = "(other)"
_MOST_NUMBERS = _RANGES = 8
_MOST_TEXTS = 12
_DOUBLING_FROM = 8  # beyond this ratio of greatest to least, ranges of one width would put nearly all in the first
_PHASES = [phase.value for phase in Phase]


def pieces_of(selection: Selection, key: str) -> list[Piece]:
    """Each inference that meets the selection's conditions on attributes is in just one."""
    check_keys(selection.sources, [key])
    counts, works = Counter[Value](), read_work(selection.sources, [key])
    for work, unwanted in zip(works, left_out(selection, selection.sources), strict=True):
        codes, values = work.column(key)
        found = np.bincount(codes[work.is_inference & ~np.isin(work.ids, unwanted)])
        counts.update({values[code]: int(found[code]) for code in np.flatnonzero(found).tolist()})
    absent = [Piece(key, None, (Condition(key, "=", ""),))] if any(not value.text for value in counts) else []
    numbers = {value.number: value.text for value in counts if not math.isnan(value.number)}
    texts = Counter[str]()
    for value, count in counts.items():
        texts[value.text] += count
    del texts[""]
    if len(numbers) > _MOST_NUMBERS and all(not value.text or value.number in numbers for value in counts):
        return _ranges(key, numbers) + absent
    return _by_value(key, texts, counts) + absent


def implied_key(snapshots: Sequence[Snapshot]) -> str | None:
    """What tells apart the inferences of one network that run different layers, if all the recordings have it."""
    return next((key.value for key in (Key.PHASE, Key.MODULE) if all(each.has_key(key) for each in snapshots)), None)


def _ranges(key: str, numbers: dict[float, str]) -> list[Piece]:
    """Each is named by the least and the greatest value that is in it."""
    ordered = np.array(sorted(numbers))
    least_positive = ordered[ordered > 0].min(initial=math.inf)
    if ordered[0] >= 0 and ordered[-1] > _DOUBLING_FROM * least_positive:
        edges = np.geomspace(least_positive, ordered[-1], _RANGES + 1)
    else:
        edges = np.linspace(ordered[0], ordered[-1], _RANGES + 1)
    pieces = []
    for own in filter(len, np.split(ordered, np.searchsorted(ordered, edges[1:-1]))):
        low, high = numbers[own[0]], numbers[own[-1]]
        conditions = Condition(key, ">=", low), Condition(key, "<=", high)
        pieces.append(Piece(key, low if low == high else f"{low}..{high}", conditions))
    return pieces


def _by_value(key: str, texts: Counter[str], counts: Counter[Value]) -> list[Piece]:
    numbers = {value.text: value.number for value in counts if abs(value.number) < 1 << 53}
    for text, number in numbers.items():  # 8 and 8.0 are one value
        if len(numbers) <= 2 * _MOST_TEXTS and (first := min(t for t, n in numbers.items() if n == number)) != text:
            texts[first] += texts.pop(text)

    def order(text: str) -> tuple[float, int, object]:
        return numbers.get(text, math.inf), _PHASES.index(text) if text in _PHASES else 0, natural_order((text,))

    commonest = texts.most_common(_MOST_TEXTS if len(texts) <= _MOST_TEXTS else _MOST_TEXTS - 1)
    shown = sorted((text for text, _ in commonest), key=order)
    pieces = [Piece(key, text, (Condition(key, "=", text),)) for text in shown]
    if len(shown) < len(texts):
        pieces.append(Piece(key, OTHER, tuple(Condition(key, "!=", text) for text in (*shown, ""))))
    return pieces
