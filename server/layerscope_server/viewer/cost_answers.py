"""What the viewer's page of efficiency and memory shows."""

import dataclasses

from layerscope_server.report.cost_model import Efficiency
from layerscope_server.report.cost_outline import describe_efficiency, describe_memory, parts_of, why_unknown
from layerscope_server.report.efficiency import peak_rate
from layerscope_server.report.model import Network
from layerscope_server.viewer.descriptions import Json
from layerscope_server.viewer.page_json import LIST_BYTES, page

_MOST_PARTS = 3
_MOST_MEMBERS = 200  # of a block


def costs_json(network: Network) -> Json:
    parts = [
        {"title": title, "lines": [why_unknown(part)], "efficiency": None}
        if part.efficiency is None
        else {
            "title": title,
            "lines": [line for lines in describe_efficiency(part, part.efficiency) for line in lines],
            "efficiency": _efficiency(part.efficiency),
        }
        for title, part in parts_of(network, None)[:_MOST_PARTS]
    ]
    holdings = page(network.memory.blocks if network.memory else [], 0, LIST_BYTES, _row)
    return {"parts": parts, "memory": {"lines": describe_memory(network), "blocks": holdings}}


def _efficiency(efficiency: Efficiency) -> Json:
    peaks, longest = efficiency.peaks, sorted(efficiency.layers, key=lambda rate: -rate.time_ns)
    dtypes = sorted({rate.dtype for rate in longest if rate.dtype in peaks.flops_per_second}, key=str) if peaks else []
    return {
        "total": _row(efficiency.total),
        "roofs": [[dtype, peak_rate(peaks, dtype)] for dtype in dtypes or [""]] if peaks else [],
        "bytes_per_second": peaks and peaks.bytes_per_second,
        "blocks": page(efficiency.blocks, 0, LIST_BYTES, _row),
        "dots": page([rate for rate in longest if rate.flops and rate.bytes], 0, LIST_BYTES, _row),
    }


def _row(row: object) -> Json:
    fields: Json = dataclasses.asdict(row)  # type: ignore[call-overload]
    return fields | {"layers": fields["layers"][:_MOST_MEMBERS]}
