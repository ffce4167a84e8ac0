"""A network's layers as a table for a person: the folded tree, or a ranking."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

from layerscope_server.query.durations import Times
from layerscope_server.query.tree import with_insides
from layerscope_server.render.screen import HEIGHT
from layerscope_server.render.sections import BAR, Cell, Section
from layerscope_server.render.showing import Line, Outline, Showing
from layerscope_server.report.averages import for_one_inference
from layerscope_server.report.model import Branch, Breakdown, Share, Split, beside_layers, ranking, shared_ns
from layerscope_server.text import Unknown, duration, plural

_LONGEST_KERNEL = 50  # Their names are generated, and can fill a line. JSON and CSV have them whole.
NEEDS = {"Backend": 0, "Count": 1, "p99": 2, "p50": 3, "Layers": 3, BAR: 4, "Op": 5, "Spread": 6}
"""Which columns go first where a table is too wide."""


def add_layers(
    section: Section,
    network: Breakdown,
    by: str,
    showing: Showing,
    *,
    phases: Sequence[Split] = (),
    whole: bool = True,
    most: int | None = None,
) -> Section:
    """With `phases`, a tree has each one's shares. What did not run is listed only in the `whole` of a network.

    With no flags, it has `most` rows, unless it shares a screen with other tables.
    """
    network = for_one_inference(network)
    backends = {layer.backend for layer in network.layers if layer.count and layer.backend}
    section.needs = {name: need for name, need in NEEDS.items() if name != "Backend" or len(backends) < 2}
    if network.inferences.count and not any(layer.count for layer in network.layers):
        section.lines += why_no_layers(network)
        if not (network.other.named_spans_ns or network.other.unknown_layers_ns or network.inner_networks):
            return section
        rows = _layers(section, network, whole=False)
    elif network.groups:  # In a report by layer, only a window of operators has any.
        rows = _groups(section, network, "op" if by == "layer" else by)
    elif network.is_nested and not showing.is_ranking:
        rows = _TreeTable(section, network, phases, showing.depth).rows
    elif any(layer.count for layer in network.layers):
        rows = _layers(section, network, whole)
    else:
        return section
    # What is in no layer has rows of its own, which --top does not count.
    fixed = len(beside_layers(network))

    def rows_for(room: int | None) -> list[list[Cell]]:
        if not showing.fits_a_screen:
            return rows(showing.top and showing.top + 1)
        return rows(max((room or most or HEIGHT) - fixed, 2))

    section.rows_for = rows_for
    return section


def why_no_layers(network: Breakdown) -> list[str]:
    if network.other.other_layers_ns:
        return ["None of the chosen layers ran in these inferences."]
    if network.layers and 0 < network.inferences.count == network.inferences.failed:
        return ["These inferences failed, and have no layer times."]
    if any((layer.backend or "").endswith("ExecutionProvider") for layer in network.layers):
        return [
            "ONNX Runtime times nodes only in a window of runs, by default its first. "
            "Set LAYERSCOPE_PROFILE_EVERY=SECONDS to record later windows too."
        ]
    return ["No layer was timed in these inferences." if network.layers else "It has no layers, only whole inferences."]


def figures(times: Times | None) -> list[str]:
    """Count, p50, p99 and Failed."""
    if not times or not times.count:
        return ["0" if times else "", "", "", ""]
    failed = f"{times.failed:,}" if times.failed else ""
    return [
        f"{times.count:,}" * (type(times.count) is not Unknown),
        duration(times.p50_ns),
        duration(times.p99_ns),
        failed,
    ]


def _time(nanoseconds: int) -> str:
    return duration(nanoseconds) if nanoseconds else ""


_Rows = Callable[[int | None], list[list[Cell]]]


def _ranked(shares: list[Share], row: Callable[[Share], list[Cell]], noun: str) -> _Rows:
    """Its last row of layers adds up those that have no room."""
    ranked = [share for share in shares if share.layer or share.group]
    others = [share for share in shares if not (share.layer or share.group)]

    def rows(room: int | None) -> list[list[Cell]]:
        if room is None or len(ranked) <= room:
            return list(map(row, shares))
        rest = [share for share in ranked[room - 1 :] if share.fraction is not None]
        self_ns, fraction = sum(share.self_ns for share in rest), sum(share.fraction or 0.0 for share in rest)
        together = Share(f"({plural(len(ranked) - room + 1, f'more {noun}')})", self_ns, float(fraction))
        return list(map(row, [*ranked[: room - 1], together, *others]))

    return rows


def _groups(section: Section, network: Breakdown, by: str) -> _Rows:
    def row(share: Share) -> list[Cell]:
        known = ["", "", "", ""]
        if group := share.group:
            known = [duration(group.total_ns) * nested, _time(group.device_ns), f"{group.layers:,}", f"{group.count:,}"]
        return [share.name, share.fraction or 0.0, duration(share.self_ns), *known]

    nested = any(group.total_ns != group.self_ns for group in network.groups)
    section.labels, section.figures = [by.capitalize()], ["Share", "Self", "Total", "Device", "Layers", "Count"]
    return _ranked(ranking(network), row, {"op": "operator"}.get(by, by))


def _layers(section: Section, network: Breakdown, whole: bool) -> _Rows:
    section.labels = ["Layer", "Op", "Backend"]
    section.figures = ["Share", "Self", "Device", "Count", "p50", "p99", "Failed"]
    idle = {layer.id for layer in network.layers if not layer.count and (not whole or layer.parent is not None)}
    if idle and whole:
        section.lines.append(f"not shown: {plural(len(idle), 'nested layer')} with no times")
    shares = [share for share in ranking(network) if not share.layer or share.layer.id not in idle]
    return _ranked(shares, functools.partial(_layer, titles=network.titles()), "layer")


def _layer(row: Share, titles: dict[int, str]) -> list[Cell]:
    host: list[Cell] = ["", ""] if row.fraction is None else [row.fraction, duration(row.self_ns)]
    if not (layer := row.layer):
        return [row.name, "", "", *host, "", *figures(None)]
    title = titles[layer.id]
    if layer.kernel:
        title = "  " + (title if len(title) <= _LONGEST_KERNEL else f"{title[: _LONGEST_KERNEL - 23]}...{title[-20:]}")
    title += " (device)" * layer.device_time
    return [title, layer.op or "", layer.backend or "", *host, _time(layer.device_ns), *figures(layer)]


class _Shares(NamedTuple):
    """Of some inferences' time: each branch's with all that is in it, and each row's that is no layer."""

    branches: list[float]
    others: dict[str, float]

    @classmethod
    def of(cls, branches: list[Branch], breakdown: Breakdown) -> "_Shares":
        whole, times = shared_ns(breakdown), {x.id: x.self_ns for x in breakdown.layers if not x.kernel}
        own = [sum(times.get(id_, 0) for id_ in branch.layers) / whole for branch in branches]
        shares = with_insides([branch.depth for branch in branches], own)
        return cls(shares, {row.name: row.fraction or 0.0 for row in beside_layers(breakdown)})


class _TreeTable:
    def __init__(self, section: Section, network: Breakdown, phases: Sequence[Split], depth: int | None) -> None:
        self._tree, self._depth = network.tree, depth
        self._layers = {layer.id: layer for layer in network.layers}
        self._others = beside_layers(network)
        self._whole, *self._phases = (_Shares.of(network.tree, each) for each in (network, *phases))
        weights = [max(branch.total_ns, branch.device_ns) for branch in network.tree]
        self._outline = Outline([branch.depth for branch in network.tree], weights)
        section.labels = ["Layer", "Op", "Backend"]
        last = [(phase.value or "other").capitalize() for phase in phases] or ["Count", "p50", "p99", "Failed"]
        section.figures = ["Share", "Total", "Self", "Device", "Spread", *last]

    def rows(self, room: int | None) -> list[list[Cell]]:
        rows = list(map(self._row, self._outline.lines(room, self._depth)))
        for other in self._others:
            last = [_percent(phase.others.get(other.name, 0.0)) for phase in self._phases] or figures(None)
            rows.append([other.name, "", "", other.fraction or 0.0, duration(other.self_ns), "", "", "", *last])
        return rows

    def _row(self, line: Line) -> list[Cell]:
        first, *others = branches = [self._tree[place] for place in line.places]
        layers = [] if others else [self._layers[id_] for id_ in first.layers]
        is_kernel = all(branch.is_kernel for branch in branches)
        title = line.title(first.label, first.twins) + " (device)" * any(layer.device_time for layer in layers)
        backend = ", ".join(sorted({layer.backend for layer in layers if layer.backend}))
        share, *phases = (sum(each.branches[place] for place in line.places) for each in (self._whole, *self._phases))
        total, device = (sum(getattr(branch, name) for branch in branches) for name in ("total_ns", "device_ns"))
        host: list[Cell] = [float(share), duration(total), duration(first.self_ns) if layers else ""]
        spread = "" if others or is_kernel else _spread(first)
        last = list(map(_percent, phases)) or figures(layers[0] if len(layers) == first.twins == 1 else None)
        op = first.op if first.op and not others and first.op != first.label else ""
        return [title, op, backend, *(["", "", ""] if is_kernel else host), _time(device), spread, *last]


def _spread(branch: Branch) -> str:
    """How far its quickest and its slowest twin are from halfway between them."""
    width = (branch.most_ns - branch.least_ns) / max(branch.most_ns + branch.least_ns, 1)
    return f"\N{PLUS-MINUS SIGN}{width:.0%}" if branch.twins > 1 else ""


def _percent(share: float) -> str:
    return f"{share:.1%}" if share else ""
