"""Compares one network of the base with its partner."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from layerscope_server.diff import means
from layerscope_server.diff.equal_work import equalised
from layerscope_server.diff.layout import Layout, Line
from layerscope_server.diff.model import Change, Kind, NetworkDiff, Outlook, Verdict
from layerscope_server.diff.sample import NetworkRun
from layerscope_server.diff.sides import Gauge, Side, typical_ns, undisturbed
from layerscope_server.diff.turns import FEWEST_TURNS, on_the_cpu, side_by_side
from layerscope_server.query import estimates
from layerscope_server.query.durations import Array
from layerscope_server.query.estimates import FEWEST, FEWEST_RELATIVE, Interval, Row

_WIDEST_LOG = 50  # keeps a hopeless interval finite, for JSON
_ON_THEIR_OWN = Kind.INFERENCE, Kind.EDITS, Kind.TOKEN
_MOST = 0.5
_LEAST_DRIFT, _STRETCHES = 0.03, 5
"""For a guess at a rerun: runs are taken to differ as the fifths of one run do, and by at least this."""


@dataclass(slots=True)
class Compared:
    """A network whose rows wait for their intervals, which depend on how many there are in all."""

    result: NetworkDiff
    lines: list[Line]
    runs: list[list[NetworkRun]]
    paired: bool
    added_pause_ns: int
    """How much longer the time between decode steps has become."""

    def tests(self) -> int:
        """A block that is no set of twins holds nothing that its layers do not, and is no part of the check."""
        return sum(_is_testable(x) and x.change.kind not in _ON_THEIR_OWN and len(x.members) != 1 for x in self.lines)

    def settle(self, tests: int, networks: int) -> dict[int, float]:
        """Gives, by each row's `id`, what its interval's lower end would be if it were the only row."""
        alone, wholes = {}, networks if self.paired else 2 * networks  # Apart, drift makes those too narrow.
        for kinds in *([kind] for kind in _ON_THEIR_OWN), [Kind.LAYER, Kind.REPLACED, Kind.NO_LAYER], [Kind.BLOCK]:
            lines = [line for line in self.lines if line.change.kind in kinds and _is_testable(line)]
            if rows := [line.estimates for line in lines]:
                find = estimates.paired_intervals if self.paired else estimates.intervals
                for line, among_all, own in zip(lines, find(rows, tests), find(rows, wholes), strict=True):
                    # A block with most of the time says much the same as the whole, and so is no further test.
                    is_most = line.change.kind == Kind.BLOCK and line.change.share > _MOST
                    _set(line.change, own if is_most or line.change.kind in _ON_THEIR_OWN else among_all)
                    alone[id(line.change)] = _percent(own.log - own.margin)
        for change, (before, after), *_ in self.lines:
            if means.lacks_an_interval((before, after)):
                means.state(change, (before, after))
            change.base_ns, change.new_ns = typical_ns(before), typical_ns(after)
            if self.paired and change.base_ns and change.change_percent is not None:  # Its rounds have weights.
                change.new_ns = round(change.base_ns * (1 + change.change_percent / 100))
        whole, edits = self.result.inference, self.result.edits
        if edits and whole.base_ns and edits.change_percent is not None:
            edits.base_ns, edits.new_ns = whole.base_ns, round(whole.base_ns * (1 + edits.change_percent / 100))
        else:
            self.result.edits = None
        if whole.change_percent is not None and not self.paired and self.result.means != Kind.INFERENCE:
            self.result.outlook = _outlook(whole, self.lines[0].estimates, self.runs, wholes, self.result.between_runs)
        return alone


def compare_network(base: Side, new: Side, *, paired: bool, relative: bool, by_layer: bool) -> Compared:
    runs, fewest, on_cpu = [base.runs, new.runs], FEWEST_TURNS if paired else FEWEST, None
    if paired:
        theirs = dict(zip(new.rounds, new.runs, strict=True))
        both = [(run, theirs[each]) for each, run in zip(base.rounds, base.runs, strict=True) if each in theirs]
        runs = [[pair[side] for pair in both] for side in (0, 1)]
        runs = (on_cpu := on_the_cpu(runs)) or runs
    work = equalised(runs, fewest)
    if paired:
        pairs = list(map(side_by_side, *work.sides))
        runs = [[pair[side] for pair in pairs] for side in (0, 1)]
    else:
        runs = list(map(undisturbed, work.sides))
    relative = relative and min(len(base.keys()), len(new.keys())) >= FEWEST_RELATIVE
    before, after = (Gauge(side, fewest=fewest, widening=work.widening, steadily=relative) for side in runs)
    layout = Layout(base, new, (before, after), by_layer=by_layer)
    wholes = before.inference(bare=paired), after.inference(bare=paired)
    counts = [sum(map(bool, each.estimates)) for each in wholes]
    result = NetworkDiff(
        name=new.graph.name,
        base_name=base.graph.name,
        base_runs=counts[0],
        new_runs=counts[1],
        disturbed_runs=sum(map(len, work.sides)) - sum(map(len, runs)),
        between_runs=all(counts) and sum(counts) > 2,
        on_cpu=bool(on_cpu),
        work_change=work.change,
        equal_work=work.is_equal,
        inference=layout.add(Kind.INFERENCE, "(inference)", *wholes),
    )
    if averaged := [(run.means, len(run.durations)) for side in runs for run in side if run.means]:
        result.means = Kind.LAYER if all(count for _, count in averaged) else Kind.INFERENCE
        result.partial = any(own.partial and not count for own, count in averaged)
        timed = any(len(run.durations) for side in runs for run in side)
        result.partly_summed = timed and result.means == Kind.INFERENCE
    if result.partial or result.partly_summed:
        layout.lines[0] = layout.lines[0]._replace(estimates=([], []))
        result.inference.verdict = Verdict.NO_INTERVAL
    tokens = before.token(), after.token()
    if all(any(each.estimates) for each in tokens):
        result.token = layout.add(Kind.TOKEN, "(time for each token)", *tokens)
    layout.fill(result)
    lines = list(map(_of_whole_rounds, layout.lines)) if paired else layout.lines
    layers = [
        line.estimates for line in lines if line.change.kind in (Kind.LAYER, Kind.REPLACED) and _is_testable(line)
    ]
    result.relative = relative and len(layers) >= FEWEST_RELATIVE
    if result.relative:
        level = estimates.leveller(layers)
        lines = [x if x.change.kind in _ON_THEIR_OWN else x._replace(estimates=level(x.estimates)) for x in lines]
    return Compared(result, lines, runs, paired, after.pause_ns() - before.pause_ns())


def _of_whole_rounds(line: Line) -> Line:
    base, new = line.estimates
    if not (any(base) and any(new)):
        return line
    return line._replace(
        estimates=([b and a for a, b in zip(base, new, strict=True)], [a and b for a, b in zip(base, new, strict=True)])
    )


def _is_testable(line: Line) -> bool:
    return all(map(any, line.estimates)) and not means.lacks_an_interval(line.estimates)


def _percent(log: float) -> float:
    return 100 * math.expm1(min(log, _WIDEST_LOG))


def _set(change: Change, interval: Interval) -> None:
    log, margin = interval
    change.change_percent, change.low_percent, change.high_percent = map(_percent, (log, log - margin, log + margin))
    clear = Verdict.SLOWER if log > 0 else Verdict.FASTER
    change.verdict = clear if abs(log) > margin else Verdict.NO_CLEAR_CHANGE


def _outlook(whole: Change, row: Row, runs: Sequence[Sequence[NetworkRun]], tests: int, between_runs: bool) -> Outlook:
    log, margin = estimates.as_seen(row, tests)
    base, new = (np.sort(np.concatenate([run.durations for run in side])) for side in runs)
    slower = (base.searchsorted(new, "left") + base.searchsorted(new, "right")).mean() / 2 / len(base)
    if between_runs:
        rerun = whole.low_percent or 0, whole.high_percent or 0
    else:
        drifts = (_drift(max((run.durations for run in side), key=len)) for side in runs)
        guess = math.hypot(margin, estimates.NORMAL * math.hypot(*drifts))
        rerun = _percent(log - guess), _percent(log + guess)
    return Outlook(
        seen_low_percent=_percent(log - margin),
        seen_high_percent=_percent(log + margin),
        slower_share=float(slower),
        rerun_low_percent=rerun[0],
        rerun_high_percent=rerun[1],
    )


def _drift(durations: Array) -> float:
    levels = [np.median(stretch) for stretch in np.array_split(np.log(durations.clip(1)), _STRETCHES)]
    return max(float(np.std(levels, ddof=1)), _LEAST_DRIFT)
