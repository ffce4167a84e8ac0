"""Time by layer."""

import dataclasses
import math
from typing import Any

from layerscope_protocol.labels import NODES_AWAITED
from layerscope_server.query.caveats import notes
from layerscope_server.query.database import Database, open_database
from layerscope_server.report import model
from layerscope_server.report.coverage import add_coverage
from layerscope_server.report.findings import findings
from layerscope_server.store.snapshot import Snapshot
from layerscope_server.timeline.codes import SpanKind

_TIMES = """
    count(*) AS count, sum(duration_ns) AS total_ns, sum(self_ns) AS self_ns, min(duration_ns) AS min_ns,
    quantile_disc(duration_ns, [0.5, 0.95, 0.99]) AS percentiles, max(duration_ns) AS max_ns, sum(failed) AS failed
"""

_ALL_COUNTED = "CREATE VIEW counted AS FROM spans"
_WARMUP = f"""
    CREATE TABLE warmup AS
    SELECT unnest(min_by(id, start_ns, $count)) AS id FROM spans WHERE kind = {SpanKind.INFERENCE} GROUP BY network
"""
_WARM_COUNTED = "CREATE VIEW counted AS FROM spans ANTI JOIN warmup ON spans.inference = warmup.id"

_INFERENCE_TABLE = f"""
    CREATE TABLE inferences AS
    SELECT s.id, n.id AS network, start_ns, duration_ns, self_ns, failed
    FROM counted s LEFT JOIN networks n ON n.id = s.network WHERE kind = {SpanKind.INFERENCE}
"""
_FIRSTS = """
    CREATE TABLE firsts AS
    SELECT network, min_by(id, (start_ns, id)) AS id, min_by(duration_ns, (start_ns, id)) AS duration_ns
    FROM inferences WHERE network IS NOT NULL GROUP BY network
"""
_INFERENCES = f"SELECT network, {_TIMES} FROM inferences GROUP BY network"
_LATER_INFERENCES = f"""
    SELECT network, {_TIMES} FROM inferences ANTI JOIN firsts USING (id) WHERE network IS NOT NULL GROUP BY network
"""

_LAYERS = f"""
    SELECT layer, device_time, {_TIMES} FROM counted WHERE kind = {SpanKind.EXECUTION}
    GROUP BY layer, device_time ORDER BY device_time
"""
_LAYERS_AT_FIRST = f"""
    SELECT layer, device_time, sum(duration_ns) AS total_ns FROM spans
    WHERE kind = {SpanKind.EXECUTION} AND inference IN (SELECT id FROM firsts) GROUP BY ALL
"""
_UNKNOWN_LAYERS = f"""
    SELECT network, grouping(network) AS overall, {_TIMES} FROM counted
    WHERE kind = {SpanKind.EXECUTION} AND layer NOT IN (SELECT id FROM layers WHERE network IS NOT NULL)
    GROUP BY ROLLUP (network)
"""
_NAMED = f"""
    SELECT name, {_TIMES} FROM counted JOIN layers ON layers.id = layer
    WHERE kind = {SpanKind.NAMED} GROUP BY name ORDER BY self_ns DESC, name
"""
_NAMED_IN_NETWORKS = f"SELECT network, sum(self_ns) AS self_ns FROM counted WHERE kind = {SpanKind.NAMED} GROUP BY ALL"
_LOADS = f"""
    SELECT network, sum(duration_ns) AS total_ns FROM spans WHERE kind = {SpanKind.LOAD} AND layer = -1 GROUP BY ALL
"""

_COUNTERS = """
    WITH periodic AS (
        SELECT counter AS id, count(*) AS samples, sum(value) AS total, min(value) AS min, avg(value) AS mean,
               max(value) AS max, max_by(value, time_ns) AS last
        FROM samples WHERE kind = 0 GROUP BY counter
    ), jobs AS (
        SELECT counter AS id, count(*) AS job_samples FROM samples WHERE kind != 0 GROUP BY counter
    )
    SELECT id, coalesce(name, 'counter ' || id) AS name, unit, category, device, core,
           coalesce(kind, 'delta') AS kind, coalesce(multiplier, 1) AS multiplier,
           coalesce(COLUMNS(['samples', 'total', 'min', 'mean', 'max', 'last', 'job_samples']), 0)
    FROM counters FULL JOIN periodic USING (id) FULL JOIN jobs USING (id) ORDER BY id
"""


def build_report(snapshot: Snapshot, *, warmup: int = 0, by: str = "layer") -> model.Report:
    """`warmup` leaves out that many of each network's first inferences, with all that is inside them.

    `by` is `layer`, or the field of a layer to group by: `op` or `backend`.
    """
    with open_database(snapshot) as database:
        if warmup:
            database.rows(_WARMUP, count=warmup)
        database.rows(_WARM_COUNTED if warmup else _ALL_COUNTED)
        undescribed = model.Undescribed()
        networks = declared_networks(database)
        _add_inferences(database, networks, undescribed)
        _add_executions(database, networks, undescribed)
        add_coverage(database, networks)
        sent_notes = database.rows("SELECT id, unnest(notes) AS text FROM networks")
        spans = [model.NamedSpan(name=row["name"], **_times(row)) for row in database.rows(_NAMED)]
        for row in database.rows(_NAMED_IN_NETWORKS) if spans else ():
            if row["network"] in networks:
                networks[row["network"]].other.named_spans_ns = row["self_ns"]
        counters = [model.Counter(**row) for row in database.rows(_COUNTERS)]
    for counter in counters:
        if not math.isfinite(counter.multiplier):  # JSON has no way to write it
            counter.multiplier = 1.0
    for network in networks.values():
        mark_kernels(network)
        network.findings = findings(network, warmup=warmup)
        network.groups = [] if by == "layer" else group_layers(network, by)
    report = model.Report(
        by=by,
        recording=about_recording(snapshot, warmup),
        loss=count_loss(snapshot, undescribed),
        networks=list(networks.values()),
        undescribed=undescribed,
        spans=spans,
        counters=counters,
    )
    report.notes = notes(snapshot, report)
    for row in sent_notes:
        network = networks[row["id"]]
        if row["text"] != NODES_AWAITED or (network.inferences.count and not network.layers):
            report.notes.append(f"{network.name}: {row['text']}")
    return report


def _times(row: dict[str, Any]) -> dict[str, Any]:
    times = row | dict(zip(("p50_ns", "p95_ns", "p99_ns"), row["percentiles"], strict=True))
    times["mean_ns"] = (2 * row["total_ns"] + row["count"]) // (2 * row["count"])
    return {field.name: times[field.name] for field in dataclasses.fields(model.Times)}


def declared_networks(database: Database) -> dict[int, model.Network]:
    names = model.network_names(database.rows("SELECT id, name FROM networks"))
    networks = {id_: model.Network(id=id_, name=name) for id_, name in names.items()}
    columns = "network, id, name, backend, operator AS op, shapes, parent, inputs"
    for row in database.rows(f"SELECT {columns} FROM layers WHERE network IS NOT NULL"):
        networks[row.pop("network")].layers.append(model.Layer(**row))
    for row in database.rows(_LOADS):
        if row["network"] in networks:
            networks[row["network"]].load_ns = row["total_ns"]
    return networks


def _add_inferences(database: Database, networks: dict[int, model.Network], undescribed: model.Undescribed) -> None:
    database.rows(_INFERENCE_TABLE)
    database.rows(_FIRSTS)
    for row in database.rows(_INFERENCES):
        if row["network"] is None:
            undescribed.inferences = model.Times(**_times(row))
        else:
            networks[row["network"]].inferences = model.Inferences(**_times(row))
            networks[row["network"]].other.unattributed_ns = row["self_ns"]
    for row in database.rows("FROM firsts"):
        networks[row["network"]].inferences.first_ns = row["duration_ns"]
    for row in database.rows(_LATER_INFERENCES):
        networks[row["network"]].inferences.rest = model.Times(**_times(row))


def _add_executions(database: Database, networks: dict[int, model.Network], undescribed: model.Undescribed) -> None:
    layers = {layer.id: layer for network in networks.values() for layer in network.layers}
    found = database.rows(_LAYERS)
    for row in found:
        if not (layer := layers.get(row["layer"])):
            continue
        if row["device_time"]:
            layer.device_ns, layer.device_time = row["total_ns"], not layer.count
        if not layer.count:
            for name, value in _times(row).items():
                setattr(layer, name, value)
    for row in database.rows(_LAYERS_AT_FIRST):
        if row["layer"] in layers and layers[row["layer"]].device_time == row["device_time"]:
            layers[row["layer"]].first_ns = row["total_ns"]
    for row in database.rows(_UNKNOWN_LAYERS) if any(row["layer"] not in layers for row in found) else ():
        if row["overall"]:
            undescribed.executions = model.Times(**_times(row))
        elif row["network"] in networks:
            networks[row["network"]].other.unknown_layers_ns = row["self_ns"]


def mark_kernels(network: model.Network) -> None:
    on_host = {layer.id: layer for layer in network.layers if layer.count and not layer.device_time}
    for layer in network.layers:
        if layer.device_time and layer.parent in on_host:
            layer.kernel = True
            on_host[layer.parent].device_ns += layer.device_ns


def group_layers(network: model.Network, by: str) -> list[model.Group]:
    """A part of a layer, with no operator or backend of its own, goes with the layer."""
    groups: dict[str | None, model.Group] = {}
    names: dict[int | None, str | None] = {}
    for layer in network.layers:
        name = names[layer.id] = getattr(layer, by) or names.get(layer.parent)
        if layer.count and not layer.kernel:
            group = groups.setdefault(name, model.Group(name=name))
            group.layers += 1
            group.count += layer.count
            group.self_ns += layer.self_ns
            group.device_ns += layer.device_ns
    return sorted(groups.values(), key=model.weight, reverse=True)


def about_recording(snapshot: Snapshot, warmup: int) -> model.About:
    manifest, summary = snapshot.manifest, snapshot.summary
    return model.About(
        id=snapshot.id,
        process=manifest.process,
        pid=manifest.pid,
        software=manifest.software,
        state=manifest.state if snapshot.stored else "file",
        started=manifest.started.isoformat(timespec="seconds") if snapshot.stored else None,
        bytes=summary.bytes,
        spans=summary.spans - snapshot.pruned.spans,
        in_progress=summary.open_inferences + summary.open_executions if snapshot.live else 0,
        warmup=warmup,
    )


def count_loss(snapshot: Snapshot, undescribed: model.Undescribed) -> model.Loss:
    summary = snapshot.summary
    ended = not snapshot.live  # until then, what is open may yet finish
    return model.Loss(
        incomplete_inferences=summary.evicted_inferences + ended * summary.open_inferences,
        incomplete_executions=summary.evicted_executions + ended * summary.open_executions,
        executions_without_layer=undescribed.executions.count,
        dropped=snapshot.manifest.dropped + summary.dropped,
        sampled_out=snapshot.manifest.sampled_out + summary.sampled_out,
        stray_events=summary.stray_events + ended * summary.open_events,
        unreadable_packets=summary.problem_count,
        gaps=snapshot.manifest.gaps,
        gap_bytes=snapshot.manifest.gap_bytes,
    )
