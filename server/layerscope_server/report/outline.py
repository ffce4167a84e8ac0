"""What a report says to a person, in order."""

import functools
from collections.abc import Iterator

from layerscope_server.query.durations import Times
from layerscope_server.render.answer import Answer
from layerscope_server.render.sections import Cell, Section, closing
from layerscope_server.report import rows as csv_rows
from layerscope_server.report.model import About, Counter, Inferences, Network, Report, Share, ranking
from layerscope_server.text import duration, plural

_LONGEST_KERNEL = 50  # Their names are generated, and can fill a line. JSON and CSV have them whole.
_NAMED_SOURCES = 3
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
        columns=csv_rows.COLUMNS,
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
        facts.append(
            f"leaving out {plural(about.warmup, 'warm-up inference')}{' of each' if about.sources[1:] else ''}"
        )
    return Section(about.process or "unnamed process", [", ".join(filter(None, facts))], opening=True)


def _sections(report: Report) -> Iterator[Section]:
    yield _opening(report.recording)
    for network in report.networks:
        yield network_section(network, report.by)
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


def describe_coverage(network: Network) -> Iterator[str]:
    inferences = network.inferences
    if network.layers and inferences.with_layers < inferences.count:
        yield f"layer times cover {inferences.with_layers:,} of {plural(inferences.count, 'inference')}"


def network_section(network: Network, by: str) -> Section:
    section = Section(network.name, [*_inferences(network.inferences), *describe_coverage(network)])
    if network.load_ns:
        section.lines.append(f"loading took {duration(network.load_ns)}")
    if network.groups:
        section.labels, section.figures = [by.capitalize()], ["Share", "Self", "Device", "Layers", "Count"]
        section.rows = [_group(row) for row in ranking(network)]
    elif network.inferences.count or any(layer.count for layer in network.layers):
        section.labels = ["Layer", "Op", "Backend"]
        section.figures = ["Share", "Self", "Device", "Count", "p50", "p99", "Failed"]
        idle = {layer.id for layer in network.layers if layer.parent is not None and not layer.count}
        if idle:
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
