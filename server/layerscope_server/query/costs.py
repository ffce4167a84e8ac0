"""What the selected runs of each layer cost, and what the selected inferences say of their memory.

A run's own attributes come first. Then comes what its layer cost in an inference with the same inputs, or else an
estimate from inputs of other sizes, and last what the layer was declared with.
"""

import functools
from collections.abc import Mapping, Sequence

import numpy as np

from layerscope_protocol.attributes import Key
from layerscope_protocol.costs.cost import INPUT_KEYS, LARGEST, VARYING
from layerscope_server.query.attribute_views import define_attributes
from layerscope_server.query.averages import MeanNetwork
from layerscope_server.query.cost_tables import CostTable, Runs, depends_on_inputs
from layerscope_server.query.database import Database
from layerscope_server.query.definitions import DeclaredLayer
from layerscope_server.query.durations import Array, rows_by
from layerscope_server.query.measurements import Cohort, MeasuredNetwork, Measurements, Member
from layerscope_server.query.views import EXECUTION, INFERENCE
from layerscope_server.store.snapshot import Snapshot

_OWN_KEYS = Key.FLOPS, Key.BYTES, Key.ACTIVATIONS
_OF_INFERENCES = Key.CACHE, Key.COUNTING


def _text(key: str) -> str:
    return f"coalesce(any_value(value) FILTER (key = '{key}'), '')"


def _number(key: str) -> str:
    number = "TRY_CAST(value AS DOUBLE)"
    return f"any_value({number}) FILTER (key = '{key}' AND {number} BETWEEN 0 AND {LARGEST})"


def _having(keys: Sequence[str]) -> str:
    return f"FROM own_attributes WHERE list_contains({[*map(str, keys)]}, key) GROUP BY r, id"


_INPUTS = f"""
    SELECT r, id, text, dense_rank() OVER (ORDER BY text) AS code
    FROM (SELECT r, id, concat_ws('|', {", ".join(map(_text, INPUT_KEYS))}) AS text {_having(INPUT_KEYS)})
"""
_NO_INPUTS = "|" * (len(INPUT_KEYS) - 1)
_OWN = f"SELECT r, id, {', '.join(f'{_number(key)} AS {key}' for key in VARYING)} {_having(VARYING)}"
_RUNS = f"""
    SELECT s.r AS r, s.layer AS layer, coalesce(i.code, 0) AS code, coalesce(s.device_time, 0) = 1 AS is_device_time,
           d.inference IS NOT NULL AS beside_device,
           {", ".join(f"coalesce(o.{key}, -1) AS {key}" for key in VARYING)},
           1::BIGINT AS runs, s.self_ns::DOUBLE AS self_ns
    FROM selected s LEFT JOIN inputs i ON i.r = s.r AND i.id = s.inference
    LEFT JOIN own_costs o ON o.r = s.r AND o.id = s.id
    LEFT JOIN with_device d ON d.r = s.r AND d.inference = s.inference
    WHERE s.kind = {EXECUTION} AND s.layer IS NOT NULL
"""
_LIKE_RUNS = f"SELECT * REPLACE (count(*) AS runs, sum(self_ns) AS self_ns) FROM ({_RUNS}) GROUP BY ALL"
_MOST_GROUPS, _BATCH = 500_000, 100_000  # With more, grouping would take much memory and save little.
_MOST_KEPT = 16
# From one step of a sequence to its next, since a cache may also hold an encoder's output, which does not grow.
_CACHES = f"""
    WITH given AS (
        SELECT r, id, {", ".join(f"{_number(key)} AS {key}" for key in (*_OF_INFERENCES, Key.CONTEXT, Key.BATCH))}
        {_having([*_OF_INFERENCES, Key.CONTEXT, Key.BATCH])}
    ), steps AS (
        SELECT r, network, cache_bytes, counting_ns,
               CASE WHEN context = lag(context) OVER w + 1 AND batch = lag(batch) OVER w AND batch >= 1
                    THEN (cache_bytes - lag(cache_bytes) OVER w) / batch END AS growth
        FROM (FROM selected WHERE kind = {INFERENCE}) JOIN given USING (r, id)
        WINDOW w AS (PARTITION BY r, network, thread, task ORDER BY start_ns)
    )
    SELECT r, network, max(cache_bytes), mode(growth), count(counting_ns), coalesce(sum(counting_ns), 0)
    FROM steps GROUP BY r, network
"""
_BUSY = f"""
    SELECT r, network, sum(greatest(end_ns - greatest(start_ns, before_ns), 0)) FROM (
        SELECT r, network, start_ns, start_ns::HUGEINT + duration_ns AS end_ns, max(end_ns) OVER (
            PARTITION BY r, network ORDER BY start_ns ROWS BETWEEN UNBOUNDED PRECEDING AND 1 PRECEDING
        ) AS before_ns
        FROM selected WHERE kind = {INFERENCE}
    ) GROUP BY r, network
"""


def has_costs(members: Sequence[Member]) -> bool:
    declared = (layer.facts for each in members for layer in each.definitions.layers.values())
    return any(declared) or _have(members, _OWN_KEYS)


def has_figures_of_inferences(members: Sequence[Member]) -> bool:
    return _have(members, _OF_INFERENCES)


def _have(members: Sequence[Member], keys: Sequence[Key]) -> bool:
    return any(each.extent.snapshot.has_key(key) for each in members for key in keys)


def add_costs(database: Database, measured: Measurements, *, of_layers: bool) -> None:
    """Needs `selected`, and one cohort."""
    members, [cohort] = measured.members, measured.cohorts
    snapshots: list[Snapshot] = [each.extent.snapshot for each in members]
    define_attributes(database, snapshots)
    for r, own_id, cache, growth, counted, counting_ns in (
        database.tuples(_CACHES) if has_figures_of_inferences(members) else ()
    ):
        if network := _network_of(members[r], own_id, cohort):
            network.cache_bytes = max(filter(None, (network.cache_bytes, cache and int(cache))), default=None)
            network.cache_growth = network.cache_growth if growth is None else max(int(growth), 0)
            network.counted, network.counting_ns = network.counted + counted, network.counting_ns + int(counting_ns)
    if not of_layers:
        return
    for r, own_id, busy_ns in database.tuples(_BUSY):
        if network := _network_of(members[r], own_id, cohort):
            network.busy_ns += int(busy_ns)
    by_inputs = any(depends_on_inputs(layer) for each in members for layer in each.definitions.layers.values())
    on_device = any(device_time for network in cohort.networks.values() for _, device_time in network.layers)
    database.keep("inputs", f"FROM ({_INPUTS}) WHERE {by_inputs}")
    database.keep("own_costs", f"FROM ({_OWN}) WHERE {_have(members, _OWN_KEYS)}")
    database.keep("with_device", f"SELECT DISTINCT r, inference FROM selected WHERE device_time = 1 AND {on_device}")
    texts = {0: _NO_INPUTS} | dict(database.tuples("SELECT DISTINCT code, text FROM inputs"))

    @functools.lru_cache(_MOST_KEPT)
    def costing(r: int) -> _Costing:
        return _Costing(members[r], cohort.networks, texts)

    for r, member in enumerate(members):
        for means in (means for means in member.averages.values() if means.layers):
            costing(r).add(_mean_runs(means))
    groups = len(texts) * max(len(each.definitions.layers) for each in members)
    for found in database.batches(f"{_LIKE_RUNS} ORDER BY r" if groups <= _MOST_GROUPS else _RUNS, _BATCH):
        for r, rows in rows_by(found["r"]).items():
            costing(r).add({name: column[rows] for name, column in found.items()})


def _network_of(member: Member, own_id: int, cohort: Cohort) -> MeasuredNetwork | None:
    """An inference may be of a network that was never described."""
    common = member.ids.networks.get(own_id)
    return cohort.networks.get(common.id) if common else None


def _mean_runs(means: MeanNetwork) -> dict[str, Array]:
    """Each layer ran at the cost that it was declared with."""
    found = {
        "layer": [each.declared.id for each in means.layers],
        "code": [0] * len(means.layers),
        "runs": [means.count(each) for each in means.layers],
        "self_ns": [float(each.self_ns * means.weight) for each in means.layers],
        **{key: [each.times.device for each in means.layers] for key in ("is_device_time", "beside_device")},
        **{key: [-1] * len(means.layers) for key in VARYING},
    }
    return {name: np.array(column) for name, column in found.items()}


class _Costing:
    """Gives the runs of one recording to their networks."""

    def __init__(self, member: Member, networks: Mapping[int, MeasuredNetwork], texts: Mapping[int, str]) -> None:
        self._texts = texts
        self._networks = {own: networks[x.id] for own, x in member.ids.networks.items() if x.id in networks}
        self._layers: dict[int, list[DeclaredLayer]] = {own: [] for own in self._networks}
        self._places: dict[int, tuple[int, int, int]] = {}
        """By a layer's own id: its network, its place there, and its common id."""
        for layer in member.definitions.layers.values():
            if layer.network is not None and (own := self._layers.get(layer.network)) is not None:
                self._places[layer.id] = layer.network, len(own), member.ids.layers[layer.id]
                own.append(layer)
        self._table = functools.cache(lambda network: CostTable(self._layers[network]))

    def add(self, found: dict[str, Array]) -> None:
        ids, at = np.unique(found["layer"], return_inverse=True)
        owners, places, common = np.array([self._places.get(id_, (-1, 0, 0)) for id_ in ids.tolist()], np.int64)[at].T
        for own, rows in rows_by(owners).items():
            if network := self._networks.get(own):
                runs = self._runs(own, places[rows], common[rows], {name: x[rows] for name, x in found.items()})
                network.runs.append(runs.merged())
                if network.runs[_MOST_KEPT:]:
                    network.runs[:] = [Runs.joined(network.runs).merged()]

    def _runs(self, network: int, places: Array, ids: Array, found: dict[str, Array]) -> Runs:
        codes, input_of = np.unique(found["code"], return_inverse=True)
        costs, estimated = self._table(network).look_up([self._texts[x] for x in codes.tolist()], places, input_of)
        own = np.column_stack([found[key] for key in VARYING])
        costs = np.where(own < 0, costs, own)
        return Runs(
            layers=ids,
            counts=found["runs"],
            self_ns=found["self_ns"],
            costs=costs * found["runs"][:, None],
            most=costs,
            estimated=estimated,
            is_device_time=found["is_device_time"],
            beside_device=found["beside_device"],
        )
