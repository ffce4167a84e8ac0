"""Whatever a profile holds is either counted or owned up to, and so is what its profiler did not measure."""

import itertools
import json
import re

import pytest

from layerscope_protocol.onnxruntime_profile import Profile
from layerscope_server.errors import InputError
from tests import reports
from tests.program import ROOT

PROFILES = ROOT / "tests/data/profiles"
MADE_UP = PROFILES / "made-up"
CUDA = "CUDAExecutionProvider"


def rows(report, *keys):
    [network] = report["networks"]
    return [tuple(map(layer.get, keys)) for layer in network["layers"]]


def event(category, name, start, duration, **args):
    thread = -1 if category == "Kernel" else 1
    return {"cat": category, "tid": thread, "ts": start, "dur": duration, "name": name, "args": args}


def node(name, start, duration, op="MatMul", provider=CUDA, **args):
    return event("Node", f"{name}_kernel_time", start, duration, op_name=op, provider=provider, **args)


def kernel(start, duration, **args):
    return event("Kernel", "gemm", start, duration, **args)


def run(start, duration):
    return event("Session", "model_run", start, duration)


def report_of(*events):
    return reports.of(json.dumps(events).encode())


def profile_of(events):
    profile = Profile()
    for each in events:
        profile.add(each)
    return profile


@pytest.mark.parametrize("name", ["ort-kernel-before-node.json", "ort-kernel-without-parent.json"])
def test_a_kernel_finds_its_node(name):
    report = reports.of(MADE_UP / name)
    assert rows(report, "name", "kernel", "device_ns") == [("mm", False, 5_000_000), ("sgemm", True, 5_000_000)]
    assert report["notes"] == ["Layers marked (device) were timed on the device, not on the host."]


def kernel_times(events):
    """In microseconds, for each run and each node in it."""
    return [
        [[(kernel.time.end_ns - kernel.time.start_ns) // 1000 for kernel in each.children] for each in executions]
        for _, executions in profile_of(events).placed()
    ]


def test_a_kernel_listed_before_its_node_goes_to_the_right_run():
    kernels = [kernel(start, duration, parent_name="a_kernel_time") for start, duration in [(9, 30), (115, 70)]]
    others = node("a", 10, 2), node("a", 110, 2), run(0, 100), run(100, 100)
    for first, rest in itertools.product(itertools.permutations(kernels), itertools.permutations(others)):
        assert kernel_times([*first, *rest]) == [[[30]], [[70]]]


@pytest.mark.parametrize("args", [{"parent_name": "a_kernel_time"}, {"op_name": "MatMul"}], ids=["name", "op"])
def test_a_kernel_that_the_device_runs_late_stays_with_the_launch_that_it_follows(args):
    events = node("a", 10, 2), kernel(50, 30, **args), node("a", 20, 2), kernel(80, 7, **args), run(0, 100)
    assert kernel_times(events) == [[[30], [7]]]


@pytest.mark.parametrize("args", [{}, {"parent_name": "model_run"}, {"op_name": "Conv"}], ids=["none", "run", "op"])
def test_a_kernel_of_no_node_is_a_row_of_its_own(args):
    report = report_of(node("a", 10, 2), kernel(20, 30, **args), run(0, 100), kernel(500, 1, **args))
    assert rows(report, "name", "parent", "device_ns") == [("a", None, 0), ("gemm", None, 30_000)]
    assert (
        "The profile does not say which node launched some kernels, so they stand beside the nodes." in report["notes"]
    )
    assert "Left out: 1 kernel execution in no finished run." in report["notes"]


def test_the_kernels_of_a_run_that_did_not_finish_are_owned_up_to():
    report = report_of(run(0, 100), node("a", 110, 2), kernel(120, 30, parent_name="a_kernel_time"))
    assert "Left out: 1 kernel execution in no finished run." in report["notes"]


def test_unnamed_nodes_of_one_type_stay_apart_and_add_up_over_runs():
    events = json.loads((MADE_UP / "ort-unnamed-nodes.json").read_text())
    again = [each | {"ts": each["ts"] + 2000} for each in reversed(events)]
    assert rows(report_of(*events, *again), "name", "count", "total_ns") == [
        ("Conv", 2, 200_000),
        ("Relu", 2, 20_000),
        ("Conv", 2, 1_800_000),
    ]


def test_unnamed_nodes_keep_their_own_shapes_and_kernels():
    first, second = (node("", start, 2, input_type_shape=[{"float": [start]}]) for start in (10, 20))
    report = report_of(first, kernel(30, 5, op_name="MatMul"), second, kernel(40, 7, op_name="MatMul"), run(0, 100))
    nodes = [(shapes[:2], time) for name, shapes, time in rows(report, "name", "shapes", "device_ns") if name != "gemm"]
    assert nodes == [("10", 5000), ("20", 7000)]


@pytest.mark.parametrize("key", ["node_index", "graph_index"])
def test_an_unnamed_node_with_an_index_is_named_as_later_releases_name_it(key):
    report = report_of(node("", 10, 2, **{key: "4"}), node("", 20, 3, **{key: "7"}), run(0, 100))
    assert reports.layers(report) == {"MatMul_4": 2000, "MatMul_7": 3000}


def test_a_loops_iterations_are_not_taken_for_further_unnamed_nodes():
    report = report_of(*(node("", start, 2) for start in (20, 30, 40)), node("loop", 10, 50, "Loop"), run(0, 100))
    assert rows(report, "name", "count") == [("loop", 1), ("MatMul", 3)]
    assert "Nodes in a subgraph that have no name and no index are added up by operator." in report["notes"]


def test_a_gpu_providers_host_times_get_a_note():
    [note] = reports.of(MADE_UP / "ort-gpu-host-times.json")["notes"]
    assert re.match(r'The nodes on DmlExecutionProvider were timed on the host.*wait .* in "\(no layer\)"', note)


@pytest.mark.parametrize(
    ("provider", "noted"),
    [("CUDA", 1), ("Tensorrt", 1), ("NvTensorRTRTX", 1), ("ROCM", 1), ("WebGpu", 1), ("CPU", 0), ("Xnnpack", 0)],
)
def test_which_providers_only_queue_their_work(provider, noted):
    assert len(profile_of([node("a", 10, 2, provider=f"{provider}ExecutionProvider"), run(0, 100)]).notes()) == noted


def test_webgpus_own_times_are_owned_up_to():
    [note] = profile_of([run(0, 100), event("Api", "a&MatMul&Program", 0, 9, cache_key="", shapes="")]).notes()
    assert note.startswith("Left out: WebGPU's own times")


def test_a_profile_that_says_it_was_truncated():
    marker = event("Session", "profile_truncated", 900, 0, dropped_event_count="1234", max_num_events="1000000")
    assert "reached its limit of events and dropped 1,234 more" in report_of(run(0, 100), marker)["notes"][0]
    with pytest.raises(InputError, match=r"no inferences: .* dropped 1,234 more before the first run ended"):
        report_of(node("a", 10, 2), marker)


def test_an_older_profile_that_stops_at_a_million_events_of_the_hosts():
    fence = event("Node", "a_fence_before", 10, 0)
    profile = profile_of([run(0, 100), kernel(500, 1), *[fence] * 999_998])
    assert profile.notes() == []
    profile.add(fence)
    assert "reached its limit of 1,000,000 events" in profile.notes()[0]


LOGGED = (MADE_UP / "armnn-load-in-log.txt").read_bytes()


def loads(data):
    return [network["load_ns"] for network in reports.of(data)["networks"]]


def test_armnns_loading_time_is_taken_from_the_log():
    [network] = reports.of(LOGGED)["networks"]
    assert (network["load_ns"], network["inferences"]["total_ns"]) == (67_854_870_000, 1_000_000)
    assert loads(LOGGED + LOGGED.replace(b"67854.87", b"5.00")) == [67_854_870_000, 5_000_000]
    assert loads(LOGGED.replace(b"ms\n", b"ms\n" + b"Info: more\n" * 50_000)) == [67_854_870_000]


@pytest.mark.parametrize("suffix", ["json", "txt"])
def test_a_logged_loading_time_is_not_added_to_the_profiles_own(suffix):
    data = (PROFILES / f"armnn-23.08-details-2runs.{suffix}").read_bytes()
    assert loads(b"Info: Network loading time: 9.00 ms\n" + data) == loads(data)


def test_loading_times_that_fit_no_network_are_owned_up_to():
    report = reports.of(b"Info: Network loading time: 9.00 ms\n" + LOGGED)
    assert not report["networks"][0]["load_ns"]
    assert (
        "Left out: 2 loading times in the log, for 1 network. The log does not say which is whose." in report["notes"]
    )


def test_timers_that_are_all_zero_were_not_measured():
    data = (MADE_UP / "armnn-zero-timers.json").read_bytes()
    assert reports.of(data)["notes"] == ["Device time was not measured for 1 layer, whose kernel timers are all zero."]
    assert not any("not measured" in note for note in reports.of(data.replace(b"[0.0", b"[1.0"))["notes"])
    notes = reports.of(re.sub(rb"\[[\d.]+\]", b"[0.0]", data))["notes"]
    assert "The times were not measured: every timer in the profile is zero." in notes
