"""How much each inference was given, as one number, and what others of that size took."""

import math
import re

import numpy as np

from layerscope_protocol.attributes import Key, Phase
from layerscope_server.query.conditions import Value
from layerscope_server.query.durations import Array
from layerscope_server.query.inferences import groups
from layerscope_server.query.work import Work

NEIGHBOURS = 5
_ALIKE = math.log(1.07)  # sizes this close are taken for one
_ENOUGH_PEERS = 8
_STEEPEST = 1.5
"""Beyond the sizes that others had, time may grow by this power of the size, as attention is partly quadratic."""
_TENSOR = re.compile(r"[0-9]{1,18}(x[0-9]{1,18}){0,15}")


def sizes_of(work: Work) -> Array:
    """Its tokens over the whole batch, times the encoder's length; or else all its inputs' elements; or its batch."""
    tokens, elements = work.column(Key.TOKENS).numbers(), work.column(Key.SHAPE).map(_elements)
    sizes = work.sizes() * np.nan_to_num(encoder_lengths(work), nan=1)
    return np.where(np.isnan(tokens) & ~np.isnan(elements), elements, sizes)


def encoder_lengths(work: Work) -> Array:
    """For a decoder's step, how many of the encoder's positions it attends to. Otherwise not a number."""
    phases, lengths = work.column(Key.PHASE), work.column(Key.SHAPE).map(_positions)
    is_step = phases.equals(Phase.PREFILL) | phases.equals(Phase.DECODE)
    # One as long as the step's own tokens is their embeddings.
    return np.where(is_step & (lengths != work.column(Key.TOKENS).numbers()), lengths, np.nan)


def _tensors(shape: Value) -> list[list[int]]:
    found = (_TENSOR.fullmatch(text.strip()) for text in shape.text.split(","))
    return [[int(size) for size in each[0].split("x")] for each in found if each]


def _elements(shape: Value) -> float:
    return float(sum(map(math.prod, tensors))) if (tensors := _tensors(shape)) else math.nan


def _positions(shape: Value) -> float:
    """Of a later input that is a batch of sequences of vectors."""
    tensors = _tensors(shape)
    return next((float(each[1]) for each in tensors[1:] if len(each) == 3 and each[0] == tensors[0][0]), math.nan)


def by_size(logs: Array, kinds: Array, sizes: Array, sound: Array) -> Array:
    """For each, the median among the `sound` of its kind and size. One with few such goes by its neighbours in size."""
    known = sizes >= 0
    sizes = np.log(np.where(known, np.maximum(sizes, np.min(sizes, where=sizes > 0, initial=2) / 2), 1))
    families = 2 * kinds + known
    order = np.lexsort((sizes, families))
    expected = np.empty(len(logs))
    for _, family in groups(families[order]):
        members = order[family]
        are_peers = sound[members] if sound[members].any() else np.ones(len(members), bool)
        peer_logs, peer_sizes = logs[members[are_peers]], sizes[members[are_peers]]
        before = np.append(0, are_peers.cumsum())
        for _, rows in groups(np.floor(sizes[members] / _ALIKE)):
            if len(alike := peer_logs[before[rows.start] : before[rows.stop]]) >= _ENOUGH_PEERS:
                expected[members[rows]] = np.median(alike)
                continue
            for at, own in enumerate(members[rows].tolist(), rows.start):
                below, above = before[at], before[at + 1]
                sides = np.s_[max(below - NEIGHBOURS, 0) : below], np.s_[above : above + NEIGHBOURS]
                expected[own] = _between(logs[own], sizes[own], [(peer_sizes[x], peer_logs[x]) for x in sides])
    return expected


def _between(log: float, size: float, sides: list[tuple[Array, Array]]) -> float:
    """Each side has sizes and logs. With neighbours on one side only, any time that their sizes allow is expected."""
    sizes, logs = map(np.concatenate, zip(*sides, strict=True))
    if not len(logs):
        return log
    points = [(float(np.median(own_sizes)), float(np.median(own))) for own_sizes, own in sides if len(own)]
    if len(points) == 2 and points[0][0] != points[1][0]:
        return float(np.interp(size, *zip(*points, strict=True)))
    if (alike := np.abs(sizes - size) < _ALIKE).any():
        return float(np.median(logs[alike]))
    other_size, other_log = points[0]
    return float(np.clip(log, *sorted((other_log, other_log + _STEEPEST * (size - other_size)))))
