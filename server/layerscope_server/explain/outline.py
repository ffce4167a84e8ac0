"""What an explanation says to a person."""

from collections.abc import Iterator

from layerscope_server.explain.model import Evidence, Explanation, Reading
from layerscope_server.render.answer import lost, signed
from layerscope_server.report.outline import Cell, Section
from layerscope_server.text import duration, plural

_MOST_THREADS, _MOST_COUNTERS = 3, 6


def outline(explanation: Explanation) -> Iterator[Section]:
    yield Section(explanation.process or "unnamed process", [explanation.recording], opening=True)
    for network in explanation.networks:
        shifts = plural(network.shift_count, "lasting shift") if network.shift_count else "no lasting shift"
        if len(network.shifts) < network.shift_count:
            shifts += f", of which the {len(network.shifts)} largest follow"
        facts = f"{plural(network.count, 'inference')}, median {duration(network.median_ns)}"
        yield Section(network.name, [f"{facts}; {network.stalls:,} stood out; {shifts}"], opening=True)
        for shift in network.shifts:
            title = f"Shift to {'slower' if shift.change_percent > 0 else 'faster'} at inference {shift.number:,}"
            yield _evidence(title, shift, ["After", "Before", "Change"], "before")
        for inference in network.inferences:
            yield _evidence(f"Inference {inference.number:,}", inference, ["Took", "Usual", "Excess"], "usually")
    if loss := list(lost(explanation.loss)):
        yield Section("Loss", loss, warning=True)
    if explanation.notes:
        yield Section("Notes", explanation.notes, warning=True)


def _evidence(title: str, evidence: Evidence, figures: list[str], usually: str) -> Section:
    lines = [evidence.text]
    for work in evidence.meanwhile:
        threads = ", ".join(map(str, work.threads[:_MOST_THREADS])) + ", ..." * (len(work.threads) > _MOST_THREADS)
        lines.append(
            f"Meanwhile{', unusually' * work.unusual}: {work.kind} {work.name} on thread {threads}, "
            f"for {work.share:.0%} of the time ({usually} {work.usual_share:.0%})."
        )
    unusual = [counter for counter in evidence.counters if counter.unusual]
    for counter in unusual[:_MOST_COUNTERS]:
        lines.append(
            f"Counter {counter.name}: {_value(counter, counter.value)} ({usually} {_value(counter, counter.usual)})."
        )
    if len(unusual) > _MOST_COUNTERS:
        lines.append(f"{plural(len(unusual) - _MOST_COUNTERS, 'more counter')} moved; the JSON has them all.")
    elif evidence.counters and not unusual:
        lines.append(f"{plural(len(evidence.counters), 'counter')} showed nothing unusual.")
    rows: list[list[Cell]] = [
        [cause.title, duration(cause.time_ns), duration(cause.usual_ns), signed(cause.excess_ns), f"{cause.share:.0%}"]
        for cause in evidence.causes
    ]
    return Section(title, lines, ["Where"], [*figures, "Share"], rows)


def _value(counter: Reading, value: float) -> str:
    number = f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"
    return number + (f" {counter.unit}" if counter.unit else "") + "/s" * (counter.kind == "delta")
