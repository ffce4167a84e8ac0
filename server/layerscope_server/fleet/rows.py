"""The rows of `report --format csv`, with a column for each key of `--group-by`, and a row for each outlier."""

from collections.abc import Iterable, Iterator

from layerscope_server.fleet.model import Group, Report
from layerscope_server.render.answer import Row
from layerscope_server.report import rows as single


def columns(report: Report) -> list[str]:
    shared = [column for column in single.COLUMNS if column != "recording"]
    return [*(f"group.{key}" for key in report.group_by), *shared, "structure", "recordings", "devices"]


def rows(report: Report) -> Iterator[Row]:
    for network in report.networks:
        about = {"structure": network.structure, "recordings": network.recordings, "devices": network.devices}
        yield from _in(network.group, (row | about for row in single.network_rows(network.name, network, report.by)))
        for outlier in network.outliers:
            row = {"kind": "outlier", "network": network.name, "name": outlier.device, "structure": network.structure}
            yield from _in(network.group, [{**row, "count": outlier.inferences, "p50_ns": outlier.p50_ns}])
    for span in report.spans:
        yield from _in(span.group, [single.span_row(span)])
    for undescribed in report.undescribed:
        yield from _in(undescribed.group, single.undescribed_rows(undescribed))


def _in(group: Group, found: Iterable[Row]) -> Iterator[Row]:
    return (row | {f"group.{key}": value for key, value in group.items()} for row in found)
