"""Several candidates in one table, each against the first."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from layerscope_server.diff.model import Change, Diff, Verdict
from layerscope_server.diff.outline import method, percent
from layerscope_server.errors import InputError
from layerscope_server.render.answer import Answer
from layerscope_server.render.sections import Cell, Section
from layerscope_server.text import duration, plural


@dataclass(frozen=True, slots=True)
class Entry:
    name: str
    source: str
    """Terms that select its recordings."""
    time_ns: int
    batch: int | None
    items_per_second: float
    diff: Diff | None
    """Against the first, which has none."""


@dataclass(frozen=True, slots=True)
class Standings:
    """Its JSON is these fields, which `docs/regressions.md` describes."""

    schema: int
    rounds: int
    candidates: list[Entry]


def standings(
    names: Sequence[str], sources: Sequence[str], batches: Sequence[int | None], diffs: Sequence[Diff]
) -> Standings:
    wholes = list(map(_whole, diffs))
    # Each pair was measured by itself, so the others' times are the first's and their changes.
    first = wholes[0].base_ns or 1
    times = [first, *(round(first * (1 + (each.change_percent or 0) / 100)) for each in wholes)]
    rows = zip(names, sources, times, batches, [None, *diffs], strict=True)
    entries = [
        Entry(name, source, ns, batch, 1e9 * (batch or 1) / max(ns, 1), diff) for name, source, ns, batch, diff in rows
    ]
    return Standings(1, len(diffs[0].base), entries)


def _whole(diff: Diff) -> Change:
    """Of the network that takes the most time."""
    if not (wholes := [each.inference for each in diff.networks if each.inference.verdict != Verdict.TOO_FEW]):
        raise InputError(f"{diff.new[0].process} could not be compared. {diff.summary}")
    return max(wholes, key=lambda each: (each.base_ns or 0) * each.base_count)


def present(model: Standings) -> Answer:
    return Answer(model, lambda: _sections(model))


def _sections(model: Standings) -> Iterator[Section]:
    first, second = model.candidates[:2]
    assert second.diff
    best = max(model.candidates, key=lambda each: each.items_per_second)
    lines = [f"{best.name} gets through the most, {_rate(best)} a second."] if first.batch else []
    quickest = min(model.candidates, key=lambda each: each.time_ns)
    lines += [f"{quickest.name} is the quickest, at {duration(quickest.time_ns)}."]
    lines += [f"{each.name}: {each.diff.summary}" for each in model.candidates if each.diff and each.diff.outcome]
    lines += [f"They took turns for {plural(model.rounds, 'round')}. {method(second.diff)}"]
    figures = ["Time", "Items a second", "Change", f"{second.diff.confidence:.0%} interval"]
    yield Section(
        "Comparison", lines, ["Candidate", "Verdict"], figures, list(map(_row, model.candidates)), opening=True
    )
    other = second if best is first else best
    yield Section("", [f"Next: layerscope diff {first.source} {other.source}"], is_command=True)


def _rate(entry: Entry) -> str:
    return f"{entry.items_per_second:,.{0 if entry.items_per_second >= 100 else 2}f}"


def _row(entry: Entry) -> list[Cell]:
    figures: list[Cell] = [duration(entry.time_ns), _rate(entry)]
    if not entry.diff:
        return [entry.name, "base", *figures, "", ""]
    whole = _whole(entry.diff)
    interval = f"{percent(whole.low_percent)} to {percent(whole.high_percent)}"
    return [entry.name, str(whole.verdict) * whole.has_changed, *figures, percent(whole.change_percent), interval]
