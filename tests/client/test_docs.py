import re
from pathlib import Path

import layerscope
from tests.client.programs import run_program
from tests.client.recording import Recording

PAGE = (Path(__file__).parents[2] / "docs" / "client.md").read_text()


def test_the_examples_run(tmp_path, kernel):
    source = "\n".join(re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL))
    assert run_program(tmp_path, source, LAYERSCOPE_ADDRESS="file:docs.bin").stderr == ""
    recording = Recording((tmp_path / "docs.bin").read_bytes())
    assert {path: recording.paths.count(path) for path in recording.paths} == {
        "decode": 10,
        "detector": 14,
        "detector/conv1": 12,
        "detector/relu1": 11,
        "detector/fetch": 2,
        "detector/conv1/gemm": 1,
        "request": 1,
        "request/detector": 1,
        "EnqueueWorkload": 3,
        "EnqueueWorkload/conv1": 3,
    }
    assert (sum(recording.samples("Frames")), recording.samples("Die")[-1]) == (10, 615)


def test_every_public_name_is_documented():
    classes = layerscope.Client, layerscope.Network, layerscope.Layer, layerscope.Counter, layerscope.Profiler
    names = {*layerscope.__all__, *(name for each in classes for name in dir(each) if name[0] != "_")}
    assert {name for name in names if not re.search(rf"[`.]{name}\b", PAGE)} == set()
