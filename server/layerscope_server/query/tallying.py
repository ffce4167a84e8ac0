"""Makes a `Tally` from the spans themselves. A summary is such a tally, made once and saved."""

import itertools
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from layerscope_server.errors import InputError
from layerscope_server.query.definitions import Definitions
from layerscope_server.query.durations import BUCKET, Durations
from layerscope_server.query.engine import Engine, Extent
from layerscope_server.query.tally import NONE, First, FirstPart, Samples, Share, Subject, Tally, Use
from layerscope_server.query.views import EXECUTION, INFERENCE, LOAD, NAMED, Looseness, define_views, guests_in

# The selected spans, with the fields of a `Subject`. Arm NN makes new ids for each inference of a network that was
# never described, so all unknown layers are taken together. Within a load, 0 stands for any layer.
_SUBJECTS = f"""
    SELECT s.r AS r, s.kind AS kind, coalesce(k.network, s.network) AS network,
           CASE WHEN s.kind = {EXECUTION} THEN coalesce(k.id, -1) WHEN s.kind = {NAMED} THEN s.layer
                WHEN s.kind = {LOAD} AND s.layer != -1 THEN 0 ELSE -1 END AS layer,
           CASE WHEN k.id IS NULL THEN 0 ELSE s.device_time END AS device_time,
           s.network AS sent_network, s.inference AS inference, s.failed AS failed,
           s.start_ns AS start_ns, s.duration_ns AS duration_ns, s.self_ns AS self_ns
    FROM selected AS s LEFT JOIN known_layers AS k ON s.r = k.r AND s.layer = k.id AND s.kind = k.kind
"""
_DURATIONS = f"""
    SELECT r, kind, network, layer, device_time, CAST(sum(n) AS BIGINT), sum(total), sum(own),
           CAST(sum(failures) AS BIGINT), min(shortest), max(longest),
           groupArray(bucket), groupArray(n), min(since), max(until)
    FROM (
        SELECT r, kind, network, layer, device_time, {BUCKET} AS bucket, count(*) AS n, sum(wide(duration_ns)) AS total,
               sum(wide(self_ns)) AS own, sum(failed) AS failures, min(duration_ns) AS shortest,
               max(duration_ns) AS longest, min(start_ns) AS since, max(start_ns + duration_ns) AS until
        FROM subjects GROUP BY r, kind, network, layer, device_time, bucket
    ) GROUP BY r, kind, network, layer, device_time
"""

# What is in each inference, as a `Use`.
_OWN_USES = f"""
    SELECT r, inference, sent_network,
           CASE WHEN kind = {INFERENCE} THEN {Use.ITSELF:d} WHEN kind = {NAMED} THEN {Use.NAMED_SPAN:d}
                WHEN layer = -1 THEN {Use.UNKNOWN_LAYER:d} ELSE {Use.LAYER:d} END AS usage,
           network, layer, device_time, failed, start_ns, duration_ns, self_ns
    FROM subjects WHERE inference != -1 AND kind != {LOAD}
"""
_GUESTS = f"""
    SELECT r, inference, host_network, {Use.OTHER_NETWORK:d}, network, -1, 0, 0, start_ns, duration_ns, inside_ns
    FROM ({guests_in("selected")})
"""
# An inference has layer times if any execution is in it. One that is not whole is taken to have them.
_SHARES = f"""
    WITH by_inference AS (
        SELECT r, inference, sent_network, usage, network, count(*) AS n, sum(wide(duration_ns)) AS total,
               sum(wide(CASE WHEN device_time = 0 THEN self_ns ELSE 0 END)) AS own
        FROM uses GROUP BY r, inference, sent_network, usage, network
    ), hosted AS (
        SELECT r, sent_network, usage, network, n, total, own,
               max(CASE WHEN usage = {Use.ITSELF:d} THEN network END) OVER (PARTITION BY r, inference) AS host,
               max(CASE WHEN usage IN ({Use.LAYER:d}, {Use.UNKNOWN_LAYER:d}) THEN 1 ELSE 0 END)
                   OVER (PARTITION BY r, inference) AS has_layers
        FROM by_inference
    )
    SELECT r, coalesce(host, sent_network) AS host_network,
           CASE WHEN host IS NULL THEN 1 ELSE has_layers END AS layered, usage, network, sum(n), sum(total), sum(own)
    FROM hosted GROUP BY r, host_network, layered, usage, network
"""
_FIRSTS = f"""
    SELECT r, network, argMin(id, (start_ns, id)) AS first_id FROM selected WHERE kind = {INFERENCE} GROUP BY r, network
"""
_IN_FIRSTS = """
    SELECT u.r, f.network, f.first_id, u.usage, u.network, u.layer, u.device_time, sum(wide(u.duration_ns)),
           sum(wide(u.self_ns)), min(u.start_ns), max(u.failed)
    FROM uses AS u JOIN firsts AS f ON u.r = f.r AND u.inference = f.first_id
    GROUP BY u.r, f.network, f.first_id, u.usage, u.network, u.layer, u.device_time ORDER BY u.usage
"""
_SAMPLES = """
    SELECT r, counter, kind = 0 AS periodic, count(*), sum(wide(value)), min(value), max(value), min(time_ns),
           max(time_ns), argMax(value, (time_ns, value))
    FROM selected_samples GROUP BY r, counter, periodic
"""


def read_spans(
    engine: Engine,
    extents: Sequence[Extent],
    definitions: Sequence[Definitions],
    known: Looseness | None = None,
    *,
    samples: bool,
) -> Looseness:
    """Define the views over these extents, up to `selected`, which is the caller's to define."""
    engine.read("stored_spans", "spans", extents)
    if samples:
        engine.read("samples", "samples", extents)
    _check_count(engine, extents)
    return define_views(engine, definitions, known)


def _check_count(engine: Engine, extents: Sequence[Extent]) -> None:
    """An engine may pass over an archive's file that it cannot find, and every figure would then be quietly wrong."""
    whole = {r: each.snapshot for r, each in enumerate(extents) if each.snapshot.url and each == Extent.whole(each[0])}
    counts = dict(engine.tuples("SELECT r, count(*) FROM stored_spans GROUP BY r")) if whole else {}
    for r, snapshot in whole.items():
        if (found := counts.get(r, 0)) != snapshot.spans:
            raise InputError(
                f"the engine finds {found:,} spans in {snapshot.url}, whose commits list {snapshot.spans:,}"
            )


def define_subjects(engine: Engine, definitions: Sequence[Definitions]) -> None:
    """Needs `selected`."""
    known = [
        (r, EXECUTION, layer.id, layer.network)
        for r, each in enumerate(definitions)
        for layer in each.layers.values()
        if layer.network is not None
    ]
    engine.give("known_layers", ["r", "kind", "id", "network"], known)
    engine.define("subjects", _SUBJECTS)


def tally_selected(
    engine: Engine, definitions: Sequence[Definitions], looseness: Looseness, *, samples: bool
) -> list[Tally]:
    """One for each `r`. Needs `selected`, and with `samples` also `selected_samples`."""
    tallies = [Tally(has_loose=looseness.loose, has_amended=looseness.amended) for _ in definitions]
    define_subjects(engine, definitions)
    engine.define("uses", f"{_OWN_USES} UNION ALL {_GUESTS}" if looseness.loose else _OWN_USES)
    _add_durations(engine, tallies)
    _add_shares(engine, tallies)
    _add_firsts(engine, tallies)
    if samples:
        _add_samples(engine, tallies)
    return tallies


def _add_durations(engine: Engine, tallies: list[Tally]) -> None:
    rows = engine.tuples(_DURATIONS)
    lengths = [len(row[11]) for row in rows]
    buckets, counts = (np.fromiter(itertools.chain.from_iterable(row[at] for row in rows), np.int64) for at in (11, 12))
    order = np.lexsort((buckets, np.repeat(np.arange(len(rows)), lengths)))
    buckets, counts, periods = buckets[order], counts[order], defaultdict[int, list[int]](list)
    for row, (start, end) in zip(rows, itertools.pairwise(itertools.accumulate(lengths, initial=0)), strict=True):
        histogram = buckets[start:end], counts[start:end]
        tallies[row[0]].durations[Subject._make(row[1:5])] = Durations(*row[5:11], histogram, row[13])  # type: ignore[call-arg]
        periods[row[0]] += row[13:]
    for r, times in periods.items():
        tallies[r].cover(min(times), max(times))


def _add_shares(engine: Engine, tallies: list[Tally]) -> None:
    for r, host, layered, use, network, count, total_ns, self_ns in engine.tuples(_SHARES):
        shares = tallies[r].shares
        if use == Use.ITSELF:
            shares[Share(host, layered, Use.COUNT)] += count
            shares[Share(host, layered, Use.DURATION)] += total_ns
        if use not in (Use.LAYER, Use.OTHER_NETWORK):
            shares[Share(host, layered, use)] += self_ns
        elif network != host:  # The host's own layers have their rows, also if it ran inside itself.
            shares[Share(host, layered, Use.OTHER_NETWORK, network)] += self_ns


def _add_firsts(engine: Engine, tallies: list[Tally]) -> None:
    engine.keep("firsts", _FIRSTS)
    for row in engine.tuples(_IN_FIRSTS):  # The inference itself comes before its parts.
        r, host, id_, use, network, layer, device_time, total_ns, self_ns, start_ns, failed = row
        firsts = tallies[r].firsts
        if use == Use.ITSELF:
            firsts[host] = First(start_ns, id_, total_ns, self_ns, failed, [])
        elif use == Use.LAYER and network == host:
            firsts[host].parts.append(FirstPart(use, layer, device_time, total_ns, self_ns))
        elif use in (Use.LAYER, Use.OTHER_NETWORK) and network not in (host, NONE):
            firsts[host].parts.append(FirstPart(Use.OTHER_NETWORK, network, device_time, total_ns, self_ns))


def _add_samples(engine: Engine, tallies: list[Tally]) -> None:
    for r, counter, periodic, count, total, least, most, since_ns, until_ns, last in engine.tuples(_SAMPLES):
        if periodic:
            found = Tally(counters={counter: Samples(count, total, least, most, (until_ns, last), 0)})
            found.cover(since_ns, until_ns)
        else:
            found = Tally(counters={counter: Samples(0, 0, None, None, None, count)})
        tallies[r].add(found)
