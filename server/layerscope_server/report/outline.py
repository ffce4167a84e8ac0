"""What a report says to a person, in order."""

import functools
import itertools
import shlex
from collections.abc import Iterator, Sequence

from layerscope_protocol.attributes import GENERATE, REQUEST, Key
from layerscope_protocol.labels import OWN_WORK, WITH_OPERATORS
from layerscope_server.query.conditions import Piece
from layerscope_server.query.definitions import titles
from layerscope_server.query.durations import Times
from layerscope_server.query.grouping import NO_GROUP
from layerscope_server.render.answer import Answer
from layerscope_server.render.screen import FINDINGS, HEIGHT
from layerscope_server.render.sections import BAR, Cell, Section, closing, with_the_rest
from layerscope_server.render.showing import SCREEN, Showing
from layerscope_server.report import averages
from layerscope_server.report import rows as csv_rows
from layerscope_server.report.cost_outline import efficiency_sections, memory_section
from layerscope_server.report.model import (
    About,
    Breakdown,
    Counter,
    Generation,
    Inferences,
    Network,
    Report,
    Route,
    Split,
)
from layerscope_server.report.tables import NEEDS, add_layers, figures
from layerscope_server.text import Unknown, duration, plural

_NAMED_SOURCES = 3
_MOST_NOTES, _NOTES_ON_A_SCREEN = 20, 4  # The first is for several recordings.
_MOST_NETWORKS = 4  # on a screen. Beyond that, one table lists them all.
_MINOR = 0.15  # the claim of a table that is not of layers, against 1 for all of those together
_LEAST_PART, _MOST_PART = 0.2, 0.6  # the share of a block that is worth a report of its own
_LONG_TAIL = 2
_ROUNDING = 0.001  # of a share


def present(report: Report, showing: Showing = SCREEN, asked: Sequence[str] = ()) -> Answer:
    """`asked` are the arguments that select the same inferences again."""
    asides = []
    for network in report.networks:
        asides += [*describe_coverage(network), *(finding.text for finding in network.findings)]
    asides += [f"Loss: {report.loss}"] if report.loss.count else []
    has_a_table_for_each_part = report.split or (report.by != "layer" and any(x.generation for x in report.networks))
    costs = showing.efficiency or showing.memory
    return Answer(
        report,
        functools.partial(_sections, report, showing, asked or [report.recording.id]),
        heading_level=1,
        columns=[*csv_rows.COLUMNS, *["split"] * bool(report.split), *csv_rows.COST_COLUMNS * costs],
        rows=functools.partial(csv_rows.rows, report, costs),
        asides=asides + report.notes,
        narrow=not showing.everything,
        one_screen=showing.fits_a_screen and not has_a_table_for_each_part,
    )


def _opening(about: About, has_means: bool) -> Section:
    facts = [about.software, f"pid {about.pid}" if about.pid else ""]
    if about.sources[1:]:
        more = ", ..." if about.sources[_NAMED_SOURCES:] else ""
        facts.append(f"{len(about.sources):,} recordings ({', '.join(about.sources[:_NAMED_SOURCES])}{more})")
    else:
        facts.append(about.id)
    facts += [plural(about.spans, "span") if about.spans or not has_means else ""]
    facts += ["live" if about.state == "live" else "", *about.conditions]
    if about.warmup:
        of_each = " of each" if about.sources[1:] else ""
        facts.append(f"leaving out {plural(about.warmup, f'warm-up {about.warmup_unit}')}{of_each}")
    return Section(about.process or "unnamed process", [", ".join(filter(None, facts))], opening=True)


def _sections(report: Report, showing: Showing, asked: Sequence[str]) -> Iterator[Section]:
    yield _opening(report.recording, any(network.averages for network in report.networks))
    if report.requests:
        yield _minor(_requests(report.requests), "requests", 2 * _MINOR)
    networks = report.networks
    whole_ns = sum(network.inferences.total_ns for network in networks) or 1
    if showing.fits_a_screen and networks[_MOST_NETWORKS:]:
        networks = sorted(networks, key=lambda network: -network.inferences.total_ns)
        yield _minor(_with_times(Section("Networks", labels=["Network"]), networks, whole_ns), "", _MINOR)
        networks = networks[:1]
    networks = sorted(networks, key=lambda network: not network.generation)
    for network, topic in zip(networks, titles([network.name for network in networks]), strict=True):
        weight, own = 2 * _MINOR + network.inferences.total_ns / whole_ns, list(_network(network, report, showing))
        for section in own:
            section.topic, section.weight = topic, weight
        if showing.fits_a_screen and not (showing.efficiency or showing.memory):
            own[0].brief = _brief(network, report.by, showing)
        yield from own
        if network.findings:
            yield Section("Findings", [each.text for each in network.findings], topic=FINDINGS, weight=weight)
    undescribed = [
        ("inferences", report.undescribed.inferences),
        ("executions", report.undescribed.executions),
    ]
    if rows := [(name, times) for name, times in undescribed if times.count]:
        yield spans_section("Of unknown networks or layers", "Kind", rows)
    # A call of `generate` and a service's request have figures of their own above.
    told = {GENERATE} if any(network.generation for network in networks) else set()
    told |= {REQUEST} if report.requests else set()
    told |= {span.name for span in report.spans if span.name.startswith(OWN_WORK)}  # A note tells where they matter.
    if spans := [(x.name, x) for x in report.spans if x.name not in told or not showing.fits_a_screen]:
        yield _minor(spans_section("Named spans", "Span", list(spans)), "named spans")
    if counters := [_counter(counter) for counter in report.counters if counter.samples]:
        headings = ["Samples", "Total", "Min", "Mean", "Max"]
        section = Section("Counters", labels=["Counter", "Unit"], figures=headings, rows=counters, needs={"Samples": 0})
        yield _minor(section, "counters", _MINOR / 2)
    several = _MOST_NOTES if report.recording.sources[1:] else None
    yield from closing(str(report.loss), report.notes, _NOTES_ON_A_SCREEN if showing.fits_a_screen else several)
    if showing.fits_a_screen:
        command = _next_command(report, asked, showing)
        yield Section("", [f"Next: layerscope {shlex.join(command)}"], is_command=True)


def _minor(section: Section, topic: str, weight: float = _MINOR) -> Section:
    section.rows_for, section.rows = with_the_rest(section.rows), []
    section.topic, section.weight = topic, weight
    return section


def _next_command(report: Report, asked: Sequence[str], showing: Showing) -> list[str]:
    """Into the slowest block of a large model, or else after the slow inferences, or else to the viewer."""
    if not (network := max(report.networks, key=lambda network: network.inferences.total_ns, default=None)):
        return ["view", *asked]
    if report.networks[1:] and (windows := [x.name for x in report.networks if x.name.endswith(WITH_OPERATORS)]):
        return ["report", *asked, "--network", windows[0]]
    if len(network.tree) > HEIGHT // 2 and not network.other.other_layers_ns and report.by == "layer":
        peaks = network.efficiency and network.efficiency.peaks
        if showing.efficiency and not (peaks and "stated" in peaks.source):
            asked = [*asked, "--efficiency"]
        asked = [*asked, *["--memory"] * showing.memory]
        holders = [branch for branch, after in itertools.pairwise(network.tree) if after.depth > branch.depth]
        whole_ns = sum(branch.total_ns for branch in network.tree if not branch.depth)
        if parts := [branch for branch in holders if _LEAST_PART < branch.total_ns / (whole_ns or 1) < _MOST_PART]:
            return ["report", *asked, "--layer", max(parts, key=lambda branch: branch.total_ns).name]
        return ["report", *asked, *(["--by", "op"] if any(layer.op for layer in network.layers) else ["--all"])]
    rest = network.inferences.rest
    return ["explain" if 0 < _LONG_TAIL * rest.p50_ns < rest.max_ns and not network.generation else "view", *asked]


def _network(network: Network, report: Report, showing: Showing) -> Iterator[Section]:
    """Where its inferences are shown apart, one table of them all would only mislead."""
    if showing.efficiency or showing.memory:
        if network.name.endswith(WITH_OPERATORS) and report.networks[1:] and not network.efficiency:
            return  # Its modules' costs are in the model's own network.
        yield from efficiency_sections(network, report, showing) if showing.efficiency else ()
        yield from [memory_section(network, report.by, showing)] if showing.memory else ()
        return
    generation, key, splits = network.generation, report.split, network.splits
    if generation:
        yield generation_section(network.name, generation)
    phases = generation.phases if generation and all(phase.layers for phase in generation.phases) else []
    if key and splits and (key != Key.PHASE or not generation):
        section = Section(f"{network.name}, by {key}", [] if generation else _facts(network), [key])
        yield _with_times(section, splits, network.inferences.total_ns)
    elif phases and not key and network.is_nested and report.by == "layer" and not showing.is_ranking:
        section = Section("Layers, with their share of each phase", list(describe_coverage(network)))
        yield add_layers(section, network, report.by, showing, phases=phases)
        return
    elif phases:
        key, splits = Key.PHASE, phases
    for split in splits:
        section = Section(f"{network.name}, {Piece(key or '', split.value, ())}", _facts(split))
        yield add_layers(section, split, report.by, showing, whole=False, most=HEIGHT // 2)
    if not splits:
        section = Section(network.name + ", all phases" * bool(generation), _facts(network))
        yield add_layers(section, network, report.by, showing)


def _brief(network: Network, by: str, showing: Showing) -> Section:
    """Its main figures and its layers, for a screen that several networks share."""
    times, lines = network.inferences, list(describe_coverage(network))
    facts = next(_inferences(times))
    if generation := network.generation:
        facts = f"{plural(generation.requests, 'request')} in {duration(generation.total_ns)}, {_rate(generation)}"
        tokens = ("to first token", generation.first_token), ("for each further", generation.next_token)
        medians = [f"{duration(own.p50_ns)} {name}" for name, own in tokens if own.count]
        lines[:0] = [f"p50 {', '.join(medians)}"] * bool(medians)
    elif times.p99_ns:
        facts += f", p50 {duration(times.p50_ns)}, p99 {duration(times.p99_ns)}"
    return add_layers(Section(f"{network.name}: {facts}", lines), network, by, showing)


def _rate(generation: Generation) -> str:
    rate = generation.tokens_per_second
    return f"{rate:,.{0 if rate >= 100 else 1 if rate >= 1 else 3}f} tokens a second"


def generation_section(title: str, generation: Generation) -> Section:
    def spread(name: str, times: Times) -> list[str]:
        return [f"{name}: p50 {duration(times.p50_ns)}, p99 {duration(times.p99_ns)}"] * bool(times.count)

    outside = generation.outside_ns / max(generation.total_ns, 1)
    lines = [
        *spread("time to first token", generation.first_token),
        *spread("time for each further token", generation.next_token),
        f"{_rate(generation)}; {outside:.1%} of the time is outside the model",
        f"{plural(generation.requests, 'request')} in {duration(generation.total_ns)}: "
        f"{plural(generation.prompt_tokens, 'prompt token')}, {generation.generated_tokens:,} generated",
    ]
    rest = {"(other networks)": generation.other_networks_ns} if generation.other_networks_ns else {}
    rest["(outside the model)"] = generation.outside_ns
    whole = sum(phase.inferences.total_ns for phase in generation.phases) + sum(rest.values())
    if (more := whole - generation.total_ns) > _ROUNDING * whole:
        lines.append(f"the table also has {duration(more)} of calls that are in none of those, or overlap")
    else:
        whole = generation.total_ns
    section = _with_times(Section(title, lines, ["Phase"]), generation.phases, whole)
    if section.rows:
        blanks = [""] * (len(section.figures) - 2)
        section.rows += [[name, time / max(whole, 1), duration(time), *blanks] for name, time in rest.items()]
    return section


def _with_times(section: Section, parts: Sequence[Split | Network], whole_ns: int) -> Section:
    section.figures, section.needs = ["Share", "Total", "Count", "p50", "p99", "Failed"], {BAR: 0}
    for part in parts:
        name, times = part.name if isinstance(part, Network) else part.value or NO_GROUP, part.inferences
        section.rows.append([name, times.total_ns / max(whole_ns, 1), duration(times.total_ns), *figures(times)])
    return section


def _requests(routes: list[Route]) -> Section:
    headings = ["In inference", "Total", "Count", "p50", "p99", "Failed"]
    section = Section("Requests", labels=["Request"], figures=headings, needs={BAR: 0})
    for route in routes:
        share = route.inference_ns / max(route.total_ns, 1)
        section.rows.append([route.name, share, duration(route.total_ns), *figures(route)])
    return section


def describe_coverage(network: Breakdown) -> Iterator[str]:
    inferences = network.inferences
    if network.averages:
        yield from averages.describe(network.averages)
    elif network.layers and inferences.with_layers < inferences.count:
        yield f"layer times cover {inferences.with_layers:,} of {plural(inferences.count, 'inference')}"


def _facts(breakdown: Breakdown) -> list[str]:
    loading = (
        [f"loading took {duration(breakdown.load_ns)}"] if isinstance(breakdown, Network) and breakdown.load_ns else []
    )
    return [*_inferences(breakdown.inferences), *describe_coverage(breakdown), *loading]


def _inferences(inferences: Inferences) -> Iterator[str]:
    if not inferences.count:
        yield "no inferences"
        return
    if type(inferences.p99_ns) is Unknown:
        extremes = f", min {duration(inferences.min_ns)}, max {duration(inferences.max_ns)}" * bool(inferences.max_ns)
        yield f"the layers of an inference add up to: mean {duration(inferences.mean_ns)}{extremes}"
        return
    failed = f", {inferences.failed:,} failed" if inferences.failed else ""
    yield f"{plural(inferences.count, 'inference')} in {duration(inferences.total_ns)}{failed}"
    if (rest := inferences.rest).count:
        figures = f"p50 {duration(rest.p50_ns)}, p99 {duration(rest.p99_ns)}, max {duration(rest.max_ns)}"
        first = "mean of the first" if inferences.count - rest.count > 1 else "first"
        yield (
            figures
            if rest.count == inferences.count
            else f"{first} {duration(inferences.first_ns)}; the rest {figures}"
        )


def spans_section(title: str, heading: str, spans: list[tuple[str, Times]]) -> Section:
    rows: list[list[Cell]] = [[name, duration(t.self_ns), duration(t.total_ns), *figures(t)] for name, t in spans]
    headings = ["Self", "Total", "Count", "p50", "p99", "Failed"]
    return Section(title, labels=[heading], figures=headings, rows=rows, needs=NEEDS)


def _counter(counter: Counter) -> list[Cell]:
    def scaled(value: float) -> str:
        value *= counter.multiplier
        return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"

    place = [counter.device, None if counter.core is None else f"core {counter.core}"]
    name = f"{counter.name} ({', '.join(filter(None, place))})" if any(place) else counter.name
    total = scaled(counter.total) if counter.kind == "delta" else ""
    spread = map(scaled, (counter.min, counter.mean, counter.max))
    return [name, counter.unit or "", f"{counter.samples:,}", total, *spread]
