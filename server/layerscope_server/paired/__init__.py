"""Compares models or commands by letting them take turns, round after round, so that all meet the same machine."""
