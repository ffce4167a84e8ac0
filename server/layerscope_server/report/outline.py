"""What a report says to a person, in order."""

import functools
from collections.abc import Iterator

from layerscope_protocol.attributes import Key
from layerscope_server.query.conditions import Piece
from layerscope_server.query.durations import Times
from layerscope_server.query.grouping import NO_GROUP
from layerscope_server.render.answer import Answer
from layerscope_server.render.sections import Cell, Section, closing
from layerscope_server.report import rows as csv_rows
from layerscope_server.report.model import (
    About,
    Breakdown,
    Counter,
    Generation,
    Inferences,
    Network,
    Report,
    Route,
    Share,
    Split,
    ranking,
)
from layerscope_server.text import duration, plural

_LONGEST_KERNEL = 50  # Their names are generated, and can fill a line. JSON and CSV have them whole.
_NAMED_SOURCES, _MOST_ROUTES = 3, 12
_MOST_NOTES = 20  # of several recordings


def present(report: Report) -> Answer:
    asides = []
    for network in report.networks:
        asides += [*describe_coverage(network), *(finding.text for finding in network.findings)]
    asides += [f"Loss: {report.loss}"] if report.loss.count else []
    return Answer(
        report,
        functools.partial(_sections, report),
        heading_level=1,
        columns=[*csv_rows.COLUMNS, *["split"] * bool(report.split)],
        rows=functools.partial(csv_rows.rows, report),
        asides=asides + report.notes,
    )


def _opening(about: About) -> Section:
    facts = [about.software, f"pid {about.pid}" if about.pid else ""]
    if about.sources[1:]:
        more = ", ..." if about.sources[_NAMED_SOURCES:] else ""
        facts.append(f"{len(about.sources):,} recordings ({', '.join(about.sources[:_NAMED_SOURCES])}{more})")
    else:
        facts.append(about.id)
    facts += [plural(about.spans, "span"), "live" if about.state == "live" else "", *about.conditions]
    if about.warmup:
        of_each = " of each" if about.sources[1:] else ""
        facts.append(f"leaving out {plural(about.warmup, f'warm-up {about.warmup_unit}')}{of_each}")
    return Section(about.process or "unnamed process", [", ".join(filter(None, facts))], opening=True)


def _sections(report: Report) -> Iterator[Section]:
    yield _opening(report.recording)
    if report.requests:
        yield _requests(report.requests)
    for network in sorted(report.networks, key=lambda network: not network.generation):
        yield from _network(network, report)
        if network.findings:
            yield Section("Findings", [finding.text for finding in network.findings])
    undescribed = [
        ("inferences", report.undescribed.inferences),
        ("executions", report.undescribed.executions),
    ]
    if rows := [(name, times) for name, times in undescribed if times.count]:
        yield spans_section("Of unknown networks or layers", "Kind", rows)
    if report.spans:
        yield spans_section("Named spans", "Span", [(span.name, span) for span in report.spans])
    if counters := [_counter(counter) for counter in report.counters if counter.samples]:
        figures = ["Samples", "Total", "Min", "Mean", "Max"]
        yield Section("Counters", labels=["Counter", "Unit"], figures=figures, rows=counters)
    yield from closing(str(report.loss), report.notes, _MOST_NOTES if report.recording.sources[1:] else None)


def _network(network: Network, report: Report) -> Iterator[Section]:
    """Where its inferences are shown apart, one table of them all would only mislead."""
    generation, key, splits = network.generation, report.split, network.splits
    if generation:
        yield generation_section(network.name, generation)
    if key and splits and (key != Key.PHASE or not generation):
        section = Section(f"{network.name}, by {key}", [] if generation else _facts(network), [key])
        yield _with_splits(section, splits, network.inferences.total_ns)
    elif generation and all(phase.layers for phase in generation.phases):
        key, splits = Key.PHASE, generation.phases
    for split in splits:
        section = Section(f"{network.name}, {Piece(key or '', split.value, ())}", _facts(split))
        yield _with_layers(section, split, report.by, only_what_ran=True)
    if not splits:
        section = network_section(network, report.by)
        section.title += ", all phases" * bool(generation)
        yield section


def generation_section(title: str, generation: Generation) -> Section:
    def spread(name: str, times: Times) -> list[str]:
        return [f"{name}: p50 {duration(times.p50_ns)}, p99 {duration(times.p99_ns)}"] * bool(times.count)

    rate, outside = generation.tokens_per_second, generation.outside_ns / max(generation.total_ns, 1)
    decimals = 0 if rate >= 100 else 1 if rate >= 1 else 3
    lines = [
        *spread("time to first token", generation.first_token),
        *spread("time for each further token", generation.next_token),
        f"{rate:,.{decimals}f} tokens a second; {outside:.1%} of the time is outside the model",
        f"{plural(generation.requests, 'request')} in {duration(generation.total_ns)}: "
        f"{plural(generation.prompt_tokens, 'prompt token')}, {generation.generated_tokens:,} generated",
    ]
    whole = sum(phase.inferences.total_ns for phase in generation.phases) + generation.outside_ns
    section = _with_splits(Section(title, lines, ["Phase"]), generation.phases, whole)
    if section.rows:
        blanks = [""] * (len(section.figures) - 2)
        section.rows.append(
            ["(outside the model)", generation.outside_ns / max(whole, 1), duration(generation.outside_ns), *blanks]
        )
    return section


def _with_splits(section: Section, splits: list[Split], whole_ns: int) -> Section:
    section.figures = ["Share", "Total", "Count", "p50", "p99", "Failed"]
    for split in splits:
        times = split.inferences
        share = times.total_ns / max(whole_ns, 1)
        section.rows.append([split.value or NO_GROUP, share, duration(times.total_ns), *_figures(times)])
    return section


def _requests(routes: list[Route]) -> Section:
    section = Section(
        "Requests", labels=["Request"], figures=["In inference", "Total", "Count", "p50", "p99", "Failed"]
    )
    for route in routes[:_MOST_ROUTES]:
        share = route.inference_ns / max(route.total_ns, 1)
        section.rows.append([route.name, share, duration(route.total_ns), *_figures(route)])
    if routes[_MOST_ROUTES:]:
        section.lines.append(f"not shown: {len(routes) - _MOST_ROUTES:,} more, which JSON has")
    return section


def describe_coverage(network: Breakdown) -> Iterator[str]:
    inferences = network.inferences
    if network.layers and inferences.with_layers < inferences.count:
        yield f"layer times cover {inferences.with_layers:,} of {plural(inferences.count, 'inference')}"


def _facts(breakdown: Breakdown) -> list[str]:
    loading = (
        [f"loading took {duration(breakdown.load_ns)}"] if isinstance(breakdown, Network) and breakdown.load_ns else []
    )
    return [*_inferences(breakdown.inferences), *describe_coverage(breakdown), *loading]


def network_section(network: Network, by: str) -> Section:
    return _with_layers(Section(network.name, _facts(network)), network, by)


def _with_layers(section: Section, network: Breakdown, by: str, *, only_what_ran: bool = False) -> Section:
    if network.groups:
        section.labels, section.figures = [by.capitalize()], ["Share", "Self", "Device", "Layers", "Count"]
        section.rows = [_group(row) for row in ranking(network)]
    elif network.inferences.count or any(layer.count for layer in network.layers):
        section.labels = ["Layer", "Op", "Backend"]
        section.figures = ["Share", "Self", "Device", "Count", "p50", "p99", "Failed"]
        idle = {layer.id for layer in network.layers if not layer.count and (only_what_ran or layer.parent is not None)}
        if idle and not only_what_ran:
            section.lines.append(f"not shown: {plural(len(idle), 'nested layer')} with no times")
        titles = network.titles()
        section.rows = [_layer(row, titles) for row in ranking(network) if not row.layer or row.layer.id not in idle]
    return section


def _group(row: Share) -> list[Cell]:
    figures = ["", "", ""]
    if group := row.group:
        figures = [duration(group.device_ns) if group.device_ns else "", f"{group.layers:,}", f"{group.count:,}"]
    return [row.name, row.fraction or 0.0, duration(row.self_ns), *figures]


def _layer(row: Share, titles: dict[int, str]) -> list[Cell]:
    host: list[Cell] = ["", ""] if row.fraction is None else [row.fraction, duration(row.self_ns)]
    if not (layer := row.layer):
        return [row.name, "", "", *host, "", *_figures(None)]
    title = titles[layer.id]
    if layer.kernel:
        title = "  " + (title if len(title) <= _LONGEST_KERNEL else f"{title[: _LONGEST_KERNEL - 23]}...{title[-20:]}")
    title += " (device)" * layer.device_time
    device = duration(layer.device_ns) if layer.device_ns else ""
    return [title, layer.op or "", layer.backend or "", *host, device, *_figures(layer)]


def _inferences(inferences: Inferences) -> Iterator[str]:
    if not inferences.count:
        yield "no inferences"
        return
    failed = f", {inferences.failed:,} failed" if inferences.failed else ""
    yield f"{plural(inferences.count, 'inference')} in {duration(inferences.total_ns)}{failed}"
    if (rest := inferences.rest).count:
        figures = f"p50 {duration(rest.p50_ns)}, p99 {duration(rest.p99_ns)}, max {duration(rest.max_ns)}"
        yield (
            figures if rest.count == inferences.count else f"first {duration(inferences.first_ns)}; the rest {figures}"
        )


def _figures(times: Times | None) -> list[str]:
    if not times or not times.count:
        return ["0" if times else "", "", "", ""]
    failed = f"{times.failed:,}" if times.failed else ""
    return [f"{times.count:,}", duration(times.p50_ns), duration(times.p99_ns), failed]


def spans_section(title: str, heading: str, spans: list[tuple[str, Times]]) -> Section:
    rows: list[list[Cell]] = [[name, duration(t.self_ns), duration(t.total_ns), *_figures(t)] for name, t in spans]
    return Section(title, labels=[heading], figures=["Self", "Total", "Count", "p50", "p99", "Failed"], rows=rows)


def _counter(counter: Counter) -> list[Cell]:
    def scaled(value: float) -> str:
        value *= counter.multiplier
        return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"

    place = [counter.device, None if counter.core is None else f"core {counter.core}"]
    name = f"{counter.name} ({', '.join(filter(None, place))})" if any(place) else counter.name
    total = scaled(counter.total) if counter.kind == "delta" else ""
    spread = map(scaled, (counter.min, counter.mean, counter.max))
    return [name, counter.unit or "", f"{counter.samples:,}", total, *spread]
