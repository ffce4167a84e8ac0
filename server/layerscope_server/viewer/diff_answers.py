"""A comparison, in the shapes that the viewer's API gives it."""

import dataclasses
from collections.abc import Iterator

from layerscope_server.diff.model import Change, Diff, NetworkDiff, Source, Unmatched
from layerscope_server.diff.outline import about_its_times, method
from layerscope_server.text import each_once
from layerscope_server.viewer.comparisons import Comparison, Side
from layerscope_server.viewer.descriptions import Json
from layerscope_server.viewer.page_json import LIST_BYTES, block_keys, fitting, page

_LISTS = "layers", "replaced", "tree", "changed", "added", "removed", "moved"


def diff_json(diff: Diff, offset: int) -> Json:
    """The layers of every network, in one list."""
    return (
        page([row for network in diff.networks for row in _layers(network)], offset)
        | _remarks(diff)
        | {"inferences": fitting((dataclasses.asdict(network.inference) for network in diff.networks), LIST_BYTES)}
    )


def comparison_json(comparison: Comparison, part: int | None, network: str | None, offset: int) -> Json:
    """The whole of each network, and the rows of the one whose place is `part`, if there is one."""
    base, new, diff = comparison
    networks = fitting((_without_rows(diff, each) for each in diff.networks), 2 * LIST_BYTES)
    if part is None or part >= len(networks):
        part = max(range(len(networks)), key=lambda place: _interest(diff.networks[place], network), default=None)
    return (
        page([] if part is None else list(_rows(diff.networks[part])), offset)
        | _remarks(diff)
        | {
            "base": _side(base, diff.base),
            "new": _side(new, diff.new),
            "outcome": diff.outcome,
            "paired": diff.paired,
            "warmup": diff.warmup,
            "method": method(diff),
            "networks": networks,
            "part": part,
        }
    )


def _interest(network: NetworkDiff, wanted: str | None) -> tuple[bool, bool, int, int]:
    whole = network.inference
    is_wanted = network.name.removesuffix(f", {network.split}") == wanted
    fails = any(each.regressed for each in (*network.wholes, *network.changed))
    return is_wanted, fails, abs(whole.added_ns) * whole.has_changed, (whole.new_ns or 0) * whole.new_count


def _side(side: Side, sources: list[Source]) -> Json:
    return {"ids": list(side.sources), "by_terms": side.by_terms, "process": each_once(x.process for x in sources)}


def _remarks(diff: Diff) -> Json:
    sources = [
        (f"{role} {source.id}" if side[1:] else role, source)
        for role, side in (("Base", diff.base), ("New", diff.new))
        for source in side
    ]
    notes = [
        *(line for line in (*diff.undecided, *diff.unsettled) if not diff.summary.startswith(line)),
        *(f"Network added: {name}" for name in diff.added_networks),
        *(f"Network removed: {name}" for name in diff.removed_networks),
        *diff.notes,
        *(f"{side}: {note}" for side, source in sources for note in source.notes),
    ]
    return {
        "summary": diff.summary,
        "confidence": diff.confidence,
        "loss": "; ".join(f"{side}: {source.loss}" for side, source in sources if source.loss.count),
        "notes": fitting(notes, LIST_BYTES),
    }


def _without_rows(diff: Diff, network: NetworkDiff) -> Json:
    emptied = dataclasses.replace(network, layers=[], replaced=[], tree=[], changed=[], added=[], removed=[], moved=[])
    fields = {name: value for name, value in dataclasses.asdict(emptied).items() if name not in _LISTS}
    return fields | {"remarks": list(about_its_times(diff, network))}


def _rows(network: NetworkDiff) -> Iterator[Json]:
    """Each says which list it is in. The shortest lists come first, in case a reader stops early."""
    lists = {
        "changed": list(map(dataclasses.asdict, network.changed)),
        "tree": list(map(dataclasses.asdict, network.tree)),
        "layers": [*map(dataclasses.asdict, (*network.layers, *network.replaced)), *_unmatched(network)],
    }
    for name, rows in lists.items():
        keys = block_keys(row["name"] for row in rows)
        yield from (row | {"list": name, "key": key} for row, key in zip(rows, keys, strict=True))


def _unmatched(network: NetworkDiff) -> Iterator[Json]:
    def row(layer: Unmatched, verdict: str, side: str) -> Json:
        times = {"base_ns": None, "new_ns": None, f"{side}_ns": layer.time_ns, f"{side}_backend": layer.backend}
        about = {"network": network.name, "name": layer.name, "title": layer.title, "op": layer.op}
        place = {"compared_in": layer.compared_in, "is_shared_block": layer.is_shared_block}
        return about | times | place | {"share": layer.share, "verdict": verdict}

    yield from (row(layer, "added", "new") for layer in network.added)
    yield from (row(layer, "removed", "base") for layer in network.removed)


def _layers(network: NetworkDiff) -> list[Json]:
    """Clear changes first, and among them the ones that moved the most time."""
    changes: list[Change] = [*network.layers, *filter(None, [network.no_layer])]

    def rank(row: Json) -> tuple[bool, int]:
        return row["verdict"] in ("no_clear_change", "too_few"), -abs((row["new_ns"] or 0) - (row["base_ns"] or 0))

    return sorted([*map(dataclasses.asdict, changes), *_unmatched(network)], key=rank)
