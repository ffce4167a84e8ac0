"""What can be said of a network whose layers have only mean times."""

from collections.abc import Iterator

from layerscope_server.query.averages import averages_in
from layerscope_server.query.recording import OpenRecording
from layerscope_server.text import duration

_NAMED = 3


def notes(recording: OpenRecording) -> Iterator[str]:
    names = recording.definitions.network_names()
    for network, means in averages_in(recording.definitions).items():
        unknown = "which layer made one slow" if recording.snapshot.inferences else "which were slow, or why"
        yield f"{names[network]} has only means over its inferences, so nothing tells {unknown}."
        slowest = sorted(means.layers, key=lambda layer: -layer.self_ns)[:_NAMED]
        if whole := means.mean_ns:
            shares = ", ".join(f"{each.self_ns / whole:.0%} in {each.declared.name}" for each in slowest)
            yield f"On average its layers take {duration(whole)}: {shares}. `layerscope report` has them all."
