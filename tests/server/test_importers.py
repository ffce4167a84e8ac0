"""Profile files, real and constructed, against figures read from them by other means."""

import codecs
import gzip
import io
import json
import random
from pathlib import Path

import pytest

import layerscope
from layerscope_server.api import Views
from layerscope_server.errors import InputError
from layerscope_server.importers import files
from layerscope_server.store import captures
from layerscope_server.store.compression import zstd
from tests import reports
from tests.program import report, run

PROFILES = Path(__file__).parents[1] / "data/profiles"
SAMPLES = sorted(path.name for path in PROFILES.iterdir() if path.is_file() and "0runs" not in path.name)
ARMNN, TABLE, ORT = (
    (PROFILES / name).read_bytes()
    for name in ("armnn-23.08-details-2runs.json", "armnn-23.08-details-2runs.txt", "ort-1.32.0-2runs.json")
)


def rows(source, *keys):
    [network] = reports.of(source)["networks"]
    return [tuple(map(layer.get, keys)) for layer in network["layers"]]


def test_armnn_layers_have_their_own_names_operators_backends_and_shapes():
    [network] = reports.of(ARMNN)["networks"]
    assert [row for row in rows(ARMNN, "name", "op", "backend", "shapes", "count", "total_ns") if row[2]] == [
        ("weights", "Constant", "CpuRef", None, 2, 550 + 300),
        ("conv", "Convolution2d", "CpuRef", "1x16x16x1, 1x3x3x1 -> 1x16x16x1", 2, 82412 + 13370),
        ("relu_a", "Activation", "CpuRef", None, 2, 5989 + 3265),
        ("relu_b", "Activation", "CpuRef", None, 2, 2774 + 2834),
        ("probs", "Softmax", "CpuRef", None, 2, 222511 + 11176),
    ]
    assert (network["inferences"]["total_ns"], network["load_ns"]) == (383601 + 47050, 631179 + 401668)


@pytest.mark.parametrize("name", ["armnn-20.08-cpuref-2runs", "armnn-23.08-details-2runs"])
def test_armnns_table_gives_what_its_json_gives(name):
    keys = "name", "op", "backend", "count", "total_ns", "self_ns"
    assert rows(PROFILES / f"{name}.txt", *keys) == rows(PROFILES / f"{name}.json", *keys)


@pytest.mark.parametrize(
    "prefix", ["[{:8.3f}] ", "2026-01-02T03:04:{:012.9f}Z ", "01-02 03:04:{:06.3f}  812  812 I app: "]
)
def test_a_table_whose_lines_a_log_has_stamped(prefix):
    lines = TABLE.decode().splitlines(keepends=True)
    stamped = "".join(prefix.format(9.9 + number / 100) + line for number, line in enumerate(lines))
    assert reports.figures(reports.of(stamped.encode())) == reports.figures(reports.of(TABLE))


@pytest.mark.parametrize("data", [ARMNN, TABLE, ORT], ids=["json", "table", "ort"])
def test_other_json_in_the_log_is_passed_over(data):
    log = b'detections: [{"name": "cat", "ts": 5, "score": 0.9}]\n'
    assert reports.figures(reports.of(log + data)) == reports.figures(reports.of(data))


def test_a_table_ends_at_the_statistics_even_when_pasted_from_a_web_page():
    assert rows(TABLE.replace(b"Event Stats - ", "Event\xa0Stats \u2013 ".encode()), "count") == rows(TABLE, "count")


def test_layers_of_one_type_stay_apart():
    found = rows(PROFILES / "armnn-20.08-cpuref-2runs.json", "op", "total_ns")
    assert [time for op, time in found if op == "Activation"] == [57205 + 40941, 43335 + 40249]


def old(name, raw, *children):
    """In the layout of 2019."""
    return f'"{name}": {{\n' + ",\n".join([f'"raw": {raw}', '"unit": "us"', *children]) + "\n}"


def test_the_oldest_json_has_repeated_keys_and_kernels_with_any_bytes_for_names():
    conv = "NeonConvolution2dWorkload_Execute"
    kernels = old("NeonKernelTimer/0: Im2Col", [4, 3]), old('NeonKernelTimer/1: \xb5"\x01', [5, 0])
    layers = old(conv, [10, 20], *kernels), old(conv, [30, 40], old("NeonKernelTimer/0: Unmeasured", [0, 0]))
    text = (
        '{\n"ArmNN": {\n' + old("inference_measurements", [50, 70], old("layer_measurements", [45, 65], *layers)) + "}}"
    )
    assert rows(text.encode("latin-1"), "name", "backend", "kernel", "count", "self_ns", "device_ns") == [
        ("NeonConvolution2dWorkload", "CpuAcc", False, 2, 30_000, 12_000),
        ("Im2Col", "CpuAcc", True, 2, 7000, 7000),
        ('\ufffd"\x01', "CpuAcc", True, 1, 5000, 5000),
        ("NeonConvolution2dWorkload", "CpuAcc", False, 2, 70_000, 0),
    ]
    assert reports.of(text.encode("latin-1"))["networks"][0]["other"]["unattributed_ns"] == 20_000


def event(times, starts, stops=None, kernels=(), **children):
    stops = stops or [start + time for start, time in zip(starts, times, strict=True)]
    walls = {"Wall clock time": times, "Wall clock time (Start)": starts, "Wall clock time (Stop)": stops}
    measured = {f"OpenClKernelTimer/{i}: k{i}": raw for i, raw in enumerate(kernels)} | walls
    measurements = {f"{name}_#1": {"type": "Measurement", "raw": raw, "unit": "us"} for name, raw in measured.items()}
    return {"type": "Event"} | measurements | children


def document(inference):
    return json.dumps({"ArmNN": {"inference_measurements_#1": inference}}, indent="\t").encode()


def test_short_arrays_and_negative_starts():
    data = document(event([10, 10, 10], [-100, -50, 0], late_RefPadWorkload_Execute=event([2.0000004], [-45])))
    assert rows(data, "name", "count", "total_ns", "first_ns") == [("late", 1, 2000, 0)]


def test_wall_clock_values_that_slid_into_a_kernels_array_are_put_back():
    """The second inference has only k1, for 6 us, and runs from 1000 to 1003."""
    layer = event([2, 1000], [100, 1003], [102], kernels=[[50, 6], [7, 3]])
    found = rows(document(event([9, 9], [99, 999], ClPadWorkload_Execute=layer)), "name", "count", "total_ns")
    assert found == [("ClPadWorkload", 2, 5000), ("k0", 1, 50_000), ("k1", 2, 13_000)]


def test_a_gpus_kernels_wait_for_those_of_earlier_layers(tmp_path):
    first, second = (event([2], [start], kernels=[[50], [7]]) for start in (100, 103))
    inference = event([200], [99], ClPadWorkload_Execute=first, ClAddWorkload_Execute=second)
    (path := tmp_path / "profile.json").write_bytes(document(inference))
    with Views(path) as views:
        starts = [row[0] for row in views.spans.filter("device_time").order("start_ns").select("start_ns").fetchall()]
    assert [start - starts[0] for start in starts] == [0, 50_000, 57_000, 107_000]


@pytest.mark.parametrize("name", ['a"b\\c', "dense\\bias", "ends\\", '": {', "卷积 1.000000", "x_RefY_Execute"])
@pytest.mark.parametrize(
    ("data", "plain"), [(ARMNN, b"relu_a"), (TABLE, b"relu_a"), (ORT, b"Softmax_2")], ids=["json", "table", "ort"]
)
def test_a_name_written_without_escaping_is_read_as_written(data, plain, name):
    expected = {name if key == plain.decode() else key: time for key, time in reports.layers(reports.of(data)).items()}
    assert reports.layers(reports.of(data.replace(plain, name.encode()))) == expected


@pytest.mark.parametrize("name", SAMPLES)
def test_a_file_as_it_is_really_saved_gives_the_same_report(name, monkeypatch):
    data = (PROFILES / name).read_bytes()
    expected = reports.figures(reports.of(data))
    logged = b"Info: {ArmNN v33} \xff\n" + b"0.000000 " * 20_000 + b"\n" + data + b"\nInfo: Shutdown time: 1.00 ms\n"
    monkeypatch.setattr(captures, "_READ_SIZE", 101)
    assert reports.figures(reports.of(gzip.compress(codecs.BOM_UTF8 + logged.replace(b"\n", b"\r\n")))) == expected


@pytest.mark.parametrize("data", [ARMNN, ORT], ids=["armnn", "ort"])
@pytest.mark.parametrize("layout", [{"indent": 2, "sort_keys": True}, {"separators": (",", ":")}])
def test_reformatted_json(data, layout):
    again = json.dumps(json.loads(data), **layout).encode()
    assert reports.figures(reports.of(again)) == reports.figures(reports.of(data))


@pytest.mark.parametrize("data", [ARMNN, TABLE], ids=["json", "table"])
def test_each_document_is_a_network(data):
    assert [each["inferences"]["count"] for each in reports.of(data + b"Info: next\n" + data)["networks"]] == [2, 2]


def test_a_profiler_printed_after_each_inference_is_counted_once():
    data = document(event([5], [100])) + document(event([5, 6], [100, 200]))
    assert [each["inferences"]["total_ns"] for each in reports.of(data)["networks"]] == [11_000]


@pytest.mark.parametrize("write", ["write_json", "write_text"])
def test_our_own_profilers_output(write):
    profiler, file = layerscope.Profiler(), io.StringIO()
    profiler.enable()
    with profiler.registered():
        for _ in range(3):
            with layerscope.event("decode"):
                pass
            with layerscope.event("EnqueueWorkload"):
                for name in 'né "1"', "relu", "relu":
                    with layerscope.event(name, instruments=[layerscope.WallClock(), layerscope.CpuTime()]):
                        pass
    getattr(profiler, write)(file)
    data = file.getvalue().encode()
    assert rows(data, "name", "count") == [('né "1"', 3), ("relu", 3), ("relu", 3)]
    assert [(span["name"], span["count"]) for span in reports.of(data)["spans"]] == [("decode", 3)]


@pytest.mark.parametrize("name", ["ort-1.19.2-2runs.json", "ort-1.32.0-2runs.json"])
def test_onnx_runtimes_events_in_any_order(name):
    events = json.loads((PROFILES / name).read_bytes())
    expected = {}
    for each in events:
        if each["name"].endswith("_kernel_time"):
            expected[each["name"][:-12]] = expected.get(each["name"][:-12], 0) + each["dur"] * 1000
    random.Random(0).shuffle(events)
    result = reports.of(json.dumps(events).encode())
    assert reports.layers(result) == reports.layers(reports.of(PROFILES / name)) == expected
    assert result["networks"][0]["inferences"]["total_ns"] == sum(
        e["dur"] * 1000 for e in events if e["name"] == "model_run"
    )
    assert reports.layers(result, "shapes")["r0_nchwc"] == "1x16x16x16, 16x16x3x3 -> 1x16x16x16"


def trace(*events):
    keys = "cat", "name", "tid", "ts", "dur", "args"
    return json.dumps([dict(zip(keys, each, strict=False)) for each in events]).encode()


def test_overlapping_runs_namesakes_kernels_and_strays():
    data = trace(
        ("Node", "n_kernel_time", 1, 20, 5, {"node_index": "0"}),
        ("Kernel", "gemm", -1, 22, 30, {"parent_name": "n_kernel_time"}),
        ("Node", "n_kernel_time", 2, 21, 7, {"node_index": "0"}),
        ("Node", "n_kernel_time", 9, 30, 2, {"node_index": "1"}),
        ("Node", "n_kernel_time", 1, 99, 1, {"node_index": "0"}),
        ("Session", "model_run", 1, 0, 50),
        ("Session", "model_run", 2, 10, 50),
    )
    assert rows(data, "name", "first_ns", "total_ns", "device_ns") == [
        ("n", 5000, 12_000, 30_000),
        ("gemm", 30_000, 30_000, 30_000),
        ("n", 0, 2000, 0),
    ]
    assert "1 node execution in no finished run" in reports.of(data)["notes"][0]


def test_a_cut_off_profile_gives_what_came_before_and_says_so():
    result = reports.of(ORT[:-300])
    assert (result["networks"][0]["inferences"]["count"], "cut off after 11 events" in result["notes"][0]) == (1, True)


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        ((PROFILES / "armnn-20.08-cpuref-0runs.json").read_bytes(), "with no inferences"),
        ((PROFILES / "armnn-20.08-cpuref-0runs.txt").read_bytes(), "with no inferences"),
        (trace(("Session", "session_initialization", 1, 0, 5)), "has no inferences"),
        (trace(("Session", "model_run", 1, "soon", 5)), "event 1 .* ts 'soon'"),
        (trace(("Session", "model_run", 1, 0, -5)), "dur -5"),
        (trace(("Session", "model_run", 1)), "has no 'ts'"),
        (ORT.replace(b'"dur" :60', b'"dur" :?'), "event 4 .* not JSON"),
        (trace(("Session", "model_run", 1, 0, 9), ("Node", None, 1, 0, 5)), "its name is not text: None"),
        (ORT + ORT, "more than one profile"),
        (b"log\n" + ARMNN[:5000], r"line \d+ of .*: it is cut off"),
        (ARMNN.replace(b'"us"', b'"furlongs"'), "the unit 'furlongs'"),
        (document(event([1e30], [0])), "is not a time"),
        (ARMNN.decode().encode("utf-16-le"), "UTF-16 with a byte-order mark"),
        (gzip.compress(ARMNN)[:20], "the compressed file is cut off"),
        (b'{"other": 1}', "is not a capture, an Arm NN profile, an ONNX Runtime profile, "),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_names_its_cause(data, cause):
    with pytest.raises(InputError, match=cause):
        reports.of(data)


@pytest.mark.parametrize("data", [ARMNN, TABLE, ORT], ids=["json", "table", "ort"])
def test_damage_never_gives_a_traceback(data, tmp_path):
    noise, outcomes = random.Random(0), set()
    for _ in range(150):
        at = noise.randrange(len(data))
        patch = noise.choice([b"", b'"', b"{}", b"[]", b"-", b"null", b"1e999", b"\n"])
        (tmp_path / "damaged").write_bytes(data[:at] + patch + data[at + noise.choice([0, 1, 9, 99]) :])
        try:
            with files.open_file(tmp_path / "damaged") as capture:
                outcomes.add(len(b"".join(capture.chunks())) > 1000)
        except InputError:
            outcomes.add(None)
    assert True in outcomes
    assert False not in outcomes


def test_import_keeps_the_original_and_dump_shows_the_stream(store):
    recording = (
        run("import", "-", "--store", store.path, input=gzip.compress(ARMNN), text=False).stdout.decode().strip()
    )
    assert zstd.decompress((store.find(recording).path / "original.zst").read_bytes()) == ARMNN
    assert reports.figures(report(recording, "--store", store.path)) == reports.figures(reports.of(ARMNN))
    assert "tail='conv' attribute='name'" in run("dump", "-", input=ARMNN.decode()).stdout
