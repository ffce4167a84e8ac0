"""How long the GPUs had nothing to do, during the selected steps of a trace."""

from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from layerscope_protocol.costs.cost import decode_facts
from layerscope_protocol.torch_trace import GPU_BUSY, GPU_IDLE, GPUS
from layerscope_server.query.marked import can_read, selected_inferences
from layerscope_server.query.measurements import Measurements
from layerscope_server.query.selection import Selection
from layerscope_server.text import duration


def idle_notes(selection: Selection, measured: Measurements) -> Iterator[str]:
    declared = (network for member in measured.members for network in member.definitions.networks)
    counts = [found for each in declared if (found := decode_facts(each.facts or ()).get(GPUS))]
    if not counts or not can_read(measured):
        return
    [cohort], times = measured.cohorts, defaultdict[int, list[float]](lambda: [0.0, 0.0])
    for id_, part in selected_inferences(selection, measured, [GPU_BUSY, GPU_IDLE]):
        for at, key in enumerate((GPU_BUSY, GPU_IDLE)):
            times[id_][at] += np.nansum(part.work.column(key).numbers()[part.places])
    subject = "The GPU was" if all(count == 1 for count in counts) else "On average, a GPU was"
    for id_, (busy, idle) in times.items():
        if id_ in cohort.networks and 0 < busy + idle < np.inf:
            name = f"{cohort.networks[id_].common.name}: " * (len(cohort.networks) > 1)
            share = f"{idle / (busy + idle):.1%} of the time"
            yield f"{name}{subject} idle for {duration(idle)}, {share}, and busy for {duration(busy)}."
