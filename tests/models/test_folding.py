"""Pretrained models fit one screen, and have their connections."""

import json
import sys
from pathlib import Path

import pytest
from huggingface_hub import hf_hub_download

from tests.program import run

PROGRAMS = Path(__file__).with_name("programs.py")


def check(blocks, twins):
    """Of the latest recording. `blocks` are those that a reader must be able to compare at a glance."""
    lines = run("report", env={"COLUMNS": "80"}).stdout.splitlines()
    assert len(lines) <= 40
    assert max(map(len, lines[:-1])) <= 80
    assert {line.split()[0] for line in lines if f"\N{MULTIPLICATION SIGN}{twins} " in line} >= blocks
    [network] = json.loads(run("report", "--format", "json").stdout)["networks"]
    ran = [layer for layer in network["layers"] if layer["count"]]
    assert sum(each["total_ns"] for each in network["tree"] if not each["depth"]) == sum(x["self_ns"] for x in ran)
    assert sum(bool(layer["inputs"]) for layer in ran) > 0.85 * len(ran)


@pytest.mark.parametrize(
    ("program", "blocks", "twins"),
    [("batched", {"attn", "mlp"}, 6), ("whisper", {"self_attn", "fc1"}, 4), ("resnet", {"convolution"}, 48)],
)
def test_in_pytorch(program, blocks, twins):
    run("record", "--no-armnn", "--auto", "--", sys.executable, PROGRAMS, program)
    check(blocks, twins)


def test_a_bert_in_onnx_runtime():
    run("run", hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"), "--runs", 5)
    check({"attention", "intermediate", "output"}, 6)
