"""Damage in a store that the first release wrote: 60 loads of one model, unfolded, in five parts without checksums."""

import shutil

import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest

from layerscope_server.errors import InputError
from layerscope_server.sources.retrying import with_another_try
from layerscope_server.store import checksums, verifying
from layerscope_server.store.checking import sound_folder
from layerscope_server.upkeep.summaries import summarise
from tests import reports
from tests.program import ROOT, run
from tests.server.test_damage import truncate, zero
from tests.server.test_store import catch_up


@pytest.fixture
def old(store):
    shutil.copytree(ROOT / "tests/data/store-1-reloads", store.path, dirs_exist_ok=True)
    return store.find("latest")


@pytest.fixture
def too_long_to_verify(monkeypatch):
    monkeypatch.setattr(verifying, "_A_QUESTION", 0)


def falsify(path):
    """It still decodes."""
    with pq.ParquetFile(path) as file:
        table = file.read()
    place = table.column_names.index("duration_ns")
    pq.write_table(table.set_column(place, table.field(place), pc.multiply(table["duration_ns"], 3)), str(path))


def assert_whole(recording):
    networks = with_another_try(lambda: reports.of(recording))["networks"]
    assert [network["inferences"]["count"] for network in networks] == [4] * 60
    assert sum(network["inferences"]["total_ns"] for network in networks) == 938_411


def test_sound_parts_keep_their_files_and_gain_checksums(store, old, caplog):
    before = {path: path.read_bytes() for path in old.index.glob("*/*")}
    catch_up(store, old.id)
    assert all(checksums.read(part.path) for part in old.parts())
    assert ({path: path.read_bytes() for path in before}, caplog.messages) == (before, [])


@pytest.mark.parametrize("place", [0, 1])
def test_a_question_finds_wrong_numbers_and_the_part_keeps_its_ids(old, place):
    falsify(old.parts()[place].path / "spans.parquet")
    assert_whole(old)


def test_summaries_of_wrong_numbers_go_with_them(store, old, too_long_to_verify):
    falsify(old.parts()[1].path / "spans.parquet")
    summarise(old)
    catch_up(store, old.id)
    assert_whole(old)


def test_spans_that_disagree_with_their_summaries_are_rebuilt(old, too_long_to_verify):
    summarise(old)
    falsify(path := old.parts()[1].path / "spans.parquet")
    wrong = path.read_bytes()
    assert_whole(old)
    assert path.read_bytes() != wrong


def test_with_its_capture_damaged_a_part_is_taken_as_it_is(old):
    truncate(max(old.capture.iterdir()))
    assert_whole(old)
    assert [bool(checksums.read(part.path)) for part in old.parts()] == [True] * 4 + [False]
    zero(old.parts()[-1].path / "spans.parquet")
    with pytest.raises(InputError, match="cannot be rebuilt"):
        reports.of(old)


def test_a_missing_file_is_noticed(old):
    (path := old.parts()[-1].path / "labels.parquet").unlink()
    sound_folder(old.parts()[-1])
    assert path.exists()


def test_an_export_rebuilds_the_labels(store, old, tmp_path):
    zero(old.parts()[-1].path / "labels.parquet")
    done = run("export", "--format", "chrome", "-o", tmp_path / "trace.json", "--store", store.path)
    assert ("labels.parquet was damaged" in done.stderr, "Wrote 1,440 spans" in done.stderr) == (True, True)
