"""A recording loses, or has damage in, what nothing can rebuild: in the store, and on its way through an archive."""

import json
import os
import shutil

import pytest

from layerscope_server.archive.location import parse_location
from layerscope_server.archive.retention import ask_archive
from layerscope_server.errors import InputError
from layerscope_server.sources.retrying import with_another_try
from layerscope_server.store import pruning
from layerscope_server.store.missing import losses
from tests import reports
from tests.fleet.fleets import archive, fleet, inferences, record, segments, steady
from tests.program import run
from tests.server.test_damage import truncate, zero
from tests.server.test_limits import prune

THREE = segments(steady(5), steady(6), steady(7))


def lose_the_capture(store, recording):
    shutil.rmtree(recording.capture)
    return "capture is missing"


def lose_the_manifest(store, recording):
    recording.manifest_path.unlink()
    return "manifest.json is missing"


def lose_both(store, recording):
    lose_the_capture(store, recording)
    return lose_the_manifest(store, recording)


def lose_what_stands_for_the_start(store, recording):
    assert pruning.carry_out(store, pruning.Cut(recording, 1, False, 0))
    shutil.rmtree(base := recording.base.path)
    return base.name


def lose_the_end(store, recording):
    max(recording.capture.iterdir()).unlink()
    shutil.rmtree(recording.index)
    return f"is short: the last {len(THREE[-1]):,} of"


LOSSES = lose_the_capture, lose_the_manifest, lose_both, lose_what_stands_for_the_start, lose_the_end


def test_each_is_named_and_can_be_pruned(store):
    causes = [lose(store, record(store, THREE)) for lose in LOSSES]
    for command in ["list"], ["prune", "--max-size", "1kB"]:
        lines = run(*command, "--store", store.path).stderr.splitlines()
        assert [sum(cause in line for line in lines) for cause in causes] == [1, 2, 2, 1, 1]
    assert list((store.path / "recordings").iterdir()) == []


@pytest.mark.parametrize("lose", LOSSES)
def test_each_can_be_removed_and_is_pruned_in_its_turn(store, lose):
    removed, pruned, sound = (record(store, THREE, days=[day] * 3) for day in (1, 1, 2))
    for recording in removed, pruned:
        lose(store, recording)
        for path in filter(os.path.exists, (recording.path, recording.manifest_path)):
            os.utime(path, (0, 0))
    store.remove([store.find(removed.id)])
    prune(store, sound.disk_size())
    assert list(sound.path.parent.iterdir()) == [sound.path]
    assert losses(sound, sound.manifest()) is None


def test_a_report_says_what_is_lost(store, caplog):
    first, second, third = (record(store, THREE) for _ in range(3))
    lose_the_capture(store, first)
    assert reports.of(first)["networks"][0]["inferences"]["count"] == 9
    assert "capture is missing" in caplog.text
    short = lose_the_end(store, second)
    assert short in reports.of(second)["notes"][0]
    with pytest.raises(InputError, match=lose_what_stands_for_the_start(store, third)):
        reports.of(third)


@pytest.mark.parametrize("damage", [truncate, zero, os.unlink, lambda path: os.truncate(path, 0)])
def test_a_damaged_segment_is_neither_archived_nor_pruned(store, tmp_path, damage):
    recording, url = record(store, THREE), (tmp_path / "archive").as_uri()
    damage(path := sorted(recording.capture.iterdir())[1])
    with pytest.raises(InputError, match=path.name):
        archive(store, url)
    assert len(list(tmp_path.glob("archive/v1/captures/*/*/*"))) == 2
    [cut] = pruning.plan(store, 1, None, ask_archive(store, parse_location(url)))
    assert (cut.segments, cut.whole) == (1, False)


@pytest.mark.parametrize("damage", [zero, os.unlink])
def test_damaged_files_in_an_archive_leave_out_only_their_recordings(store, tmp_path, caplog, damage):
    url, damaged = (tmp_path / "archive").as_uri(), []
    kinds = [("spans", min), ("spans", max), ("layers", max), ("commits", max)]
    made = [record(store, segments(steady(5), steady(6), first_id=9 * n)) for n in range(len(kinds) + 1)]
    archive(store, url)
    for recording, (kind, which) in zip(made, kinds, strict=False):
        damaged.append(which(tmp_path.glob(f"archive/v1/{kind}/*/recording={recording.id}*/*")))
        (zero if kind == "commits" else damage)(damaged[-1])
    assert with_another_try(lambda: inferences(url)) == 6
    keys = [str(path.relative_to(tmp_path / "archive")) for path in damaged]
    assert [sum(key in line and "left out" in line for line in caplog.messages) for key in keys] == [1] * len(kinds)
    with pytest.raises(InputError, match=damaged[0].name):
        fleet(url, f"recording={made[0].id}")


def test_fleet_answers_at_the_first_asking(store, tmp_path):
    for _ in range(2):
        record(store, THREE)
    archive(store, url := (tmp_path / "archive").as_uri())
    truncate(path := min(tmp_path.glob("archive/v1/spans/*/*/*")))
    done = run("fleet", "--from", url, "--format", "json")
    assert (len(json.loads(done.stdout)["recordings"]), path.name in done.stderr) == (1, True)
