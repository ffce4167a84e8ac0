"""What the viewer's pages show of one snapshot. The HTTP API and the offline file both ask here."""

import contextlib
import dataclasses
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from layerscope_server.errors import InputError
from layerscope_server.query.database import Database, open_database
from layerscope_server.report.compute import build_report
from layerscope_server.report.model import Network, Report, Share, ranking
from layerscope_server.report.outline import describe_coverage, describe_loss
from layerscope_server.report.overview import overview
from layerscope_server.store.manifest import Manifest
from layerscope_server.store.snapshot import Snapshot
from layerscope_server.timeline.codes import SpanKind
from layerscope_server.viewer import charts as series
from layerscope_server.viewer import tracks
from layerscope_server.viewer.page_json import LIST_BYTES, MOST_BYTES, PAGE_BYTES, encode, fitting, page

_T = TypeVar("_T")
Json = dict[str, Any]

MOST_SERIES = 12
_MOST_COUNTER_COLUMNS = 700
_MOST_LINKS = 200  # a layer's inputs, or a finding's layers
_KEPT_RESULTS = 8
_MOST_NS = 2**63 - 1

_NETWORKS = """
    WITH described AS (SELECT id, name, row_number() OVER () AS place FROM networks),
    ran AS (SELECT network AS id, count(*) AS inferences FROM numbered GROUP BY network)
    SELECT id, coalesce(
               nullif(name, ''), 'network ' || place,
               'undescribed network ' || row_number() OVER (PARTITION BY place ORDER BY id)
           ) AS name,
           coalesce(inferences, 0) AS inferences
    FROM described FULL JOIN ran USING (id) ORDER BY inferences = 0, place, id
"""
# A model's layers are not always declared in the order that they run.
_RUN_ORDER = f"""
    SELECT layer FROM (SELECT layer, start_ns, duration_ns FROM spans WHERE kind = {SpanKind.EXECUTION} LIMIT 100000)
    GROUP BY layer ORDER BY min(start_ns), max(duration_ns) DESC
"""
_BY_NUMBER = "FROM numbered WHERE network = $network AND number = $number"
_MEDIAN = """
    WITH among AS (FROM numbered WHERE network = $network AND number > $warmup {layered})
    FROM among WHERE duration_ns = (SELECT quantile_disc(duration_ns, 0.5) FROM among) ORDER BY number LIMIT 1
"""
_LAYERED = f"AND id IN (SELECT inference FROM spans WHERE kind = {SpanKind.EXECUTION})"


class Pages:
    """Any thread may ask. A network is given by its id, and None is the first that ran."""

    def __init__(self, snapshot: Snapshot, database: Database) -> None:
        self.snapshot, self._database = snapshot, database
        self._querying = threading.RLock()
        self._results: dict[object, Any] = {}
        self._working: dict[str, threading.Lock] = {}
        self._extent = series.number_inferences(database)
        self._networks = {row["id"]: row for row in database.rows(_NETWORKS)}
        names = {network: row["name"] for network, row in self._networks.items()}
        self._tracks = tracks.Tracks(database, self._extent, snapshot, names)

    def about(self) -> Json:
        return listed(self.snapshot.id, self.snapshot) | {
            "origin": str(self._extent.origin),
            "length_ns": self._extent.length,
            "networks": fitting(self._networks.values(), PAGE_BYTES),
        }

    def report(self, network: int | None = None, by: str = "layer", warmup: int = 0, offset: int = 0) -> Json:
        report, found = self._network_report(network, by, warmup)
        row = functools.partial(_row, titles=found.titles(), order=self._run_order)
        findings = (dataclasses.asdict(f) | {"layers": f.layers[:_MOST_LINKS]} for f in found.findings)
        return page(ranking(found), offset, shape=row) | {
            "load_ns": found.load_ns,
            "findings": list(findings),
            "loss": describe_loss(report.loss),
            "notes": fitting([*describe_coverage(found), *report.notes], LIST_BYTES),
            "spans": page(report.spans, 0, LIST_BYTES, dataclasses.asdict),
            "counters": page(report.counters, 0, LIST_BYTES, dataclasses.asdict),
        }

    def distributions(self, network: int | None = None, warmup: int = 0, offset: int = 0) -> Json:
        def work() -> dict[int, Json]:
            with open_database(self.snapshot) as database:  # its own, so that zooming need not wait
                return series.distributions(database, warmup)

        _, found = self._network_report(network, "layer", warmup)
        each = self._once("distributions", warmup, work)
        layers = (share.layer.id for share in ranking(found) if share.layer)
        return page([{"id": layer, **each[layer]} for layer in layers if layer in each], offset)

    def latency(
        self,
        network: int | None = None,
        warmup: int = 0,
        start_ns: int = 0,
        end_ns: int | None = None,
        columns: int = 1000,
    ) -> Json:
        with self._querying:
            return series.latency(self._database, self._window(start_ns, end_ns, columns), self._id(network), warmup)

    def counters(self, ids: list[int], start_ns: int = 0, end_ns: int | None = None, columns: int = 1000) -> Json:
        if len(ids) > MOST_SERIES:
            raise InputError(f"at most {MOST_SERIES} counters can be drawn at once")
        window = self._window(start_ns, end_ns, min(columns, _MOST_COUNTER_COLUMNS))
        with self._querying:
            return {"series": series.counter_series(self._database, window, ids)}

    def timeline(self, start_ns: int = 0, end_ns: int | None = None, columns: int = 1000) -> Json:
        return self._within_bounds(functools.partial(self._tracks.in_window, self._window(start_ns, end_ns, columns)))

    def find(self, q: str, time_ns: int = -1, backwards: bool = False) -> Json:
        with self._querying:
            return {"span": self._tracks.nearest(q, time_ns, backwards)}

    def inference(
        self, number: int | None = None, network: int | None = None, warmup: int = 0, layered: bool = False
    ) -> Json:
        """With no number, the one of median duration: among those with layer times, if `layered`."""
        row = self._find_inference(number, network, warmup, layered)
        about = {name: row[name] for name in ("number", "duration_ns", "failed")}
        timeline = self._within_bounds(functools.partial(self._tracks.of_inference, row))
        spans = (span for track in timeline["tracks"] for span in track["spans"])
        about["layered"] = any(span["kind"] == "execution" for span in spans)
        return about | {"start_ns": row["start_ns"] - self._extent.origin, "timeline": timeline}

    # These two import late, as SciPy takes longer to load than a first view may.

    def explain(self, number: int, network: int | None = None, warmup: int = 0) -> Json:
        from layerscope_server.explain.compute import explain
        from layerscope_server.viewer.page_answers import explanation_json

        return explanation_json(explain(self.snapshot, network=self._id(network), inference=number, warmup=warmup))

    def diff(self, base: "Pages", warmup: int | None = None, offset: int = 0) -> Json:
        from layerscope_server.diff.compute import compare, summarise
        from layerscope_server.viewer.page_answers import diff_json

        before, after = (
            side._once("run", warmup, functools.partial(summarise, side.snapshot, warmup=warmup))
            for side in (base, self)
        )
        return diff_json(compare([before], [after]), offset)

    def whole_report(self, by: str, warmup: int) -> Report:
        return self._once("report", (by, warmup), lambda: build_report(self.snapshot, warmup=warmup, by=by))

    def _find_inference(self, number: int | None, network: int | None, warmup: int, layered: bool) -> Json:
        network = self._id(network)
        median = _MEDIAN.format(layered=_LAYERED if layered else "")
        query, values = (median, {"warmup": warmup}) if number is None else (_BY_NUMBER, {"number": number})
        with self._querying:
            for row in self._database.rows(query, network=network, **values):
                return row
        count = self._networks[network]["inferences"] if self._networks else 0
        raise InputError(f"there is no such inference: this network has {count:,}")

    def _id(self, network: int | None) -> int:
        if network is None:
            return next(iter(self._networks), -1)
        if network not in self._networks:
            raise InputError(f"this recording has no network with the id {network}")
        return network

    def _window(self, start_ns: int, end_ns: int | None, columns: int) -> series.Window:
        origin, length = self._extent
        end_ns = length if end_ns is None else end_ns
        if end_ns <= start_ns:
            raise InputError("end_ns must be after start_ns")
        if origin + start_ns < -_MOST_NS or origin + end_ns > _MOST_NS:
            raise InputError("start_ns or end_ns is beyond the runtime's clock")
        return series.Window(origin, origin + start_ns, origin + end_ns, columns)

    def _within_bounds(self, draw: Callable[[int], Json]) -> Json:
        most = tracks.MOST_SPANS
        with self._querying:
            while len(encode(timeline := draw(most))) > MOST_BYTES - 1000:  # only with very long names
                most //= 2
        return timeline

    def _network_report(self, network: int | None, by: str, warmup: int) -> tuple[Report, Network]:
        wanted, report = self._id(network), self.whole_report(by, warmup)
        return report, next((found for found in report.networks if found.id == wanted), Network(id=wanted, name=""))

    @functools.cached_property
    def _run_order(self) -> dict[int, int]:
        with self._querying:
            return {row["layer"]: place for place, row in enumerate(self._database.rows(_RUN_ORDER))}

    def _once(self, kind: str, key: object, work: Callable[[], _T]) -> _T:
        """Viewers that ask the same thing share the work."""
        with self._working.setdefault(kind, threading.Lock()):
            result: _T | None = self._results.get((kind, key))
            if result is None:
                if len(self._results) >= _KEPT_RESULTS:
                    self._results.clear()
                result = self._results[kind, key] = work()
            return result


@contextlib.contextmanager
def open_pages(snapshot: Snapshot) -> Iterator[Pages]:
    with open_database(snapshot) as database:
        yield Pages(snapshot, database)


def described(name: str, manifest: Manifest) -> Json:
    """A row of the list of recordings, before anything is counted."""
    return {
        "id": name,
        "state": manifest.state,
        "started": manifest.started.isoformat(timespec="seconds"),
        **{field: getattr(manifest, field) for field in ("process", "pid", "software", "host", "tags")},
        **dict.fromkeys(("inferences", "spans", "rate", "loss")),
    }


def counted(snapshot: Snapshot) -> Json:
    report = overview(snapshot)
    inferences = snapshot.summary.inferences - snapshot.pruned.inferences
    return {"inferences": inferences, "spans": report.recording.spans, "loss": describe_loss(report.loss)}


def listed(name: str, snapshot: Snapshot) -> Json:
    of_a_file = {} if snapshot.stored else {"state": "file", "started": None}
    return described(name, snapshot.manifest) | counted(snapshot) | of_a_file


def _row(share: Share, titles: dict[int, str], order: dict[int, int]) -> Json:
    row: Json = {"name": share.name, "self_ns": share.self_ns, "share": share.fraction}
    if group := share.group:
        return row | {"count": group.count, "device_ns": group.device_ns, "members": group.layers}
    if layer := share.layer:
        shown = {"name": titles[layer.id], "inputs": layer.inputs[:_MOST_LINKS], "order": order.get(layer.id)}
        return row | dataclasses.asdict(layer) | shown
    return row
