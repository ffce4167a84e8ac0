"""Paired runs, as a user starts them. The slower model has eight times the work, so that no noise hides it."""

import itertools
import json
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from layerscope_protocol.labels import AWAITING_TURN
from layerscope_server.api import Views
from tests.program import LAYERSCOPE, ROOT, run

PROGRAM = """
import layerscope, sys, time
network = layerscope.connect().network("net")
layer = network.layer("work")
for _ in range(40):
    with network.inference(), layer.run():
        time.sleep(float(sys.argv[1]))
"""


@pytest.fixture
def models(tmp_path, monkeypatch, missing):
    try:
        from tests.runtimes.onnx_graphs import build
    except ImportError as error:
        missing(f"needs onnx: {error}")
    for name, count in ("base", 1), ("new", 8):
        steps = " ".join(f"v{n + 1} = MatMul(v{n}, v0)" for n in range(count))
        text = f"net (float[batch,160,160] v0) => (float[batch,160,160] v{count}) {{ {steps} }}"
        (tmp_path / f"{name}.onnx").write_bytes(build(text, [f"product{n}" for n in range(count)]))
    monkeypatch.chdir(tmp_path)


def test_the_recipe_for_ci(models, tmp_path):
    [recipe] = re.findall(r"## In CI\n.*?```sh\n(.*?)```", (ROOT / "docs/regressions.md").read_text(), re.DOTALL)
    path = os.pathsep.join([str(Path(LAYERSCOPE).parent), os.environ["PATH"]])
    done = subprocess.run(["sh", "-ec", recipe], env=os.environ | {"PATH": path}, capture_output=True, text=True)
    assert done.returncode == 1, done.stderr
    assert re.match(r"## Check failed\n\n- Slower by more than 5%: the whole inference", Path("comment.md").read_text())
    again = shlex.split(re.search(r"See it again with: layerscope (.*)", done.stderr)[1])
    diff = json.loads(run(*again, "--format", "json").stdout)
    [network] = diff["networks"]
    assert (diff["paired"], diff["warmup"], network["on_cpu"], len(network["added"])) == (True, 2, True, 7)


def test_batch_sizes_in_one_table(models):
    flags = "--vary", "batch=1,8", "--time-limit", "0", "--format", "json"
    table = json.loads(run("run", "base.onnx", *flags).stdout)
    first, second = table["candidates"]
    assert (table["rounds"], first["name"], second["batch"], first["diff"]) == (3, "batch=1", 8, None)
    assert second["diff"]["networks"][0]["work_change"] == "the input went from 1x160x160 to 8x160x160"
    assert second["items_per_second"] == pytest.approx(8e9 / second["time_ns"])


def test_two_commands_take_turns(tmp_path):
    commands = [shlex.join([sys.executable, "-c", PROGRAM, seconds]) for seconds in ("0.002", "0.016")]
    flags = "--time-limit", "0", "--format", "json", "--store", tmp_path
    diff = json.loads(run("run", "--command", commands[0], "--command", commands[1], *flags).stdout)
    [network] = diff["networks"]
    assert (diff["paired"], network["on_cpu"], network["base_runs"], diff["new"][0]["process"]) == (
        True,
        False,
        3,
        commands[1],
    )
    assert network["layers"][0]["change_percent"] > 0
    with Views("paired.round=2", store=tmp_path) as views:
        found = views.inferences.order("start_ns").select("recording, start_ns, start_ns + duration_ns").fetchall()
        waits = views.spans.filter(f"name = '{AWAITING_TURN}'").fetchall()
    assert len(waits) >= 10
    pairs = list(itertools.pairwise(found))
    assert all(earlier[2] <= later[1] for earlier, later in pairs)
    assert sum(earlier[0] != later[0] for earlier, later in pairs) >= 10


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("base.onnx --fail-above 5", "needs something to compare"),
        ("base.onnx new.onnx --runs 5", "--runs does not go with a comparison"),
        ("base.onnx new.onnx --fail-undecided", "needs --fail-above"),
        ("base.onnx --vary threads=1,x", "whole numbers from 1, not 'x'"),
        ("base.onnx --vary width=1,2", "no dimension named 'width'"),
        ("--command true", "twice or more"),
        ("--command false --command false", "`false` ended with status 1"),
        ("--command true --command true", "sent no recording"),
    ],
)
def test_mistakes(models, arguments, cause):
    assert cause in run("run", *arguments.split(), status=2).stderr
