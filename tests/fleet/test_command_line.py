"""The commands as a user runs them, and that no credential is ever shown, stored or passed on."""

import csv
import io
import json

import pytest

from layerscope_server.api import Views
from layerscope_server.archive.location import parse_location
from layerscope_server.archive.reader import find_archived
from layerscope_server.diff import compute as diffing
from layerscope_server.errors import InputError
from layerscope_server.sources.terms import Terms
from layerscope_server.store.importing import import_capture
from tests import captures, reports
from tests.fleet.fleets import archive, fleet, record, segments, steady, storage
from tests.fleet.seaweed import KEY, SECRET
from tests.planted import summarised
from tests.program import report, run


def test_from_a_store_to_a_fleet_and_back(store, bucket, monkeypatch):
    capture = captures.path("20.08/conv3")
    recording = import_capture(store, capture).id
    assert run("archive", "--to", bucket, "--store", store.path).stdout.startswith(f"{recording}: archived 1 piece")
    monkeypatch.setenv("LAYERSCOPE_ARCHIVE", bucket)
    merged, single = json.loads(run("fleet", "--format", "json").stdout), reports.of(store.recording(recording))
    assert merged["networks"][0]["inferences"] == single["networks"][0]["inferences"]
    assert report(merged["recordings"][0]["url"]) == single
    place = storage(bucket)
    assert not any(secret.encode() in place.get(key) for key in place.keys("") for secret in (KEY, SECRET))


@pytest.fixture
def releases(store, folder):
    for number in range(8):
        runs = steady(1000 + number + 500 * (number % 2) + 9000 * (number == 6), 20)
        tags = {"model": f"v{3 + number % 2}", "site": "=1+1\x1b[31m"}
        record(store, segments(runs), host=f"cam-{number}", tags=tags, dropped=1)
    archive(store, folder)
    return folder


def test_tables_name_the_layer_that_changed_and_the_outlier(releases):
    text = run("fleet", "--from", releases, "--group-by", "site,model").stdout
    rows = [line.split() for line in text.splitlines()]
    site = r"=1+1\x1b[31m"
    assert [site, "v4", "4", "4", "80", "1.67", "us", "1.68", "us", "+42.7%", "conv", "+501", "ns"] in rows
    assert ["conv", "1.00", "us", "1.50", "us"] in rows
    assert ["cam-6", site, "v3", "conv", "20", "10.2", "us", "1.17", "us", "8.68", "+9.00", "us"] in rows
    assert "8 spans dropped by the sender" in text
    assert "\x1b" not in text
    text = run("fleet", "--from", releases, "model=v4", "--format", "markdown").stdout
    assert "| conv | CpuRef | 89.8% | 120 us | 80 | 1.50 us | 1.51 us |" in text
    assert "No device is an outlier, of 4 compared." in text


def test_diff_takes_two_selections(store, folder, monkeypatch):
    for number in range(6):
        runs = steady(1000 + number + 500 * (number % 2), 20)
        record(store, segments(runs, runs), days=[1, 2], tags={"model": f"v{3 + number % 2}"})
    archive(store, folder)
    done = run("diff", "--from", folder, "model=v3", "model=v4", "--fail-above", "20", "--format", "json", status=1)
    diff = json.loads(done.stdout)
    [regression] = diff["regressions"]
    assert (regression["name"], regression["base_ns"], regression["new_ns"]) == ("conv", 1002, 1503)
    assert (len(diff["base"]), len(diff["new"])) == (3, 3)
    assert "give --from" in run("diff", "model=v3", "model=v4", status=2).stderr

    monkeypatch.setattr(diffing, "MOST_RUNS", 2)
    found = Terms.parse("date=2026-03-02").in_archive(parse_location(folder))
    runs = [summarised(source, warmup=0) for source in diffing.sample_of(found)]
    assert (len(found), [len(each.networks[0].durations) for each in runs]) == (6, [20, 20])


def test_csv(releases):
    done = run("fleet", "--from", releases, "--group-by", "site", "--group-by", "model", "--format", "csv")
    rows = list(csv.DictReader(io.StringIO(done.stdout)))
    assert {row["group.site"] for row in rows} == {r"'=1+1\x1b[31m"}
    found = [(row["group.model"], row["name"], row["p50_ns"]) for row in rows if row["name"] in ("conv", "cam-6")]
    assert found == [("v3", "conv", "1002"), ("v3", "cam-6", "10176"), ("v4", "conv", "1503")]
    assert "8 spans dropped" in done.stderr


@pytest.mark.parametrize(
    ("attempt", "cause"),
    [
        (lambda: parse_location("gs://bucket"), "an archive is s3://"),
        (lambda: parse_location("file://relative/folder"), "ABSOLUTE"),
        (lambda: parse_location(""), "an archive is s3://"),
        (lambda: parse_location("s3://key:hunter2@bucket/x"), "only a bucket and a prefix"),
        (lambda: parse_location("s3://key:hun/ter2@bucket/x"), "only a bucket and a prefix"),
        (lambda: find_archived("s3://bucket/prefix"), "a slash and an id"),
        (lambda: find_archived("s3://abc"), "a slash and an id"),
        (lambda: Terms.parse("v3"), "not KEY=VALUE"),
        (lambda: Terms.parse("date=yesterday.."), "not a date"),
        (lambda: Terms.parse("a b=c"), "nor a tag's name"),
    ],
)
def test_bad_addresses_and_selections(attempt, cause):
    with pytest.raises(InputError, match=cause) as raised:
        attempt()
    assert "ter2" not in str(raised.value)


def test_a_damaged_recording_does_not_keep_the_others_out(store, folder):
    damaged, _ = (record(store, segments(steady(5))) for _ in range(2))
    assert "there is no archive at" in run("fleet", "--from", folder, status=2).stderr
    damaged.manifest_path.write_text("{")
    done = run("archive", "--to", folder, "--store", store.path, status=2)
    assert done.stderr.splitlines()[-1].startswith(f"layerscope: cannot archive {damaged.id}")
    assert len(fleet(folder)["recordings"]) == 1


@pytest.mark.parametrize(
    ("name", "value", "cause"),
    [
        ("AWS_SECRET_ACCESS_KEY", "hunter2", "SignatureDoesNotMatch"),
        ("AWS_ACCESS_KEY_ID", "hunter2", "InvalidAccessKeyId"),
        ("AWS_SESSION_TOKEN", "hunter2\nx", "check the credentials"),
        ("AWS_SECRET_ACCESS_KEY", "", "there are no credentials"),  # half a pair ends the search at once
    ],
)
def test_bad_credentials_are_not_shown(bucket, monkeypatch, name, value, cause):
    monkeypatch.setenv(name, value)
    with pytest.raises(InputError, match=cause) as raised:
        fleet(bucket)
    assert not any(secret in str(raised.value) for secret in ("hunter2", KEY, SECRET))


def test_clickhouses_errors_do_not_show_credentials(store, bucket, chdb, monkeypatch):
    record(store, segments([[10, 1000 + number, 100, 10] for number in range(9)]))
    archive(store, bucket)
    with pytest.raises(InputError, match="Requested cluster 'it's' not found"):
        fleet(bucket, engine=chdb, cluster="it's")
    for query in "SELECT nothing FROM spans", "SELECT ) FROM spans", "SELECT (SELECT id FROM spans)":
        monkeypatch.setattr("layerscope_server.query.percentiles._IN_TARGETS", query)
        with pytest.raises(InputError, match="ClickHouse: Code") as raised:
            fleet(bucket, engine=chdb)
        assert not any(secret[:6] in str(raised.value) for secret in (KEY, SECRET))


def test_a_folders_path_serves_wherever_its_url_does_and_a_mistyped_url_is_refused(store, tmp_path):
    recording = record(store, segments(steady(1000)))
    run("archive", "--to", "shared", "--store", store.path, cwd=tmp_path)
    assert "3 inferences" in run("report", f"shared/{recording.id[:4]}", cwd=tmp_path).stdout
    with Views(f"{(tmp_path / 'shared').as_uri()}/latest") as views:
        assert len(views.inferences) == 3
    assert "s3://BUCKET" in run("archive", "--to", "s3:/bucket", "--store", store.path, cwd=tmp_path, status=2).stderr
