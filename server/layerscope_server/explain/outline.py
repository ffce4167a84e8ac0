"""What an explanation says to a person."""

from collections.abc import Iterator, Sequence

from layerscope_server.explain.model import (
    MAIN_CAUSE,
    BlockCause,
    Cause,
    Evidence,
    Explanation,
    Inference,
    NetworkExplanation,
    Reading,
)
from layerscope_server.query.tree import with_insides
from layerscope_server.render.answer import Answer
from layerscope_server.render.sections import Cell, Section, closing
from layerscope_server.render.showing import SCREEN, Outline, Showing
from layerscope_server.text import a_few, duration, plural, signed

_MOST_THREADS, _MOST_COUNTERS = 3, 6
_TREE_ROWS = 12


def present(explanation: Explanation, showing: Showing = SCREEN) -> Answer:
    return Answer(explanation, lambda: _sections(explanation, showing), narrow=not showing.everything)


def _sections(explanation: Explanation, showing: Showing) -> Iterator[Section]:
    recordings = list(dict.fromkeys(network.recording for network in explanation.networks))
    several = len(recordings) > 1
    facts = ", ".join([a_few(recordings) if several else explanation.recording, *explanation.conditions])
    yield Section(explanation.process or "unnamed process", [facts], opening=True)
    shown = [network for network in explanation.networks if network.shifts or network.inferences or not several]
    for network in shown:
        alone = network.recording == explanation.recording
        name = f"{network.name}, {network.split}" if network.split else network.name
        yield Section(name if alone else f"{name} in {network.recording}", [_facts(network)], opening=True)
        for shift in network.shifts:
            title = f"Shift to {'slower' if shift.change_percent > 0 else 'faster'} at inference {shift.number:,}"
            yield _evidence(title, shift, ["After", "Before", "Change"], "before", showing)
        yield from (inference_section(inference, showing) for inference in network.inferences)
    if others := len(set(recordings) - {network.recording for network in shown}):
        yield Section("", [f"Nothing as slow, and no lasting shift, is in {plural(others, 'other recording')}."])
    yield from closing(str(explanation.loss), explanation.notes)


def _facts(network: NetworkExplanation) -> str:
    shifts = plural(network.shift_count, "lasting shift") if network.shift_count else "no lasting shift"
    if len(network.shifts) < network.shift_count:
        shifts += f", of which the {len(network.shifts)} largest follow"
    among = f" selected, set against all {network.among:,}" * (network.among > network.count)
    times = f"{plural(network.count, 'inference')}{among}, median {duration(network.usual_ns)}"
    if not among and duration(network.usual_ns) != duration(network.median_ns):
        times += " without those that failed"
    return f"{times}; {network.stalls:,} stood out; {shifts}"


def inference_section(inference: Inference, showing: Showing = SCREEN) -> Section:
    section = _evidence(f"Inference {inference.number:,}", inference, ["Took", "Usual", "Excess"], "usually", showing)
    if inference.attributes:
        section.lines.insert(1, "; ".join(f"{key}={value}" for key, value in inference.attributes.items()))
    return section


def _evidence(title: str, evidence: Evidence, figures: list[str], usually: str, showing: Showing) -> Section:
    lines = [evidence.text]
    for work in evidence.meanwhile:
        threads = ", ".join(map(str, work.threads[:_MOST_THREADS])) + ", ..." * (len(work.threads) > _MOST_THREADS)
        amount = f"for {work.share:.0%} of the time ({usually} {work.usual_share:.0%})"
        if round(max(work.share, work.usual_share), 2) > 1:
            amount = f"{work.share:.1f} at a time ({usually} {work.usual_share:.1f})"
        lines.append(f"Meanwhile{', unusually' * work.unusual}: {work.kind} {work.name} on thread {threads}, {amount}.")
    unusual = [counter for counter in evidence.counters if counter.unusual]
    for counter in unusual[:_MOST_COUNTERS]:
        lines.append(
            f"Counter {counter.name}: {_value(counter, counter.value)} ({usually} {_value(counter, counter.usual)})."
        )
    if len(unusual) > _MOST_COUNTERS:
        lines.append(f"{plural(len(unusual) - _MOST_COUNTERS, 'more counter')} moved; the JSON has them all.")
    elif evidence.counters and not unusual:
        lines.append(f"{plural(len(evidence.counters), 'counter')} showed nothing unusual.")
    return Section(
        title, lines, ["Where"], [*figures, "Share"], list(_causes(evidence, showing)), needs={figures[1]: 0}
    )


def _causes(evidence: Evidence, showing: Showing) -> Iterator[list[Cell]]:
    """One part that has much of the excess is the answer. Otherwise the tree shows how it is spread."""

    def row(title: str, parts: Sequence[Cause | BlockCause]) -> list[Cell]:
        took, usual = sum(each.time_ns for each in parts), sum(each.usual_ns for each in parts)
        return [title, duration(took), duration(usual), signed(took - usual), f"{sum(x.share for x in parts):z.0%}"]

    tree, causes = evidence.tree, evidence.causes
    has_an_answer = showing.fits_a_screen and any(cause.share >= MAIN_CAUSE for cause in causes)
    if tree and not showing.is_ranking and not has_an_answer:
        depths = [block.depth for block in tree]
        outline = Outline(depths, with_insides(depths, [max(block.share, 0) for block in tree], max))
        for line in outline.lines(_TREE_ROWS if showing.fits_a_screen else showing.top, showing.depth):
            first = tree[line.places[0]]
            yield row(line.title(first.label, first.twins), [tree[place] for place in line.places])
        causes = [cause for cause in causes if cause.kind != "layer"]
    yield from (row(cause.title, [cause]) for cause in causes[: showing.top])


def _value(counter: Reading, value: float) -> str:
    number = f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"
    return number + (f" {counter.unit}" if counter.unit else "") + "/s" * (counter.kind == "delta")
