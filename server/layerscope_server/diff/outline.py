"""What a comparison says to a person, with the answer first."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from layerscope_server.diff.gate import headline
from layerscope_server.diff.model import BlockChange, Change, Diff, Kind, NetworkDiff, Outcome, Source, Verdict
from layerscope_server.query.tree import with_insides
from layerscope_server.render.answer import Answer
from layerscope_server.render.sections import Cell, Section
from layerscope_server.render.showing import SCREEN, Line, Outline, Showing
from layerscope_server.text import a_few, duration, plural

# So that a comment on a pull request stays short, and within the 65,536 characters that GitHub takes.
_MOST_ROWS, _CONTEXT_ROWS, _TREE_ROWS, _MOST_NETWORKS = 20, 10, 12, 4
_LONGEST_NAME, _LONGEST_LINE = 120, 600
_UNCHANGED_WEIGHT = 0.1  # A tree is opened where it changed, and after that where the time is.
_ON_CPU = "less the time that other work had the CPU"
_VERDICTS = {Verdict.NO_CLEAR_CHANGE: "", Verdict.NO_INTERVAL: "", Verdict.TOO_FEW: "too few"}


def present(diff: Diff, showing: Showing = SCREEN) -> Answer:
    def sections() -> Iterator[Section]:
        return _sections(diff, showing) if showing.everything else map(_within_bounds, _sections(diff, showing))

    return Answer(diff, sections, narrow=not showing.everything)


def _within_bounds(section: Section) -> Section:
    def cut(text: str, most: int) -> str:
        return text if len(text) <= most else f"{text[: most // 2]}...{text[3 - most // 2 :]}"

    section.title, section.lines = cut(section.title, _LONGEST_NAME), [cut(x, _LONGEST_LINE) for x in section.lines]
    section.rows = [[cut(x, _LONGEST_NAME) if isinstance(x, str) else x for x in row] for row in section.rows]
    return section


def _sections(diff: Diff, showing: Showing) -> Iterator[Section]:
    everything = showing.everything
    title = f"Check {diff.outcome}" if diff.outcome else "Comparison"
    lines = [line for line in (*diff.undecided, *diff.unsettled) if not diff.summary.startswith(line)]
    lines += [f"network added: {name}" for name in diff.added_networks]
    lines += [f"network removed: {name}" for name in diff.removed_networks]
    sides = [f"base: {_sources(diff, diff.base)}", f"new: {_sources(diff, diff.new)}"]
    lines = [diff.summary, *_shortened(lines, everything), *sides, method(diff)]
    yield Section(title, lines, opening=True, warning=diff.outcome in (Outcome.FAILED, Outcome.UNDECIDED))
    networks = diff.networks
    if networks[_MOST_NETWORKS:] and not everything:
        networks = sorted(networks, key=_importance, reverse=True)
        rows = [[each.name, *_row(each.inference, diff)[1:]] for each in networks[_MOST_NETWORKS:]]
        more = [f"not shown: {len(rows) - _MOST_ROWS:,} more"] * (len(rows) > _MOST_ROWS)
        yield _table(diff, "Further networks", ["--all shows their layers", *more], rows[:_MOST_ROWS], "Network")
        networks = networks[:_MOST_NETWORKS]
    for network in networks:
        if network.inference.verdict != Verdict.TOO_FEW:
            yield from _times(diff, network, showing)
        yield from _structure(network, everything)
    sources = *diff.base, *diff.new
    if loss := list(dict.fromkeys(f"{source.id}: {source.loss}" for source in sources if source.loss.count)):
        yield Section("Loss", _shortened(loss, everything), warning=True)
    remarks = list(dict.fromkeys(f"{source.id}: {note}" for source in sources for note in source.notes))
    if diff.notes or remarks:
        yield Section("Notes", _shortened(diff.notes, everything) + _shortened(remarks, everything), warning=True)


def _importance(network: NetworkDiff) -> tuple[bool, bool, int]:
    rows = headline(network)
    return any(x.regressed for x in rows), any(x.has_changed for x in rows), abs(network.inference.added_ns)


def _shortened(lines: list[str], everything: bool) -> list[str]:
    if everything or len(lines) <= _CONTEXT_ROWS:
        return lines
    return [*lines[:_CONTEXT_ROWS], f"and {len(lines) - _CONTEXT_ROWS:,} more; --all shows them"]


def _sources(diff: Diff, sources: list[Source]) -> str:
    if diff.paired:
        return f"{sources[0].process}, in {plural(len(sources), 'round')} of turns"
    return a_few([source.id for source in sources])


def method(diff: Diff) -> str:
    if diff.networks and all(network.means == Kind.INFERENCE for network in diff.networks):
        return "Where a file has only means, those are its times, and an inference is the sum of its layers."
    warmup = "a tenth" if diff.warmup is None else f"{diff.warmup:,}"
    held_up = f", {_ON_CPU}" * (bool(diff.networks) and all(network.on_cpu for network in diff.networks))
    plain = " Where layers have only plain means, those are used." * any(network.means for network in diff.networks)
    return f"Times are trimmed means{held_up}. Left out as warm-up: {warmup} of each run.{plain}"


def _table(diff: Diff, title: str, lines: list[str], rows: list[list[Cell]], heading: str = "") -> Section:
    figures = ["Share", "Base", "New", "Change", f"{diff.confidence:.0%} interval"]
    labels = [heading or diff.by.capitalize(), "Verdict"]
    return Section(title, lines, labels, figures, rows, needs={"Share": 0, "Base": 1})


def _facts(diff: Diff, network: NetworkDiff) -> Iterator[str]:
    whole = network.inference
    if network.means == Kind.INFERENCE:
        yield f"{plural(network.base_runs, 'run')} against {network.new_runs:,}"
    else:
        yield (
            f"{plural(whole.base_count, 'inference')} in {plural(network.base_runs, 'run')}, "
            f"against {whole.new_count:,} in {network.new_runs:,}"
        )
    if network.work_change:
        rest = "Only equal work is compared." if network.equal_work else "No work is equal, so no layer is blamed."
        yield f"The work changed: {network.work_change}. {rest}"
    if outlook := network.outlook:
        seen = _between(outlook.seen_low_percent, outlook.seen_high_percent)
        yield f"these runs show {seen}; the new is the slower in {outlook.slower_share:.0%} of pairs of inferences"
        guess = ", by a guess from their drift" * (not network.between_runs)
        yield f"a rerun might show {_between(outlook.rerun_low_percent, outlook.rerun_high_percent)}{guess}"
    yield from about_its_times(diff, network)


def about_its_times(diff: Diff, network: NetworkDiff) -> Iterator[str]:
    """Where they are not as `method` says, or do not add up."""
    if network.on_cpu and not all(each.on_cpu for each in diff.networks):
        yield f"its times are {_ON_CPU}"
    with_layers = max((layer.new_count for layer in network.layers), default=0)
    if network.inference.new_count != with_layers and diff.paired and not network.means:
        yield "the inference was timed without its layers, as timing them adds to its time"
    if network.relative:
        yield "layers and blocks are scaled to the base's speed"


def _times(diff: Diff, network: NetworkDiff, showing: Showing) -> Iterator[Section]:
    """Only the rows that the summary counts are marked as failing."""
    title = network.name if network.name == network.base_name else f"{network.name} (was {network.base_name})"
    lines, wholes = list(_facts(diff, network)), [_row(x, diff) for x in network.wholes]
    rest = [_row(network.no_layer, diff)] if network.no_layer else []
    counted = {id(change) for change in network.changed}
    others = sorted((x for x in (*network.layers, *network.replaced) if id(x) not in counted), key=lambda x: -x.share)
    if is_unjudged := any(x.verdict == Verdict.NO_INTERVAL for x in others):
        others.sort(key=lambda x: -abs(x.added_ns))
    if network.tree and not showing.is_ranking:
        lines.append("each block's time includes what is inside it")
        tree = _table(diff, title, lines, [*wholes, *_tree_rows(diff, network.tree, showing), *rest])
        yield replace(tree, needs={"Share": 0})  # Its labels are short enough to leave room for both times.
        if not network.equal_work:
            return
        title, lines, wholes, rest = (
            "What changed",
            ["a layer's time is its self time, and a block's its total"],
            [],
            [],
        )
        others, wanted = others if is_unjudged else [], _CONTEXT_ROWS
    else:
        wanted = showing.top or min(max(len(network.changed), _CONTEXT_ROWS), _MOST_ROWS)
    rows = [_row(x, diff) for x in network.changed] + [_row(x, diff, counted=False) for x in others]
    if not showing.everything and rows[wanted:]:
        hidden = network.changed[wanted:]
        counts = {
            "failing": sum(x.regressed and bool(diff.outcome) for x in hidden),
            "slower": sum(x.verdict == Verdict.SLOWER and not (x.regressed and diff.outcome) for x in hidden),
            "faster": sum(x.verdict == Verdict.FASTER for x in hidden),
        }
        which = ", ".join(f"{count:,} {what}" for what, count in counts.items() if count) or "none clearly changed"
        which = "which changed less" if is_unjudged else which
        lines.append(f"not shown: {plural(len(rows) - wanted, 'more row')}, {which}; --all shows them")
        rows = rows[:wanted]
    if wholes or rows:
        yield _table(diff, title, lines, [*wholes, *rows, *rest])


def _is_telling(change: Change) -> bool:
    return change.has_changed or change.verdict == Verdict.NO_INTERVAL


def _tree_rows(diff: Diff, tree: Sequence[BlockChange], showing: Showing) -> Iterator[list[Cell]]:
    depths, moved = [each.depth for each in tree], [abs(each.added_ns) * _is_telling(each) for each in tree]
    sizes = (_UNCHANGED_WEIGHT * each.share for each in tree)
    whole = max((each.new_ns or 0 for each in tree), default=0) or 1
    weights = [change / whole + size for change, size in zip(with_insides(depths, moved, max), sizes, strict=True)]
    for line in Outline(depths, weights).lines(_TREE_ROWS if showing.fits_a_screen else showing.top, showing.depth):
        first, *others = blocks = [tree[place] for place in line.places]
        row = _row(first, diff, counted=False)
        if others:
            sides = [[getattr(each, side) for each in blocks] for side in ("base_ns", "new_ns")]
            times = [_time(sum(own) if all(own) else None) for own in sides]
            row = ["", "", f"{sum(each.share for each in blocks):.1%}", *times, "", ""]
        elif not first.base_count:
            row[1] = "new"
        yield [line.title(first.title, first.twins), *row[1:]]


def _row(change: Change, diff: Diff, *, counted: bool = True) -> list[Cell]:
    fails = change.regressed and diff.outcome and counted
    verdict = "FAILS" if fails else _VERDICTS.get(change.verdict, str(change.verdict))
    figures = ["", ""]
    if change.change_percent is not None:
        interval = "" if change.low_percent is None else _between(change.low_percent, change.high_percent)
        figures = [percent(change.change_percent), interval]
    title = change.title + " (device)" * change.device_time
    if isinstance(change, BlockChange):
        title = Line(0, [0]).title(title, change.twins)
    elif change.kind == Kind.EDITS:
        title = "  (by its edits alone)"
    elif change.kind == Kind.TOKEN:
        title = "  (with time between)"
    share = "" if change.kind in (Kind.EDITS, Kind.TOKEN) else f"{change.share:.1%}"
    return [title, verdict, share, _time(change.base_ns), _time(change.new_ns), *figures]


def _between(low: float | None, high: float | None) -> str:
    return f"{percent(low)} to {percent(high)}"


def percent(value: float | None) -> str:
    return f"{value:+z,.1f}%" if (value or 0) < 999.95 else f"{value:+,.0f}%" if (value or 0) < 1e6 else "any"


def _time(nanoseconds: int | None) -> str:
    return "" if nanoseconds is None else duration(nanoseconds)


def _structure(network: NetworkDiff, everything: bool) -> Iterator[Section]:
    renamed = [layer for layer in network.layers if layer.base_name and not layer.device_time]
    entries = [
        (x.share, [x.title, "moved", x.op or "", f"{x.base_backend} to {x.new_backend}", _time(x.new_ns)])
        for x in network.moved
    ]
    counts = {"moved": len(entries), "renamed": len(renamed)}
    for what, layers in ("added", network.added), ("removed", network.removed):
        alone = [x for x in layers if not (x.compared_in or (x.is_shared_block and not everything))]
        entries += [(x.share, [x.title, what, x.op or "", x.backend or "", _time(x.time_ns)]) for x in alone]
        counts[what] = len(alone)
    lines = [", ".join(f"{count:,} {what}" for what, count in counts.items() if count)] * any(counts.values())
    if network.replaced:
        before, after = (sum(bool(x.compared_in) for x in side) for side in (network.removed, network.added))
        blocks = plural(len(network.replaced), "block")
        lines.append(f"{plural(before, 'layer')} became {after:,} others, and are compared as {blocks}")
    rows: list[list[Cell]] = [list(row) for _, row in sorted(entries, key=lambda entry: -entry[0])]
    if everything:
        rows += [[x.title, "renamed", x.op or "", f"was {x.base_name}", _time(x.new_ns)] for x in renamed]
    elif hidden := len(rows[_CONTEXT_ROWS // 2 :]):
        lines.append(f"not shown: {hidden:,} of them; --all shows them")
        rows = rows[: _CONTEXT_ROWS // 2]
    if lines:
        labels, needs = ["Layer", "Change", "Op", "Backend"], {"Backend": 2 * bool(network.moved), "Op": 1}
        yield Section(f"Layers of {network.name}", lines, labels, ["Time"], rows, needs=needs)
