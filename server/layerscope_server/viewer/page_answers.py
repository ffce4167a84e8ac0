"""The answers of `explain` and `diff`, in the shape that the viewer shows."""

import dataclasses
from collections.abc import Iterator
from typing import Any

from layerscope_server.diff.model import Diff, NetworkDiff
from layerscope_server.explain.model import Explanation
from layerscope_server.explain.outline import inference_section
from layerscope_server.viewer.page_json import LIST_BYTES, fitting, page


def explanation_json(explanation: Explanation) -> dict[str, Any]:
    """Of one inference. The lines are those that the command line prints, but for the attributes, shown elsewhere."""
    found = [(network, inference) for network in explanation.networks for inference in network.inferences]
    return {
        "lines": [
            line for _, each in found for line in inference_section(dataclasses.replace(each, attributes={})).lines
        ],
        "causes": [dataclasses.asdict(cause) for _, inference in found for cause in inference.causes],
        "shifts": [{"number": shift.number, "text": shift.text} for network, _ in found for shift in network.shifts],
        "loss": str(explanation.loss),
        "notes": fitting(explanation.notes, LIST_BYTES),
    }


def diff_json(diff: Diff, offset: int) -> dict[str, Any]:
    sources = [("Base", source) for source in diff.base] + [("New", source) for source in diff.new]
    notes = [
        *(line for line in diff.undecided if line != diff.summary),
        *(f"Network added: {name}" for name in diff.added_networks),
        *(f"Network removed: {name}" for name in diff.removed_networks),
        *diff.notes,
        *(f"{side}: {note}" for side, source in sources for note in source.notes),
    ]
    return page([row for network in diff.networks for row in _changes(network)], offset) | {
        "summary": diff.summary,
        "confidence": diff.confidence,
        "inferences": fitting((dataclasses.asdict(network.inference) for network in diff.networks), LIST_BYTES),
        "loss": "; ".join(f"{side}: {source.loss}" for side, source in sources if source.loss.count),
        "notes": fitting(notes, LIST_BYTES),
    }


def _changes(network: NetworkDiff) -> Iterator[dict[str, Any]]:
    """Clear changes first, and among them the ones that moved the most time."""
    rows = [dataclasses.asdict(change) for change in (*network.layers, network.no_layer) if change]
    for verdict, side, layers in ("added", "new", network.added), ("removed", "base", network.removed):
        for layer in layers:
            times = {"base_ns": None, "new_ns": None, f"{side}_ns": layer.time_ns, f"{side}_backend": layer.backend}
            about = {"network": network.name, "name": layer.name, "title": layer.title, "op": layer.op}
            rows.append(about | times | {"share": layer.share, "verdict": verdict})

    def rank(row: dict[str, Any]) -> tuple[bool, int]:
        return row["verdict"] in ("no_clear_change", "too_few"), -abs((row["new_ns"] or 0) - (row["base_ns"] or 0))

    return iter(sorted(rows, key=rank))
