"""The traces of torch.profiler on a GPU, and those of other programs. `tests/runtimes` has the real PyTorch's."""

import gzip
import json
import random
import re
from pathlib import Path

import numpy as np
import pytest

from layerscope_protocol import torch_trace
from layerscope_server.api import Views
from layerscope_server.errors import InputError
from layerscope_server.importers import files
from layerscope_server.importers.traces import events, table
from layerscope_server.importers.traces.idleness import Idleness
from tests import reports
from tests.kineto_traces import GPU, HOST, event, kernel, launch, text, two_steps

TRACE = text(two_steps())
ORT = Path(__file__).parents[1] / "data/profiles/ort-1.32.0-2runs.json"


def tree(report, field="total_ns"):
    [network] = report["networks"]
    names = {layer["id"]: layer["name"] for layer in network["layers"]}
    return {(names.get(x["parent"]), x["name"]): x[field] for x in network["layers"]}


@pytest.fixture
def path(tmp_path):
    def write(content):
        (tmp_path / "trace").write_bytes(content if isinstance(content, bytes) else content.encode())
        return tmp_path / "trace"

    return write


def converted(path):
    """All after the metadata, which has the file's name."""
    with files.open_file(path) as capture:
        return b"".join(capture.chunks()), capture.notes


def rows(path, sql):
    with Views(path) as views:
        return views.connection.sql(sql).fetchall()


@pytest.mark.parametrize(("api", "backend"), [("cuda", "cuda"), ("hip", "rocm")])
def test_each_kernel_stands_under_what_launched_it(api, backend):
    report = reports.of(text(two_steps(api)).encode())
    [network] = report["networks"]
    assert (network["inferences"]["count"], network["inferences"]["total_ns"]) == (2, 2_000_000)
    assert {place: time for place, time in tree(report).items() if tree(report, "kernel")[place]} == {
        ("aten::linear/aten::addmm", "sgemm"): 600_000,
        ("aten::copy_", "Memcpy HtoD"): 200_000,
        ("triton_fused", "triton_fused"): 40_000,
        (f"{api}GraphLaunch", "in_graph"): 140_000,
        ("(no launch)", "unlaunched"): 20_000,
    }
    assert {layer["backend"] for layer in network["layers"] if layer["kernel"]} == {backend}
    assert tree(report, "self_ns")["aten::linear", "aten::linear/aten::addmm"] == 2 * (80_000 - 5000)
    on_host = sum(layer["self_ns"] for layer in network["layers"] if not layer["kernel"])
    assert on_host + network["other"]["unattributed_ns"] == 2_000_000
    assert "The GPU was idle for 1.10 ms, 55.0% of the time, and busy for 900 us." in report["notes"]
    assert not any(report["loss"].values())


def test_each_step_has_the_gpus_idle_time(path):
    sql = "SELECT attributes['gpu_busy_ns'], attributes['gpu_idle_ns'] FROM inferences"
    assert rows(path(TRACE), sql) == [("450000", "550000")] * 2


def test_the_idle_time_is_that_of_the_selected_steps():
    trace = text([*two_steps(), *kernel("only in the second", 11_000, 100, 99)]).encode()
    assert (
        "The GPU was idle for 450 us, 45.0% of the time, and busy for 550 us." in reports.of(trace, warmup=1)["notes"]
    )


def test_several_gpus_have_a_mean_and_a_share_each():
    notes = reports.of(text([*two_steps(), event("kernel", "other", 10_000, 100, GPU | {"pid": 1})]).encode())["notes"]
    assert notes[:2] == [
        "On average, a GPU was idle for 1.50 ms, 75.0% of the time, and busy for 500 us.",
        "Idle, over the whole trace: GPU 0 55.0%, GPU 1 95.0%.",
    ]


@pytest.mark.parametrize(
    ("category", "name", "software"),
    [("user_annotation", "model_run", "torch.profiler"), ("mine", "a_kernel_time", "Chrome"), ("Node", "a", "Chrome")],
)
def test_a_word_of_onnx_runtimes_does_not_make_a_trace_its_profile(category, name, software):
    report = reports.of(json.dumps([event(category, name, 1, 5)]).encode())
    assert report["recording"]["software"] == f"{software} trace"


def test_busy_time_is_that_of_a_count_of_each_instant():
    chance = np.random.default_rng(1)
    for _ in range(50):
        start, track = chance.integers(0, 200, 12), np.arange(12) % 3
        end, edges = start + chance.integers(0, 30, 12), np.sort(chance.integers(0, 250, 6))
        idleness = Idleness(["0", "0", "1"], track, start, end, edges[::2], edges[1::2])
        for step, window in enumerate(map(range, edges[::2], edges[1::2])):
            gpus = track < 2, track == 2
            busy = sum(((start[own] <= at) & (at < end[own])).any() for own in gpus for at in window) // 2
            assert idleness.of_step(step) == (busy, len(window) - busy)


def test_a_trace_with_no_steps_is_one_inference_until_its_last_kernel_ends():
    trace = [event("cpu_op", "aten::mm", 100, 20), *launch("cudaLaunchKernel", 105, 1), *kernel("gemm", 150, 50, 1)]
    report = reports.of(text(trace).encode())
    assert report["networks"][0]["inferences"]["total_ns"] == 100_000
    assert tree(report)["aten::mm", "gemm"] == 50_000
    assert any("no steps" in note for note in report["notes"])


def test_other_threads_join_the_step_and_what_is_in_none_is_left_out():
    trace = [
        *(event("user_annotation", f"ProfilerStep#{step}", 100 * step, 100) for step in (1, 2)),
        event("user_annotation", "around the loop", 150, 140),
        event("cpu_op", "early", 10, 20),
        *launch("cudaLaunchKernel", 15, 1),
        *kernel("of the early one", 120, 10, 1),
        event("cpu_op", "backward", 210, 50, HOST | {"tid": 1}),
        event("cpu_op", "forward", 220, 10),
        event("kernel", "with no end", 230, -1, GPU),
    ]
    report = reports.of(text(trace).encode(), warmup=1)
    assert tree(report) == {(None, "backward"): 50_000, (None, "forward"): 10_000}
    assert "Left out: 4 events in no whole step." in report["notes"]
    assert "Left out: 1 event with no usable times." in report["notes"]


def test_the_categories_of_early_releases_are_read(path):
    old = TRACE.replace("cpu_op", "Operator").replace('"user_annotation"', '"Operator"')
    for new, spelling in ("cuda_(runtime|driver)", "Runtime"), ("kernel", "Kernel"), ("gpu_memcpy", "Memcpy"):
        old = re.sub(f'"{new}"', f'"{spelling}"', old)
    assert converted(path(old.replace('"tid": 4242', '"tid": "4242"'))) == converted(path(TRACE))


@pytest.mark.parametrize("base", [7_737_662_511_618, 1_695_835_542_514_261])
def test_times_keep_their_nanoseconds(base, path):
    lines = [f'{{"ph": "X", "name": "a", "ts": {base + at}.{at:03d}, "dur": 0.{at:03d}}}' for at in range(1, 1000, 37)]
    found = rows(path(f"[{','.join(lines)}]"), "SELECT start_ns, duration_ns FROM spans ORDER BY 1")
    assert found == [((base + at) * 1000 + at, at) for at in range(1, 1000, 37)]


SAVED = {
    "gzip": lambda trace: gzip.compress(trace.encode()),
    "Windows": lambda trace: trace.replace("\n", "\r\n").encode("utf-16"),
    "one line": lambda trace: json.dumps(json.loads(trace), separators=(",", ":")),
    "sorted": lambda trace: json.dumps(json.loads(trace), sort_keys=True, indent=1),
    "an event a line": lambda trace: '{"traceEvents":[\n' + ",\n".join(map(json.dumps, two_steps())) + "\n]}",
    "bare": lambda trace: json.dumps(two_steps()),
    "in a log": lambda trace: f"loading [1, 2]\n{trace}\ndone\n",
    "stamped": lambda trace: "".join(f"2026-01-02T03:04:05Z {line}\n" for line in trace.split("\n")),
    "numbers as text": lambda trace: re.sub(r'("(?:ts|dur|correlation)": )(\d+)', r'\1"\2"', trace),
    "numbers with a point": lambda trace: re.sub(r'(": \d+)', r"\1.0", trace),
    "last comma": lambda trace: trace.replace('\n  ],\n  "traceName', ',\n  ],\n  "traceName'),
    "C's infinity": lambda trace: trace.replace('"device": 0', '"memory bandwidth (GB/s)": inf'),
    "a bare path": lambda trace: trace.replace('"device": 0', '"file": "C:\\users\\me\\model.py"'),
    "objects in arguments": lambda trace: trace.replace('"device": 0', '"list": [{"a": "}, {"}, {}, {}]'),
}


@pytest.mark.parametrize("save", SAVED.values(), ids=SAVED)
def test_it_reads_the_same_however_it_was_saved(save, path):
    assert converted(path(save(TRACE))) == converted(path(TRACE))


@pytest.mark.parametrize("name", ["one line", "a bare path", "C's infinity", "objects in arguments"])
def test_batches_may_end_anywhere(name, monkeypatch):
    whole = SAVED[name](TRACE).partition('"traceEvents":')[2].lstrip(" [")
    monkeypatch.setattr(events, "_BATCH", 1)
    for size in 7, 61, 500:
        reader = events.Reader(whole[at : at + size] for at in range(0, len(whole), size))
        assert [each.name for batch in reader for each in batch.events] == [each["name"] for each in two_steps()]
        assert not reader.is_cut_off


def test_a_trace_that_is_cut_off_gives_its_whole_steps():
    report = reports.of(TRACE[: TRACE.index("aten::copy_", TRACE.index("ProfilerStep#6"))].encode())
    assert report["networks"][0]["inferences"]["count"] == 1
    assert tree(report)[None, "aten::copy_"] == 50_000
    assert any("cut off after 8 events" in note for note in report["notes"])


def test_a_damaged_trace_gives_a_stream_or_one_line(path):
    chance, refused = random.Random(0), 0
    values = "null", "-1", "1e300", '"x"', "[]", "{}", "true", "9" * 30, "0.5", '"\\ud800"'
    for turn in range(150):
        at = chance.choice(list(re.finditer(r'(?<=": )[^,{\n]+', TRACE)))
        damaged = TRACE[: at.start()] + (chance.choice(values) + TRACE[at.end() :]) * bool(turn % 5)
        try:
            converted(path(damaged))
        except InputError as error:
            refused += 1
            assert "\n" not in str(error)  # noqa: PT017
    assert 0 < refused < 100


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (TRACE.replace('"dur": 80', '"dur": []', 1), r"event 3 of .*got `array` - at `dur`"),
        (TRACE.replace('"dur": 80', '"dur" 80', 1), "event 3 of .*it is not JSON"),
        (TRACE + TRACE, "more than one trace"),
        ('{"traceEvents": []}', "has no spans"),
        ('{"traceEvents": [{"ph": "X", "na', "has no spans: it is cut off after 0 events"),
        ('{"traceEvents": [{"args": ' + "[" * 5000, "nested too deeply"),
        ('{"traceEvents": [{"name": "' + "x" * 400_000, "does not end within"),
        (TRACE.replace('"pid": 4242', '"pid": 1', 1), "steps of 2 processes"),
    ],
    ids=range(8),
)
def test_what_cannot_be_used_is_refused_with_its_cause(content, message, path, monkeypatch):
    monkeypatch.setattr(events, "LONGEST_EVENT", 100_000)
    with pytest.raises(InputError, match=message):
        converted(path(content))


@pytest.mark.parametrize(("module", "limit"), [(table, "MOST_NAMES"), (torch_trace, "MOST_PLACES")])
def test_too_many_names_or_layers_are_refused(module, limit, path, monkeypatch):
    monkeypatch.setattr(module, limit, 5)
    with pytest.raises(InputError, match="more than 5 "):
        converted(path(TRACE))


def test_any_other_trace_gives_named_spans(path):
    def half(phase, time, name=None, tid=1, **fields):
        return {"ph": phase, "ts": time, "name": name, "pid": 9, "tid": tid, **fields}

    trace = [
        half("B", -5, "frame", args={"number": 3, "nested": {}}),
        half("B", 0, "decode", tid="io"),
        half("X", 10, "draw", dur=20, cat="gfx", args="stripped"),
        half("B", 40, "draw"),
        half("b", 42, "fetch", id="0x1", cat="net"),
        half("E", 45),
        half("i", 46, "tick"),
        half("E", 50, tid="io"),
        half("E", 95),
        half("e", 142, "fetch", tid=2, id="0x1", cat="net"),
        half("E", 200),
        half("B", 300, "never ends"),
        half("M", 0, "thread_name", args={"name": "main"}),
    ]
    report = reports.of(path(json.dumps({"traceEvents": trace})))
    assert {x["name"]: (x["count"], x["total_ns"], x["self_ns"]) for x in report["spans"]} == {
        "frame": (1, 100_000, 75_000),
        "draw": (2, 25_000, 25_000),
        "decode": (1, 50_000, 50_000),
        "fetch": (1, 100_000, 100_000),
    }
    assert report["notes"] == ["Left out: 2 spans without a start or an end.", "Left out: 1 instant or counter event."]
    sql = "SELECT attributes FROM spans WHERE name IN ('frame', 'decode') ORDER BY start_ns"
    assert rows(path(json.dumps(trace)), sql) == [({"number": "3", "thread": "main"},), ({"thread": "io"},)]


def test_random_trees_keep_their_self_times():
    chance, trace, expected = random.Random(2), [], {}

    def grow(start, end, depth):
        name, edges = str(len(trace)), sorted(chance.sample(range(start + 1, end), min(6, end - start - 1) // 2 * 2))
        trace.append({"ph": "X", "name": name, "ts": start, "dur": end - start, "tid": start // 10_000})
        children = list(zip(edges[::2], edges[1::2], strict=True))[: chance.randrange(1, 4) * (depth < 6)]
        expected[name] = 1000 * (end - start - sum(until - since for since, until in children))
        for child in children:
            grow(*child, depth + 1)

    for root in range(6):
        grow(5000 * root, 5000 * root + 4999, 0)
    chance.shuffle(trace)
    assert {x["name"]: x["self_ns"] for x in reports.of(json.dumps(trace).encode())["spans"]} == expected


@pytest.mark.parametrize("wrap", [lambda events: {"traceEvents": events}, lambda events: events])
def test_onnx_runtimes_profile_is_still_its_own_when_saved_anew(wrap, path):
    original = ORT.read_text()
    assert converted(path(json.dumps(wrap(json.loads(original)), sort_keys=True))) == converted(path(original))
