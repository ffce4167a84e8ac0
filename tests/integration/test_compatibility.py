"""What programs and stores may rely on. The files that these read are only ever added to."""

import importlib.util
import shutil

import pytest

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


@pytest.mark.parametrize("indexed", [True, False])
def test_a_store_of_format_1_opens(tmp_path, indexed):
    ignored = None if indexed else shutil.ignore_patterns("index")
    store = shutil.copytree(ROOT / "tests/data/store-1", tmp_path / "store", ignore=ignored)
    reports.assert_matches(report("--store", store), captures.expected("20.08/counters"))
