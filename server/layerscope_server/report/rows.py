"""One row for each network's inferences, each layer or group, and each named span, in nanoseconds."""

import csv
import dataclasses
from collections.abc import Iterator, Sequence
from typing import TextIO

from layerscope_server.report.model import Report, Times, ranking
from layerscope_server.text import spreadsheet_text

_TIMES = [field.name for field in dataclasses.fields(Times)]
COLUMNS = ["kind", "network", "name", "backend", "op", "share", *_TIMES, "recording", "device_ns", "shapes"]


def write(reports: Sequence[Report], file: TextIO) -> None:
    writer = csv.DictWriter(file, COLUMNS, lineterminator="\n")
    writer.writeheader()
    for report in reports:
        for row in rows_of(report):
            row["recording"] = report.recording.id
            writer.writerow(
                {key: spreadsheet_text(cell) if isinstance(cell, str) else cell for key, cell in row.items()}
            )


def rows_of(report: Report) -> Iterator[dict[str, object]]:
    for network in report.networks:
        yield {"kind": "inference", "network": network.name, **_times(network.inferences)}
        for name, self_ns, fraction, layer, group in ranking(network):
            share = "" if fraction is None else f"{fraction:.6f}"
            row: dict[str, object] = {"kind": "other", "network": network.name, "name": name, "share": share}
            if layer:
                row |= {"kind": "kernel" if layer.kernel else "layer", "backend": layer.backend, "op": layer.op}
                yield row | _times(layer) | {"device_ns": layer.device_ns, "shapes": layer.shapes}
            elif group:
                yield row | {"kind": report.by, "count": group.count, "self_ns": self_ns, "device_ns": group.device_ns}
            else:
                yield row | {"self_ns": self_ns}
    for span in report.spans:
        yield {"kind": "span", "name": span.name, **_times(span)}
    for name in "inferences", "executions":
        if (times := getattr(report.undescribed, name)).count:
            yield {"kind": "undescribed", "name": name, **_times(times)}


def _times(times: Times) -> dict[str, object]:
    return {name: getattr(times, name) for name in _TIMES}
