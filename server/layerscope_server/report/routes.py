"""How long a service's requests took, route by route, and how much of that was inference."""

import dataclasses
from collections import defaultdict
from collections.abc import Iterable

import numpy as np

from layerscope_protocol.attributes import GENERATE, Key
from layerscope_server.query.durations import Array, times_of
from layerscope_server.query.requests import Requests
from layerscope_server.report.model import Route

KEYS = (Key.METHOD, Key.ROUTE, Key.PIPELINE, Key.STATUS)
"""What it needs beside those of `read_requests`."""
_MOST_ROUTES = 50  # Where a route's template is unknown, each path is one.
_OTHER = "(other)"


def inference_times(requests: Requests, of: Array, places: Array, lengths: Array) -> Array:
    """For the requests at `places`, the time in which any of their inferences ran. `of` gives each frame's request."""
    work = requests.work
    inside = np.flatnonzero(requests.is_top & np.isin(of, places))
    own = np.searchsorted(places, of[inside])
    # With the requests laid end to end, one running maximum serves them all.
    offsets = np.cumsum(lengths) - lengths
    starts = work.starts[inside] - work.starts[places][own]
    since, until = (times.clip(0, lengths[own]) + offsets[own] for times in (starts, starts + work.durations[inside]))
    order = np.argsort(since, kind="stable")
    covered = np.append(0, np.maximum.accumulate(until[order]))[:-1]
    times = np.zeros(len(places), np.int64)
    np.add.at(times, own[order], (until[order] - np.maximum(since[order], covered)).clip(0))
    return times


def routes(recordings: Iterable[tuple[Requests, Array]]) -> list[Route]:
    """Each recording comes with which of its frames are selected. A call of `generate` has figures of its own."""
    found = defaultdict[str, list[Array]](list)
    for requests, selected in recordings:
        work, of = requests.work, requests.outermost
        is_outermost = (of == np.arange(len(of))) & work.declared_requests & ~work.names.equals(GENERATE)
        places = np.flatnonzero(is_outermost & selected)
        failed = work.failed[places] | (work.column(Key.STATUS).numbers()[places] >= 500)
        counts = np.bincount(of[requests.is_top] + 1, minlength=len(of) + 1)[places + 1]
        lengths = work.durations[places]
        table = np.column_stack([lengths, inference_times(requests, of, places, lengths), counts, failed])
        columns = [work.names, *map(work.column, (Key.METHOD, Key.ROUTE, Key.PIPELINE))]
        codes = np.column_stack([each.codes[places] for each in columns])
        order = np.lexsort(codes.T)
        openings = np.flatnonzero(np.diff(codes[order], axis=0, prepend=-1).any(axis=1))
        for row, own in zip(codes[order[openings]].tolist(), np.split(table[order], openings[1:]), strict=False):
            name, method, route, task = (column.values[code].text for column, code in zip(columns, row, strict=True))
            found[f"{method} {route}".strip() if route else f"{name} {task}".strip()].append(own)
    ranked = sorted(found, key=lambda name: (-sum(int(each[:, 0].sum()) for each in found[name]), name))
    tables = {name: found[name] for name in ranked[:_MOST_ROUTES]}
    tables |= (
        {_OTHER: [each for name in ranked[_MOST_ROUTES:] for each in found[name]]} if ranked[_MOST_ROUTES:] else {}
    )
    return [_route(name, *np.concatenate(own).T) for name, own in tables.items()]


def _route(name: str, lengths: Array, inference_ns: Array, counts: Array, failed: Array) -> Route:
    times, inside = times_of(lengths, int(failed.sum())), sum(inference_ns.tolist())
    times.self_ns -= inside
    return Route(name=name, inferences=int(counts.sum()), inference_ns=inside, **dataclasses.asdict(times))
