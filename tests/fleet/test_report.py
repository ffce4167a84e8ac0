"""A fleet's figures: against known times, against `report`, and on both engines."""

import itertools
import json
import math
import random

import pytest

from layerscope_server.archive.inventory import Inventory
from layerscope_server.errors import InputError
from layerscope_server.fleet.outliers import unusual
from layerscope_server.importers.files import open_file
from layerscope_server.sources.terms import Terms
from layerscope_server.store.importing import import_capture
from tests import captures, reports
from tests.fleet.fleets import NAMES, archive, fleet, record, segments, steady, storage
from tests.program import ROOT, run
from tests.streams import Stream

FILES = [captures.path(name) for name in ("20.08/lossy", "20.08/late_ack", "20.08/names", "20.08/counters_only")]
FILES += [captures.path("23.08/late_activate"), ROOT / "tests/data/profiles/armnn-23.08-details-2runs.json"]
FILES += [ROOT / "tests/data/profiles/ort-1.32.0-2runs.json"]


def everything():
    """Segments with nesting, device time, a load, named spans, unknown and adopted workloads, and late layers."""
    stream = Stream()
    network, other = stream.network("net"), stream.network("idle")
    block, conv, kernel, adopted = (stream.layer(network, name) for name in ("block", "conv", "conv", "adopted"))
    stream.layer(other, "never")
    stream.retain(block, conv, "child")
    stream.retain(conv, kernel, "child")
    stream.tag(conv, "Conv2d", "operator")
    block, conv, kernel = map(stream.workload, (block, conv, kernel))
    copy, unknown, early = stream.typed("workload", name="copy"), next(stream.guids), next(stream.guids)
    load = stream.span(network, start=0, kind="network_load")
    stream.span(conv, load, 10, 400)
    stream.mark(load, "end", 500)
    for at in 1000, 2000, 3000:
        inference = stream.inference(network, at)
        outer = stream.span(block, inference, at + 10)
        stream.span(conv, outer, at + 20, at + 50 + at // 100, tags={"failed": "ValueError"} if at == 2000 else ())
        stream.span(kernel, outer, at + 30, at + 300, tags={"device_time": "true"})
        stream.span(copy, outer, at + 100, at + 105)
        stream.mark(outer, "end", at + 190)
        stream.span(unknown, inference, at + 200, at + 207)
        stream.span(early, inference, at + 210, at + 219)
        stream.mark(inference, "end", at + 400)
    late, _bare = (stream.inference(network, at, at + 500) for at in (4000, 5000))
    stream.inference(next(stream.guids), 6000, 6100)
    first = stream.take()
    for start, end in (3990, 4100), (4050, 4200), (4300, 4600):
        stream.span(block, late, start, end)
    stream.workload(adopted, early)
    return [first, stream.take()]


def comparable(network):
    """With the ids, which are the fleet's own, as positions. A fleet report does not read the spans for their costs."""
    unread = dict.fromkeys(("flops", "bytes", "activation_bytes"))
    place = {layer["id"]: number for number, layer in enumerate(network["layers"])}
    layers = [
        layer | unread | {"id": 0, "parent": place.get(layer["parent"]), "inputs": [place[i] for i in layer["inputs"]]}
        for layer in network["layers"]
    ]
    found = [finding["text"] for finding in network["findings"] if finding["kind"] != "slow_first"]
    return {key: network[key] for key in ("name", "load_ns", "inferences", "other", "groups")}, layers, found


@pytest.mark.parametrize("options", [{}, {"warmup": 1, "by": "op"}], ids=str)
def test_each_recording_has_the_figures_of_its_own_report(store, folder, options):
    recordings = [record(store, everything()), *(import_capture(store, path, opener=open_file) for path in FILES)]
    archive(store, folder)
    merged = fleet(folder, group_by=["recording"], **options)
    singles = [reports.of(recording, **options) for recording in recordings]
    for recording, single in zip(recordings, singles, strict=True):
        own = {
            key: [row for row in merged[key] if row["group"]["recording"] == recording.id]
            for key in ("networks", "spans", "undescribed")
        }
        wanted = sorted(single["networks"], key=lambda network: network["name"])
        assert list(map(comparable, own["networks"])) == list(map(comparable, wanted))
        group = {"group": {"recording": recording.id}}
        assert own["spans"] == [span | group for span in single["spans"]]
        undescribed = any(times["count"] for times in single["undescribed"].values())
        assert own["undescribed"] == [single["undescribed"] | group] * undescribed
    assert merged["loss"] == {name: sum(single["loss"][name] for single in singles) for name in merged["loss"]}
    assert merged["loss"]["incomplete_inferences"]


def test_merged_percentiles_are_exact(store, folder):
    generator, seen = random.Random(1), []
    # Many in one bucket, ties, nothing at all, and sums that are past 2**53.
    draws = [lambda: generator.randrange(10**6, 10**6 + 999), lambda: generator.randrange(3)]
    draws += [lambda: int(generator.lognormvariate(12, 3)), lambda: generator.randrange(2**52, 2**53)]
    for number, count in enumerate((1, 7, 192, 100)):
        seen += (runs := [[draw() for draw in draws] for _ in range(count)])
        record(store, segments(runs[::2], runs[1::2], first_id=number))
    archive(store, folder)
    [network] = fleet(folder)["networks"]
    assert network["recordings"] == 4
    totals = [sum(run) + 50 for run in seen]
    for times, durations in zip(
        [*network["layers"], network["inferences"]], [*zip(*seen, strict=True), totals], strict=True
    ):
        ordered = sorted(durations)
        wanted = {f"p{percent}_ns": ordered[math.ceil(percent * 300 / 100) - 1] for percent in (50, 95, 99)}
        wanted |= {"count": 300, "total_ns": sum(ordered), "min_ns": ordered[0], "max_ns": ordered[-1]}
        assert {name: times[name] for name in wanted} == wanted
    assert network["inferences"]["rest"]["count"] == 296
    assert network["inferences"]["first_ns"] == sum(totals[at] for at in (0, 1, 8, 200)) // 4


def test_networks_merge_by_name_and_structure(store, folder):
    def run(name, order="abc", backend="CpuRef", source="b"):
        stream = Stream()
        network = stream.network(name)
        layers = {name: stream.layer(network, name) for name in order}
        stream.retain(layers[source], layers["c"], "connection")
        stream.tag(workload := stream.typed("workload"), backend, "backendId")
        stream.retain(layers["c"], workload, "child")
        stream.span(workload, inference := stream.inference(network, 0), 0, 5)
        stream.mark(inference, "end", 9)
        record(store, [stream.take()])

    run("one")
    run("one", order="cab", backend="GpuAcc")
    run("one", source="a")
    run("two")
    archive(store, folder)
    report = fleet(folder)
    found = [
        (network["name"], layer["count"], layer["backend"])
        for network in report["networks"]
        for layer in network["layers"]
        if layer["count"]
    ]
    assert sorted(found) == [("one", 1, "CpuRef"), ("one", 2, "CpuRef, GpuAcc"), ("two", 1, "CpuRef")]
    assert report["notes"] == ["2 networks named one differ in their layers or connections, and are shown apart."]


@pytest.fixture
def devices(store):
    """Six devices on two releases. The second makes conv slower on one kind of board, and cam-5 has a slow relu."""
    for number, release in itertools.product(range(6), ("v9", "v10")):
        board = "a53" if number < 2 else "a76"
        conv = 1000 + number + 500 * (board == "a53" and release == "v10")
        runs = [[10, conv, 3100 if number == 5 else 100, 10]] * 2
        tags, days = {"board": board, "release": release, "host": "tagged"}, [1, 2] if release == "v9" else [2, 3]
        record(store, segments(runs, runs, first_id=number % 2), days, host=f"cam-{number}", tags=tags)
    return store


def test_filters_groups_and_outliers(devices, folder):
    def selected(terms):
        return sum(2 * len(each.entry.pieces) for each in Terms.parse(terms).in_inventory(Inventory(storage(folder))))

    archive(devices, folder)
    counts = {
        "board=a53": 16,
        "board=a53,release=v9": 8,
        "host=cam-0,host=cam-5": 16,
        "host=c*-*1,software=Armnn *,tag.host=tagged,nothing=": 8,
        "date=2026-03-01": 12,
        "date=2026-03-02..,release=v9": 12,
        f"recording={devices.recordings()[0].id[:9]}": 4,
    }
    assert {terms: selected(terms) for terms in counts} == counts
    with pytest.raises(InputError, match="matches release=v1; release is v10, v9"):
        fleet(folder, "release=v1")

    networks = fleet(folder, group_by=["board", "release"])["networks"]
    assert [
        (*network["group"].values(), network["devices"], network["layers"][1]["p50_ns"]) for network in networks
    ] == [
        ("a53", "v9", 2, 1000),
        ("a53", "v10", 2, 1500),
        ("a76", "v9", 4, 1003),
        ("a76", "v10", 4, 1003),
    ]
    assert [len(network["outliers"]) for network in networks] == [0, 0, 1, 1]
    [outlier] = networks[2]["outliers"]
    assert (outlier["device"], outlier["p50_ns"], outlier["usual_p50_ns"]) == ("cam-5", 4175, 1173)
    assert (outlier["layer"], outlier["layer_ns"]) == (networks[2]["layers"][NAMES.index("relu")]["id"], 3000)

    days = fleet(folder, group_by=["date"])["networks"]
    assert [
        (day["group"]["date"][-1], day["inferences"]["count"], day["inferences"]["rest"]["count"]) for day in days
    ] == [
        ("1", 12, 6),
        ("2", 24, 18),
        ("3", 12, 12),
    ]


def test_healthy_devices_are_not_outliers():
    generator = random.Random(2)
    for count, spread in itertools.product((3, 30, 3000), (0, 0.03)):
        medians = {number: round(1e6 * generator.lognormvariate(0, spread)) for number in range(count)}
        assert list(unusual(medians)) == []
        assert list(unusual(medians | {-1: 1_500_000, -2: 500_000})) == [-2, -1]
    assert list(unusual(dict(enumerate([100, 130, 170, 220, 290])))) == []


@pytest.mark.parametrize(
    ("url", "options"), [("bucket", {}), ("folder", {"group_by": ["date", "board"], "warmup": 1})], indirect=["url"]
)
def test_both_engines_agree(devices, url, options, chdb):
    record(devices, everything(), days=[2, 3])
    for path in FILES[:2]:
        import_capture(devices, path)
    archive(devices, url)
    place = storage(url)
    [key, *_] = place.keys("v1/spans/")
    with (devices.recordings()[0].parts()[0].path / "spans.parquet").open("rb") as file:
        place.put(key.replace(".parquet", "0.parquet"), file)  # it has no commit
    report = fleet(url, **options)
    assert json.dumps(fleet(url, engine=chdb, **options)) == json.dumps(report)
    assert options or any(network["outliers"] for network in report["networks"])


def test_clickhouse_with_one_file_and_with_one_missing(store, folder, chdb, tmp_path):
    record(store, segments([]), host="idle")
    record(store, segments(steady(5), steady(5)))
    archive(store, folder)
    assert fleet(folder, "host=idle", engine=chdb) == fleet(folder, "host=idle")
    max(tmp_path.glob("*/*/v1/spans/*/*/*.parquet"), key=lambda path: path.name).unlink()
    for engine in None, chdb:
        with pytest.raises(InputError, match=r"v1/spans/|finds 15 spans"):
            fleet(folder, engine=engine)


def test_a_filter_reads_only_its_partitions(store, bucket, proxy, chdb):
    for host in "cam-2", "cam-3":
        record(store, segments(steady(5), steady(5)), days=[1, 2], host=host)
    archive(store, bucket)
    for engine in None, chdb:
        proxy.requests.clear()
        [recording] = fleet(bucket, "date=2026-03-01,host=cam-3", engine=engine)["recordings"]
        assert not any("date=2026-03-02" in request for request in proxy.requests)
        tables = [request for request in proxy.requests if "/commits/" not in request and "list-type" not in request]
        assert any("/spans/" in request for request in tables)
        assert all(recording["id"] in request and "/captures/" not in request for request in tables)


def test_a_stall_does_not_decide_which_layer_is_named(store, folder):
    stalled = [[10, 1000, 100, 10]] * 20 + [[10, 10**7, 100, 10]]
    for host in "a", "b", "c":
        record(store, segments([[10, 1000, 100, 10]] * 21), host=host, tags={"release": "v1"})
    record(store, segments([[10, conv, 600, 10] for _, conv, _, _ in stalled]), host="d", tags={"release": "v1"})
    record(store, segments([[10, 1000, 300, 10]] * 21), host="a", tags={"release": "v2"})
    archive(store, folder)
    rows = [line.split() for line in run("fleet", "--from", folder, "--group-by", "release").stdout.splitlines()]
    assert [row[-3:] for row in rows if row[:1] == ["v2"]] == [["relu", "+200", "ns"]]
    assert [(row[2], *row[-2:]) for row in rows if row[:1] == ["d"]] == [("relu", "+500", "ns")]
