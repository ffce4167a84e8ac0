"""What a fleet's report says to a person."""

import functools
import itertools
import math
import shlex
from collections import Counter
from collections.abc import Iterator

from layerscope_server.fleet import rows as csv_rows
from layerscope_server.fleet.culprits import culprit, median_self_times
from layerscope_server.fleet.model import Group, Network, Report
from layerscope_server.query.durations import Times
from layerscope_server.render.answer import Answer
from layerscope_server.render.sections import Cell, Section, closing
from layerscope_server.report import outline as single
from layerscope_server.report.model import ranking, weight
from layerscope_server.text import duration, plural, printable, signed

_MOST_COLUMNS, _MOST_OUTLIERS, _MOST_NOTES = 8, 20, 20  # JSON has them all
_NONE = "(none)"


def present(report: Report) -> Answer:
    return Answer(
        report,
        functools.partial(_sections, report),
        columns=csv_rows.columns(report),
        rows=functools.partial(csv_rows.rows, report),
        asides=([f"Loss: {report.loss}"] if report.loss.count else []) + report.notes,
    )


def _sections(report: Report) -> Iterator[Section]:
    spans = sum(recording.spans for recording in report.recordings)
    facts = [f"{plural(len(report.recordings), 'recording')} from {plural(report.devices, 'device')}"]
    facts += [plural(spans, "span"), report.selection, *report.conditions]
    facts += [f"leaving out {plural(report.warmup, f'warm-up {report.warmup_unit}')} of each"] if report.warmup else []
    yield Section(report.archive, [", ".join(filter(None, facts))], opening=True)
    variants = [list(own) for _, own in itertools.groupby(report.networks, key=lambda network: network.structure)]
    names = Counter(own[0].name for own in variants)
    for own in variants:
        title = own[0].name + (f" ({own[0].structure[:8]})" if names[own[0].name] > 1 else "")
        for network in own[:_MOST_COLUMNS]:
            if network.generation:
                yield single.generation_section(_within(title, network.group), network.generation)
        if len(own) > 1:
            yield _cohorts(title, own)
            yield _side_by_side(own, report.by)
        else:
            yield from _whole(title, own[0], report.by)
        yield from _outliers(title, own)
    undescribed = [
        (_within(kind, own.group), getattr(own, kind))
        for own in report.undescribed
        for kind in ("inferences", "executions")
    ]
    if rows := [(name, times) for name, times in undescribed if times.count]:
        yield single.spans_section("Of unknown networks or layers", "Kind", rows)
    if named := [(_within(span.name, span.group), span) for span in report.spans]:
        yield single.spans_section("Named spans", "Span", list[tuple[str, Times]](named))
    yield from closing(str(report.loss), report.notes, _MOST_NOTES)


def _within(name: str, group: Group) -> str:
    terms = ",".join(f"{key}={value or _NONE}" for key, value in group.items())
    return f"{name} ({terms})" if terms else name


def _whole(title: str, network: Network, by: str) -> Iterator[Section]:
    section, inferences = single.network_section(network, by), network.inferences
    section.title = _within(title, network.group)
    section.lines = [
        f"{plural(inferences.count, 'inference')} in {plural(network.recordings, 'recording')} "
        f"from {plural(network.devices, 'device')}" + (f", {inferences.failed:,} failed" if inferences.failed else ""),
        *single.describe_coverage(network),
    ]
    if inferences.count:
        times = {"p50": inferences.p50_ns, "p99": inferences.p99_ns, "max": inferences.max_ns}
        times |= {"mean of the first": inferences.first_ns, "mean load": network.load_ns}
        section.lines.insert(1, ", ".join(f"{name} {duration(time)}" for name, time in times.items() if time))
    section.rows = [[cell if isinstance(cell, str) else f"{cell:.1%}" for cell in row] for row in section.rows]
    yield section
    if network.findings:
        yield Section("Findings", [finding.text for finding in network.findings])


def _cohorts(title: str, networks: list[Network]) -> Section:
    """Each row is set against the one above, if only the last key differs."""
    keys = list(networks[0].group)
    section = Section(title, labels=keys)
    section.figures = ["Devices", "Recordings", "Inferences", "Failed", "p50", "p99", "Change", "Most changed layer"]
    for above, network in zip([None, *networks], networks, strict=False):
        inferences = network.inferences
        row: list[Cell] = [value or _NONE for value in network.group.values()]
        row += [f"{count:,}" for count in (network.devices, network.recordings, inferences.count)]
        row += [f"{inferences.failed:,}" if inferences.failed else ""]
        row += [duration(time) if inferences.count else "" for time in (inferences.p50_ns, inferences.p99_ns)]
        alike = above and all(above.group[key] == network.group[key] for key in keys[:-1])
        section.rows.append(row + (_change(above, network) if above and alike else ["", ""]))
    section.lines = [f"Changes are from the {keys[-1]} above. `layerscope diff --from` tells them from noise."]
    return section


def _change(before: Network, after: Network) -> list[Cell]:
    if not before.inferences.p50_ns or not after.inferences.count:
        return ["", ""]
    whole = after.inferences.p50_ns / before.inferences.p50_ns - 1
    layer, change = culprit(median_self_times(before), median_self_times(after), slower=whole >= 0)
    return [f"{whole:+.1%}", "" if layer is None else f"{after.titles()[layer]} {signed(change)}"]


def _side_by_side(networks: list[Network], by: str) -> Section:
    if len(networks) > _MOST_COLUMNS:
        return Section("", [f"Layers are shown for {_MOST_COLUMNS} groups at most; CSV and JSON have them for all."])
    weights, columns = Counter[object](), []
    names: dict[object, str] = dict(networks[0].titles().items())
    for network in networks:
        column: dict[object, int] = {}
        for name, _, _, layer, group in ranking(network):
            if layer and layer.count and not layer.kernel:
                column[layer.id] = layer.p50_ns
                weights[layer.id] += weight(layer)
            elif group:
                column[name], names[name] = weight(group) // max(network.inferences.with_layers, 1), name
                weights[name] += weight(group)
        columns.append(column)
    return Section(
        "",
        labels=["Layer, p50" if by == "layer" else f"{by.capitalize()}, mean in an inference"],
        figures=[printable(" ".join(value or _NONE for value in network.group.values())) for network in networks],
        rows=[
            [names[key], *(duration(column[key]) if key in column else "" for column in columns)]
            for key, _ in weights.most_common()
        ],
    )


def _outliers(title: str, networks: list[Network]) -> Iterator[Section]:
    found = [(network, outlier) for network in networks for outlier in network.outliers]
    # A device may be in several groups, and is compared within each.
    compared = sum(network.devices_compared for network in networks)
    among = "within the groups" if networks[1:] else f"of {compared:,} compared"
    if not found:
        yield from [Section("", [f"No device is an outlier, {among}."])] * bool(compared)
        return
    found.sort(key=lambda pair: -abs(math.log(max(pair[1].p50_ns, 1) / max(pair[1].usual_p50_ns, 1))))
    section = Section(f"Outliers of {title}", labels=["Device", *networks[0].group, "Layer"])
    section.figures = ["Inferences", "p50", "Usual", "Ratio", "Of that layer"]
    hidden = f", of which JSON has the other {len(found) - _MOST_OUTLIERS:,}" if found[_MOST_OUTLIERS:] else ""
    section.lines = [
        f"{plural(len(found), 'outlier')} {among}{hidden}. "
        f"To see the first: layerscope report {shlex.quote(found[0][1].recording)}"
    ]
    for network, outlier in found[:_MOST_OUTLIERS]:
        layer = "" if outlier.layer is None else network.titles()[outlier.layer]
        labels = [outlier.device, *(value or _NONE for value in network.group.values()), layer]
        times = duration(outlier.p50_ns), duration(outlier.usual_p50_ns)
        ratio = f"{outlier.p50_ns / max(outlier.usual_p50_ns, 1):,.2f}"
        section.rows.append([*labels, f"{outlier.inferences:,}", *times, ratio, signed(outlier.layer_ns) * bool(layer)])
    yield section
