"""What gets into an archive, and that it gets there once."""

import contextlib
import io
import itertools
import json
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given
from hypothesis import strategies as st

from layerscope_server.archive.inventory import Inventory, chain
from layerscope_server.archive.layout import Piece
from layerscope_server.archive.location import parse_location
from layerscope_server.archive.reader import find_archived
from layerscope_server.archive.storage import Folder, StorageError
from layerscope_server.archive.writer import Archiver
from layerscope_server.errors import InputError
from layerscope_server.sources.opening import open_stream
from layerscope_server.store import pruning
from layerscope_server.store.appender import Appender
from layerscope_server.store.compression import zstd
from layerscope_server.store.folder import Store
from layerscope_server.store.manifest import Ending, Manifest
from tests import reports
from tests.fleet.fleets import archive, begin, catch_up, fleet, inferences, record, segments, steady, storage
from tests.program import LAYERSCOPE, ROOT

DIGEST = "ab" * 32
THREE = segments(steady(1000), steady(2000), steady(3000))


def other_store(path):
    store = Store(path / "other")
    store.create()
    return store


def test_the_layout_is_as_documented(store, folder):
    record(store, THREE[:2], days=[1, 2], stream_digest=DIGEST)
    archive(store, folder)
    [commit, _] = keys = sorted(storage(folder).keys("v1/commits/"))
    # The second half of the name is from `printf abab...ab | sha256sum`.
    recording, cut, end = "recording=abababababab-271a413bd339", len(THREE[0]), len(THREE[0] + THREE[1])
    first, second = f"date=2026-03-01/{recording}/{0:016}-{cut:016}", f"date=2026-03-02/{recording}/{cut:016}-{end:016}"
    assert keys == [f"v1/commits/{first}-0000000000.json", f"v1/commits/{second}-0000000001.json"]
    assert storage(folder).get(f"v1/spans/{second}.parquet").startswith(b"PAR1")
    assert storage(folder).get(f"v1/captures/{second}.bin.zst").startswith(b"\x28\xb5\x2f\xfd")
    saved = json.loads(storage(folder).get(commit))
    assert list(saved) == ["format", "manifest", "before", "summary", "definitions", "checksums"]
    assert storage(folder).get(f"v1/layers/date=2026-03-01/{recording}/{saved['definitions']['layers']}.parquet")


def test_an_archive_from_the_first_release_is_still_read():
    url = (ROOT / "tests/data/archive-1").as_uri()
    [network] = fleet(url, "model=v3")["networks"]
    assert (network["inferences"]["count"], network["layers"][1]["total_ns"]) == (6, 9000)
    assert reports.layers(reports.of(find_archived(f"{url}/abab")))["conv"] == 9000


def test_an_archived_recording_reads_as_it_did_in_the_store(store, url):
    recording = record(store, THREE, days=[1, 2, 4], host="a/b\n'\udcff", tags={"any": "../*,x=%00"}, dropped=4)
    assert (archive(store, url), archive(store, url)) == (3, 0)
    assert reports.of(find_archived(f"{url}/{recording.id[:3]}")) == reports.of(recording)
    assert find_archived(f"{url}/latest") == find_archived(f"{url}/{recording.id}")
    with open_stream(find_archived(f"{url}/latest")) as capture:
        assert b"".join(capture.chunks()) == b"".join(THREE)
    assert len(fleet(url, "host=a/b\n'\udcff", r"any=../\*\,x=%00")["recordings"]) == 1


def test_many_collectors_at_once_and_copies_of_a_store(store, url, tmp_path):
    record(store, THREE, days=[1, 2, 2])
    copies = [Store(shutil.copytree(store.path, tmp_path / name, copy_function=shutil.copy)) for name in "ab"]
    for copy in copies:
        record(copy, THREE[:1])
    storage(url)
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(archive, [store, *copies] * 2, [url] * 6))
    assert inferences(url) == 9 + 2 * 3


def test_a_later_copy_of_a_store_adds_nothing(store, folder, tmp_path):
    record(store, THREE, days=[1, 2, 2])
    archive(store, folder)
    assert archive(Store(shutil.copytree(store.path, tmp_path / "copy", copy_function=shutil.copy)), folder) == 0


def test_one_stream_that_two_collectors_cut_differently_counts_once(store, folder, tmp_path):
    record(store, THREE[:2], days=[1, 1], ending=Ending.DISCONNECTED, stream_digest=DIGEST)
    record(other := other_store(tmp_path), [THREE[0], THREE[1] + THREE[2]], days=[2, 2], stream_digest=DIGEST)
    archive(other, folder)
    archive(store, folder)
    report = fleet(folder)
    assert [(each["state"], each["spans"]) for each in report["recordings"]] == [("closed", 45)]
    assert reports.layers(report)["conv"] == 18_000


def test_two_recordings_that_share_an_id_stay_two(store, folder, tmp_path):
    for each, digest in (store, DIGEST), (other_store(tmp_path), DIGEST[:-1] + "0"):
        record(each, THREE[:1], stream_digest=digest)
        archive(each, folder)
    assert inferences(folder) == 6
    with pytest.raises(InputError, match="starts 2 ids"):
        find_archived(f"{folder}/{DIGEST[:12]}")
    for each in fleet(folder)["recordings"]:
        assert reports.of(find_archived(each["url"]))["recording"]["spans"] == 15


@given(st.lists(st.sets(st.integers(0, 12), min_size=2), max_size=3), st.randoms())
def test_the_chosen_pieces_cover_the_most_that_any_choice_could(cuts, random):
    every = [Piece("r", a, b, 0, "") for own in map(sorted, cuts) for a, b in itertools.pairwise(own)]
    pieces = [piece for piece in every if random.random() < 0.7]

    def best(at):
        return max((piece.end - piece.start + best(piece.end) for piece in pieces if piece.start >= at), default=0)

    covered = [at for piece in chain(pieces) for at in range(piece.start, piece.end)]
    assert covered == sorted(set(covered))
    assert len(covered) == best(0)


def test_an_upload_that_stops_at_any_object_shows_only_whole_pieces(store, tmp_path):
    recording, seen = record(store, THREE[:2], days=[1, 1]), []
    for allowed in range(15):
        broken = Folder(parse_location(url := str(tmp_path / str(allowed))))
        puts = iter([broken.put] * allowed)
        broken.put = lambda *given, puts=puts: next(puts)(*given)
        with contextlib.suppress(StopIteration):
            Archiver(broken).send(recording)
        inventory = Inventory(broken)
        seen.append(len(inventory.pieces(inventory.dates())))
        if seen[-1] > seen[max(allowed - 1, 0)]:  # from here on, it can only gain objects
            assert inferences(url) == 3 * seen[-1]
            assert reports.of(find_archived(f"{url}/latest"))["recording"]["spans"] == 15 * seen[-1]
        assert allowed % 3 or archive(store, url) == 2 - seen[-1]
    assert seen == [0] * 9 + [1] * 4 + [2] * 2


def test_a_kill_in_mid_upload(store, bucket, proxy):
    record(store, THREE)

    def kill_at_the_second_piece(request):
        if sum("PUT" in each and "/spans/" in each for each in proxy.requests) == 2 and "/samples/" in request:
            process.kill()
            return "hang up"

    proxy.fault = kill_at_the_second_piece
    with subprocess.Popen([LAYERSCOPE, "archive", "--to", bucket, "--store", store.path]) as process:
        assert process.wait() == -9
    proxy.fault = lambda _: None
    report = fleet(bucket)
    assert (report["networks"][0]["inferences"]["count"], report["recordings"][0]["state"]) == (3, "live")
    assert (archive(store, bucket), inferences(bucket)) == (2, 9)


def test_a_recording_that_runs_is_pruned_breaks_and_resumes(store, folder):
    def state():
        archive(store, folder)
        report = reports.of(find_archived(f"{folder}/latest"))
        return report["recording"]["state"], report["recording"]["spans"], report["loss"]["dropped"]

    appender = begin(store, stream_digest=DIGEST)
    appender.append(THREE[0])
    assert state() == ("live", 15, 0)
    assert pruning.carry_out(store, *pruning.plan(store, 0, None))
    appender.manifest.dropped = 7
    appender.finish(Ending.DISCONNECTED)
    assert state() == ("disconnected", 15, 7)
    again = Manifest(peer="[::1]:1", process="", pid=0, software="", stream_digest=DIGEST)
    appender = Appender(store, again, catch_up, segment_bytes=1, confirmed=len(THREE[0]))
    appender.append(THREE[1])
    assert state() == ("live", 30, 7)
    appender.finish(Ending.CLOSED)
    assert state() == ("closed", 30, 7)


def test_pieces_that_were_pruned_before_they_were_archived_are_owned_up_to(store, folder):
    appender = begin(store)
    for number, piece in enumerate(segments(*[steady(1000)] * 4)):
        appender.append(piece)
        if number % 2:
            archive(store, folder)
        pruning.carry_out(store, *pruning.plan(store, 0, None))
    appender.finish(Ending.CLOSED)
    archive(store, folder)
    report = reports.of(find_archived(f"{folder}/latest"))
    assert (report["recording"]["spans"], report["networks"][0]["inferences"]["count"]) == (30, 6)
    assert report["notes"] == [
        "The first 15 spans were pruned, with the first inference.",
        "The archive lacks pieces from the middle, with 15 spans.",
    ]
    assert fleet(folder)["notes"] == ["The archive lacks pieces of 1 recording, with 30 spans."]


def test_an_import_waits_until_it_is_whole_and_takes_its_original(store, folder):
    appender = begin(store, peer="profile.json")
    appender.append(THREE[0])
    assert archive(store, folder) == 0
    (appender.recording.path / "original.zst").write_bytes(original := zstd.compress(b"original"))
    appender.finish(Ending.IMPORTED)
    assert archive(store, folder) == 1
    [key] = [key for key in storage(folder).keys("v1/captures/") if key.endswith("/original.zst")]
    assert storage(folder).get(key) == original


def test_a_later_format_and_damage_are_refused(store, folder, tmp_path):
    record(store, THREE[:1])
    archive(store, folder)
    place = storage(folder)
    [key] = place.keys("v1/commits/")
    commit = json.loads(place.get(key))
    for change, cause in ({"tags": None}, "tags is of the wrong type"), ({"later": 1}, None):
        place.put(key, io.BytesIO(json.dumps(commit | {"manifest": commit["manifest"] | change}).encode()))
        with pytest.raises(InputError, match=cause) if cause else contextlib.nullcontext():
            assert inferences(folder) == 3
    for table, cause in (
        ("spans", "cannot read .*v1/spans"),
        ("layers", "cannot read .*v1/layers"),
        ("commits", "is damaged"),
    ):
        place.put(*place.keys(f"v1/{table}/"), io.BytesIO(b"[]"))
        with pytest.raises(InputError, match=cause):
            fleet(folder)
    place.put("v2/commits/x", io.BytesIO())
    with pytest.raises(InputError, match=r"format 2.*upgrade layerscope"):
        fleet(folder)


def test_listings_are_paged(bucket):
    place, names = storage(bucket), [f"{number:04}" for number in range(1005)]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda name: place.put(f"many/{name}/x", io.BytesIO()), names))
    assert place.keys("many/") == [f"many/{name}/x" for name in names]
    assert place.folders("many/") == names


def test_requests_are_tried_again(bucket, proxy, monkeypatch):
    monkeypatch.setattr("botocore.endpoint.time.sleep", lambda _: None)
    faults = ["slow down", "hang up", None, "cut the body", "slow down", None, *["slow down"] * 3]
    proxy.fault, place = lambda _: faults.pop(0), storage(bucket)
    place.put("key", io.BytesIO(content := bytes(range(256)) * 40_000))
    assert place.get("key") == content
    with pytest.raises(StorageError, match="it answered SlowDown to PutObject"):
        place.put("key", io.BytesIO())
    assert not faults
    assert not any("upload" in request.lower() for request in proxy.requests)  # it is past multipart's threshold
