"""What the viewer's pages show of a selection. The HTTP API and the offline file both ask here."""

import contextlib
import dataclasses
import functools
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from layerscope_server.errors import InputError
from layerscope_server.query.choosing import check_keys
from layerscope_server.query.conditions import Condition
from layerscope_server.query.grouping import BY_LAYER, Grouping
from layerscope_server.query.inferences import counted_indexes
from layerscope_server.query.measurements import MeasuredNetwork, Measurements
from layerscope_server.query.measuring import measure
from layerscope_server.query.percentiles import EXACT_BELOW
from layerscope_server.query.recording import open_recording
from layerscope_server.query.selection import Selection
from layerscope_server.query.work import attributes_of
from layerscope_server.report.averages import for_one_inference
from layerscope_server.report.compute import build_report, report_of
from layerscope_server.report.efficiency import USUAL_DTYPE
from layerscope_server.report.model import Network, Report, Share, ranking
from layerscope_server.report.outline import describe_coverage
from layerscope_server.report.tables import why_no_layers
from layerscope_server.viewer import charts, sampling, tracks, trees, work_answers
from layerscope_server.viewer.cost_answers import costs_json
from layerscope_server.viewer.descriptions import Json, listed
from layerscope_server.viewer.messages import MERGED
from layerscope_server.viewer.numbering import Numbering, Period, Run
from layerscope_server.viewer.page_json import LIST_BYTES, MOST_BYTES, PAGE_BYTES, encode, fitting, page
from layerscope_server.viewer.span_names import SpanNames

_T = TypeVar("_T")
Where = tuple[Condition, ...]

MOST_SERIES = 12
_MOST_COUNTER_COLUMNS = 700
_MOST_LINKS = 200  # a layer's inputs, or a finding's layers
_MOST_ATTRIBUTES = 100
_KEPT_RESULTS = 4  # of each kind
_MOST_NS = 2**63 - 1
_EXACT_BELOW_WHILE_LIVE = 250_000  # spans. Exact percentiles read them all again at each refresh.


class Pages:
    """Any thread may ask. A network is given by its id or name, and None is the first that ran.

    Each question has its own warm-up, and may add conditions on attributes. Every other condition is the selection's.
    """

    def __init__(self, selection: Selection, stack: contextlib.ExitStack) -> None:
        self.selection, self._stack = selection, stack
        sources = selection.sources
        self.name = MERGED if sources[1:] else sources[0].id
        limit = _EXACT_BELOW_WHILE_LIVE if any(each.live for each in sources) else EXACT_BELOW
        self.percentiles = "exact" if sum(each.spans for each in sources) < limit else "approximate"
        """What suits a person who has not chosen."""
        self._querying = threading.RLock()
        self._results: dict[tuple[str, object], Any] = {}
        self._working: dict[str, threading.Lock] = {}
        self._tracks: dict[int, tracks.Tracks] = {}
        self._whole = self._measured(self._asked(0, ()), self.percentiles)
        periods = list(map(Period.of, self._whole.members))
        self._period = Period(0, sum(each.length for each in periods)) if periods[1:] else periods[0]
        self._networks = self._list_networks()

    def about(self) -> Json:
        return listed(self.name, self.selection.sources) | {
            "origin": str(self._period.origin),
            "length_ns": self._period.length,
            "networks": fitting(self._networks.values(), PAGE_BYTES),
            "recordings": len(self.selection.sources),
            "conditions": self.selection.describe(),
            "percentiles": self.percentiles,
            "attributes": any(each.has_attributes for each in self.selection.sources),
            "averages": any(each.summary.has_averages for each in self.selection.sources),
            "warmup_unit": self.selection.warmup_unit,
        }

    def report(
        self,
        network: int | str | None = None,
        by: str = "layer",
        warmup: int = 0,
        offset: int = 0,
        percentiles: str = "exact",
        where: Where = (),
    ) -> Json:
        report, found, measured = self._of_network(network, by, self._asked(warmup, where), percentiles)
        row = functools.partial(_row, titles=found.titles(), order=_run_order(measured))
        findings = (dataclasses.asdict(f) | {"layers": f.layers[:_MOST_LINKS]} for f in found.findings)
        is_untimed = found.inferences.count and not any(layer.count for layer in found.layers)
        return page(ranking(for_one_inference(found)), offset, shape=row) | {
            "averages": found.averages and dataclasses.asdict(found.averages),
            "why_no_layers": " ".join(why_no_layers(found)) if is_untimed else None,
            "inferences": dataclasses.asdict(found.inferences),
            "load_ns": found.load_ns,
            "findings": list(findings),
            "loss": str(report.loss),
            "notes": fitting([*describe_coverage(found), *report.notes], LIST_BYTES),
            "spans": page(report.spans, 0, LIST_BYTES, dataclasses.asdict),
            "counters": page(report.counters, 0, LIST_BYTES, dataclasses.asdict),
            "percentiles": report.percentiles,
        }

    def tree(self, network: int | str | None = None, warmup: int = 0, offset: int = 0, where: Where = ()) -> Json:
        _, found, measured = self._of_network(network, "layer", self._asked(warmup, where), self.percentiles)
        declared = measured.common.layers if measured else ()
        return page(self._once("tree", (found.id, warmup, where), lambda: trees.tree_rows(found, declared)), offset)

    def slices(
        self,
        network: int | str | None = None,
        by: str = "layer",
        warmup: int = 0,
        start_ns: int = 0,
        end_ns: int | None = None,
        columns: int = 1,
        offset: int = 0,
        where: Where = (),
    ) -> Json:
        asked, window = self._asked(warmup, where), self._window(start_ns, end_ns, columns)
        _, found, measured = self._of_network(network, "layer", asked, self.percentiles)
        runs, ends = self._numbering().runs(found.id), (window.start - window.origin, window.end - window.origin)

        def read() -> tuple[list[Json], dict[int, Json]]:
            with self._querying:
                return trees.sliced_times(
                    asked, runs, self._whole.members, lambda at: self._tracks_of(at).database, ends, columns
                )

        slices, times = self._once("slices", (found.id, warmup, where, window), read)
        rows = trees.sliced_rows(found, measured.common.layers if measured else (), times, by)
        return page(list(rows), offset) | {"slices": slices}

    def distributions(
        self, network: int | str | None = None, warmup: int = 0, offset: int = 0, where: Where = ()
    ) -> Json:
        _, found, measured = self._of_network(network, "layer", self._asked(warmup, where), self.percentiles)
        ran = [share.layer for share in ranking(found) if share.layer and share.layer.count]
        pools, ran = measured.layers if measured else {}, [] if found.averages else ran
        return page(ran, offset, shape=lambda x: {"id": x.id, **charts.distribution(pools[x.id, x.device_time])})

    def costs(
        self,
        network: int | str | None = None,
        by: str = "layer",
        warmup: int = 0,
        where: Where = (),
        peak_gflops: float = 0,
        peak_gbytes: float = 0,
    ) -> Json:
        flops = ((USUAL_DTYPE, 1e9 * peak_gflops),) if peak_gflops else ()
        return self.costs_by(Grouping(by, peak_flops=flops, peak_bandwidth=1e9 * peak_gbytes), network, warmup, where)

    def costs_by(self, grouping: Grouping, network: int | str | None, warmup: int, where: Where) -> Json:
        wanted, asked = self._id(network), self._asked(warmup, where)
        key = grouping, warmup, where
        report = self._once("costs", key, lambda: build_report(asked, grouping, exact=False, costs=True))
        return costs_json(next((each for each in report.networks if each.id == wanted), Network(id=wanted, name="")))

    def latency(
        self,
        network: int | str | None = None,
        warmup: int = 0,
        start_ns: int = 0,
        end_ns: int | None = None,
        columns: int = 1000,
        where: Where = (),
    ) -> Json:
        window = self._window(start_ns, end_ns, columns)
        return charts.latency(self._numbering().charted(self._id(network), self._asked(warmup, where)), window)

    def work(
        self, network: int | str | None = None, warmup: int = 0, where: Where = (), split: str | None = None
    ) -> Json:
        return work_answers.overview(self._asked(warmup, where), self._whole.members, self._id(network), split)

    def scatter(self, key: str, network: int | str | None = None, warmup: int = 0, where: Where = ()) -> Json:
        return work_answers.scatter(self._asked(warmup, where), self._numbering().runs(self._id(network)), key)

    def lookup(self, q: str) -> Json:
        return work_answers.lookup(self.selection, self._numbering(), q.strip())

    def counters(self, ids: list[int], start_ns: int = 0, end_ns: int | None = None, columns: int = 1000) -> Json:
        if len(ids) > MOST_SERIES:
            raise InputError(f"at most {MOST_SERIES} counters can be drawn at once")
        window = self._window(start_ns, end_ns, min(columns, _MOST_COUNTER_COLUMNS))
        if not ids or not self._whole.counters:
            return {"series": []}
        with self._querying:
            return {"series": charts.counter_series(self._tracks_of(0).database, window, ids)}

    def sampled(self) -> Json:
        with self._querying:
            return sampling.as_sampled(self._only_tracks().database, self._period.origin + self._period.length)

    def timeline(self, start_ns: int = 0, end_ns: int | None = None, columns: int = 1000) -> Json:
        window = self._window(start_ns, end_ns, columns)
        return self._within_bounds(functools.partial(self._only_tracks().in_window, window))

    def find(
        self, q: str, time_ns: int = -1, backwards: bool = False, after: int | None = None, wrap: bool = False
    ) -> Json:
        """`after` is the id of a span that starts at `time_ns`. With it, others that start then are found too."""
        with self._querying:
            searched = self._only_tracks()
            matches = searched.names.matching(q, self._numbering().every_run())
            span = searched.nearest(matches, backwards, (time_ns, after))
            from_the_end = searched.nearest(matches, backwards, None) if wrap and not span else None
        return {"span": span or from_the_end, "wrapped": bool(from_the_end)}

    def span(self, id: int) -> Json:
        with self._querying:
            return {"span": self._only_tracks().with_id(id)}

    def inference(
        self,
        number: int | None = None,
        network: int | str | None = None,
        warmup: int = 0,
        layered: bool = False,
        where: Where = (),
    ) -> Json:
        """With no number, the one of median duration: among those with layer times, if `layered`."""
        if number is None:
            asked = self._asked(warmup, where)
            number = self._numbering(layered=layered).median(self._id(network), asked, layered=layered) or 0
        run, index = self._find(network, number)
        series = run.series
        id_, start_ns, duration_ns = (int(column[index]) for column in (series.ids, series.starts, series.durations))
        timeline = self._within_bounds(
            functools.partial(self._tracks_of(run.member).of_inference, id_, start_ns, duration_ns)
        )
        return {
            "number": number,
            "start_ns": start_ns + run.shift_ns,
            "duration_ns": duration_ns,
            "failed": int(series.failed[index]),
            "layered": any(span["kind"] == "execution" for track in timeline["tracks"] for span in track["spans"]),
            "attributes": [list(pair) for pair in attributes_of(run.snapshot, [id_])[0].items()][:_MOST_ATTRIBUTES],
            "timeline": timeline,
        }

    def explain(self, number: int, network: int | str | None = None, warmup: int = 0, where: Where = ()) -> Json:
        # Imported late, as SciPy takes longer to load than a first view may.
        from layerscope_server.explain.compute import explain
        from layerscope_server.viewer.explain_answers import explanation_json

        run, index = self._find(network, number)
        snapshot = self.selection.sources[run.member]
        alone = dataclasses.replace(self._asked(warmup, where).of(snapshot), network=run.series.network)
        if index not in counted_indexes(alone.with_warmup(), snapshot, run.series):
            alone = dataclasses.replace(alone, where=())  # It was opened by its number, or found by its request.
        answer = explanation_json(explain(alone, inference=index + 1))
        if self.selection.sources[1:]:
            answer["lines"].append(
                f"It is inference {index + 1:,} of {snapshot.id}, and is set against that recording's own median here."
            )
        return answer

    def network_name(self, network: int | str) -> str:
        return str(self._networks[self._id(network)]["name"])

    def first_number(self, network: int, warmup: int) -> int:
        return int(self._numbering().charted(network, self._asked(warmup, ())).numbers[0])

    def _asked(self, warmup: int | None, where: Where) -> Selection:
        check_keys(self.selection.sources, (each.key for each in where))
        return dataclasses.replace(self.selection, warmup=warmup, where=self.selection.where + where)

    def _measured(self, asked: Selection, percentiles: str) -> Measurements:
        exact = percentiles == "exact"
        return self._once(percentiles, (asked.warmup, asked.where), lambda: measure(asked, BY_LAYER, exact=exact))

    def _of_network(
        self, network: int | str | None, by: str, asked: Selection, percentiles: str
    ) -> tuple[Report, Network, MeasuredNetwork | None]:
        """One that was never described has no layers, and no measurements of its own."""
        wanted, measured = self._id(network), self._measured(asked, percentiles)
        key = by, asked.warmup, asked.where, percentiles
        report = self._once("report", key, lambda: report_of(asked, Grouping(by), measured))
        found = next((each for each in report.networks if each.id == wanted), Network(id=wanted, name=""))
        return report, found, measured.cohorts[0].networks.get(wanted)

    def _list_networks(self) -> dict[int, Json]:
        """Those that ran come first."""
        counts, names = Counter[int](), self._whole.network_names
        for member in self._whole.members:
            for own, count in member.inferences.items():
                counts[member.ids.networks[own].id] += count
        [wanted] = self.selection.networks([names])
        ids = sorted((id_ for id_ in names if id_ in wanted), key=lambda id_: not counts[id_])
        return {id_: {"id": id_, "name": names[id_], "inferences": counts[id_]} for id_ in ids}

    def _id(self, network: int | str | None) -> int:
        if network is None:
            return next(iter(self._networks), -1)
        [wanted] = Selection((), network=network).networks([{id_: row["name"] for id_, row in self._networks.items()}])
        return next(id_ for id_ in self._networks if id_ in wanted)

    def _numbering(self, *, layered: bool = False) -> Numbering:
        return self._once("numbering", layered, lambda: Numbering(self.selection, self._whole.members, layered=layered))

    def _find(self, network: int | str | None, number: int) -> tuple[Run, int]:
        numbering, id_ = self._numbering(), self._id(network)
        if not (found := numbering.find(id_, number)):
            raise InputError(f"there is no such inference: this network has {numbering.count(id_):,}")
        return found

    def _only_tracks(self) -> tracks.Tracks:
        if self.selection.sources[1:]:
            raise InputError("a timeline is of one recording, as each has its own clock: open one from the list")
        return self._tracks_of(0)

    def _tracks_of(self, place: int) -> tracks.Tracks:
        with self._querying:
            if place not in self._tracks:
                member = self._whole.members[place]
                recording = self._stack.enter_context(open_recording(member.extent.snapshot, member.looseness))
                names = SpanNames(member, self._once("titles", None, self._titles))
                self._tracks[place] = tracks.Tracks(
                    recording, member, names, lambda ids: self._numbering().numbers_of(place, ids)
                )
            return self._tracks[place]

    def _titles(self) -> dict[int, str]:
        """The layers' names as the tables have them. That takes a report, so only if some name is there twice."""
        declared = (each.common.layers for each in self._whole.cohorts[0].networks.values())
        if all(len({layer.name for layer in layers}) == len(layers) for layers in declared):
            return {}
        report, _, _ = self._of_network(None, "layer", self._asked(0, ()), self.percentiles)
        return {id_: title for network in report.networks for id_, title in network.titles().items()}

    def _window(self, start_ns: int, end_ns: int | None, columns: int) -> charts.Window:
        origin, length = self._period
        end_ns = length if end_ns is None else end_ns
        if end_ns <= start_ns:
            raise InputError("end_ns must be after start_ns")
        if origin + start_ns < -_MOST_NS or origin + end_ns > _MOST_NS:
            raise InputError("start_ns or end_ns is beyond the runtime's clock")
        return charts.Window(origin, origin + start_ns, origin + end_ns, columns)

    def _within_bounds(self, draw: Callable[[int], Json]) -> Json:
        most = tracks.MOST_SPANS
        with self._querying:
            while len(encode(timeline := draw(most))) > MOST_BYTES - 2 * LIST_BYTES:  # only with very long names
                most //= 2
        return timeline

    def _once(self, kind: str, key: object, work: Callable[[], _T]) -> _T:
        """Viewers that ask the same thing share the work."""
        with self._working.setdefault(kind, threading.Lock()):
            result: _T | None = self._results.get((kind, key))
            if result is None:
                # Each kind has its own room, or a few zooms would push out what took longest to work out.
                for old in [each for each in list(self._results) if each[0] == kind][: 1 - _KEPT_RESULTS]:
                    del self._results[old]
                result = self._results[kind, key] = work()
            return result


@contextlib.contextmanager
def open_pages(selection: Selection) -> Iterator[Pages]:
    with contextlib.ExitStack() as stack:
        yield Pages(selection, stack)


def _run_order(measured: MeasuredNetwork | None) -> dict[int, int]:
    """A model's layers are not always declared in the order that they run. A parent comes before its first child."""
    pools = measured.layers.items() if measured else ()
    starts = sorted((pool.since_ns, -pool.total_ns, layer) for (layer, _), pool in pools if pool.count)
    return {layer: place for place, layer in enumerate(dict.fromkeys(layer for *_, layer in starts))}


def _row(share: Share, titles: dict[int, str], order: dict[int, int]) -> Json:
    row: Json = {"name": share.name, "self_ns": share.self_ns, "share": share.fraction}
    if group := share.group:
        return row | {
            "count": group.count,
            "device_ns": group.device_ns,
            "total_ns": group.total_ns,
            "members": group.layers,
        }
    if layer := share.layer:
        shown = {"name": titles[layer.id], "inputs": layer.inputs[:_MOST_LINKS], "order": order.get(layer.id)}
        return row | dataclasses.asdict(layer) | shown
    return row
