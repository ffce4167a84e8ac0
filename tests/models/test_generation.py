"""Pretrained models from `transformers`, under `record --auto`."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from layerscope_server.api import Views
from tests.program import run

PROGRAMS = Path(__file__).with_name("programs.py")
pytestmark = pytest.mark.timeout(900)  # the first run downloads the models


@pytest.fixture
def record(tmp_path):
    def record(*arguments):
        """Gives the report, its only network's generation, and the program's own stopwatch in nanoseconds."""
        command = sys.executable, PROGRAMS, *arguments
        done = run("record", "--auto", "--no-armnn", "-o", tmp_path / "report.json", "--", *command)
        report = json.loads((tmp_path / "report.json").read_text())
        [network] = report["networks"]
        assert not any(report["loss"].values())
        return report, network["generation"], 1e9 * float(done.stdout.split()[-1])

    return record


def counts(generation):
    phases = {each["value"]: each["inferences"]["count"] for each in generation["phases"]}
    return generation["requests"], generation["prompt_tokens"], generation["generated_tokens"], phases


def steps():
    with Views("latest") as views:
        found = views.inferences.order("number").select("attributes").fetchall()
    return [(each["phase"], each["tokens"], each["context"], each["shape"].split(",")[0]) for (each,) in found]


def test_a_decoder(record):
    report, generation, stopwatch = record("decoder")
    assert counts(generation) == (6, 417, 36, {"prefill": 6, "decode": 30})
    assert generation["total_ns"] == pytest.approx(stopwatch, rel=0.02)
    assert report["networks"][0]["inferences"]["total_ns"] == generation["total_ns"] - generation["outside_ns"]
    assert steps()[18:21] == [
        ("prefill", "400", "0", "1x400"),
        ("decode", "1", "400", "1x1"),
        ("decode", "1", "401", "1x1"),
    ]
    assert "that: 400 tokens, against a median of 1" in run("explain", "--inference", 19).stdout


@pytest.mark.parametrize(
    ("program", "expected"),
    [
        ("batched", (2, 16, 24, {"prefill": 2, "decode": 10})),
        ("streamed", (1, 4, 6, {"prefill": 1, "decode": 5})),
        ("piped", (1, 4, 12, {"prefill": 2, "decode": 10})),
        ("by_hand", (2, 8, 12, {"prefill": 2, "decode": 10})),
    ],
)
def test_other_ways_to_generate(record, program, expected):
    _, generation, stopwatch = record(program)
    assert counts(generation) == expected
    assert not stopwatch or generation["total_ns"] == pytest.approx(stopwatch, rel=0.02)


def test_a_speculative_step_gives_several_tokens(record):
    _, generation, _ = record("speculative")
    assert (counts(generation)[:3], counts(generation)[3]["decode"] < 10) == ((1, 20, 20), True)


def test_a_streamed_answer_is_in_its_request(record):
    report, _, _ = record("served")
    assert [(each["name"], each["inferences"]) for each in report["requests"]] == [("GET /stream", 6)]


def test_whisper_has_all_its_time(record):
    report, generation, stopwatch = record("whisper")
    [network] = report["networks"]
    notes = [note for note in report["notes"] if "Counting operations" not in note]  # That one depends on the times.
    assert (generation["requests"], generation["generated_tokens"], notes) == (2, 12, [])
    assert generation["total_ns"] == pytest.approx(stopwatch, rel=0.02)
    in_layers = sum(layer["self_ns"] for layer in network["layers"]) + network["other"]["unattributed_ns"]
    assert in_layers == network["inferences"]["total_ns"] == generation["total_ns"] - generation["outside_ns"]
    for phase in generation["phases"]:
        assert any(x["count"] for x in phase["layers"] if x["name"] == "model.encoder") == (phase["value"] == "encode")


def test_a_slower_encoder_of_t5_fails_the_check(record):
    (base, generation, stopwatch), (new, _, _) = record("t5"), record("t5", "0.05")
    assert counts(generation) == (20, 180, 120, {"encode": 20, "prefill": 20, "decode": 100})
    assert generation["total_ns"] == pytest.approx(stopwatch, rel=0.02)
    sides = base["recording"]["id"], new["recording"]["id"]
    worst = json.loads(run("diff", *sides, "--fail-above", 5, "--format", "json", status=1).stdout)["regressions"][0]
    assert (worst["name"], worst["network"]) == ("encoder.final_layer_norm", "T5ForConditionalGeneration, phase=encode")


def test_a_decoder_exported_to_onnx(record, tmp_path):
    subprocess.run([sys.executable, PROGRAMS, "export", tmp_path / "decoder.onnx"], check=True)
    _, generation, stopwatch = record("exported", tmp_path / "decoder.onnx")
    assert counts(generation) == (2, 43, 12, {"prefill": 2, "decode": 10})
    assert steps()[6:8] == [("prefill", "40", "0", "1x40"), ("decode", "1", "40", "1x1")]
    assert generation["total_ns"] == pytest.approx(stopwatch, rel=0.02)
    assert all(phase["inferences"]["with_layers"] == phase["inferences"]["count"] for phase in generation["phases"])
