"""The window of `--operators`: what can end it, and how the commands show it. `tests/runtimes` has what is in it."""

import json
import sys
import threading

import pytest

import layerscope
from tests.runtimes import conftest, test_operators
from tests.runtimes.test_operators import counts
from tests.server import test_averages as commands

pytestmark = test_operators.pytestmark
torch, client, finish, made = conftest.torch, conftest.client, conftest.finish, test_operators.made


@pytest.fixture
def model(made, client):
    """It has had its first call."""
    with layerscope.torch.instrument(made[0], name="net", operators=True, client=client):
        made[0](made[1])
        yield made


def test_a_screen_ranks_the_operators_and_diff_can_compare_a_whole_window(made, client, tmp_path, monkeypatch):
    monkeypatch.delenv("LAYERSCOPE_OPERATOR_RUNS")
    with layerscope.torch.instrument(made[0], name="net", operators=True, client=client):
        for _ in range(11):
            made[0](made[1])
    client.close(timeout=60)
    capture, window = tmp_path / "capture.bin", ["--network", "net (operators)"]
    table = commands.layerscope("report", capture).stdout.partition("net (operators)")[2]
    [ranked] = commands.answer("report", capture, *window, "--by", "op")["networks"]
    names = [group["name"] for group in ranked["groups"]]
    assert table.partition("\nOp ")[2].splitlines()[1].split()[0] == names[0]
    assert "aten::addmm" in names
    assert "\nLayer " in commands.layerscope("report", capture, *window).stdout
    [network] = commands.answer("diff", capture, capture, *window)["networks"]
    assert network["inference"]["change_percent"] == 0


@pytest.mark.parametrize("error", [ValueError, SystemExit])
def test_an_exception_passes_through_and_leaves_the_profiler_off(torch, model, finish, error):
    def fail():
        raise error("planted")

    model[0][0].meanwhile = fail
    with pytest.raises(error, match="planted"):
        model[0](model[1])
    assert not torch.autograd._profiler_enabled()
    model[0][0].meanwhile = lambda: None
    model[0](model[1])
    assert counts(finish()) == {"net": 3, "net (operators)": 1 + (error is ValueError)}


def test_a_call_on_another_thread_meanwhile_is_recorded_as_usual(model, finish):
    def meanwhile():
        model[0][0].meanwhile = lambda: None
        (other := threading.Thread(target=model[0], args=[model[1]])).start()
        other.join()

    model[0][0].meanwhile = meanwhile
    (thread := threading.Thread(target=model[0], args=[model[1]])).start()
    thread.join()
    own, window = finish()["networks"]
    assert (own["inferences"]["count"], own["inferences"]["with_layers"]) == (3, 2)
    assert [layer["count"] for layer in window["layers"] if layer["op"] == "aten::linear"] == [1]


@pytest.mark.parametrize("how", ["around", "warming up", "inside", "on another thread", "on a thread that it joins"])
def test_it_steps_aside_for_the_programs_own_profiler(torch, model, finish, how, monkeypatch):
    model, x = model
    schedule = torch.profiler.schedule(wait=0, warmup=1, active=2, repeat=1) if how == "warming up" else None
    theirs = torch.profiler.profile(schedule=schedule)

    def profile(work):
        with theirs:
            for _ in range(3 if schedule else 2):
                work(x)
                theirs.step()

    def wait_for_the_request():
        thread.start()
        while not sys.modules["layerscope.torch._kineto"]._current.is_wanted_back:
            thread.join(0.001)

    def join():
        monkeypatch.setattr("layerscope.torch._kineto._PATIENCE", 0.01)
        thread.start()
        thread.join()

    thread = threading.Thread(target=profile, args=[torch.relu])
    if how in ("around", "warming up"):
        profile(model)
    else:
        ways = {"inside": lambda: profile(torch.relu), "on another thread": wait_for_the_request}
        model[0].meanwhile = ways.get(how, join)
        model(x)
        model[0].meanwhile = lambda: None
    if thread.ident:
        thread.join()
    model(x)
    assert not torch.autograd._profiler_enabled()
    found = {each.key: each.count for each in theirs.key_averages()}
    assert found["aten::relu"] == 2
    assert not any("layerscope" in key for key in found)
    report = finish()
    assert list(counts(report)) == ["net"]
    assert any("uses PyTorch's profiler itself" in note for note in report["notes"])


def test_a_profile_that_has_ended_is_no_obstacle_and_stays_as_it_was(torch, model, finish, tmp_path):
    with torch.profiler.profile() as theirs:
        torch.tanh(model[1])
    model[0](model[1])
    theirs.export_chrome_trace(str(tmp_path / "theirs.json"))
    events = json.loads((tmp_path / "theirs.json").read_text())["traceEvents"]
    assert [each["name"] for each in events if each.get("cat") == "cpu_op"] == ["aten::tanh"]
    assert counts(finish())["net (operators)"] == 1


def test_a_trace_that_cannot_be_written_costs_only_a_note(model, finish, monkeypatch, tmp_path):
    with monkeypatch.context() as patch:
        patch.setattr("tempfile.tempdir", str(tmp_path / "absent"))
        model[0](model[1]), model[0](model[1])
    report = finish()
    assert report["networks"][0]["inferences"]["with_layers"] == 2
    assert any("Operators could not be recorded" in note for note in report["notes"])
