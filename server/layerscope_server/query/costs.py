"""What the selected runs of each layer cost, and what the selected inferences say of their memory.

A run's own attributes come first. Then comes what its layer cost in an inference with the same inputs, or else an
estimate from inputs of other sizes, and last what the layer was declared with.
"""

from collections.abc import Sequence

import numpy as np

from layerscope_protocol.attributes import Key
from layerscope_protocol.costs.cost import INPUT_KEYS, LARGEST, VARYING
from layerscope_server.query.attribute_views import define_attributes
from layerscope_server.query.averages import MeanNetwork
from layerscope_server.query.cost_tables import Runs, depends_on_inputs, look_up
from layerscope_server.query.database import Database
from layerscope_server.query.durations import Array
from layerscope_server.query.measurements import Measurements, Member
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
    SELECT s.r AS r, s.layer AS layer, coalesce(i.code, 0) AS code, s.device_time = 1 AS is_device_time,
           d.inference IS NOT NULL AS beside_device,
           {", ".join(f"coalesce(o.{key}, -1) AS {key}" for key in VARYING)},
           count(*) AS runs, sum(s.self_ns)::DOUBLE AS self_ns
    FROM selected s LEFT JOIN inputs i ON i.r = s.r AND i.id = s.inference
    LEFT JOIN own_costs o ON o.r = s.r AND o.id = s.id
    LEFT JOIN with_device d ON d.r = s.r AND d.inference = s.inference
    WHERE s.kind = {EXECUTION} GROUP BY ALL
"""
# From one step of a sequence to its next, since a cache may also hold an encoder's output, which does not grow.
_CACHES = f"""
    WITH given AS (
        SELECT r, id, {", ".join(f"{_number(key)} AS {key}" for key in (*_OF_INFERENCES, Key.CONTEXT, Key.BATCH))}
        {_having([*_OF_INFERENCES, Key.CONTEXT, Key.BATCH])}
    ), steps AS (
        SELECT r, network, cache_bytes, counting_ns,
               CASE WHEN context = lag(context) OVER w + 1 AND batch = lag(batch) OVER w AND batch > 0
                    THEN (cache_bytes - lag(cache_bytes) OVER w) / batch END AS growth
        FROM (FROM selected WHERE kind = {INFERENCE}) JOIN given USING (r, id)
        WINDOW w AS (PARTITION BY r, network, thread, task ORDER BY start_ns)
    )
    SELECT r, network, max(cache_bytes), mode(growth), count(counting_ns), coalesce(sum(counting_ns), 0)
    FROM steps GROUP BY r, network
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
        if network := cohort.networks.get(members[r].ids.networks[own_id].id):
            network.cache_bytes = max(filter(None, (network.cache_bytes, cache and int(cache))), default=None)
            network.cache_growth = network.cache_growth if growth is None else max(int(growth), 0)
            network.counted, network.counting_ns = network.counted + counted, network.counting_ns + int(counting_ns)
    if not of_layers:
        return
    by_inputs = any(depends_on_inputs(layer) for each in members for layer in each.definitions.layers.values())
    on_device = any(device_time for network in cohort.networks.values() for _, device_time in network.layers)
    database.keep("inputs", f"FROM ({_INPUTS}) WHERE {by_inputs}")
    database.keep("own_costs", f"FROM ({_OWN}) WHERE {_have(members, _OWN_KEYS)}")
    database.keep("with_device", f"SELECT DISTINCT r, inference FROM selected WHERE device_time = 1 AND {on_device}")
    texts = {0: _NO_INPUTS} | dict(database.tuples("SELECT DISTINCT code, text FROM inputs"))
    found = database.columns(f"FROM ({_RUNS}) ORDER BY r")
    edges = np.searchsorted(found["r"], np.arange(len(members) + 1))
    for r, member in enumerate(members):
        own = {name: column[edges[r] : edges[r + 1]] for name, column in found.items()}
        for own_id, means in member.averages.items():
            if means.layers and (network := cohort.networks.get(member.ids.networks[own_id].id)):
                network.runs.append(_mean_runs(member, means))
        for own_id, rows in _by_network(member, own["layer"]).items():
            if network := cohort.networks.get(member.ids.networks[own_id].id):
                network.runs.append(_runs(member, {name: column[rows] for name, column in own.items()}, texts))


def _mean_runs(member: Member, means: MeanNetwork) -> Runs:
    """Each layer ran at the cost that it was declared with."""
    found = {
        "layer": [each.declared.id for each in means.layers],
        "code": [0] * len(means.layers),
        "runs": [means.count(each) for each in means.layers],
        "self_ns": [float(each.self_ns * means.weight) for each in means.layers],
        **{key: [each.times.device for each in means.layers] for key in ("is_device_time", "beside_device")},
        **{key: [-1] * len(means.layers) for key in VARYING},
    }
    return _runs(member, {name: np.array(column) for name, column in found.items()}, {0: _NO_INPUTS})


def _by_network(member: Member, layers: Array) -> dict[int, Array]:
    """The rows of each that was described."""
    ids, places = np.unique(layers, return_inverse=True)
    declared = [member.definitions.layers.get(id_) for id_ in ids.tolist()]
    owners = np.array([-1 if not each or each.network is None else each.network for each in declared], np.int64)[places]
    order = np.argsort(owners, kind="stable")
    networks, starts = np.unique(owners[order], return_index=True)
    pairs = zip(networks.tolist(), np.split(order, starts[1:]), strict=False)
    return {network: rows for network, rows in pairs if network in member.ids.networks}


def _runs(member: Member, found: dict[str, Array], texts: dict[int, str]) -> Runs:
    ids, layer_places = np.unique(found["layer"], return_inverse=True)
    codes, input_places = np.unique(found["code"], return_inverse=True)
    layers = [member.definitions.layers[id_] for id_ in ids.tolist()]
    inputs = [texts[code] for code in codes.tolist()]
    costs, estimated = look_up(layers, inputs, np.column_stack([layer_places, input_places]))
    own = np.column_stack([found[key] for key in VARYING])
    return Runs(
        layers=np.array([member.ids.layers[layer.id] for layer in layers], np.int64)[layer_places],
        counts=found["runs"],
        self_ns=found["self_ns"],
        costs=np.where(own < 0, costs, own),
        estimated=estimated,
        is_device_time=found["is_device_time"],
        beside_device=found["beside_device"],
    )
