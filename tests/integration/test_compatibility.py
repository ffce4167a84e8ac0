"""What programs and stores may rely on. The files that these read are only ever added to."""

import importlib.util
import pickle
import shutil

import pytest

import layerscope
from tests import captures, reports, surface
from tests.program import ROOT, report


@pytest.fixture(scope="module")
def samples(tmp_path_factory):
    return surface.Samples(tmp_path_factory.mktemp("surface"))


@pytest.mark.parametrize("part", surface.PARTS)
def test_nothing_public_has_gone(samples, missing, part):
    if part == "torch" and not importlib.util.find_spec("torch"):
        missing("needs PyTorch")
    promised = surface.promised(part)
    assert promised
    gone = promised - set(surface.PARTS[part](samples))
    assert sorted(gone) == []


def test_pickles_of_the_first_release_load():
    stats, measurement, wall, cpu = pickle.loads((ROOT / "tests/data/values-0.1.0.pickle").read_bytes())
    assert (type(stats), stats) == (layerscope.Stats, (5, 1, 2, 3, 1))
    assert (type(measurement), measurement) == (layerscope.Measurement, ("t", 1.5, "us"))
    assert type(wall) is layerscope.WallClock
    assert [each.name for each in cpu.measurements()] == ["Process CPU time"]


@pytest.mark.parametrize("indexed", [True, False])
def test_a_store_of_format_1_opens(tmp_path, indexed):
    ignored = None if indexed else shutil.ignore_patterns("index")
    store = shutil.copytree(ROOT / "tests/data/store-1", tmp_path / "store", ignore=ignored)
    reports.assert_matches(report("--store", store), captures.expected("20.08/counters"))
