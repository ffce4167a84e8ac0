"""What a comparison says to a person, with the answer first."""

from collections.abc import Iterator

from layerscope_server.diff.model import Change, Diff, NetworkDiff, Outcome, Source, Verdict
from layerscope_server.render.answer import Answer
from layerscope_server.render.sections import Cell, Section
from layerscope_server.text import a_few, duration, plural

# So that a comment on a pull request stays short. JSON has them all.
_MOST_ROWS, _CONTEXT_ROWS = 40, 10
_VERDICTS = {Verdict.NO_CLEAR_CHANGE: "", Verdict.TOO_FEW: "too few"}


def present(diff: Diff, *, everything: bool = False) -> Answer:
    return Answer(diff, lambda: _sections(diff, everything))


def _sections(diff: Diff, everything: bool) -> Iterator[Section]:
    title = f"Check {diff.outcome}" if diff.outcome else "Comparison"
    lines = [diff.summary, *(line for line in diff.undecided if line != diff.summary)]
    lines += [f"base: {_sources(diff.base)}", f"new: {_sources(diff.new)}"]
    lines += [f"network added: {name}" for name in diff.added_networks]
    lines += [f"network removed: {name}" for name in diff.removed_networks]
    yield Section(title, lines, opening=True, warning=diff.outcome in (Outcome.FAILED, Outcome.UNDECIDED))
    for network in diff.networks:
        if network.inference.verdict != Verdict.TOO_FEW:
            yield _times(diff, network, everything)
        if network.added or network.removed or network.moved:
            yield _structure(network, everything)
    sources = *diff.base, *diff.new
    if loss := list(dict.fromkeys(f"{source.id}: {source.loss}" for source in sources if source.loss.count)):
        yield Section("Loss", _shortened(loss, everything), warning=True)
    remarks = list(dict.fromkeys(f"{source.id}: {note}" for source in sources for note in source.notes))
    if diff.notes or remarks:
        yield Section("Notes", diff.notes + _shortened(remarks, everything), warning=True)


def _shortened(lines: list[str], everything: bool) -> list[str]:
    if everything or len(lines) <= _CONTEXT_ROWS:
        return lines
    return [*lines[:_CONTEXT_ROWS], f"and {len(lines) - _CONTEXT_ROWS:,} more; --all shows them"]


def _sources(sources: list[Source]) -> str:
    return a_few([source.id for source in sources])


def _times(diff: Diff, network: NetworkDiff, everything: bool) -> Section:
    def changed(layer: Change) -> bool:
        return layer.verdict in (Verdict.SLOWER, Verdict.FASTER)

    def rank(layer: Change) -> tuple[bool, bool, float]:
        moved_by = abs((layer.new_ns or 0) - (layer.base_ns or 0))
        return layer.regressed, changed(layer), moved_by if changed(layer) else layer.share

    layers = sorted(network.layers, key=rank, reverse=True)
    wanted = min(max(sum(map(changed, layers)), _CONTEXT_ROWS), _MOST_ROWS)
    shown, hidden = (layers, []) if everything else (layers[:wanted], layers[wanted:])
    whole = network.inference
    lines = [
        f"{plural(whole.base_count, 'inference')} in {plural(network.base_runs, 'run')}, "
        f"against {whole.new_count:,} in {network.new_runs:,}, after warm-up"
    ]
    if hidden:
        which = f"{sum(map(changed, hidden)) or 'none'} clearly changed"
        lines.append(f"not shown: {plural(len(hidden), f'more {diff.by}')}, {which}; --all shows them")
    return Section(
        network.name if network.name == network.base_name else f"{network.name} (was {network.base_name})",
        lines,
        labels=[diff.by.capitalize(), "Verdict"],
        figures=["Share", "Base", "New", "Change", f"{diff.confidence:.0%} interval"],
        rows=[_row(change, diff) for change in (whole, *shown, network.no_layer) if change],
    )


def _row(change: Change, diff: Diff) -> list[Cell]:
    verdict = "FAILS" if change.regressed and diff.outcome else _VERDICTS.get(change.verdict, str(change.verdict))
    figures = ["", ""]
    if change.change_percent is not None:
        figures = [
            _percent(change.change_percent),
            f"{_percent(change.low_percent)} to {_percent(change.high_percent)}",
        ]
    title = change.title + " (device)" * change.device_time
    return [title, verdict, f"{change.share:.1%}", _time(change.base_ns), _time(change.new_ns), *figures]


def _percent(value: float | None) -> str:
    return f"{value:+z,.1f}%" if (value or 0) < 999.95 else f"{value:+,.0f}%" if (value or 0) < 1e6 else "any"


def _time(nanoseconds: int | None) -> str:
    return "" if nanoseconds is None else duration(nanoseconds)


def _structure(network: NetworkDiff, everything: bool) -> Section:
    rows: list[list[Cell]] = [
        [layer.title, "moved", layer.op or "", f"{layer.base_backend} to {layer.new_backend}", _time(layer.new_ns)]
        for layer in network.moved
    ]
    for what, layers in ("added", network.added), ("removed", network.removed):
        for layer in sorted(layers, key=lambda layer: -layer.share):
            rows.append([layer.title, what, layer.op or "", layer.backend or "", _time(layer.time_ns)])
    lines = [f"{len(network.added):,} added, {len(network.removed):,} removed, {len(network.moved):,} moved"]
    if not everything and len(rows) > _MOST_ROWS:
        lines.append(f"not shown: {len(rows) - _MOST_ROWS:,} of them; --all shows them")
        rows = rows[:_MOST_ROWS]
    return Section(f"Layers of {network.name}", lines, ["Layer", "Change", "Op", "Backend"], ["Time"], rows)
