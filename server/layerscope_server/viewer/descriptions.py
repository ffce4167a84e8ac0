"""A row of the list of recordings, which is also the heading of a recording's pages."""

from collections.abc import Sequence
from typing import Any

from layerscope_server.collector.commanded import Commanded
from layerscope_server.query.caveats import Loss
from layerscope_server.store.manifest import Manifest
from layerscope_server.store.recording import Recording
from layerscope_server.store.snapshot import Snapshot
from layerscope_server.text import each_once

Json = dict[str, Any]


def described(name: str, manifest: Manifest) -> Json:
    """Before anything is counted."""
    return {
        "id": name,
        "state": manifest.state,
        "paused": False,
        "started": manifest.started.isoformat(timespec="seconds"),
        **{field: getattr(manifest, field) for field in ("process", "pid", "software", "host", "tags")},
        **dict.fromkeys(("inferences", "spans", "rate", "loss")),
    }


def is_paused(recording: Recording, state: str) -> bool:
    return state == "live" and Commanded.read(recording).paused


def counted(snapshots: Sequence[Snapshot]) -> Json:
    is_unknown = any(each.summary.has_only_means for each in snapshots)
    return {
        "inferences": None if is_unknown else sum(each.inferences for each in snapshots),
        "spans": sum(each.spans for each in snapshots),
        "loss": str(Loss.of(snapshots)),
    }


def listed(name: str, snapshots: Sequence[Snapshot]) -> Json:
    """Of several recordings, it has the sums, each text that differs, and the tags that all share."""
    manifests = [each.manifest for each in snapshots]
    earliest = min(manifests, key=lambda manifest: manifest.started_unix_ns)
    row = described(name, earliest) | counted(snapshots)
    row |= {field: each_once(getattr(each, field) for each in manifests) for field in ("process", "software")}
    row["host"] = each_once(each.host or "" for each in manifests) or None
    row["pid"] = earliest.pid if all(each.pid == earliest.pid for each in manifests) else 0
    row["tags"] = {
        key: value for key, value in earliest.tags.items() if all(m.tags.get(key) == value for m in manifests)
    }
    row["state"] = "merged" if snapshots[1:] else snapshots[0].state
    return row if all(each.stored for each in snapshots) else row | {"started": None}
