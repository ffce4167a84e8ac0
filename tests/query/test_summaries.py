"""Summaries: when they are made, that they are what is read, and that nothing depends on having them."""

import json
import random
import shutil

import pytest
from hypothesis import given
from hypothesis import strategies as st

from layerscope_server.archive.writer import Archiver
from layerscope_server.errors import InputError
from layerscope_server.query import durations
from layerscope_server.query.database import open_database
from layerscope_server.query.percentiles import APPROXIMATE
from layerscope_server.store import checksums, pruning
from layerscope_server.store import recording as layout
from layerscope_server.store.manifest import Ending
from layerscope_server.upkeep import archiving, summaries
from tests import reports
from tests.fleet.fleets import archive, begin, catch_up, fleet, record, segments, steady, storage
from tests.program import Server, eventually, report, run
from tests.query.worlds import World

ESTIMATES = ("min_ns", "p50_ns", "p95_ns", "p99_ns", "max_ns")


def noisy_segments(count, each=20):
    chance = random.Random(0)
    return segments(
        *([[round(chance.lognormvariate(9, 2)) for _ in range(4)] for _ in range(each)] for _ in range(count))
    )


@given(
    st.lists(st.integers(0, 62).flatmap(lambda bits: st.integers(max(2**bits - 2, 0), 2 ** (bits + 1) - 1)), min_size=1)
)
def test_a_bucket_is_narrow(values):
    for value in values:
        shortest, longest = durations.edges_of(durations.bucket_of(value))
        assert shortest <= value <= longest
        assert abs((shortest + longest) // 2 - value) <= 0.004 * value


def test_sql_finds_the_same_buckets():
    values = [max(2**bits + step, 0) for bits in range(63) for step in (-2, -1, 0, 1)] + [2**63 - 1]
    with open_database() as database:
        database.give("given", ["duration_ns"], [[value] for value in values])
        found = dict(database.tuples(f"SELECT duration_ns, {durations.BUCKET} FROM given"))
    assert found == {value: durations.bucket_of(value) for value in values}


@pytest.mark.parametrize("warmup", [0, 25])
def test_approximate_percentiles_are_close_and_say_so(store, warmup):
    summaries.summarise(recording := record(store, noisy_segments(3, 100)))
    exact, approximate = (reports.of(recording, exact=exact, warmup=warmup) for exact in (True, False))
    assert (exact["percentiles"], exact["notes"]) == ("exact", [])
    assert (approximate["percentiles"], approximate["notes"]) == ("approximate", [APPROXIMATE])
    rows = [
        [each["networks"][0]["inferences"]["rest"], *each["networks"][0]["layers"]] for each in (exact, approximate)
    ]
    assert rows[0] != rows[1]
    for right, estimated in zip(*rows, strict=True):
        assert estimated == right | {key: pytest.approx(right[key], rel=0.005) for key in ESTIMATES}


def test_a_long_recording_is_reported_from_a_few_summaries_alone(store, monkeypatch):
    monkeypatch.setattr(summaries, "_FAN_IN", 2)
    summaries.summarise(recording := record(store, noisy_segments(7)))
    wanted, parts = reports.of(recording, exact=False), recording.parts()
    needed = {recording.layer_summary_path(parts[a].start, parts[b].end) for a, b in ((0, 3), (4, 5), (6, 6))}
    for path in {*recording.index.glob("layers/*"), *recording.index.glob("*/spans.parquet")} - needed:
        path.unlink()
    assert reports.of(recording, exact=False) == wanted


def test_which_percentiles_are_the_default(store):
    """The recording is made to claim 5 million spans."""
    summaries.summarise(recording := record(store, noisy_segments(2)))
    assert APPROXIMATE not in run("report", "--store", store.path).stdout
    assert APPROXIMATE in run("report", "--percentiles", "approximate", "--store", store.path).stdout
    path = recording.parts()[-1].path / "summary.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"spans": 5_000_000}))
    checksums.write(path.parent)
    assert APPROXIMATE in run("report", "--store", store.path).stdout
    assert report("--store", store.path)["percentiles"] == "exact"
    assert APPROXIMATE not in run("report", "--format", "csv", "--store", store.path).stderr


def test_a_damaged_summary_costs_only_time_and_is_made_again(store):
    summaries.summarise(recording := record(store, World(1).pieces))
    wanted, path = reports.of(recording), sorted(recording.index.glob("layers/*"))[1]
    whole = path.read_bytes()
    for damaged in b"", whole[:-9], whole[:40] + bytes([whole[40] ^ 1]) + whole[41:]:
        path.write_bytes(damaged)
        assert reports.of(recording) == wanted
    summaries.summarise(recording)
    assert len(path.read_bytes()) > len(whole) // 2
    assert not summaries.summarise_next(recording)


def test_a_collector_summarises_an_older_store(store):
    recording = record(store, noisy_segments(3))
    with Server(store.path, "--no-armnn") as server:
        eventually(lambda: len(recording.layer_summaries()) == 3)
        server.stop()


def test_a_field_from_a_later_release_is_no_damage(store):
    recording = record(store, noisy_segments(2))
    wanted = reports.of(recording)
    for part in recording.parts():
        path = part.path / "summary.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | {"attributes": 7}))
    assert reports.of(recording) == wanted


def test_derived_files_of_an_older_version_are_passed_over_and_then_rebuilt(store, monkeypatch):
    summaries.summarise(recording := record(store, noisy_segments(3)))
    wanted = reports.of(recording)
    for path in *recording.index.glob("layers/*"), *recording.index.glob("*/*.parquet"):
        path.write_bytes(b"of no use to the next version")
    monkeypatch.setattr(layout, "INDEX_VERSION", 2)
    monkeypatch.setattr(layout, "LAYER_SUMMARY_VERSION", 2)
    assert reports.of(recording) == wanted
    catch_up(recording)
    summaries.summarise(recording)
    derived = [*recording.index.glob("[0-9]*"), *recording.index.glob("layers/*")]
    assert [".v2" in path.name for path in derived] == [True] * 6
    assert reports.of(recording) == wanted


def test_diff_takes_no_warm_up_from_a_recording_that_lacks_its_start(store):
    whole, cut = record(store, noisy_segments(3)), record(store, noisy_segments(3))
    assert pruning.carry_out(store, pruning.Cut(cut, 1, False, 0))
    [network] = json.loads(run("diff", whole.id, cut.id, "--format", "json", "--store", store.path).stdout)["networks"]
    ran, left = (reports.of(each)["networks"][0]["inferences"]["count"] for each in (whole, cut))
    assert (network["inference"]["base_count"], network["inference"]["new_count"]) == (ran - ran // 10, left)


def test_no_error_advises_removing_what_cannot_be_rebuilt(store, tmp_path):
    recording = record(store, noisy_segments(3))
    assert pruning.carry_out(store, pruning.Cut(recording, 1, False, 0))
    wanted = reports.of(recording)

    def error():
        with pytest.raises(InputError) as raised:
            reports.of(recording)
        assert not any(word in str(raised.value) for word in ("delete", "remove"))
        return str(raised.value)

    (recording.parts()[0].path / "spans.parquet").write_bytes(b"damaged")
    checkpoint = recording.base.path / layout.CHECKPOINT
    whole = checkpoint.read_bytes()
    checkpoint.write_bytes(b"damaged")
    assert "cannot be rebuilt" in error()
    shutil.move(recording.index, tmp_path / "aside")
    assert "only a copy can replace it" in error()
    checkpoint.write_bytes(whole)
    assert reports.of(recording) == wanted


def test_an_archive_rolls_up_each_hour_and_each_day(store, tmp_path, monkeypatch):
    monkeypatch.setattr(archiving, "_PIECES_AN_HOUR", 2)
    url = (folder := tmp_path / "archive").as_uri()
    appender, archiver, sizes = begin(store), Archiver(storage(url)), []
    for piece in noisy_segments(6):
        appender.append(piece)
        archiving.send(archiver, appender.recording)
        sizes.append(sum(path.stat().st_size for path in folder.glob("v1/summaries/*/*/day.*")))
    # The first piece is of the day on which the recording began, and the rest are of today.
    assert 0 == sizes[0] == sizes[1] < sizes[2] == sizes[3] < sizes[4] == sizes[5]
    appender.finish(Ending.CLOSED)
    archiving.send(archiver, appender.recording)
    wanted = fleet(url, exact=False)
    today = max(folder.glob("v1/summaries/*"))
    for path in *today.glob("*/[0-9]*"), *folder.glob("v1/spans/*/*/*"):
        path.unlink()
    assert fleet(url, exact=False) == wanted


def test_an_archive_from_before_summaries_can_be_given_them(store, tmp_path):
    url = (folder := tmp_path / "archive").as_uri()
    record(store, segments(steady(5), steady(6), steady(7)), days=[1, 1, 2])
    archive(store, url)
    wanted = fleet(url, exact=False)
    assert "Summarised 3 pieces" in run("archive", "--summarise", "--to", url).stderr
    assert "Summarised 0 pieces" in run("archive", "--summarise", "--to", url).stderr
    shutil.rmtree(folder / "v1/spans")
    assert fleet(url, exact=False) == wanted


def test_an_archive_is_exact_although_each_part_is_pruned_as_soon_as_it_is_sent(store, tmp_path):
    world, url = World(5), (tmp_path / "archive").as_uri()
    appender = begin(store)
    for piece in world.pieces:
        appender.append(piece)
        archive(store, url, summaries=True)
        assert pruning.carry_out(store, pruning.Cut(appender.recording, 1, False, 0))
    appender.finish(Ending.CLOSED)
    whole = reports.of(b"".join(world.pieces))["networks"]
    archived = {network["name"]: network for network in fleet(url)["networks"]}
    for network in whole:
        assert [archived[network["name"]][key] for key in ("inferences", "other")] == [
            network["inferences"],
            network["other"],
        ]
