"""The installed program, as a user runs it."""

import json
import os
import shlex
import subprocess
import sys

import pytest

from tests import captures, reports
from tests.program import LAYERSCOPE, listing, report, run

CONV3 = captures.path("20.08/conv3")
PROGRAM = """
import layerscope, sys
with layerscope.connect() as client:
    network = client.network("né")
    layer = network.layer("卷积")
    for _ in range(int(sys.argv[1])):
        with network.inference(), layer.run():
            pass
sys.exit(3)
"""


@pytest.mark.parametrize("pure", ["0", "1"])
def test_demo(pure):
    environment = {"LAYERSCOPE_PURE_PYTHON": pure}
    done = run("demo", "--format", "json", env=environment)
    result = json.loads(done.stdout)
    assert "classified 200 of 200" in done.stderr
    assert set(reports.layers(result, "count").values()) == {200}
    assert [span["count"] for span in result["spans"]] == [200]
    assert not any(result["loss"].values())
    assert report(env=environment) == result
    if pure == "1":
        assert "ingest kernel: Python, span kernel: Python" in run("--version", env=environment).stdout


def test_record_reports_on_each_process_and_exits_with_the_commands_status(tmp_path):
    python = shlex.join([sys.executable, "-c", PROGRAM])
    run(
        "record",
        "--no-armnn",
        "--format",
        "csv",
        "-o",
        tmp_path / "out.csv",
        "--",
        "sh",
        "-c",
        f"{python} 5; {python} 7",
        status=3,
    )
    rows = [line.split(",") for line in (tmp_path / "out.csv").read_text().splitlines()]
    assert [(row[1], row[2], row[6]) for row in rows if row[0] == "layer"] == [("né", "卷积", "5"), ("né", "卷积", "7")]


def test_record_says_what_to_switch_on_when_nothing_connects():
    done = run("record", "--no-armnn", "--", "sh", "-c", "kill -TERM $$", status=143)
    assert done.stdout == ""
    assert "m_EnableProfiling and m_TimelineEnabled" in done.stderr


def test_import_list_report_dump_and_rm(tmp_path):
    store = tmp_path / "store"
    from_file = report(CONV3, "--store", store)
    assert not store.exists()
    first = run("import", CONV3, "--store", store).stdout.strip()
    piped = run("import", "-", "--store", store, input=captures.read("23.08/conv3"), text=False)
    assert [(entry["id"], entry["spans"]) for entry in listing(store)] == [
        (piped.stdout.decode().strip(), 24),
        (first, 21),
    ]
    assert first in run("list", "--store", store).stdout
    assert reports.figures(report(first[:7], "--store", store)) == reports.figures(from_file)
    assert run("dump", first, "--format", "raw", "--store", store, text=False).stdout == CONV3.read_bytes()
    assert "tail='conv' attribute='name'" in run("dump", first, "--store", store).stdout
    run("rm", first, "ffffffff0", "--store", store, status=2)
    run("rm", "latest", "--store", store)
    assert [entry["id"] for entry in listing(store)] == [first]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["report"], "there are no recordings"),
        (["report", "absent.bin"], "absent.bin: No such file"),
        (["dump", "."], "a dump is of one stream"),
        (["report", os.devnull], "is empty"),
        (["report", __file__], "is not a capture, an Arm NN profile, an ONNX Runtime profile, "),
        (["import", __file__], "is not a capture"),
        (["dump", captures.path("20.08/conv3.c2r")], "outgoing capture file"),
        (["report", CONV3, "--format", "pdf"], "'pdf' is not one of"),
        (["report", CONV3, "-o", "absent/out.txt"], "there is no folder"),
        (["serve", "--listen", "nonsense"], "is not an address"),
        (["record", "--no-armnn", "--", "no-such-program"], "cannot run no-such-program"),
        (["repot"], "No such command"),
    ],
)
def test_bad_input_gets_one_line_and_status_2(arguments, cause):
    done = run(*arguments, status=2)
    [line] = done.stderr.splitlines()
    assert cause in line
    assert done.stdout == ""


def test_a_report_never_overwrites_its_capture(tmp_path):
    path = tmp_path / "capture.bin"
    path.write_bytes(CONV3.read_bytes())
    run("report", path, "-o", path, status=2)
    assert path.read_bytes() == CONV3.read_bytes()


@pytest.mark.parametrize("command", ["dump", "report"])
def test_a_closed_pipe_is_no_error(command):
    reading, writing = os.pipe()
    os.close(reading)
    done = subprocess.run([LAYERSCOPE, command, CONV3], stdout=writing, stderr=subprocess.PIPE)
    os.close(writing)
    assert (done.returncode, done.stderr) == (0, b"")


def test_an_ascii_terminal_gets_ascii_bars():
    assert "#####" in run("report", CONV3, env={"PYTHONIOENCODING": "ascii"}).stdout


def test_completion_offers_recordings(tmp_path):
    store = tmp_path / "store"
    recording = run("import", CONV3, "--store", store).stdout.strip()
    words = {"COMP_WORDS": f"layerscope report --store {store} {recording[:2]}", "COMP_CWORD": "4"}
    assert run(env={"_LAYERSCOPE_COMPLETE": "bash_complete"} | words).stdout.split() == [f"plain,{recording}"]


def test_help_imports_nothing_slow():
    imported = run("--help", env={"PYTHONPROFILEIMPORTTIME": "1"}).stderr.split()
    assert "click" in imported
    assert not {"construct", "duckdb", "pyarrow", "rich", "trio"}.intersection(imported)
