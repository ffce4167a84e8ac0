"""Selections, the tables, Arm NN's JSON, and names in every format."""

import csv
import io
import json
import os
import stat
import threading
from collections import Counter

import pyarrow.parquet as pq
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from opentelemetry.proto.trace.v1.trace_pb2 import TracesData

import layerscope
from layerscope_server.errors import InputError
from layerscope_server.exports import FORMATS, export
from layerscope_server.text import printable
from tests import captures, reports
from tests.exports.sources import PROFILES, exported, start_recording, two_networks
from tests.program import run
from tests.selections import selected
from tests.server.test_formats import HOSTILE
from tests.streams import Stream


def table(source, **selection):
    return pq.read_table(io.BytesIO(exported(source, "parquet", **selection))).to_pylist()


@pytest.mark.parametrize(
    ("selection", "starts", "idle"),
    [
        ({"first": 1, "last": 1}, [1000, 1500], False),
        ({"first": 2, "last": 3, "network": "network 1"}, [2000, 3000], True),
        ({"first": 5}, [5000, 5500], False),
        ({"network": "network 2"}, [1500, 2500, 3500, 4500, 5500], True),
        ({"network": 0, "until_ns": 1000}, [1000], False),
        ({"since_ns": 1099, "until_ns": 1501}, [2000, 2500], True),
        ({"since_ns": 1100, "until_ns": 1500}, [], True),
        ({"since_ns": 4050}, [5000, 5500], False),
        ({"warmup": 4}, [5000, 5500], True),
    ],
)
def test_a_selection_has_whole_inferences_and_what_ran_meanwhile(selection, starts, idle):
    rows = table(two_networks(), **selection)
    inferences = [(row["start_ns"], row["inference"]) for row in rows if row["kind"] == "inference"]
    assert inferences == [(start, start // 1000) for start in starts]
    assert Counter(row["kind"] for row in rows) == Counter(inference=len(starts), execution=3 * len(starts), named=idle)


@pytest.mark.parametrize(
    ("selection", "cause"),
    [
        ({"first": 6}, "the highest is 5"),
        ({"network": "x"}, r"no network 'x'; there are network 1 \(id 0\), network 2 \(id \d+\)"),
        ({"since_ns": 10**30}, "no span in that range; its spans cover 4.60 us"),
    ],
)
def test_an_empty_selection_is_refused(selection, cause):
    with pytest.raises(InputError, match=cause):
        table(two_networks(), **selection)


def test_a_live_recording_comes_whole_and_in_order(store, small_batches):
    appender, stream = start_recording(store, 30_000), Stream()
    chain = stream.chain(["in", "conv", "out"])
    for number in range(150):
        stream.run(chain, number * 7919 % 150 * 50, [10, 40, 10])
        appender.append(stream.take())
    rows = table(appender.recording)
    assert len(appender.recording.parts()) > 3
    appender.close()
    assert [(row["start_ns"], row["id"]) for row in rows] == sorted({(row["start_ns"], row["id"]) for row in rows})
    assert [row["inference"] for row in rows if row["name"] == "conv"] == list(range(1, 151))
    assert len(rows) == 600


def test_a_reader_that_goes_away_ends_the_export(small_batches):
    class Gone:
        def write(self, data):
            if b"execution" in data:
                raise BrokenPipeError

    threads = threading.active_count()
    with selected(captures.path("20.08/lossy")) as selection, pytest.raises(BrokenPipeError):
        export(selection, "csv", Gone())
    assert threading.active_count() == threads


def test_csv_has_the_rows_of_parquet(application):
    rows = list(csv.DictReader(io.StringIO(exported(application, "csv").decode())))
    spelled = {None: "", True: "true", False: "false"}
    assert [row | {"recording": ""} for row in rows] == [
        {key: str(v) if type(v) in (int, str) else spelled[None if v == [] else v] for key, v in row.items()}
        | {"recording": ""}
        for row in table(application)
    ]
    assert len(rows) == 13


def totals(report):
    """By name, with the networks in order of their totals."""
    networks = []
    for network in report["networks"]:
        layers = Counter()
        for layer in network["layers"]:
            layers.update({(layer["name"], key): layer[key] for key in ("count", "total_ns", "self_ns", "device_ns")})
        times = [network["inferences"][key] for key in ("total_ns", "count", "p50_ns", "max_ns", "with_layers")]
        networks.append((times, network["load_ns"], network["other"]["unattributed_ns"], +layers))
    return sorted(networks, key=lambda network: network[0])


@pytest.mark.parametrize(
    "source",
    [
        *(captures.path(name) for name in ("20.08/two_threads", "20.08/unload", "23.08/conv3")),
        PROFILES / "ort-1.32.0-2runs.json",
        "application",
        "ort_session",
    ],
    ids=lambda source: getattr(source, "name", source),
)
def test_armnn_json_reads_back_with_the_same_totals(source, request):
    source = request.getfixturevalue(source) if isinstance(source, str) else source
    before, after = reports.of(source), reports.of(exported(source, "armnn-json"))
    assert totals(after) == totals(before)
    assert [(s["name"], s["total_ns"]) for s in after["spans"]] == [(s["name"], s["total_ns"]) for s in before["spans"]]
    assert after["notes"] == [note for note in before["notes"] if "(device)" in note]


def test_armnn_json_keeps_the_layers_of_lost_inferences(monkeypatch):
    monkeypatch.setattr("layerscope_server.exports.extract.BATCH", 500)
    after = reports.of(exported(captures.path("20.08/lossy"), "armnn-json"))
    expected = captures.expected("20.08/lossy")
    assert sum(reports.layers(after).values()) == expected["execution_total_ns"]
    assert after["networks"][0]["inferences"]["total_ns"] == expected["networks"][0]["inference_total_ns"]


def test_armnn_json_has_the_shape_of_the_real_one():
    def execute(document):
        (inference,) = (event for key, event in document["ArmNN"].items() if key.startswith("inference_measurements_#"))
        return next(event for key, event in inference.items() if key.startswith("Execute_#"))

    def layers(document):
        return [
            [(key.partition("_#")[0], k.partition("_#")[0], m["unit"]) for k, m in event.items() if "Wall" in k]
            + [m["raw"] for k, m in event.items() if k.startswith("Wall clock time_")]
            for key, event in execute(document).items()
            if "Workload_Execute" in key and "CopyMem" not in key
        ]

    path = PROFILES / "armnn-23.08-details-2runs.json"
    real = layers(json.loads(path.read_text()))
    assert layers(json.loads(exported(path, "armnn-json"))) == real != []


@settings(max_examples=2)
@given(st.lists(st.text(min_size=1, max_size=30), min_size=40, max_size=60, unique=True))
@example(
    [
        *HOSTILE,
        "Execute",
        "x_#1",
        "a_CreateWorkload",
        '{"ArmNN": {',
        "\0",
        "a\0b",
        "\x7f\x9b",
        "\\",
        'a\\"b\\\\',
        "\t=1",
        "🙂",
    ]
)
def test_any_name_comes_through_every_format(processor, tmp_path_factory, names):
    path = tmp_path_factory.mktemp("names") / "not UTF-8 \udcff.bin"
    with layerscope.connect(path, on_full="block") as client:
        network = client.network(names[0])
        layers = [network.layer(name, op=name, backend=name) for name in names]
        with network.inference(start_ns=0, end_ns=1000):
            for number, layer in enumerate(layers):
                layer.record(10 * number, 10 * number + 5)
    files = {format_: io.BytesIO() for format_ in FORMATS}
    with selected(path) as selection:
        for format_, file in files.items():
            export(selection, format_, file)
    data = {format_: file.getvalue() for format_, file in files.items()}

    for format_ in "perfetto", "chrome":
        processor.load(data[format_])
        found = processor.rows("SELECT hex(name) AS text FROM slice WHERE depth = 1 ORDER BY ts")
        for (text,), name in zip(found, names, strict=True):
            # Its SQL gives a text only up to a NUL, and its JSON reader leaves escapes as they are.
            if format_ == "perfetto" or json.dumps(name, ensure_ascii=False)[1:-1] == name:
                assert bytes.fromhex(text).decode() == name.partition("\0")[0]
    assert [e["name"] for e in json.loads(data["chrome"])["traceEvents"] if e.get("cat") == "execution"] == names
    assert [s.name for s in TracesData.FromString(data["otlp"]).resource_spans[0].scope_spans[0].spans[1:]] == names
    assert [s["name"] for s in json.loads(data["otlp-json"])["resourceSpans"][0]["scopeSpans"][0]["spans"][1:]] == names
    assert pq.read_table(io.BytesIO(data["parquet"]))["name"].to_pylist()[1:] == names
    # The importer takes these two for a backslash and a letter, as Arm NN itself does not escape.
    spelled = [name.replace("\b", r"\b").replace("\f", r"\f") for name in names]
    assert list(reports.layers(reports.of(data["armnn-json"]))) == spelled
    rows = list(csv.DictReader(io.StringIO(data["csv"].decode())))
    for row, name in zip(rows[1:], names, strict=True):
        assert row["name"] in (printable(name), "'" + printable(name))
        assert not any(cell.lstrip().startswith(("=", "+", "-", "@")) for cell in row.values())
        assert "".join(row.values()).isprintable()


def test_the_command_goes_by_the_extension_and_tells_of_loss(tmp_path):
    done = run("export", captures.path("20.08/lossy"), "-o", tmp_path / "a.armnn.json", "--inferences", "2-3")
    assert list(json.loads((tmp_path / "a.armnn.json").read_text())) == ["ArmNN"]
    assert done.stdout == ""
    assert done.stderr.startswith("Loss: ")
    assert done.stderr.splitlines()[-1].startswith("Wrote ")


def test_the_command_reads_and_writes_pipes(tmp_path):
    os.mkfifo(fifo := tmp_path / "pipe")
    with open(os.open(fifo, os.O_RDONLY | os.O_NONBLOCK)) as reader:
        run(
            "export",
            "-",
            "--format",
            "csv",
            "--since",
            "1us",
            "--until",
            "1100ns",
            "-o",
            fifo,
            input=two_networks(),
            text=False,
        )
        assert [row["start_ns"] for row in csv.DictReader(reader)] == ["2000", "2010", "2030", "2080"]
    assert stat.S_ISFIFO(fifo.stat().st_mode)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ([], "Give --format"),
        (["-o", "old.csv", "--inferences", "0"], "counting from 1"),
        (["-o", "old.csv", "--inferences", "9"], "the highest is 5"),
        (["-o", "old.csv", "--since", "2s", "--until", "1s"], "later than"),
        (["-o", "in.bin", "--format", "csv"], "is the input itself"),
        (["-o", "old.csv", "--endpoint", "http://127.0.0.1:0"], "writes no file"),
    ],
)
def test_bad_usage_is_one_line_and_harms_no_file(tmp_path, arguments, cause):
    files = {tmp_path / "in.bin": two_networks(), tmp_path / "old.csv": b"old"}
    for path, data in files.items():
        path.write_bytes(data)
    (line,) = run("export", "in.bin", *arguments, cwd=tmp_path, status=2).stderr.splitlines()
    assert cause in line
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == files
