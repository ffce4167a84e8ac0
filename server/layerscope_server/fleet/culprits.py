"""Which layer accounts for a difference between medians. A mean would blame whichever layer had stalled."""

from collections.abc import Mapping


def culprit(before: Mapping[int, float], after: Mapping[int, float], *, slower: bool) -> tuple[int | None, int]:
    """The layer that moved furthest in the whole's direction, if any did, and by how much."""
    sign = 1 if slower else -1
    changes = {layer: round(time - before[layer]) for layer, time in after.items() if layer in before}
    along = (pair for pair in changes.items() if sign * pair[1] > 0)
    return max(along, key=lambda pair: abs(pair[1]), default=(None, 0))
