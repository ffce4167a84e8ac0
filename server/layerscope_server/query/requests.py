"""Which request each inference served. `docs/attributes.md` has the rules."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from layerscope_protocol.attributes import Key, Phase
from layerscope_server.query.attribute_views import DEEPEST
from layerscope_server.query.durations import Array
from layerscope_server.query.views import NAMED
from layerscope_server.query.work import Work, read_work
from layerscope_server.store.snapshot import Snapshot

NO_PHASE, ENCODE, PREFILL, DECODE = range(4)
_PHASES: dict[str, int] = {Phase.ENCODE: ENCODE, Phase.PREFILL: PREFILL, Phase.DECODE: DECODE}


class Requests(NamedTuple):
    """For each frame of a `Work`. A request goes by its span's place, or if it has no span, by its first step's."""

    work: Work
    outermost: Array
    nearest: Array
    """They differ where one request is inside another, as `generate` is inside an HTTP request."""
    is_top: Array
    """Whether it is an inference that is inside no other."""
    phases: Array
    """Of such inferences."""


def read_requests(snapshots: Sequence[Snapshot], keys: Sequence[str] = ()) -> list[Requests]:
    """`keys` are read with them."""
    works = read_work(snapshots, [Key.PHASE, Key.TOKENS, Key.CONTEXT, *keys])
    read_work([each for each in snapshots if each.has_key(Key.PHASE)], [Key.REQUEST])  # for steps that are in no span
    for snapshot, work in zip(snapshots, works, strict=True):
        if "requests" not in snapshot.memo:
            snapshot.memo["requests"] = _find(work)
    return [each.memo["requests"] for each in snapshots]


def pauses_before(requests: Requests) -> Array:
    """For each decode step, the time since its request's last step, less the client's own work. Else not a number."""
    work, of = requests.work, requests.nearest
    steps = np.flatnonzero((requests.phases != NO_PHASE) & (of != -1))
    steps = steps[np.lexsort((steps, work.starts[steps], of[steps]))]
    before, after = steps[:-1], steps[1:]
    tokens, context = (work.column(key).numbers() for key in (Key.TOKENS, Key.CONTEXT))
    has_gap = context[after] > context[before] + tokens[before]  # where steps were sampled out
    follows = (of[before] == of[after]) & (requests.phases[after] == DECODE) & ~has_gap
    own = np.flatnonzero(work.is_own_work)
    own = own[np.argsort(work.starts[own])]
    own_so_far = np.append(0, work.durations[own].cumsum())
    since, until = (
        times - own_so_far[work.starts[own].searchsorted(times)]
        for times in (work.starts[before] + work.durations[before], work.starts[after])
    )
    pauses = np.full(len(of), np.nan)
    pauses[after[follows]] = (until - since)[follows].clip(0)
    return pauses


def enclosing(work: Work, wanted: Array) -> tuple[Array, Array]:
    """For each frame, the places of the nearest and the outermost `wanted` one that it is, or is inside."""
    nearest, outermost = np.full((2, len(wanted)), -1)
    inner = around = np.arange(len(wanted))
    for _ in range(DEEPEST):
        found = wanted[around]
        outermost[inner[found]] = around[found]
        first = found & (nearest[inner] == -1)
        nearest[inner[first]] = around[first]
        further = work.outers[around] != -1
        inner, around = inner[further], work.outers[around[further]]
    return nearest, outermost


def _find(work: Work) -> Requests:
    is_top = work.is_inference & (enclosing(work, work.is_inference)[1] == np.arange(len(work.ids)))
    phases = np.where(is_top, work.column(Key.PHASE).map(lambda value: _PHASES.get(value.text, NO_PHASE)), NO_PHASE)
    prefills, decodes = (
        np.bincount(work.outers[phases == each] + 1, minlength=len(phases) + 1)[1:] for each in (PREFILL, DECODE)
    )
    holds_a_sequence = (work.kinds == NAMED) & (prefills == 1) & (decodes > 0)
    nearest, outermost = enclosing(work, work.declared_requests)
    # A span that only holds a sequence gives way to one that was declared a request.
    if (holds_a_sequence := holds_a_sequence & (nearest == -1)).any():
        nearest, outermost = enclosing(work, work.declared_requests | holds_a_sequence)
    if len(steps := np.flatnonzero((phases != NO_PHASE) & (nearest == -1))):
        steps, firsts = _sequences(work, phases, steps)
        nearest[steps] = outermost[steps] = firsts
    return Requests(work, outermost, nearest, is_top, phases)


def _sequences(work: Work, phases: Array, steps: Array) -> tuple[Array, Array]:
    """Of steps with no span around them, as in a hand-written loop: each one, and the first of its sequence."""
    ids = work.column(Key.REQUEST).codes[steps]
    tracks = np.where(ids > 0, -ids, work.tracks[steps])
    order = np.lexsort((steps, work.starts[steps], tracks))
    steps, tracks = steps[order], tracks[order]
    phase, context = phases[steps], work.column(Key.CONTEXT).numbers()[steps]
    before, after = phase[:-1], phase[1:]
    has_grown, is_unknown = context[1:] > context[:-1], np.isnan(context[1:] - context[:-1])
    # An exported decoder may be two networks, one for the prompt and one for the steps that take over its cache.
    networks, takes_over = (
        work.networks[steps],
        context[1:] == (context + work.column(Key.TOKENS).numbers()[steps])[:-1],
    )
    has_grown &= (networks[1:] == networks[:-1]) | takes_over
    goes_on = (after == DECODE) & (has_grown | is_unknown)
    goes_on |= (after == PREFILL) & ((before == ENCODE) | ((before == PREFILL) & has_grown))
    opens = np.append(True, ~goes_on | (tracks[1:] != tracks[:-1]))
    return steps, steps[opens][opens.cumsum() - 1]
