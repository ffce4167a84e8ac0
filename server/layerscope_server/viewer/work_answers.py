"""What the viewer shows of attributes: generation, requests, splits, latency against a number, and a search by id."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from layerscope_protocol.attributes import Key
from layerscope_server.query.choosing import check_keys
from layerscope_server.query.conditions import Value
from layerscope_server.query.durations import Array
from layerscope_server.query.measurements import Member
from layerscope_server.query.selection import Selection
from layerscope_server.query.splitting import implied_key
from layerscope_server.query.work import SIZES, read_work
from layerscope_server.report.by_work import Served, split_times
from layerscope_server.viewer.descriptions import Json
from layerscope_server.viewer.numbering import Numbering, Run
from layerscope_server.viewer.page_json import LIST_BYTES, fitting

_MOST_KEYS, _MOST_FOUND = 100, 200
_CELLS = 60  # along each side of a plot. One inference stands for all those in its cell.
_WORTH_PLOTTING = (Key.TOKENS, Key.BATCH, Key.CONTEXT)


def overview(asked: Selection, members: Sequence[Member], network: int, split: str | None) -> Json:
    """With no `split`, phases are shown apart, if there are any."""
    keys: dict[str, bool] = {}
    for work in read_work([each for each in asked.sources if each.has_attributes]):
        keys |= {key: is_numeric and keys.get(key, True) for key, is_numeric in work.keys.items()}
    keys = {key: is_numeric for key, is_numeric in keys.items() if key not in SIZES or _varies(asked, key)}
    split, served = split or implied_key(asked.sources), Served(asked)
    generation = served.generation(members).get(network)
    splits = split_times(asked, split, members).get(network, []) if split else []
    return {
        "keys": [{"name": key, "numeric": keys[key]} for key in sorted(keys)[:_MOST_KEYS]],
        "plotted": next((key for key in _WORTH_PLOTTING if keys.get(key) and _varies(asked, key)), None),
        "generation": generation and dataclasses.asdict(generation),
        "requests": fitting(map(dataclasses.asdict, served.routes()), LIST_BYTES),
        "split": split,
        "splits": [{"value": x.value, "where": x.where, **dataclasses.asdict(x.inferences)} for x in splits],
    }


def _varies(asked: Selection, key: str) -> bool:
    columns = (work.column(key) for work in read_work(asked.sources, [key]))
    return len({value for column in columns for value in column.values[1:]}) > 1


def scatter(asked: Selection, runs: Sequence[Run], key: str) -> Json:
    """Each point is a value, a duration, an inference's number, and how many inferences it stands for."""
    check_keys(asked.sources, [key])
    rows = [np.zeros((0, 3))]
    for run, work in zip(runs, read_work([run.snapshot for run in runs], [key]), strict=True):
        charted = run.charted(asked, layered=False)
        places = work.places(run.series.ids[charted.numbers - run.numbers_before - 1])
        rows.append(np.column_stack([work.column(key).numbers()[places], charted.durations, charted.numbers]))
    points = np.concatenate(rows)
    points = points[~np.isnan(points[:, 0])]
    points = points[np.argsort(-points[:, 1], kind="stable")]
    cells = _cells(points[:, 0]) * (_CELLS + 1) + _cells(np.log1p(points[:, 1])) if len(points) else np.zeros(0)
    _, slowest, counts = np.unique(cells, return_index=True, return_counts=True)
    found = zip(points[slowest].tolist(), counts.tolist(), strict=True)
    return {
        "count": len(points),
        "points": [[value, int(ns), int(number), count] for (value, ns, number), count in found],
    }


def _cells(values: Array) -> Array:
    """By rank among the values that differ, so that a crowd at one end is still told apart."""
    distinct, ranks = np.unique(values, return_inverse=True)
    by_rank = ranks * (_CELLS // 2) // len(distinct)
    by_value = (values / 2 - distinct[0] / 2) / ((distinct[-1] / 2 - distinct[0] / 2) or 1) * (_CELLS // 2)
    return by_rank + by_value.astype(np.int64)


def lookup(selection: Selection, numbering: Numbering, wanted: str) -> Json:
    """The inferences, of any network, whose request or trace has this id."""
    keys, found = (Key.REQUEST, Key.TRACE), []

    def is_wanted(value: Value) -> bool:
        return bool(wanted) and value.text == wanted

    for place, work in enumerate(read_work(selection.sources, keys)):
        rows = np.flatnonzero(work.is_inference & np.any([work.column(key).map(is_wanted) for key in keys], axis=0))
        numbers = numbering.numbers_of(place, work.ids[rows])
        for id_, duration_ns in zip(work.ids[rows].tolist(), work.durations[rows].tolist(), strict=True):
            if id_ in numbers:
                found.append({"network": numbers[id_][0], "number": numbers[id_][1], "duration_ns": duration_ns})
    return {"total": len(found), "rows": found[:_MOST_FOUND]}
