"""`layerscope.onnxruntime`, and the importer, with the real ONNX Runtime."""

import collections
import copy
import gc
import io
import itertools
import json
import queue
import subprocess
import sys
import tempfile
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy
import pytest

import layerscope
from layerscope_protocol.onnxruntime_events import read_events
from layerscope_server.api import Views
from tests import reports
from tests.program import run

FEED = {"x": numpy.arange(6, dtype="float32").reshape(2, 3)}


@pytest.fixture
def session(graphs, client):
    def session(model=None, *arguments, **keywords):
        return layerscope.onnxruntime.InferenceSession(model or graphs.chain(), *arguments, client=client, **keywords)

    return session


def counts(report):
    [network] = report["networks"]
    inferences = network["inferences"]
    return inferences["count"], inferences["with_layers"], reports.layers(report, "count")


def layered(path):
    with Views(path) as views:
        return [
            number
            for (number,) in views.spans.filter("name = 'first'").order("inference").select("inference").fetchall()
        ]


@pytest.mark.parametrize(("every", "numbers"), [(None, [1, 2, 6, 7]), (0, list(range(1, 10)))])
def test_later_runs_can_have_nodes_too(ort, graphs, session, finish, tmp_path, every, numbers):
    ours, expected = session(profile_runs=2, profile_every=every), ort.InferenceSession(graphs.chain()).run(None, FEED)
    for number in range(1, 10):
        if number == 6:
            ours.profile_again()
        assert numpy.array_equal(ours.run(None, FEED), expected)
    assert counts(finish()) == (9, len(numbers), dict.fromkeys(("first", "second"), len(numbers)))
    assert layered(tmp_path / "capture.bin") == numbers


def test_a_later_window_never_runs_a_model_that_has_changed_on_disk(graphs, session, finish, tmp_path):
    (path := tmp_path / "model.onnx").write_bytes(graphs.chain())
    ours = session(path, profile_runs=1, profile_every=0)
    expected = ours.run(None, FEED)
    path.write_bytes(graphs.loop())
    assert all(numpy.array_equal(ours.run(None, FEED), expected) for _ in range(2))
    report = finish()
    assert (counts(report)[:2], "its file has changed" in report["notes"][0]) == ((3, 1), True)


def test_every_run_is_streamed_and_the_first_get_nodes(ort, graphs, session, finish, tmp_path):
    ours, expected = session(profile_runs=4), ort.InferenceSession(graphs.chain()).run(None, FEED)
    assert isinstance(ours, ort.InferenceSession)
    for _ in range(10):
        assert numpy.array_equal(ours.run(output_names=None, input_feed=FEED), expected)
    report = finish()
    assert counts(report) == (10, 4, {"first": 4, "second": 4})
    [network] = report["networks"]
    assert [(layer["op"], layer["backend"], layer["shapes"]) for layer in network["layers"]] == [
        ("Sigmoid", "CPUExecutionProvider", "2x3 -> 2x3"),
        ("Softmax", "CPUExecutionProvider", "2x3 -> 2x3"),
    ]
    assert sum(reports.layers(report).values()) + sum(network["other"].values()) == network["inferences"]["total_ns"]
    assert (network["name"], network["load_ns"] > 0, network["other"]["without_layers_ns"] > 0) == ("chain", True, True)
    assert "layer times cover 4 of 10 inferences" in run("report", tmp_path / "capture.bin").stdout


def test_runs_are_sent_before_the_window_ends(session, client, tmp_path):
    ours = session()
    ours.run(None, FEED)
    assert client.flush(60)
    report = reports.of(tmp_path / "capture.bin")
    assert counts(report) == (1, 0, {})
    assert "chain: ONNX Runtime's node times have not come" in report["notes"][0]


def test_closing_the_client_sends_an_open_window(session, finish):
    ours = session()
    ours.run(None, FEED)
    report = finish()
    assert (counts(report), report["notes"]) == ((1, 1, {"first": 1, "second": 1}), [])


@pytest.mark.parametrize("first", [copy.copy, lambda ours: ours.set_providers(["CPUExecutionProvider"])])
def test_the_window_survives_a_copy_and_new_providers_before_any_run(session, finish, monkeypatch, first):
    monkeypatch.setenv("LAYERSCOPE_PROFILE_RUNS", "2")
    ours = session()
    first(ours)
    gc.collect()
    for _ in range(3):
        ours.run(None, FEED)
    assert counts(finish()) == (3, 2, {"first": 2, "second": 2})


@pytest.mark.parametrize("ending", ["end_profiling", "set_providers", "del"])
def test_a_window_that_ends_early_is_sent(session, finish, ending):
    ours = session()
    ours.run(None, FEED)
    if ending == "del":
        del ours
        gc.collect()
    else:
        getattr(ours, ending)()
    assert counts(finish()) == (1, 1, {"first": 1, "second": 1})


def test_the_applications_options_and_folders_are_left_as_they_were(ort, session, finish, tmp_path, monkeypatch):
    (scratch := tmp_path / "scratch").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))
    monkeypatch.chdir(scratch)
    options = ort.SessionOptions()
    ours = session(None, options, ["CPUExecutionProvider"])
    ours.run(None, FEED)
    for each in options, ours.get_session_options():
        assert (each.enable_profiling, each.profile_file_prefix) == (False, ort.SessionOptions().profile_file_prefix)
    assert list(scratch.iterdir()) == []
    assert counts(finish()) == (1, 1, {"first": 1, "second": 1})


def test_the_applications_own_profile_is_left_to_it(ort, session, finish, tmp_path):
    options = ort.SessionOptions()
    options.enable_profiling, options.profile_file_prefix = True, str(tmp_path / "mine")
    ours = session(None, options, profile_runs=1)
    for _ in range(3):
        ours.run(None, FEED)
    assert counts(reports.of(Path(ours.end_profiling()))) == (3, 3, {"first": 3, "second": 3})
    report = finish()
    assert counts(report) == (3, 0, {})
    assert "profiler on itself" in report["notes"][0]


def test_a_failed_run_raises_as_ever_and_shifts_no_nodes(session, finish):
    ours = session(profile_runs=3)
    ours.run(None, FEED)
    with pytest.raises(Exception, match="invalid dimensions"):
        ours.run(None, {"x": numpy.ones((5, 5), "float32")})
    ours.run(None, FEED)
    report = finish()
    assert counts(report) == (3, 2, {"first": 2, "second": 2})
    assert report["networks"][0]["inferences"]["failed"] == 1


def test_threads_share_a_session(session, finish, tmp_path):
    ours = session(profile_runs=40)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: ours.run(None, FEED), range(400)))
    assert counts(finish()) == (400, 40, {"first": 40, "second": 40})
    with Views(tmp_path / "capture.bin") as views:
        query = "FROM spans s JOIN inferences i ON s.parent_id = i.id SELECT s.thread = i.thread, count(*) GROUP BY 1"
        assert views.connection.sql(query).fetchall() == [(True, 80)]


def test_the_report_says_that_reading_node_times_held_a_request_up(session, client, finish):
    ours = session(profile_runs=2)
    with client.span("request", attributes={"request": "a"}):
        ours.run(None, FEED), ours.run(None, FEED)
        (thread := threading.Thread(target=ours.run, args=(None, FEED))).start()
        thread.join()
    held_up, astray = finish()["notes"]
    assert held_up.startswith("layerscope itself held requests up for")
    assert astray.startswith("1 inference ran during requests but in none of them")


def test_repeated_loads_share_a_table_unless_they_run_in_another_way(ort, session, finish):
    for threads in 1, 1, 2, 1:
        (options := ort.SessionOptions()).intra_op_num_threads = threads
        session(sess_options=options).run(None, FEED)
    networks = finish()["networks"]
    assert [[layer["count"] for layer in each["layers"]] for each in networks] == [[3, 3], [1, 1]]


def test_the_other_ways_to_run(ort, session, finish):
    options = ort.SessionOptions()
    options.intra_op_num_threads = 2
    ours, results = session(None, options, profile_runs=3), queue.Queue()
    binding = ours.io_binding()
    binding.bind_cpu_input("x", FEED["x"])
    binding.bind_output("y")
    ours.run_with_iobinding(binding)
    ours.run_async(["y"], FEED, lambda *given: results.put(given[1:]), "data")
    assert results.get(timeout=60) == ("data", "")
    ours.run_with_ort_values(None, {"x": ort.OrtValue.ortvalue_from_numpy(FEED["x"])})
    assert counts(finish()) == (3, 3, {"first": 3, "second": 3})


def test_a_subgraphs_nodes_are_inside_their_loop(graphs, session, finish):
    session(graphs.loop(), profile_runs=1).run(None, FEED)
    loop, *inside = finish()["networks"][0]["layers"]
    assert (loop["op"], loop["count"]) == ("Loop", 1)
    found = sorted((layer["op"], layer["parent"], layer["count"]) for layer in inside)
    assert found == [("Identity", loop["id"], 3), ("Sigmoid", loop["id"], 3)]
    assert loop["self_ns"] == loop["total_ns"] - sum(layer["total_ns"] for layer in inside)


def test_any_name_arrives(graphs, session, finish):
    names = ['a"b\\c', "卷积_kernel_time"]
    session(graphs.chain(names=names), profile_runs=1).run(None, FEED)
    assert counts(finish()) == (1, 1, dict.fromkeys(names, 1))


@pytest.mark.parametrize(("limit", "profiled"), [(2500, 4), (10**6, 10)])
def test_node_times_end_when_the_process_has_grown_by_profile_bytes(session, finish, monkeypatch, limit, profiled):
    # It is read before and after each run, and the first run's growth does not count.
    monkeypatch.setattr("layerscope.onnxruntime._window._peak_memory", itertools.count(0, 1000).__next__)
    ours = session(profile_bytes=limit)
    for _ in range(10):
        ours.run(None, FEED)
    report = finish()
    assert counts(report) == (10, profiled, {"first": profiled, "second": profiled})
    assert any("ended early" in note for note in report["notes"]) == (profiled < 10)


@pytest.mark.parametrize("keyword", ["profile_runs", "profile_bytes"])
def test_a_bad_limit_raises(session, keyword):
    with pytest.raises(ValueError, match=f"{keyword} must be an integer, 0 or more, not -1"):
        session(**{keyword: -1})


def test_exit_sends_an_open_window_and_a_forked_child_has_its_own(graphs, tmp_path):
    source = f"""
import multiprocessing, numpy, layerscope
session = layerscope.onnxruntime.InferenceSession({graphs.chain()!r})
def work(count):
    for _ in range(count):
        session.run(None, {{"x": numpy.ones((2, 3), "float32")}})
work(1)
worker = multiprocessing.get_context("fork").Process(target=work, args=[7])
worker.start(), worker.join(), work(1)
"""
    subprocess.run(
        [sys.executable, "-c", source], env={"LAYERSCOPE_ADDRESS": f"file:{tmp_path}/{{pid}}.bin"}, check=True
    )
    found = sorted(counts(reports.of(path)) for path in tmp_path.glob("*.bin"))
    assert found == [(count, count, {"first": count, "second": count}) for count in (2, 7)]


@pytest.mark.parametrize("name", ["resnet", "transformer"])
def test_totals_equal_those_of_onnx_runtimes_own_profile(torch, models, session, finish, monkeypatch, name):
    def keep_a_copy(chunks):
        text.append("".join(chunks))
        return read_events(text)

    text, (model, x), exported = [], models.make(name), io.BytesIO()
    monkeypatch.setattr("layerscope.onnxruntime._window.read_events", keep_a_copy)
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(model, (x,), exported, input_names=["x"], dynamo=False)
    ours = session(exported.getvalue(), profile_runs=3)
    for _ in range(3):
        ours.run(None, {"x": x.numpy()})
    expected = collections.Counter()
    for event in json.loads(text[0]):
        if event["name"].endswith("_kernel_time"):
            expected[event["name"].removesuffix("_kernel_time")] += event["dur"] * 1000
    assert len(expected) > 20
    assert reports.layers(finish()) == reports.layers(reports.of(text[0].encode())) == expected


def test_a_fleet_report_does_not_wait_for_node_times_that_have_come(session, finish, tmp_path):
    session(profile_runs=1).run(None, FEED)
    finish()
    run("import", tmp_path / "capture.bin")
    run("archive", "--to", tmp_path / "archive")
    result = json.loads(run("fleet", "--from", tmp_path / "archive", "--format", "json").stdout)
    assert (counts(result), result["notes"]) == ((1, 1, {"first": 1, "second": 1}), [])
