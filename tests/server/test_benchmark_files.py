"""The files of TensorRT, LiteRT, OpenVINO and ExecuTorch. tests/integration has those runtimes write them afresh."""

import codecs
import csv
import io
import json
import random
import re

import pytest

from layerscope_server.errors import InputError
from layerscope_server.importers import files, sheets
from layerscope_server.sources.finding import find_sources
from tests import benchmark_files as made
from tests import reports
from tests.program import ROOT

SAMPLES = ROOT / "tests/data/profiles/benchmarks"
ETDUMP = (SAMPLES / "executorch-1.5.1-xnnpack.etdp").read_bytes()
COUNTERS = """layerName;execStatus;layerType;execType;realTime (ms);cpuTime (ms)
x;Status.NOT_RUN;Parameter;unknown_f32;0.000;0.000
conv,relu;Status.EXECUTED;Convolution;jit_avx2_f32;1.250;1.250
a;b;Status.EXECUTED;Reorder;ref_f32;0.013;0.013
Total;;;;1.263;1.263

"""
TEXTS = {
    "profile": made.trt_profile(),
    "log": made.trt_log("10"),
    "times": made.trt_times([0.7, 0.9]),
    "layers": made.trt_layers(),
    "litert": made.litert_log(),
    "litert-csv": made.litert_log(csv=True),
    "litert-summed": (SAMPLES / "litert-2.4.1-loop.txt").read_text(),
    "counters": COUNTERS,
}


def network(source):
    [found] = reports.of(source.encode() if isinstance(source, str) else source)["networks"]
    return found


def rows(found, *keys):
    return [tuple(map(layer.get, keys)) for layer in found["layers"]]


@pytest.fixture
def converted(tmp_path):
    def convert(data):
        (tmp_path / "file").write_bytes(data.encode() if isinstance(data, str) else data)
        with files.open_file(tmp_path / "file") as capture:
            return b"".join(capture.chunks()), capture.notes

    return convert


@pytest.mark.parametrize(
    ("text", "has_medians"),
    [
        (made.trt_profile(), True),
        (made.trt_profile(medians=False), False),
        *((made.trt_log(release), release != "8.0") for release in ("8.0", "8.5", "10")),
    ],
    ids=["json", "old-json", "8.0", "8.5", "10"],
)
def test_tensorrt_gives_each_layers_mean_on_the_device(text, has_medians):
    found = network(text)
    assert rows(found, "name", "count", "mean_ns", "p50_ns", "device_time") == [
        (name, 200, round(mean * 1e6), round(mean * 0.8e6) * has_medians, True) for name, mean in made.LAYERS.items()
    ]
    assert rows(found, "op") == [("Reformat",), ("Conv",), ("PointWise",), ("Myelin",)]
    assert (found["inferences"]["count"], found["inferences"]["mean_ns"]) == (200, 825_000)
    assert {"/stem", "/stem/Conv", "/stem/Reformat"} <= {branch["name"] for branch in found["tree"]}


def test_tensorrts_three_files_are_one_run(tmp_path, store):
    for name in "profile", "times", "layers":
        (tmp_path / f"run.{name}").write_text(TEXTS[name])
    [source] = find_sources(store, str(tmp_path))
    report = reports.of(source)
    [found] = report["networks"]
    assert [found["inferences"][key] for key in ("count", "min_ns", "max_ns")] == [2, 700_000, 900_000]
    assert {span["name"]: span["total_ns"] for span in report["spans"]}["copy to the device"] == 200_000
    assert found["other"]["unattributed_ns"] == 0
    copy, conv, gate, fused = found["layers"]
    assert (conv["shapes"], fused["shapes"]) == ("1x3x8x8 -> 1x16x8x8", "1x16x8x8, 1x16x8x8 -> ?x10")
    assert (conv["inputs"], fused["inputs"]) == ([copy["id"]], [conv["id"], gate["id"]])
    assert (conv["flops"], conv["parameters"], conv["dtype"]) == (200 * 2 * 16 * 8 * 8 * 3 * 3 * 3, 448, "float16")
    assert conv["bytes"] == 200 * 2 * (192 + 448 + 1024)
    assert (gate["flops"], fused["bytes"]) == (None, None)


def test_one_graph_describes_several_profiles_but_not_a_strangers(tmp_path, store):
    (tmp_path / "a").write_text(made.trt_profile())
    (tmp_path / "b").write_text(made.trt_profile({"other": 1.0}))
    (tmp_path / "graph").write_text(made.trt_layers())
    ours, theirs = map(reports.of, find_sources(store, str(tmp_path)))
    assert ours["networks"][0]["layers"][1]["shapes"]
    assert "Left out: graph, which is not of the same layers." in theirs["notes"]


@pytest.mark.parametrize("start", [False, True])
@pytest.mark.parametrize("as_csv", [False, True])
def test_litert_counts_every_call_and_only_the_regular_runs(as_csv, start):
    found = network(made.litert_log(csv=as_csv, start=start))
    assert rows(found, "name", "op", "count", "total_ns") == [
        (made.NODES[0][1], "CONV_2D", 50, 50 * 2_500_000),
        (made.NODES[1][1], "Convolution", 200, 50 * 1_000_000),
        (made.NODES[2][1], "SOFTMAX", 25, 50 * 500_000),
    ]
    assert (found["name"], found["load_ns"]) == ("detector", 17_187_000)
    assert [found["inferences"][key] for key in ("mean_ns", "min_ns", "max_ns")] == [4_000_000, 3_900_000, 8_000_000]


def test_a_pasted_litert_table_needs_no_heading_and_no_tabs():
    pasted = re.sub(r"[ \t]+", " ", made.litert_table())
    assert rows(network(pasted), "name", "total_ns") == rows(network(made.litert_log()), "name", "total_ns")


@pytest.mark.parametrize("dialect", [{"quoting": csv.QUOTE_ALL}, {"delimiter": ";"}, {"delimiter": "\t"}])
def test_a_litert_csv_that_a_spreadsheet_has_saved(converted, dialect):
    text, saved = made.litert_table(csv=True), io.StringIO()
    csv.writer(saved, **dialect).writerows(csv.reader(text.splitlines()))
    assert converted(saved.getvalue()) == converted(text)


REARRANGED = {
    "reversed": lambda row, at: row[::-1],
    "extra-last": lambda row, at: [*row, "checked" if at else "Remark"],
    "numbered": lambda row, at: [at or "", *row],
    "upper-case": lambda row, at: row if at else [heading.upper() for heading in row],
}


@pytest.mark.parametrize("way", REARRANGED)
@pytest.mark.parametrize("runtime", ["litert", "openvino"])
def test_columns_are_found_by_their_headings(converted, runtime, way):
    if runtime == "litert":
        text, separator = "\n".join(made.litert_table(made.NODES[::2], csv=True).split("\n")[1:4]), ", "
    else:
        text, separator = COUNTERS.replace("a;b", "a").strip(), ";"
    rows = (REARRANGED[way](line.split(separator), at) for at, line in enumerate(text.split("\n")))
    assert converted("".join(separator.join(map(str, row)) + "\n" for row in rows)) == converted(text + "\n")


def test_litert_subgraphs_and_delegates_stand_inside_what_ran_them():
    primary = [("WHILE", "[a]:0", 3, 1), ("WHILE", "[b]:1", 2, 1), ("TfLiteGpuDelegateV2", "[c]:2", 1, 1)]
    found = network(
        made.litert_log(
            "Primary graph (name: main) profile:\n" + made.litert_table(primary),
            "Subgraph (index: 1, name: body) profile:\n" + made.litert_table([("ADD", "[d]:0", 0.5, 8)]),
            "Delegate internal: \n" + made.litert_table([("DelegateOpInvoke", "Delegate/conv:0", 0.75, 1)]),
        )
    )
    loops, delegate, add, conv = found["layers"]
    assert (loops["name"], add["parent"], conv["parent"]) == ("2 nodes (WHILE)", loops["id"], delegate["id"])
    assert [layer["self_ns"] // 50_000 for layer in found["layers"]] == [1000, 250, 4000, 750]
    assert (found["inferences"]["mean_ns"], delegate["backend"]) == (6_000_000, "Gpu")


def test_two_benchmarks_in_one_log_are_two_networks():
    report = reports.of((made.litert_log() + made.litert_log(made.litert_table(made.NODES[:1], 7))).encode())
    assert [network["inferences"]["count"] for network in report["networks"]] == [50, 7]


def test_litert_newer_table_has_calls_over_all_its_runs():
    found = network(TEXTS["litert-summed"])
    assert found["inferences"]["count"] == 10
    assert dict(rows(found, "op", "count"))["LESS"] == 40
    assert dict(rows(found, "op", "mean_ns"))["WHILE"] == pytest.approx(768_000, abs=500)


@pytest.mark.parametrize(
    "text",
    [
        COUNTERS,
        COUNTERS.replace("Status.", "").replace("\n", ";\n"),
        re.sub(r"(\d)\.", r"\1,", COUNTERS),
        COUNTERS.replace(";", "\t").replace("a\tb", "a;b"),
        COUNTERS.replace("conv,relu", '"conv,relu"').replace(";", ",").replace("a,b", "a;b"),
        COUNTERS.replace("1.250", "1.000") + COUNTERS.replace("1.250", "1.500"),
    ],
    ids=["plain", "old", "decimal-comma", "tabs", "commas", "two-requests"],
)
def test_openvino_counters_however_they_were_saved(text):
    found = network(text)
    assert rows(found, "name", "count", "total_ns") == [("x", 0, 0), ("conv,relu", 1, 1_250_000), ("a;b", 1, 13_000)]
    assert found["averages"]["inferences"] is None


def test_openvinos_log_says_how_many_inferences_its_means_are_of():
    row = "conv Status.EXECUTED layerType: Convolution execType: jit realTime (ms): 0.5 cpuTime (ms): 0.5"
    log = f"Performance counts for 0-th infer request\n{row}\nTotal time: 0.5\n[ INFO ] Count:   20 iterations\n"
    assert rows(network(log), "count", "mean_ns") == [(20, 500_000)]


def test_an_etdump_has_real_runs_with_each_delegates_work_inside_it():
    found = network(ETDUMP)
    assert (found["inferences"]["count"], found["inferences"]["first_ns"], found["load_ns"]) == (12, 159_889, 735_867)
    layers = {layer["name"]: layer for layer in found["layers"]}
    assert layers["Convolution (NHWC, F32) IGEMM #1"]["parent"] == layers["delegate_0"]["id"]
    assert (layers["native_layer_norm_1"]["count"], layers["native_layer_norm_1"]["first_ns"]) == (12, 7561)
    assert layers["native_layer_norm_1"]["shapes"] == "-> 1x10, 1x1, 1x1"
    assert found["averages"] is None


def test_an_etdump_whose_size_ends_in_two_zero_bytes_is_no_capture(converted):
    assert converted((1 << 16).to_bytes(4, "little") + ETDUMP[4:].ljust(1 << 16, b"\0")) == converted(ETDUMP)


SAVED = {
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "utf-16": lambda text: codecs.BOM_UTF16_LE + text.encode("utf-16-le"),
    "log": lambda text: f'starting [1]\n{{"a": 1}}\n{text}\ndone in 3 s\n'.encode(),
    "stamps": lambda text: "".join(f"2026-01-02T03:04:05.678Z {line}\n" for line in text.split("\n")).encode(),
}


@pytest.mark.parametrize("way", SAVED)
@pytest.mark.parametrize("name", TEXTS)
def test_a_file_reads_the_same_as_people_save_it(converted, name, way):
    assert converted(SAVED[way](TEXTS[name])) == converted(TEXTS[name])


@pytest.mark.parametrize("name", ["profile", "log", "times", "litert"])
def test_decimal_commas_read_the_same(converted, name):
    text = re.sub(r"(?m)(?<=\d)\.(?=\d+(?:%|\s|,|$))(?!\d+ ms)", ",", TEXTS[name])
    assert text != TEXTS[name]
    assert converted(text) == converted(TEXTS[name])


def test_json_that_was_saved_again_reads_the_same(converted):
    text = made.trt_profile({"/a/Conv": 0.5, "/b/Conv": 0.25})
    assert converted(json.dumps(json.loads(text), indent=2)) == converted(text)


@pytest.mark.parametrize(
    ("name", "mark", "layers"),
    [("profile", "PWN", 2), ("log", "PWN", 2), ("layers", "PWN", 2), ("litert", "SOFTMAX", 2), ("counters", "ref_", 2)],
)
def test_a_file_that_is_cut_short_gives_what_is_whole(name, mark, layers):
    report = reports.of(TEXTS[name][: TEXTS[name].index(mark) + 2].encode())
    assert len(report["networks"][0]["layers"]) == layers
    assert any("cut off" in note for note in report["notes"])


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"\x89PNG\0\0", "is not a capture, .*a TensorRT profile, a LiteRT profile, an OpenVINO profile or an Exec"),
        (ETDUMP[:9000], "it has 9,000 of its 22,584 bytes"),
        (COUNTERS.replace("1.250", "soon"), "line 3 of .*'soon' is not a time"),
        (COUNTERS.replace("Status.EXECUTED", "done", 1), "line 3 of .*'done' is not a status"),
        (COUNTERS.replace("EXECUTED", "NOT_RUN"), "no layer in it ran"),
        (made.trt_profile().replace('"averageMs" : 0.5', '"averageMs" : -1'), "layer 2 of .*'-1' is not a time"),
        (made.litert_log().partition("INFO: Operator")[0], "ends before the table of the regular runs"),
        (COUNTERS.replace("realTime", "time"), "line 1 of .*has no column called 'realTime'"),
        (made.litert_table(csv=True).replace("avg_ms", "mean"), "line 2 of .*has no column called 'avg_ms'"),
        (COUNTERS.replace("conv,", "").replace(";", ",").replace("1.250", "1,250"), "decimal commas are not quoted"),
        (made.litert_table(csv=True).replace("SOFTMAX, 2, ", ""), "line 5 of .*its cells do not fit the header"),
        ("Command line parameters\n-m;a.xml\n", "give the file of its counters with it"),
    ],
    ids=range(12),
)
def test_a_bad_file_names_its_cause(converted, data, cause):
    with pytest.raises(InputError, match=cause):
        converted(data)


def test_too_many_layers_are_refused(converted, monkeypatch):
    monkeypatch.setattr(sheets, "MOST_ROWS", 3)
    with pytest.raises(InputError, match="more than 3 layers"):
        converted(made.trt_profile())


@pytest.mark.parametrize("name", [*TEXTS, "etdump"])
def test_damage_gives_a_stream_or_one_line(converted, name):
    whole, chance, outcomes = TEXTS[name].encode() if name in TEXTS else ETDUMP, random.Random(0), set()
    for _ in range(40):
        data = bytearray(whole[: chance.choice([len(whole), chance.randrange(1, len(whole))])])
        for _ in range(chance.randrange(6)):
            data[chance.randrange(len(data))] = chance.choice(b'09e-.,;%"[]{}\n\xff')
        try:
            outcomes.add(bool(converted(bytes(data))[0]))
        except InputError as error:
            outcomes.add("\n" not in str(error))
    assert outcomes == {True}
