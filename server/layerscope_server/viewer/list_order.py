"""Sorts the whole list of recordings by one of its columns, before it is cut into pages."""

import re
from collections.abc import Callable
from datetime import datetime
from typing import Any

from layerscope_server.viewer.descriptions import Json

COUNTED = ("inferences", "spans", "rate", "loss")
"""These are null until a recording has been counted."""


def _naturally(text: str | None) -> list[str | int] | None:
    """So `run9` comes before `run10`."""
    if text is None:
        return None
    return [int(part) if place % 2 else part for place, part in enumerate(re.split(r"([0-9]{1,18})", text.lower()))]


_KEYS: dict[str, Callable[[Json], Any]] = {
    "state": lambda row: "paused" if row["paused"] else row["state"],
    "process": lambda row: _naturally(row["process"] or "unnamed process"),
    "network_names": lambda row: _naturally(", ".join(row["network_names"]) or None),
    "id": lambda row: row["id"],
    "host": lambda row: _naturally(row["host"]),
    "software": lambda row: _naturally(row["software"]),
    "tags": lambda row: _naturally(" ".join(f"{key}={value}" for key, value in row["tags"].items())),
    "started": lambda row: row["started"] and datetime.fromisoformat(row["started"]),
    "inferences": lambda row: row["inferences"],
    "spans": lambda row: row["spans"],
    "rate": lambda row: row["rate"],
    "loss": lambda row: _naturally(row["loss"]),
}
ORDERS = [f"{sign}{name}" for name in _KEYS for sign in ("", "-")]


def in_order(rows: list[Json], order: str) -> list[Json]:
    """`order` is a field, after a `-` for descending. Rows that lack it come last, and equal ones keep their order."""
    if not order:
        return rows
    keyed = [(_KEYS[order.lstrip("-")](row), row) for row in rows]
    known = sorted((pair for pair in keyed if pair[0] is not None), key=lambda pair: pair[0], reverse=order[0] == "-")
    return [row for _, row in known] + [row for key, row in keyed if key is None]
