"""Each kind of file in a store is damaged in turn."""

import json
import os
import sys
import tempfile

import pytest

from layerscope_server.api import Views
from layerscope_server.cli import main
from layerscope_server.errors import InputError
from layerscope_server.exports import Outcome
from layerscope_server.query.layer_summary import LayerSummary
from layerscope_server.store import checksums, snapshot, verifying
from layerscope_server.store.checking import sound_file
from layerscope_server.store.manifest import Ending
from layerscope_server.timeline import codes
from layerscope_server.upkeep.summaries import summarise
from tests import captures, reports
from tests.program import listing, run
from tests.server.test_limits import finished, prune
from tests.server.test_store import NAME, append, catch_up
from tests.streams import Stream

TABLES = [f"{name}.parquet" for name in ("spans", "samples", "networks", "layers", "counters", "labels", "adoptions")]


def truncate(path):
    os.truncate(path, path.stat().st_size // 2)


def zero(path):
    """As a disk does it, with no change to the file's date."""
    stat, content = path.stat(), bytearray(path.read_bytes())
    content[8 : len(content) // 2] = bytes(len(content) // 2 - 8)
    path.write_bytes(content)
    os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))


def spans_of_each(store):
    with Views(store=store.path) as views:
        return dict(views.spans.aggregate("recording, count(*)").fetchall())


@pytest.fixture
def recording(store):
    made = finished(store)
    catch_up(store)
    return made


@pytest.mark.parametrize("damage", [truncate, zero, os.unlink])
def test_whatever_is_derived_is_rebuilt(store, recording, damage, caplog):
    part = recording.parts()[-1]
    for name in *TABLES, "summary.json", "checkpoint.zst":
        whole = (part.path / name).read_bytes()
        damage(part.path / name)
        assert sound_file(part, name).read_bytes() == whole
        assert f"{name} was damaged, and is rebuilt" in caplog.messages[-1]
    for name in "spans.parquet", "layers.parquet", "summary.json", checksums.NAME:
        damage(part.path / name)
        assert spans_of_each(store) == {recording.id: 460}
    damage(recording.parts()[1].path / "spans.parquet")
    summarise(recording)
    damage(recording.parts()[2].path / "spans.parquet")
    damage(path := min(recording.index.glob("layers/*")))
    reports.assert_matches(reports.of(recording), captures.expected(NAME))
    summarise(recording)
    assert LayerSummary.decode(path.read_bytes())


def test_a_run_of_damaged_checkpoints_is_rebuilt_from_the_last_sound_one(recording):
    for part in recording.parts()[1:]:
        truncate(part.path / "checkpoint.zst")
    truncate(recording.parts()[-1].path / "spans.parquet")
    reports.assert_matches(reports.of(recording), captures.expected(NAME))
    assert all(part.is_sound("checkpoint.zst") for part in recording.parts())


@pytest.fixture
def ask(store, monkeypatch, capfd):
    """Runs a command in this process, with no checksum read in advance. Gives its status, output and errors."""
    monkeypatch.setattr(snapshot, "_ALWAYS_CHECKED", 0)
    monkeypatch.setattr(verifying, "_A_QUESTION", 0)

    def ask(*arguments):
        monkeypatch.setattr(sys, "argv", ["layerscope", *arguments, "--store", str(store.path)])
        return main._run(), *capfd.readouterr()

    return ask


@pytest.mark.parametrize("is_old", [False, True])
def test_after_damage_that_only_a_reader_finds_a_command_starts_again(store, recording, ask, is_old):
    other, beyond_repair = finished(store), finished(store)
    catch_up(store)
    for each in recording, other, beyond_repair:
        for part in each.parts() if is_old else ():
            (part.path / checksums.NAME).unlink()
        zero(each.parts()[1].path / "spans.parquet")
    truncate(sorted(beyond_repair.capture.iterdir())[1])
    status, output, errors = ask("sql", "SELECT count(duration_ns) AS n FROM spans", "--format", "json")
    assert (status, json.loads(output)) == (0, [{"n": 920}])
    assert (errors.count("left out"), beyond_repair.id in errors) == (1, True)


@pytest.mark.parametrize("has_written", [False, True])
def test_any_error_leads_to_a_search_but_no_output_is_written_twice(recording, ask, monkeypatch, has_written):
    def export(selection, format_, file, progress):
        if has_written:
            file.write(b"start")
        if not recording.parts()[0].is_sound("labels.parquet"):
            raise IndexError
        return Outcome(0)

    monkeypatch.setattr("layerscope_server.cli.export.export", export)
    zero(recording.parts()[0].path / "labels.parquet")
    status, output, errors = ask("export", "--format", "chrome")
    assert (status, output, "ask again" in errors) == ((2, "start", True) if has_written else (0, "", False))


def test_a_store_that_cannot_be_written_still_answers(monkeypatch, recording):
    def only_outside(*arguments, real=tempfile.mkdtemp, **keywords):
        if arguments[2:] and arguments[2]:
            raise PermissionError
        return real(*arguments, **keywords)

    monkeypatch.setattr(tempfile, "mkdtemp", only_outside)
    truncate(path := recording.parts()[-1].path / "layers.parquet")
    left = path.read_bytes()
    reports.assert_matches(reports.of(recording), captures.expected(NAME))
    assert path.read_bytes() == left


def test_the_counts_of_what_was_pruned_come_back_from_its_checkpoint(store):
    recording = finished(store, 9)
    catch_up(store)
    truncate(recording.parts()[0].path / "checkpoint.zst")  # which is about to become the only trace of its segment
    prune(store, max_days=7)
    whole = reports.of(recording)
    truncate(recording.base.path / "summary.json")
    assert reports.of(recording) == whole


def test_one_that_cannot_be_rebuilt_stops_no_answer_about_the_others(store, recording):
    healthy, no_manifest, bad_manifest = (finished(store) for _ in range(3))
    catch_up(store)
    for path in recording.parts()[-1].path / "summary.json", max(recording.capture.iterdir()):
        truncate(path)
    no_manifest.manifest_path.unlink()
    truncate(bad_manifest.manifest_path)
    truncate(store.path / "store.json")
    with pytest.warns(UserWarning, match="left out") as warned:
        assert spans_of_each(store) == {healthy.id: 460}
    assert len(warned) == 3
    assert {each["id"]: each["spans"] for each in listing(store.path)} == {healthy.id: 460, recording.id: None}
    done = run("report", "process=driver", "--format", "json", "--store", store.path)
    assert (json.loads(done.stdout)["recording"]["id"], done.stderr.count("left out")) == (healthy.id, 3)
    with pytest.raises(InputError, match=r"cannot be rebuilt until this is restored from a copy: .*bin\.zst"):
        reports.of(recording)


def test_a_damaged_manifest_hides_the_latest_only_if_it_may_be_that(store):
    old, new = finished(store, 3), finished(store)
    truncate(old.manifest_path)
    assert store.find("latest") == new
    truncate(finished(store, -1, -1, -1, -1, -1, -1, -1, -1, -1).manifest_path)
    with pytest.raises(InputError, match=f"the latest of the others is {new.id}"):
        store.find("latest")


@pytest.mark.parametrize("damage", [truncate, os.unlink])
def test_prune_counts_a_recording_with_a_damaged_manifest(store, damage):
    old, new = (finished(store, *[days] * 9) for days in (3, 1))
    damage(old.manifest_path)
    assert [(cut.recording, cut.whole) for cut in prune(store, new.disk_size())] == [(old, True)]


def test_prune_fails_if_it_must_leave_the_store_over_its_limit(store, recording):
    recording.manifest_path.write_text('{"format": 3}')
    done = run("prune", "--max-size", "1kB", "--store", store.path, status=1)
    assert ("upgrade layerscope" in done.stderr, "over the limit" in done.stderr) == (True, True)
    assert recording.segments()


def test_a_limit_that_is_found_after_the_sender_has_gone_is_a_fault(monkeypatch, store):
    monkeypatch.setattr(codes, "MAX_KEPT", 9)
    stream = Stream()
    stream.chain(["same"] * 10)
    appender = append(store, stream.take())
    appender.finish(Ending.CLOSED)
    catch_up(store, appender.id)
    assert (appender.recording.manifest().state, "limit" in appender.recording.manifest().fault) == ("fault", True)
