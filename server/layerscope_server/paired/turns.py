"""How many inferences make a turn."""

_TURN_SECONDS = 0.02
"""Short enough for the machine to stay as it is, and long enough for a small model to run with a warm cache."""
_MOST = 1000


def next_turn(inferences: int, seconds: float) -> int:
    """From how long the slowest took for its last."""
    return max(min(int(inferences * _TURN_SECONDS / max(seconds, 1e-9)), 4 * inferences, _MOST), 1)
