"""`layerscope.profile()`, with the real runtimes."""

import subprocess
import sys

import numpy
import pytest

import layerscope
from tests import reports

FEED = {"x": numpy.arange(6, dtype="float32").reshape(2, 3)}


def counts(run):
    return {
        each["name"]: (each["inferences"]["count"], each["inferences"]["with_layers"])
        for each in run.report()["networks"]
    }


def test_a_cell_can_be_run_again_on_models_and_sessions_made_before_it(torch, ort, graphs):
    model, session = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.ReLU()), ort.InferenceSession(graphs.chain())
    untouched, expected = (dict(vars(torch.nn.Module)), dict(vars(ort.InferenceSession))), session.run(None, FEED)
    for calls in 2, 3:
        with layerscope.profile() as run:
            for _ in range(calls):
                model(torch.ones(4))
                assert numpy.array_equal(session.run(None, input_feed=FEED), expected)
        model(torch.ones(4)), session.run(None, FEED)
        assert counts(run) == {"Sequential": (calls, calls), "chain": (calls, calls)}
        assert (dict(vars(torch.nn.Module)), dict(vars(ort.InferenceSession))) == untouched
    assert "3 inferences" in str(run)
    assert "ReLU" in run.table("--by", "op")


def test_a_session_whose_file_has_changed_answers_for_itself(ort, graphs, tmp_path):
    (path := tmp_path / "model.onnx").write_bytes(graphs.chain())
    expected = (session := ort.InferenceSession(path)).run(None, FEED)
    path.write_bytes(graphs.build("other (float[2,3] x) => (float[2,3] y) { y = Neg(x) }"))
    with layerscope.profile(tmp_path / "kept.bin"):
        assert numpy.array_equal(session.run(None, FEED), expected)
    report = reports.of(tmp_path / "kept.bin")
    assert [each["inferences"]["count"] for each in report["networks"]] == [1]
    assert any("it then gives other results" in note for note in report["notes"])


def test_misuse_is_named_and_an_exception_ends_the_block():
    run = layerscope.profile()
    with pytest.raises(RuntimeError, match="another"), run, layerscope.profile():
        pass
    assert run.report()["networks"] == []
    with pytest.raises(RuntimeError, match="No such option"):
        run.report("--nonsense")
    with layerscope.profile() as run, pytest.raises(RuntimeError, match="until the `with` block has ended"):
        str(run)


def test_a_runtime_may_be_imported_inside_and_the_servers_libraries_stay_out(torch):
    source = """
import sys, layerscope
with layerscope.profile() as run:
    import torch
    class Writer(torch.nn.Linear):
        def generate(self, x):
            return self(self(x))
    Writer(2, 2).generate(torch.ones(2))
[network], [span] = map(run.report().get, ["networks", "spans"])
print(network["inferences"]["count"], span["name"], {"duckdb", "pyarrow"} & set(sys.modules))
"""
    done = subprocess.run([sys.executable, "-c", source], capture_output=True, text=True, check=False)
    assert (done.stdout, done.stderr) == ("2 generate set()\n", "")
