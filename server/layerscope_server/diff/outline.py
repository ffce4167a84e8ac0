"""What a comparison says to a person, with the answer first."""

from collections.abc import Iterator

from layerscope_server.diff.model import BlockChange, Change, Diff, NetworkDiff, Outcome, Source, Verdict
from layerscope_server.query.tree import with_insides
from layerscope_server.render.answer import Answer
from layerscope_server.render.sections import Cell, Section
from layerscope_server.render.showing import SCREEN, Outline, Showing
from layerscope_server.text import a_few, duration, plural

# So that a comment on a pull request stays short. JSON has them all.
_MOST_ROWS, _CONTEXT_ROWS, _TREE_ROWS = 20, 10, 14
_UNCHANGED_WEIGHT = 0.1  # A tree is opened where it changed, and after that where the time is.
_VERDICTS = {Verdict.NO_CLEAR_CHANGE: "", Verdict.TOO_FEW: "too few"}


def present(diff: Diff, showing: Showing = SCREEN) -> Answer:
    return Answer(diff, lambda: _sections(diff, showing), narrow=not showing.everything)


def _sections(diff: Diff, showing: Showing) -> Iterator[Section]:
    everything = showing.everything
    title = f"Check {diff.outcome}" if diff.outcome else "Comparison"
    lines = [diff.summary, *(line for line in diff.undecided if line != diff.summary)]
    lines += [f"base: {_sources(diff.base)}", f"new: {_sources(diff.new)}"]
    lines += [f"network added: {name}" for name in diff.added_networks]
    lines += [f"network removed: {name}" for name in diff.removed_networks]
    yield Section(title, lines, opening=True, warning=diff.outcome in (Outcome.FAILED, Outcome.UNDECIDED))
    for network in diff.networks:
        if network.inference.verdict != Verdict.TOO_FEW:
            yield from _times(diff, network, showing)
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


def _has_changed(change: Change) -> bool:
    return change.verdict in (Verdict.SLOWER, Verdict.FASTER)


def _moved_by(change: Change) -> int:
    return abs((change.new_ns or 0) - (change.base_ns or 0))


def _times(diff: Diff, network: NetworkDiff, showing: Showing) -> Iterator[Section]:
    def table(title: str, lines: list[str], rows: list[list[Cell]]) -> Section:
        figures = ["Share", "Base", "New", "Change", f"{diff.confidence:.0%} interval"]
        return Section(title, lines, [diff.by.capitalize(), "Verdict"], figures, rows, needs={"Share": 0, "Base": 1})

    def rank(layer: Change) -> tuple[bool, bool, float]:
        return layer.regressed, _has_changed(layer), _moved_by(layer) if _has_changed(layer) else layer.share

    layers, whole = sorted(network.layers, key=rank, reverse=True), network.inference
    title = network.name if network.name == network.base_name else f"{network.name} (was {network.base_name})"
    lines = [
        f"{plural(whole.base_count, 'inference')} in {plural(network.base_runs, 'run')}, "
        f"against {whole.new_count:,} in {network.new_runs:,}, after warm-up"
    ]
    changed = list(filter(_has_changed, layers))
    if folded := network.tree and not showing.is_ranking:
        lines.append("each block's time includes what is inside it" + ", and is as measured" * network.relative)
        rest = [_row(network.no_layer, diff)] if network.no_layer else []
        yield table(title, lines, [_row(whole, diff), *_tree_rows(diff, network.tree, showing), *rest])
        title, lines, layers, wanted = "Layers whose self time changed", [], changed, _CONTEXT_ROWS
    else:
        wanted = showing.top or min(max(len(changed), _CONTEXT_ROWS), _MOST_ROWS)
    shown, hidden = (layers, []) if showing.everything else (layers[:wanted], layers[wanted:])
    if hidden:
        which = f"{sum(map(_has_changed, hidden)) or 'none'} clearly changed"
        lines.append(f"not shown: {plural(len(hidden), f'more {diff.by}')}, {which}; --all shows them")
    if changes := shown if folded else [whole, *shown, *filter(None, [network.no_layer])]:
        yield table(title, lines, [_row(change, diff) for change in changes])


def _tree_rows(diff: Diff, tree: list[BlockChange], showing: Showing) -> Iterator[list[Cell]]:
    depths, moved = [each.depth for each in tree], [_moved_by(each) * _has_changed(each) for each in tree]
    sizes = (_UNCHANGED_WEIGHT * each.share for each in tree)
    whole = max((each.new_ns or 0 for each in tree), default=0) or 1
    weights = [change / whole + size for change, size in zip(with_insides(depths, moved, max), sizes, strict=True)]
    for line in Outline(depths, weights).lines(_TREE_ROWS if showing.fits_a_screen else showing.top, showing.depth):
        first, *others = blocks = [tree[place] for place in line.places]
        row = _row(first, diff)
        if others:
            sides = [sum(getattr(each, side) or 0 for each in blocks) for side in ("base_ns", "new_ns")]
            row = ["", "", f"{sum(each.share for each in blocks):.1%}", *(_time(ns or None) for ns in sides), "", ""]
        elif not first.base_count:
            row[1] = "new"
        yield [line.title(first.title, first.twins), *row[1:]]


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
