"""What a fleet's report says to a person."""

import functools
import itertools
import math
import shlex
from collections import Counter
from collections.abc import Iterator

from layerscope_server.fleet import rows as csv_rows
from layerscope_server.fleet.culprits import culprit
from layerscope_server.fleet.model import Group, Network, Report
from layerscope_server.query.durations import Times
from layerscope_server.query.tree import with_insides
from layerscope_server.render.answer import Answer
from layerscope_server.render.sections import Cell, Section, closing, with_the_rest
from layerscope_server.render.showing import SCREEN, Outline, Showing
from layerscope_server.report import outline as single
from layerscope_server.report.model import median_self_times, ranking, weight
from layerscope_server.report.tables import add_layers
from layerscope_server.text import duration, plural, printable, signed

_MOST_COLUMNS, _MOST_OUTLIERS, _MOST_NOTES = 8, 20, 20  # JSON has them all
_MOST_ROWS = 24  # of layers, with no flags
_NONE = "(none)"


def present(report: Report, showing: Showing = SCREEN) -> Answer:
    return Answer(
        report,
        functools.partial(_sections, report, showing),
        columns=csv_rows.columns(report),
        rows=functools.partial(csv_rows.rows, report),
        asides=([f"Loss: {report.loss}"] if report.loss.count else []) + report.notes,
        narrow=not showing.everything and not report.group_by,
    )


def _sections(report: Report, showing: Showing) -> Iterator[Section]:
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
            yield _side_by_side(own, report.by, showing)
        else:
            yield from _whole(title, own[0], report.by, showing)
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


def _whole(title: str, network: Network, by: str, showing: Showing) -> Iterator[Section]:
    section, inferences = Section(_within(title, network.group)), network.inferences
    section.lines = [
        f"{plural(inferences.count, 'inference')} in {plural(network.recordings, 'recording')} "
        f"from {plural(network.devices, 'device')}" + (f", {inferences.failed:,} failed" if inferences.failed else ""),
        *single.describe_coverage(network),
    ]
    if inferences.count:
        times = {} if inferences.p50_ns else {"mean": inferences.mean_ns}
        times |= {"p50": inferences.p50_ns, "p99": inferences.p99_ns, "max": inferences.max_ns}
        times |= {"mean of the first": inferences.first_ns, "mean load": network.load_ns}
        section.lines.insert(1, ", ".join(f"{name} {duration(time)}" for name, time in times.items() if time))
    yield add_layers(section, network, by, showing, most=_MOST_ROWS)
    if network.findings:
        yield Section("Findings", [finding.text for finding in network.findings])


def _cohorts(title: str, networks: list[Network]) -> Section:
    """Each row is set against the one above, if only the last key differs."""
    keys = list(networks[0].group)
    section = Section(title, labels=keys)
    section.figures = ["Devices", "Recordings", "Inferences", "Failed", "Mean", "p50", "p99", "Change"]
    section.figures.append("Most changed layer")
    has_means = any(network.averages for network in networks)
    for above, network in zip([None, *networks], networks, strict=False):
        inferences = network.inferences
        row: list[Cell] = [value or _NONE for value in network.group.values()]
        row += [f"{count:,}" for count in (network.devices, network.recordings, inferences.count)]
        row += [f"{inferences.failed:,}" if inferences.failed else ""]
        row += [duration(inferences.mean_ns) if inferences.count and has_means else ""]
        row += [duration(time) if inferences.count else "" for time in (inferences.p50_ns, inferences.p99_ns)]
        alike = above and all(above.group[key] == network.group[key] for key in keys[:-1])
        section.rows.append(row + (_change(above, network) if above and alike else ["", ""]))
    section.lines = [f"Changes are from the {keys[-1]} above. `layerscope diff --from` tells them from noise."]
    return section


def _change(before: Network, after: Network) -> list[Cell]:
    if not before.inferences.typical_ns or not after.inferences.count:
        return ["", ""]
    both = before.inferences, after.inferences
    earlier, later = (each.p50_ns if all(x.p50_ns for x in both) else each.mean_ns for each in both)
    whole = later / max(earlier, 1) - 1
    layer, change = culprit(median_self_times(before), median_self_times(after), slower=whole >= 0)
    return [f"{whole:+.1%}", "" if layer is None else f"{after.titles()[layer]} {signed(change)}"]


def _side_by_side(networks: list[Network], by: str, showing: Showing) -> Section:
    if len(networks) > _MOST_COLUMNS:
        return Section("", [f"Layers are shown for {_MOST_COLUMNS} groups at most; CSV and JSON have them for all."])
    headings = [printable(" ".join(value or _NONE for value in network.group.values())) for network in networks]
    room = _MOST_ROWS if showing.fits_a_screen else showing.top and showing.top + 1
    if by == "layer" and not showing.is_ranking and any(network.is_nested for network in networks):
        rows = _trees_side_by_side(networks, room, showing.depth)
        return Section("", labels=["Layer, mean total in an inference"], figures=headings, rows=rows)
    weights, columns, has_means = Counter[object](), [], any(network.averages for network in networks)
    names: dict[object, str] = dict(networks[0].titles().items())
    for network in networks:
        column: dict[object, int] = {}
        for name, _, _, layer, group in ranking(network):
            if layer and layer.count and not layer.kernel:
                column[layer.id] = layer.mean_ns if has_means else layer.p50_ns
                weights[layer.id] += weight(layer)
            elif group:
                column[name], names[name] = weight(group) // max(network.inferences.with_layers, 1), name
                weights[name] += weight(group)
        columns.append(column)
    rows = [
        [names[key], *(duration(column[key]) if key in column else "" for column in columns)]
        for key, _ in weights.most_common()
    ]
    of_layers = "Layer, mean" if has_means else "Layer, p50"
    label = of_layers if by == "layer" else f"{by.capitalize()}, mean in an inference"
    return Section("", labels=[label], figures=headings, rows=with_the_rest(rows)(room))


def _trees_side_by_side(networks: list[Network], room: int | None, depth: int | None) -> list[list[Cell]]:
    """In the tree of the cohort in which the most layers ran."""
    tree = max((network.tree for network in networks), key=lambda own: sum(len(branch.layers) for branch in own))
    depths, columns = [branch.depth for branch in tree], []
    for network in networks:
        count = max(network.inferences.with_layers, 1)
        means = {layer.id: layer.self_ns / count for layer in network.layers if not layer.kernel}
        columns.append(with_insides(depths, [sum(means.get(id_, 0) for id_ in branch.layers) for branch in tree]))
    rows: list[list[Cell]] = []
    for line in Outline(depths, list(map(sum, zip(*columns, strict=True)))).lines(room, depth):
        times, first = (sum(column[place] for place in line.places) for column in columns), tree[line.places[0]]
        rows.append([line.title(first.label, first.twins), *(duration(time) if time else "" for time in times)])
    return rows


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
