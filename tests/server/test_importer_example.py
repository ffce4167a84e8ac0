"""The worked example in `docs/importers.md`."""

import re
import types

import pytest

from layerscope_server.errors import InputError
from layerscope_server.importers import formats
from tests import reports
from tests.program import ROOT

PAGE = (ROOT / "docs/importers.md").read_text()
[TABLE] = re.findall(r"```csv\n(.*?)```", PAGE, re.DOTALL)


@pytest.fixture(autouse=True)
def _importer():
    module, line = re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)
    steps = types.ModuleType("steps")
    exec(module, vars(steps))
    formats.FORMATS.append(eval(line, {"Format": formats.Format, "steps": steps}))
    yield
    formats.FORMATS.pop()


@pytest.mark.parametrize("log", ["", "starting\nready\n"])
def test_it_gives_the_figures_that_the_page_states(log):
    report = reports.of((log + TABLE).encode())
    assert [network["inferences"]["count"] for network in report["networks"]] == [2]
    assert reports.layers(report) == {"conv1": 1_200_000, "relu1": 180_000}
    assert not any(report["loss"].values())


@pytest.mark.parametrize("row", ["3,conv1", "3,conv1,Conv2d,soon,9", "3,conv1,Conv2d,9,8"])
def test_it_names_a_bad_line(row):
    with pytest.raises(InputError, match="cannot read line 7 of"):
        reports.of(f"ready\n{TABLE}{row}".encode())


def test_another_file_is_told_of_the_new_format():
    with pytest.raises(InputError, match="an ExecuTorch ETDump or a table of steps"):
        reports.of(b"no profile")
