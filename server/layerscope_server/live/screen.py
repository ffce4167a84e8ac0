"""One screen of `layerscope top`, as lines that fit the terminal."""

import contextlib
import statistics
from collections.abc import Iterator
from typing import NamedTuple

from rich.cells import cell_len, set_cell_size
from rich.text import Text

from layerscope_server.errors import InputError
from layerscope_server.live.activity import WINDOW_NS, Heat, Pace, heat_of_means
from layerscope_server.live.monitor import Monitor, Runtime
from layerscope_server.query.caveats import Loss, warnings
from layerscope_server.query.grouping import BY_LAYER, Grouping
from layerscope_server.query.selection import Selection
from layerscope_server.query.tree import Tree
from layerscope_server.render.showing import SCREEN, Outline, Showing, in_ascii
from layerscope_server.render.table import shortened
from layerscope_server.text import duration, plural, printable

Key = tuple[str, int]
"""A row: a recording's id, and a network."""

_GAP = 2
_NAME, _SHORT_LAYER, _SHORT_NAME = 60, 36, 14
_FEWEST_POINTS, _MOST_POINTS = 8, 60
_BAR = 10
_FLAT_ROWS, _TREE_ROWS, _MOST_OTHERS = 10, 16, 3
_EVERYTHING = Selection(())


class _Column(NamedTuple):
    heading: str
    cells: list[str]
    need: int
    """On a narrow screen, the columns with the lowest go first."""
    right: bool = False
    style: str = ""


class Screen:
    """Of the `selection`, only the network counts: the monitor has the sources, and the time is always the latest."""

    def __init__(
        self,
        monitor: Monitor,
        selection: Selection = _EVERYTHING,
        grouping: Grouping = BY_LAYER,
        showing: Showing = SCREEN,
        *,
        ascii_only: bool,
        interactive: bool,
    ) -> None:
        self._monitor, self._selection, self._grouping, self._interactive = monitor, selection, grouping, interactive
        self._levels, self._block, self._cut = ("_.-=+*#", "#", "~") if ascii_only else ("▁▂▃▄▅▆▇█", "█", "…")
        self._showing = showing
        self._chosen: Key | None = None

    def _rows(self) -> tuple[dict[Key, tuple[Runtime, str]], int]:
        """With the position of the selected one. Until the user chooses, that is the first of a live runtime."""
        runtimes = self._monitor.runtimes
        names = [runtime.networks() for runtime in runtimes]
        rows: dict[Key, tuple[Runtime, str]] = {}
        with contextlib.suppress(InputError):  # the network may be yet to run
            for runtime, own, wanted in zip(runtimes, names, self._selection.networks(names), strict=True):
                rows |= {(runtime.recording.id, id_): (runtime, name) for id_, name in own.items() if id_ in wanted}
        live = (key for key, (runtime, _) in rows.items() if not runtime.manifest.ending)
        selected = self._chosen if self._chosen in rows else next(live, None)
        return rows, list(rows).index(selected) if selected else 0

    def move(self, step: int) -> None:
        rows, position = self._rows()
        self._chosen = list(rows)[min(max(position + step, 0), len(rows) - 1)] if rows else None

    def lines(self, width: int, height: int | None) -> list[Text]:
        """With no `height`, every row is shown, and the hottest layers of each."""
        rows, position = self._rows()
        keys, lines = list(rows), [self._title(width)]
        if not keys:
            waiting = "Waiting for a runtime. `layerscope serve` collects from them."
            if self._monitor.runtimes:
                waiting = printable(f"Waiting for the network {self._selection.network} to run.")
            lines += [Text(), Text(waiting)]
        elif height is None:
            lines += self._overview(rows, None, width)
            for key in keys:
                lines += [Text(), *self._detail(*rows[key], key[1], width, None)]
        else:
            room = max(1, (height - 4) // 2)
            first = position // room * room
            lines += self._overview({key: rows[key] for key in keys[first : first + room]}, keys[position], width)
            more = f"  rows {first + 1} to {min(first + room, len(keys))} of {len(keys)}" * (len(keys) > room)
            lines.append(Text(more, "dim"))
            lines += self._detail(*rows[keys[position]], keys[position][1], width, height - len(lines))
        for line in lines:
            line.rstrip()
            if height is not None and line.cell_len > width:
                line.truncate(width - 1)
                line.append(self._cut)
        return lines[:height]

    def _title(self, width: int) -> Text:
        live = sum(not runtime.manifest.ending for runtime in self._monitor.runtimes)
        title = Text.assemble((plural(live, "live runtime"), "bold"))
        if self._monitor.damaged:
            title.append(f", {plural(self._monitor.damaged, 'damaged recording')}", "yellow")
        keys = "  up/down: select  q: quit" * self._interactive
        place = self._fit(f" in {printable(str(self._monitor.store.path))}", width - title.cell_len - len(keys))
        return title.append(place + keys, "dim")

    def _overview(self, rows: dict[Key, tuple[Runtime, str]], selected: Key | None, width: int) -> Iterator[Text]:
        runtimes = [runtime for runtime, _ in rows.values()]
        paces = [runtime.activity.pace(key[1], runtime.now_ns, 0) for key, runtime in zip(rows, runtimes, strict=True)]
        columns = [
            _Column("", [">" * (key == selected) for key in rows], 9),
            _Column("Id", [key[0][:6] for key in rows], 2),
            _Column("Host", [runtime.manifest.host or "" for runtime in runtimes], 0),
            _Column("Process", [runtime.manifest.process for runtime in runtimes], 5),
            _Column("Network", [name for _, name in rows.values()], 7 if len(set(runtimes)) < len(rows) else 4),
            _Column("State", [_state(runtime) for runtime in runtimes], 3),
            _Column("Rate", [_rate(pace) for pace in paces], 7, right=True),
            _Column("p50", [_time(pace and pace.p50_ns) for pace in paces], 6, right=True),
            _Column("p99", [_time(pace and pace.p99_ns) for pace in paces], 1, right=True),
            _Column(
                "Loss", [f"{_lost(runtime):,}" for runtime in runtimes], 8 * any(map(_lost, runtimes)) or 2, right=True
            ),
        ]
        heading, *lines = self._table(columns, width - _GAP - _FEWEST_POINTS, _SHORT_NAME)
        points = max(0, min(width - heading.cell_len - _GAP, _MOST_POINTS))
        yield heading.append(" " * _GAP + "Latency" * any(paces))
        for (key, (runtime, _)), line in zip(rows.items(), lines, strict=True):
            line.style = "dim" if runtime.manifest.ending else "yellow" if _lost(runtime) else ""
            line.append(" " * _GAP + self._sparkline(runtime.activity.pace(key[1], runtime.now_ns, points)), "cyan")
            yield line

    def _sparkline(self, pace: Pace | None) -> str:
        """From zero, with the usual latency no more than half way up, so that noise looks like noise."""
        if not pace or not (values := [value for value in pace.history if value is not None]):
            return ""
        top, levels = max(*values, 2 * statistics.median(values), 1), len(self._levels)
        return "".join(" " if v is None else self._levels[min(int(v / top * levels), levels - 1)] for v in pace.history)

    def _detail(self, runtime: Runtime, name: str, network: int, width: int, height: int | None) -> Iterator[Text]:
        now = runtime.now_ns
        total = plural(runtime.follower.indexer.summary.inferences, "inference")
        title = printable(": ".join(filter(None, (runtime.manifest.process, name))))
        about = f"  {runtime.recording.id}, pid {runtime.manifest.pid}, {total} in all"
        yield Text.assemble((self._fit(title, max(_SHORT_NAME, width - len(about))), "bold"), (about, "dim"))
        remarks = [runtime.problem] if runtime.problem else warnings(runtime.snapshot())[:3]
        remarks += self._grouping.caveats(runtime.definitions().layers_of(network))
        yield from (Text(printable(remark), "yellow") for remark in remarks)
        heat = runtime.activity.heat(network, runtime.definitions(), self._grouping)
        if heat.layers:
            age = (now or runtime.activity.latest_ns) - heat.until_ns
            ago = f", {duration(age)} ago" * (age > WINDOW_NS)
            yield Text(f"Hottest of {len(heat.layers):,} over {duration(heat.covers_ns)}{ago}", "dim")
            usual = (_TREE_ROWS if heat.tree else _FLAT_ROWS) if self._showing.fits_a_screen else self._showing.top
            most = usual if height is None else max(min(height - len(remarks) - 3, self._showing.top or height), 1)
            is_folded = heat.tree and not self._showing.is_ranking
            yield from (
                self._tree(heat, heat.tree, width, most) if heat.tree and is_folded else self._layers(heat, width, most)
            )
        elif means := runtime.averages().get(network):
            yield Text(f"Hottest of {len(means.layers):,} on average, in {duration(means.mean_ns)} together", "dim")
            usual = _FLAT_ROWS if self._showing.fits_a_screen else self._showing.top
            most = usual if height is None else max(height - len(remarks) - 3, 1)
            yield from self._layers(heat_of_means(means, self._grouping), width, most)
        elif name:
            yield Text("No layer times have come lately. `layerscope report` has any earlier ones.", "dim")

    def _tree(self, heat: Heat, tree: Tree, width: int, most: int | None) -> list[Text]:
        inside = {layer.id for layer in tree.layers}
        own = {hot.layer: hot.self_ns for hot in heat.layers if hot.layer in inside and not hot.device_time}
        others = [hot for hot in heat.layers if hot.layer not in inside and not hot.device_time][:_MOST_OTHERS]
        whole = sum(hot.self_ns for hot in heat.layers if not hot.device_time) or 1
        totals, rows = tree.totals({id_: time for id_, time in own.items() if id_ is not None}), []
        outline = Outline([block.depth for block in tree.blocks], totals)
        for line in outline.lines(most and max(most - len(others), 2), self._showing.depth):
            block, time = tree.blocks[line.places[0]], sum(totals[place] for place in line.places)
            self_ns = 0 if line.places[1:] else sum(own[id_] for id_ in tree.own_layers(block))
            op = "" if line.places[1:] else block.op or ""
            rows.append((line.title(block.label, len(block.members)), op, time, self_ns))
        rows += [(hot.name, "", hot.self_ns, 0) for hot in others]
        columns = [
            _Column("Layer", [name if self._cut == "…" else in_ascii(name) for name, *_ in rows], 6),
            _Column("Op", [op for _, op, *_ in rows], 1),
            _Column("", [self._block * round(_BAR * time / whole) for *_, time, _ in rows], 0, style="cyan"),
            _Column("Share", [f"{time / whole:.1%}" for *_, time, _ in rows], 5, right=True),
            _Column("Total", [duration(time) for *_, time, _ in rows], 4, right=True),
            _Column("Self", [duration(time) if time else "" for *_, time in rows], 3, right=True),
        ]
        return self._table(columns, width, min(_SHORT_LAYER, width // 2))

    def _layers(self, heat: Heat, width: int, most: int | None) -> list[Text]:
        layers = heat.layers[:most]
        scale = _BAR / (max(hot.share or 0 for hot in layers) or 1)
        columns = [
            _Column(self._grouping.by.capitalize(), [hot.name + " (device)" * hot.device_time for hot in layers], 6),
            _Column("Op", [hot.op or "" for hot in layers], 1),
            _Column("Backend", [hot.backend or "" for hot in layers], 2),
            _Column("", [self._block * round((hot.share or 0) * scale) for hot in layers], 0, style="cyan"),
            _Column("Share", ["" if hot.share is None else f"{hot.share:.1%}" for hot in layers], 5, right=True),
            _Column("Self/run", [duration(hot.self_ns / hot.runs) for hot in layers], 4, right=True),
            _Column("Runs", [f"{hot.runs:,}" for hot in layers], 3, right=True),
        ]
        return self._table(columns, width, min(_SHORT_LAYER, width // 2))

    def _table(self, columns: list[_Column], width: int, shortest: int) -> list[Text]:
        """Names are cut short, and then whole columns go, until it fits. A figure is never cut."""
        count = len(columns[0].cells)
        columns = [c._replace(cells=[c.heading, *map(printable, c.cells)]) for c in columns if any(c.cells)]
        while True:
            natural = [max(map(cell_len, column.cells)) for column in columns]
            for limit in range(_NAME, shortest - 1, -1):
                widths = [size if c.right else min(size, limit) for c, size in zip(columns, natural, strict=True)]
                if fits := sum(widths) + _GAP * (len(widths) - 1) <= width:
                    break
            if fits or len(columns) <= 2:
                break
            columns.remove(min(columns, key=lambda column: column.need))
        lines = [Text(style="dim"), *(Text() for _ in range(count))]
        for place, (column, size) in enumerate(zip(columns, widths, strict=True)):
            for line, cell in zip(lines, column.cells, strict=True):
                fitted = cell.rjust(size) if column.right else set_cell_size(self._fit(cell, size), size)
                line.append(" " * _GAP * bool(place) + fitted, column.style)
        return lines

    def _fit(self, text: str, width: int) -> str:
        return shortened(text, width, self._cut)


def _state(runtime: Runtime) -> str:
    return "unreadable" if runtime.problem else "catching up" if runtime.follower.behind else runtime.manifest.state


def _rate(pace: Pace | None) -> str:
    return "" if not pace else f"{pace.per_second:,.{int(pace.per_second < 99.95)}f}/s"


def _time(nanoseconds: object) -> str:
    return duration(nanoseconds) if isinstance(nanoseconds, int) else ""


def _lost(runtime: Runtime) -> int:
    return Loss.of([runtime.snapshot()]).count
