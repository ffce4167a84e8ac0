"""Asking by attribute: inheritance, conditions and splits, in every command and wherever the recording is."""

import csv
import io
import itertools
import json
import random
import subprocess
import tarfile

import pytest

from layerscope_protocol.framing import Framer, PacketType, frame
from layerscope_server.api import Views
from layerscope_server.query.conditions import Condition
from layerscope_server.query.measuring import selected_frames
from layerscope_server.query.splitting import pieces_of
from layerscope_server.upkeep import summaries
from tests import reports
from tests.fleet.fleets import archive, fleet, record
from tests.planted import connect, explained
from tests.program import ROOT, Server, listing, report, run
from tests.selections import selected
from tests.served import serving


def where(*texts):
    return tuple(map(Condition.parse, texts))


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    return serving(tmp_path_factory.mktemp("service") / "service.bin")


def in_segments(path, count):
    """Cut between packets, so that attributes and their spans come to be in different parts."""
    data = path.read_bytes()
    ends = [raw.end for raw in Framer().feed(data).packets]
    cuts = [0, *ends[2 :: max(len(ends) // count, 1)], len(data)]
    return [data[start:end] for start, end in itertools.pairwise(cuts) if end > start]


@pytest.mark.parametrize("seed", range(4))
def test_the_nearest_span_around_gives_each_key(tmp_path, store, seed):
    chance, expected = random.Random(seed), {}
    with connect(tmp_path / "nested.bin") as client:
        network = client.network("net")
        layer = network.layer("layer")

        def grow(around, depth):
            """`around` has the attributes of the frames that are open, the outermost first."""
            own = {key: chance.randrange(3) for key in "abc" if chance.random() < 0.3}
            is_inference, name = chance.random() < 0.5, len(expected)
            expected[name] = (is_inference, chain := [*around, own])
            given = own | {"name": name}
            with (network.inference if is_inference else lambda **k: client.span("span", **k))(
                attributes=given
            ) as span:
                for _ in range(chance.randrange(3) if depth < 4 else 0):
                    if is_inference and chance.random() < 0.5:
                        with layer.run():
                            grow(chain, depth + 1)
                    else:
                        grow(chain, depth + 1)
                if chance.random() < 0.3:
                    client.flush()
                    span.set(key := chance.choice("abc"), own.setdefault(key, 0) + 5)
                    own[key] += 5

        for _ in range(12):
            grow([], 0)
    recording = record(store, in_segments(tmp_path / "nested.bin", 6))
    wanted = {
        str(name): {key: str(value) for each in chain for key, value in each.items()} | {"name": str(name)}
        for name, (is_inference, chain) in expected.items()
        if is_inference
    }
    with Views(recording.id, store=store.path) as views:
        assert {row["name"]: row for (row,) in views.inferences.select("attributes").fetchall()} == wanted
        of_layers = views.spans.filter("kind = 'execution'").select("attributes").fetchall()
        assert all(row == wanted[row["name"]] for (row,) in of_layers)
    counted = reports.of(recording, where=where("a>0"))["networks"][0]["inferences"]["count"]
    assert counted == sum(int(each.get("a", 0)) > 0 for each in wanted.values())


@pytest.mark.parametrize(
    ("conditions", "tokens"),
    [
        (["request=r7"], [7]),
        (["request=r7", "request=r9"], [7, 9]),
        (["tokens>37"], [38, 39, 40]),
        (["tokens >= 39"], [39, 40]),
        (["route=/one", "tokens<13"], [4, 8, 12]),
        (["cached=True", "tokens<=4"], [2, 4]),
        (["load=2"], [8]),
        (["tokens=3.0"], [3]),
        (["status!=200"], [4]),
        (["route="], []),
    ],
)
def test_conditions(service, conditions, tokens):
    found = reports.of(service, where=where(*conditions))
    [network] = found["networks"]
    assert (network["inferences"]["count"], network["layers"][0]["total_ns"]) == (len(tokens), 1000 * sum(tokens))
    assert (
        sum(span["count"] for span in found["spans"]) == sum(each["count"] for each in found["requests"]) == len(tokens)
    )


def test_every_command_takes_the_same_inferences(service, store, tmp_path, chdb):
    recording, flags = record(store, in_segments(service, 3)), ["--where", "method=POST", "--where", "tokens>10"]
    summaries.summarise(recording)
    tokens = [number for number in range(11, 41) if number % 4]
    archive(store, url := str(tmp_path / "archive"))

    def answer(command, *arguments):
        return run(command, *arguments, *flags, "--store", store.path).stdout

    assert json.loads(answer("report", "--format", "json"))["networks"][0]["inferences"]["total_ns"] == 1000 * sum(
        tokens
    )
    assert explained(recording, where=where(*flags[1::2])).networks[0].count == len(tokens)
    compared = json.loads(answer("diff", "latest", f"{url}/latest", "--warmup", 0, "--format", "json"))
    assert [compared["networks"][0]["inference"][f"{side}_count"] for side in ("base", "new")] == [len(tokens)] * 2
    rows = list(csv.DictReader(io.StringIO(answer("export", "--format", "csv"))))
    assert [json.loads(row["attributes"])["request"] for row in rows] == [f"r{n}" for n in tokens for _ in range(3)]
    for engine in None, chdb:
        [network] = fleet(url, engine=engine, where=where(*flags[1::2]))["networks"]
        assert network["layers"][0]["total_ns"] == 1000 * sum(tokens)


def test_every_command_splits(service, store, tmp_path):
    record(store, [service.read_bytes()])
    archive(store, url := str(tmp_path / "archive"))
    counts = {"/many": 30, "/one": 10}

    def networks(*arguments):
        return json.loads(run(*arguments, "--split", "route", "--format", "json").stdout)["networks"]

    [whole] = networks("report", service)
    assert {each["value"]: each["inferences"]["count"] for each in whole["splits"]} == counts
    assert sum(each["layers"][0]["total_ns"] for each in whole["splits"]) == whole["layers"][0]["total_ns"]
    named = {f"route={value}": count for value, count in counts.items()}
    assert {each["split"]: each["count"] for each in networks("explain", service)} == named
    assert {x["split"]: x["inference"]["new_count"] for x in networks("diff", service, service, "--warmup", 0)} == named
    assert {x["group"]["route"]: x["inferences"]["count"] for x in networks("fleet", "--from", url)} == counts
    run("export", service, "--split", "route", "-o", tmp_path / "spans.csv")
    assert [len((tmp_path / f"spans.{name}.csv").read_text().splitlines()) for name in ("many", "one")] == [91, 31]
    rows = csv.DictReader(io.StringIO(run("report", service, "--split", "route", "--format", "csv").stdout))
    assert {row["split"]: int(row["count"]) for row in rows if row["kind"] == "layer"} == counts


@pytest.mark.parametrize(
    ("values", "pieces"),
    [
        ([10, 2, 2.0, None, 1], ["1", "2", "10", None]),
        (range(100, 116), [f"{low}..{low + 1}" for low in range(100, 116, 2)]),
        ([*range(1, 10), 400], ["1..2", "3..4", "5..9", "400"]),
        (["decode", "encode", "prefill"], ["encode", "prefill", "decode"]),
        ([f"v{n}" for n in range(20) for _ in range(30 - n)], [*(f"v{n}" for n in range(11)), "(other)"]),
        ([True, "x", 1.5, float("nan"), ""], ["1.5", "nan", "true", "x", None]),
    ],
)
def test_each_inference_is_in_just_one_piece(tmp_path, values, pieces):
    with connect(tmp_path / "values.bin") as client:
        network = client.network("net")
        for place, value in enumerate(values):
            network.record(10 * place, 10 * place + 1, attributes={"key": value})
    with selected(tmp_path / "values.bin") as selection:
        found = pieces_of(selection, "key")
        assert [piece.value for piece in found] == pieces
        counts = [sum(map(int, selected_frames(selection.within(piece))[0])) for piece in found]
    assert (sum(counts), all(counts)) == (len(values), True)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--where", "tokens"], "put quotes around"),
        (["--where", "tokens>many"], "'many' is not a number"),
        (["--where", "token=1"], "no span has the attribute 'token'; there are cached, load, method"),
        (["--split", "phase"], "no span has the attribute 'phase'"),
    ],
)
def test_a_slip_is_named(service, arguments, cause):
    assert cause in run("report", service, *arguments, status=2).stderr


def test_a_missing_file_of_attributes_is_not_taken_for_none(service, store):
    recording = record(store, [service.read_bytes()])
    whole = reports.of(recording, where=where("tokens>1"))
    next(recording.index.glob("*/attributes.parquet")).unlink()
    assert reports.of(recording, where=where("tokens>1")) == whole


@pytest.mark.parametrize(
    "body", [b"s\x001\x00key\x00", b"s\x00x\x00k\x00v\x00", b"s\x001\x00k\x00\xff\x00", b"z\x001\x00k\x00v\x00"]
)
def test_a_bad_packet_is_counted_as_loss(service, body):
    found = reports.of(service.read_bytes() + frame(PacketType.ATTRIBUTES, body))
    assert (found["loss"]["unreadable_packets"], sum(each["count"] for each in found["requests"])) == (1, 40)


def test_the_first_releases_collector_records_a_client_with_attributes(tmp_path):
    release = subprocess.run(
        ["git", "archive", "816f612", "protocol", "client", "server"], cwd=ROOT, capture_output=True
    )
    if release.returncode:
        pytest.skip("needs the project's git history")
    with tarfile.open(fileobj=io.BytesIO(release.stdout)) as files:
        files.extractall(tmp_path, filter="data")
    folders = ":".join(str(tmp_path / name) for name in ("protocol", "client", "server"))
    environment = {"PYTHONPATH": folders, "LAYERSCOPE_PURE_PYTHON": "1"}
    assert "--where" not in run("report", "--help", env=environment).stdout
    with Server(store := tmp_path / "store", "--no-armnn", env=environment) as server:
        serving("{}:{}".format(*server.address))
        server.stop()
    [recording] = listing(store)
    old = report("--store", store, env=environment)
    assert (recording["state"], old["networks"][0]["inferences"]["count"], any(old["loss"].values())) == (
        "closed",
        40,
        False,
    )
    # Its capture has them, so they appear once its index is rebuilt.
    (index := store / "recordings" / recording["id"] / "index").rename(index.with_name("aside"))
    assert report("--where", "request=r3", "--store", store)["networks"][0]["inferences"]["total_ns"] == 3000
