"""The rows of `report --format csv`, with a column for each key of `--group-by`, and a row for each outlier."""

import csv
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any, TextIO

from layerscope_server.fleet.model import Group, Report
from layerscope_server.report import rows as single
from layerscope_server.report.model import Undescribed
from layerscope_server.text import spreadsheet_text


def write(report: Report, file: TextIO) -> None:
    shared = [column for column in single.COLUMNS if column != "recording"]
    columns = [*(f"group.{key}" for key in report.group_by), *shared, "structure", "recordings", "devices"]
    writer = csv.DictWriter(file, columns, lineterminator="\n")
    writer.writeheader()
    for group, row in _rows(report):
        row |= {f"group.{key}": value for key, value in group.items()}
        writer.writerow({key: spreadsheet_text(cell) if isinstance(cell, str) else cell for key, cell in row.items()})


def _rows(report: Report) -> Iterator[tuple[Group, dict[str, object]]]:
    def rows(**only: object) -> Iterator[dict[str, object]]:
        part: Any = SimpleNamespace(**{"networks": [], "spans": [], "undescribed": Undescribed()} | only, by=report.by)
        return single.rows_of(part)

    for network in report.networks:
        about = {"structure": network.structure, "recordings": network.recordings, "devices": network.devices}
        yield from ((network.group, row | about) for row in rows(networks=[network]))
        for outlier in network.outliers:
            row = {"kind": "outlier", "network": network.name, "name": outlier.device, "structure": network.structure}
            yield network.group, {**row, "count": outlier.inferences, "p50_ns": outlier.p50_ns}
    for span in report.spans:
        yield from ((span.group, row) for row in rows(spans=[span]))
    for own in report.undescribed:
        yield from ((own.group, row) for row in rows(undescribed=own))
