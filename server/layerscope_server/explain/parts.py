"""Where in an inference its excess was: in which layer, named span, inner network or gap."""

from typing import Any, NamedTuple

import numpy as np

from layerscope_server.explain.model import BlockCause, Cause
from layerscope_server.explain.names import Names
from layerscope_server.query.durations import Array
from layerscope_server.query.grouping import NO_GROUP, Grouping
from layerscope_server.query.inferences import InferenceSeries, groups
from layerscope_server.query.recording import OpenRecording
from layerscope_server.query.views import EXECUTION, NAMED, guests_in

_MOST_CAUSES, _LEAST_CAUSE = 8, 0.03  # the second is a share of the excess
_HOST, _DEVICE, _GAP = _KINDS_OF_PART = range(3)
_EDGE = -2  # in place of a layer: the inference's own start or end. Groups of layers count down from here.

# Another network's inference may run inside this one. It counts whole, with its network in place of a layer.
_INSIDE = f"""
    WITH own AS (
        SELECT inference, layer, device_time, self_ns, parent, start_ns, duration_ns
        FROM picked_spans WHERE kind IN ({EXECUTION}, {NAMED})
    ), guests AS (
        SELECT inference, network, 0, inside_ns, parent, start_ns, duration_ns FROM ({guests_in("picked_spans")})
    )
    SELECT place, layer, device_time, self_ns, parent = inference AS top, start_ns - since AS start_ns, duration_ns,
           until - since AS length
    FROM (FROM own UNION ALL FROM guests) JOIN picked USING (inference)
"""
# A gap goes by what came after it. `earlier` is what had ended last.
_PARTS = f"""
    WITH tops AS (
        SELECT place, layer, least(greatest(start_ns, 0), length) AS since,
               least(greatest(start_ns + duration_ns, 0), length) AS until FROM inside WHERE top
        UNION ALL SELECT DISTINCT place, {_EDGE}, length, length FROM inside
    ), gaps AS (
        SELECT place, layer, greatest(since - coalesce(max(until) OVER before, 0), 0) AS time_ns,
               coalesce(max_by(layer, until) OVER before, {_EDGE}) AS earlier
        FROM tops WINDOW before AS (
            PARTITION BY place ORDER BY since, layer = {_EDGE}, until ROWS BETWEEN UNBOUNDED PRECEDING AND 1 PRECEDING
        )
    )
    SELECT place, {_GAP} AS part, layer, sum(time_ns)::DOUBLE AS time_ns, max_by(earlier, time_ns) AS earlier
    FROM gaps GROUP BY ALL
    UNION ALL SELECT place, device_time, layer, sum(self_ns)::DOUBLE, {_EDGE} FROM inside GROUP BY ALL
    ORDER BY place
"""


class Side(NamedTuple):
    """Of a comparison: some picked inferences, and the time that they stand for."""

    places: Array
    time_ns: int


class Parts:
    """The self time of each layer and named span, and the gaps between the outermost. They add up to the inference."""

    def __init__(self, recording: OpenRecording, names: Names, grouping: Grouping, lengths: Array) -> None:
        """`lengths` are those of the picked inferences, by place."""
        database = recording.database
        database.keep("picked_spans", "FROM spans SEMI JOIN picked USING (inference)")
        database.keep("inside", _INSIDE)
        self._found, self._names, self._by = database.columns(_PARTS), names, grouping.by
        self._grouping, self._lengths = grouping, lengths
        layers = [each for each in recording.definitions.layers.values() if each.network is not None]
        if grouping.layers:
            kept = (self._found["part"] != _GAP) & np.isin(self._found["layer"], list(grouping.chosen(layers)))
            self._found = {name: column[kept] for name, column in self._found.items()}
        self._rows = dict(groups(self._found["place"]))
        self._group_names: dict[int, str] = {}
        if grouping.by != "layer":
            self._merge(grouping.groups(layers))

    def _merge(self, group_of: dict[int, str | None]) -> None:
        """Layers take their group's id, and all gaps become one."""
        ids = {name: _EDGE - place for place, name in enumerate(dict.fromkeys(group_of.values()), 1)}
        self._group_names = {id_: name or NO_GROUP for name, id_ in ids.items()}
        found, layers = self._found, self._found["layer"].tolist()
        grouped = np.array([ids[group_of[layer]] if layer in group_of else layer for layer in layers], np.int64)
        found["layer"] = np.where(found["part"] == _GAP, _EDGE, grouped)
        found["earlier"] = np.full(len(layers), _EDGE)

    def causes(self, series: InferenceSeries, ours: Side, theirs: Side) -> tuple[list[Cause], list[BlockCause]]:
        """The parts that grew most, from `theirs` to `ours`, and the whole tree.

        Medians of parts do not add up. So each side's time is divided as the sum of its inferences is.
        """
        slow, usual = ([at for at in side.places.tolist() if at in self._rows] for side in (ours, theirs))
        if not slow or not usual or not (excess := ours.time_ns - theirs.time_ns):
            return [], []
        table, examples = self._table([self._rows[at] for at in slow + usual])
        times, usual_times = (
            (half.sum(axis=0) * (side.time_ns / max(self._lengths[places].sum(dtype=float), 1))).round()
            for half, side, places in zip(np.split(table, [len(slow)]), (ours, theirs), (slow, usual), strict=True)
        )
        shares = (times - usual_times) / excess
        least = min(_LEAST_CAUSE, shares.max() / 2)  # among hundreds of layers, none may have much
        causes = [
            Cause(
                **self._about(examples[column]),
                time_ns=int(times[column]),
                usual_ns=int(usual_times[column]),
                excess_ns=int(times[column] - usual_times[column]),
                share=float(shares[column]),
            )
            for column in np.argsort(-shares, kind="stable")[:_MOST_CAUSES]
            if shares[column] >= least and shares[column] > 0
        ]
        on_host = self._found["part"][examples] == _HOST
        ids = self._found["layer"][examples][on_host].tolist()
        tree = self._grouping.tree(series.layers, ids)
        if self._by != "layer" or tree.is_flat:
            return causes, []
        totals = (tree.totals(dict(zip(ids, each[on_host].tolist(), strict=True))) for each in (times, usual_times))
        return causes, [
            BlockCause(
                name=block.name,
                label=block.label,
                depth=block.depth,
                twins=len(block.members),
                time_ns=int(took),
                usual_ns=int(usually),
                excess_ns=int(took - usually),
                share=(took - usually) / excess,
            )
            for block, took, usually in zip(tree.blocks, *totals, strict=True)
        ]

    def _table(self, inferences: list[slice]) -> tuple[Array, Array]:
        """A line of times for each inference, with a column for each part. Also, a row of `_PARTS` for each column."""
        rows = np.concatenate([np.arange(each.start, each.stop) for each in inferences])
        lines = np.repeat(np.arange(len(inferences)), [each.stop - each.start for each in inferences])
        _, layers = np.unique(self._found["layer"][rows], return_inverse=True)
        keys = len(_KINDS_OF_PART) * layers + self._found["part"][rows]
        _, examples, columns = np.unique(keys, return_index=True, return_inverse=True)
        table = np.zeros((len(inferences), len(examples)))
        np.add.at(table, (lines, columns), self._found["time_ns"][rows])
        return table, rows[examples]

    def _about(self, row: int) -> dict[str, Any]:
        part, layer, earlier = (int(self._found[name][row]) for name in ("part", "layer", "earlier"))
        names, title = self._names, self._names.title(layer)
        id_ = layer if layer in names.plain and layer not in names.spans else None
        if part == _GAP:
            title = self._gap_title(earlier, layer)
            return {"kind": "gap", "name": title, "title": title, "layer": id_}
        if layer in names.networks:
            return {"kind": "inference", "name": names.networks[layer], "title": title, "layer": None}
        if layer in self._group_names:
            kind, name = self._by, self._group_names[layer]
            title = name
        else:
            kind, name = "span" if layer in names.spans else "layer", names.plain.get(layer, title)
        if part == _DEVICE:
            kind, title = "device", f"{title} (device)"
        return {"kind": kind, "name": name, "title": title, "layer": id_}

    def _gap_title(self, earlier: int, later: int) -> str:
        title = self._names.title
        if earlier == _EDGE:
            return "the time outside layers" if later == _EDGE else f"the gap before {title(later)}"
        if later == _EDGE:
            return f"the gap after {title(earlier)}"
        return f"the gap between {title(earlier)} and {title(later)}"
