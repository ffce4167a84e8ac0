"""The views that every question reads. Each is defined here alone, for any source and either engine.

| View | Holds |
|---|---|
| `stored_spans`, `samples` | The parts' own rows |
| `spans` | Those spans, put right, with `self_ns` |
| `inferences` | Each inference, with its `number` in its network |
| `selected` | The spans that a `Selection` asks for. `narrowing.py` defines it |

The indexer pairs a span with its parent while that is open. A span that is recorded afterwards, as all of ONNX
Runtime's are, is stored with no network, may lack its inference, and has not lessened its parent's self time. The
stored rows cannot tell it from every other span, so all that might be such are called loose, and worked out again.
"""

from collections.abc import Sequence
from typing import NamedTuple

from layerscope_server.query.definitions import Definitions
from layerscope_server.query.engine import Engine
from layerscope_server.timeline.codes import SpanKind

INFERENCE, EXECUTION, NAMED, LOAD = (int(kind) for kind in SpanKind)
LOOSE = "parent != -1 AND (network = -1 OR layer = -1)"
_DEEPEST = 64  # it also ends a circle of parents, which only a damaged stream has

_LOOSE_SPANS = f"SELECT r, id, kind, network, inference, parent FROM stored_spans WHERE {LOOSE}"
# The time in which at least one child ran. A device works beside the host, so it takes none from a host's layer.
_COVERED = f"""
    WITH parents AS (
        SELECT p.r AS r, p.id AS id, kind, device_time, start_ns, duration_ns, children_ns
        FROM stored_spans AS p JOIN (SELECT DISTINCT r, parent FROM loose) AS l ON p.r = l.r AND p.id = l.parent
    ), children AS (
        SELECT p.r AS r, p.id AS id, p.children_ns AS stored_ns, greatest(c.start_ns - p.start_ns, 0) AS since_ns,
               least(c.start_ns + c.duration_ns - p.start_ns, p.duration_ns) AS until_ns
        FROM stored_spans AS c JOIN parents AS p ON c.r = p.r AND c.parent = p.id
        WHERE c.device_time <= p.device_time OR p.kind NOT IN ({EXECUTION}, {NAMED})
    ), apart AS (
        SELECT r, id, stored_ns, until_ns,
               greatest(since_ns, coalesce(max(until_ns) OVER (
                   PARTITION BY r, id ORDER BY since_ns, until_ns ROWS BETWEEN UNBOUNDED PRECEDING AND 1 PRECEDING
               ), 0)) AS new_from_ns
        FROM children
    ), totals AS (
        SELECT r, id, max(stored_ns) AS before_ns,
               CAST(sum(CASE WHEN until_ns > new_from_ns THEN until_ns - new_from_ns ELSE 0 END) AS BIGINT)
                   AS covered_ns
        FROM apart GROUP BY r, id
    )
    SELECT r, id, covered_ns FROM totals WHERE covered_ns > before_ns
"""
# A late span is in its parent's inference, and so is whatever is inside it.
_PLACED = f"""
    WITH RECURSIVE descent AS (
        SELECT c.r AS r, c.id AS id, p.inference AS placed_in, c.inference AS stored_in, CAST(1 AS BIGINT) AS depth
        FROM stored_spans AS p JOIN loose AS c ON p.r = c.r AND p.id = c.parent
        WHERE p.network != -1 AND p.inference != -1 AND c.network = -1 AND c.kind IN ({EXECUTION}, {NAMED})
        UNION ALL
        SELECT DISTINCT c.r, c.id, d.placed_in, c.inference, d.depth + 1
        FROM loose AS c JOIN descent AS d ON c.r = d.r AND c.parent = d.id
        WHERE c.network = -1 AND c.kind IN ({EXECUTION}, {NAMED}) AND d.depth < {_DEEPEST}
    )
    SELECT r, id, min(placed_in) AS inference FROM descent WHERE placed_in != stored_in GROUP BY r, id
"""


class _Amendment(NamedTuple):
    """One column of `spans`, as it is stored and as it is with a table joined in."""

    stored: str
    amended: str
    join: str


_AMENDMENTS = {
    "adoptions": _Amendment("s.layer", "coalesce(a.layer, s.layer)", "adoptions AS a ON s.r = a.r AND s.layer = a.id"),
    "placed": _Amendment(
        "s.inference", "coalesce(p.inference, s.inference)", "placed AS p ON s.r = p.r AND s.id = p.id"
    ),
    "covered": _Amendment(
        "s.children_ns", "coalesce(c.covered_ns, s.children_ns)", "covered AS c ON s.r = c.r AND s.id = c.id"
    ),
}
_UNCHANGED = ("r", "kind", "failed", "device_time", "id", "network", "parent", "thread", "task")
SPAN_FIELDS = (*_UNCHANGED, "layer", "inference", "start_ns", "duration_ns", "self_ns")

_INFERENCES = f"""
    SELECT *, CAST(row_number() OVER (PARTITION BY r, network ORDER BY start_ns, id) AS BIGINT) AS number
    FROM spans WHERE kind = {INFERENCE}
"""


class Looseness(NamedTuple):
    """Whether any span is loose, and whether any needs amending. Summaries know, which saves looking."""

    loose: bool
    amended: bool


def define_views(
    engine: Engine, definitions: Sequence[Definitions], known: Looseness | None = None, *, lazily: bool = False
) -> Looseness:
    """Needs `stored_spans`, whose `r` is a position in `definitions`. With `lazily`, no span is read yet."""
    loose = known.loose if known else has_loose(engine, "stored_spans")
    adoptions = [(r, *pair) for r, each in enumerate(definitions) for pair in each.adoptions.items()]
    needed = set()
    if adoptions:
        engine.give("adoptions", ["r", "id", "layer"], adoptions)
        needed.add("adoptions")
    if known.amended if known else loose:
        engine.define("loose", _LOOSE_SPANS)
        for name, query in ("covered", _COVERED), ("placed", _PLACED):
            (engine.define if lazily else engine.keep)(name, query)
            if lazily or engine.tuples(f"SELECT 1 FROM {name} LIMIT 1"):
                needed.add(name)
    engine.define("spans", _spans(needed))
    engine.define("inferences", _INFERENCES)
    return Looseness(loose, bool(needed - {"adoptions"}))


def guests_in(view: str) -> str:
    """The inferences and loads that ran inside the inferences of `view`. Each counts for as long as its parent ran."""
    return f"""
        SELECT p.r AS r, p.inference AS inference, p.network AS host_network, g.network AS network, g.parent AS parent,
               g.start_ns AS start_ns, g.duration_ns AS duration_ns,
               greatest(
                   least(g.start_ns + g.duration_ns, p.start_ns + p.duration_ns) - greatest(g.start_ns, p.start_ns), 0
               ) AS inside_ns
        FROM {view} AS p JOIN (
            SELECT r, parent, network, start_ns, duration_ns FROM stored_spans
            WHERE kind IN ({INFERENCE}, {LOAD}) AND layer = -1 AND parent != -1
        ) AS g ON p.r = g.r AND p.id = g.parent
        WHERE p.inference != -1
    """


def has_loose(engine: Engine, view: str) -> bool:
    return bool(engine.tuples(f"SELECT 1 FROM {view} WHERE {LOOSE} LIMIT 1"))


def _spans(needed: set[str]) -> str:
    """A join that nothing needs is left out, as it would keep a filter from skipping row groups."""
    layer, inference, children = (each.amended if name in needed else each.stored for name, each in _AMENDMENTS.items())
    joins = " ".join(f"LEFT JOIN {each.join}" for name, each in _AMENDMENTS.items() if name in needed)
    return f"""
        SELECT {", ".join(f"s.{name} AS {name}" for name in _UNCHANGED)}, {layer} AS layer, {inference} AS inference,
               s.start_ns AS start_ns, s.duration_ns AS duration_ns, s.duration_ns - {children} AS self_ns
        FROM stored_spans AS s {joins}
    """
