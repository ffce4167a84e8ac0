"""The answer of `explain`, in the shape that the viewer shows."""

import dataclasses

from layerscope_server.explain.model import MAIN_CAUSE, BlockCause, Explanation
from layerscope_server.explain.outline import inference_section
from layerscope_server.query.tree import with_insides
from layerscope_server.viewer.descriptions import Json
from layerscope_server.viewer.page_json import LIST_BYTES, block_keys, fitting


def explanation_json(explanation: Explanation) -> Json:
    """Of one inference. The lines are those that the command line prints, but for the attributes, shown elsewhere."""
    found = [(network, inference) for network in explanation.networks for inference in network.inferences]
    causes = [cause for _, inference in found for cause in inference.causes]
    return {
        "lines": [
            line for _, each in found for line in inference_section(dataclasses.replace(each, attributes={})).lines
        ],
        "usual_ns": next((inference.usual_ns for _, inference in found), None),
        "causes": list(map(dataclasses.asdict, causes)),
        "has_main_cause": any(cause.share >= MAIN_CAUSE for cause in causes),
        "tree": _tree([block for _, inference in found for block in inference.tree]),
        "shifts": [{"number": shift.number, "text": shift.text} for network, _ in found for shift in network.shifts],
        "loss": str(explanation.loss),
        "notes": fitting(explanation.notes, LIST_BYTES),
    }


def _tree(blocks: list[BlockCause]) -> list[Json]:
    """Of one that is too large, the blocks that lead to the most excess."""
    keys = block_keys(block.name for block in blocks)
    rows = [dataclasses.asdict(block) | {"key": key} for block, key in zip(blocks, keys, strict=True)]
    weights = with_insides([block.depth for block in blocks], [abs(block.share) for block in blocks], max)
    ranked = sorted(range(len(rows)), key=lambda place: -weights[place])
    room = len(fitting((rows[place] for place in ranked), LIST_BYTES))
    return [rows[place] for place in sorted(ranked[:room])]
