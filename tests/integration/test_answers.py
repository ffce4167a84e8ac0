"""`diff` and `explain` as a user runs them."""

import csv
import json
import os
import subprocess
import sys

import numpy as np
import pytest
from markdown_it import MarkdownIt

from tests.planted import START_NS, chain, connect, noisy, play, record
from tests.program import LAYERSCOPE, run

ODD = "[red]|<b>*x*</b> @you\x1b[2J\n"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder, random = tmp_path_factory.mktemp("runs"), np.random.default_rng(3)
    for side in "base", "new":
        (folder / side).mkdir()
        for number in range(3):
            times = noisy(random, 60, 14, noise=0.02, stalls=0)
            times[:, 1] *= 1 + (side == "new")
            times[40, 1] *= 30
            record(folder / side / f"{number}.bin", times, ["a", ODD, *"cdefghijklmn"], name=ODD)
    record(folder / "unsteady.bin", noisy(random, 30, 2, noise=0.8))
    record(folder / "short.bin", [[1000]] * 3)
    return folder


def test_a_failed_check_on_folders_and_lists(folder):
    done = run("diff", "base", "new/0.bin,new/1.bin", "--fail-above", "5%", "--format", "json", status=1, cwd=folder)
    diff = json.loads(done.stdout)
    assert ([layer["name"] for layer in diff["regressions"]], diff["outcome"]) == ([ODD], "failed")
    assert [diff["networks"][0][key] for key in ("base_runs", "new_runs", "between_runs")] == [3, 2, True]
    assert done.stderr.startswith("layerscope: the check failed. Slower by more than 5%")


def test_a_check_that_noise_leaves_open_is_undecided_and_fails_only_if_asked(folder):
    arguments = "diff", "unsteady.bin", "unsteady.bin", "--fail-above", 5
    assert run(*arguments, cwd=folder).stdout.startswith("Check undecided")
    assert "the check is undecided" in run(*arguments, "--fail-undecided", status=1, cwd=folder).stderr


def test_stored_recordings_and_the_table(folder):
    base = run("import", folder / "base/0.bin").stdout.strip()
    table = run("diff", base[:6], folder / "new/0.bin").stdout
    assert "\x1b" not in table
    assert table.index("\\x1b[2J\\n  slower") < table.index("\nn ")
    assert "4 more rows, none clearly changed" in table
    passed = run("diff", "latest", folder / "base/1.bin", "--fail-above", 5, "--all").stdout
    assert passed.startswith("Check passed")
    assert "\na " in passed


@pytest.mark.parametrize("command", [["diff", "base", "new"], ["explain", "new/0.bin"]])
def test_names_stay_text_in_markdown(folder, tmp_path, command):
    run(*command, "--format", "markdown", "-o", tmp_path / "out.md", cwd=folder)
    html = MarkdownIt("commonmark").enable("table").render((tmp_path / "out.md").read_text())
    assert "<td>[red]|&lt;b&gt;*x*&lt;/b&gt; @you\\x1b[2J\\n</td>" in html
    assert "<b>" not in html


def test_a_check_that_cannot_be_made_exits_with_2(folder):
    done = run("diff", "short.bin", "short.bin", "--fail-above", 5, status=2, cwd=folder)
    assert "too few inferences" in done.stdout
    assert done.stderr.startswith("layerscope: the check could not be made")
    assert "too few inferences" in run("diff", "short.bin", "short.bin", cwd=folder).stdout


def test_a_closed_pipe_does_not_pass_a_failed_check(folder):
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "wb") as closed:
        command = [LAYERSCOPE, "diff", "base/0.bin", "new/0.bin", "--fail-above", "5"]
        assert subprocess.run(command, stdout=closed, stderr=subprocess.DEVNULL, cwd=folder).returncode == 1


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("diff base new --fail-above nan", "not a percentage"),
        ("diff base,base/0.bin new", "more than once"),
        ("diff base, new", "is empty"),
        ("diff base new -o new/2.bin", "would be overwritten"),
        ("diff absent.bin new", "absent.bin"),
        ("explain short.bin --inference 0", "they run from 1 to 3"),
        ("explain short.bin --network other", "there is net (id"),
    ],
)
def test_bad_input_gets_one_line(folder, arguments, cause):
    done = run(*arguments.split(), status=2, cwd=folder)
    assert (done.stdout, done.stderr.count("\n"), cause in done.stderr) == ("", 1, True)


_PROGRAM = """
import threading, time, layerscope
with layerscope.connect() as client:
    network = client.network("net")
    first, second = network.layer("first"), network.layer("second")
    waiting = client.counter("Waiting", kind="level")
    waiting.set(1)
    def hog():
        with client.span("hog"):
            waiting.set(50)
            time.sleep(0.6)
            waiting.set(1)
    for number in range(1, 41):
        with network.inference():
            with first.run():
                time.sleep(0.01)
            with second.run():
                if number == 25:
                    thread = threading.Thread(target=hog)
                    thread.start()
                    thread.join()
"""


def test_a_real_stall_behind_another_thread():
    run("record", "--no-armnn", "--counter-period", 10, "--", sys.executable, "-c", _PROGRAM)
    text = run("explain", "--inference", 25).stdout
    assert "% is in second." in text
    assert "Meanwhile, unusually: span hog" in text
    assert "Counter Waiting:" in text


def test_a_real_armnn_network_that_grew(driver, inside, tmp_path):
    for name, shape in ("base", ["layers=4", "size=16"]), ("new", ["layers=5", "size=128"]):
        options = ["shape=chain", "fileonly=1", "n=40", "gap_us=5000", f"out={tmp_path / name}"]
        subprocess.run([*inside, driver, *shape, *options], check=True, capture_output=True)
    diff = json.loads(run("diff", "base", "new", "--fail-above", 5, "--format", "json", status=1, cwd=tmp_path).stdout)
    assert {layer["name"] for layer in diff["regressions"]} >= {f"relu{number}" for number in range(4)}
    assert [layer["name"] for layer in diff["networks"][0]["added"]] == ["relu4"]


def test_a_files_extension_stands_for_the_format(tmp_path):
    source = record(tmp_path / "run.bin", [[1000, 2000]] * 30)
    for command in ["report", source], ["explain", source], ["sql", "FROM layers", source], ["diff", source, source]:
        run(*command, "-o", tmp_path / "out.JSON")
        assert json.loads((tmp_path / "out.JSON").read_text())
    run("report", source, "-o", tmp_path / "out.json", "--format", "csv")
    assert (tmp_path / "out.json").read_text().startswith("kind,")
    assert "cannot write .csv" in run("explain", source, "-o", tmp_path / "out.csv", status=2).stderr


def test_a_copy_of_the_base_is_noticed_on_the_new_side(tmp_path):
    base, copy, other = (record(tmp_path / name, [[1000 + (name == "c")]] * 30) for name in "abc")
    assert "is on both sides" in run("diff", base, copy).stdout
    assert "is on both sides" not in run("diff", base, other).stdout


def test_explain_takes_a_networks_id_and_counts_time_as_export_does(tmp_path):
    with connect(source := tmp_path / "run.bin") as client:
        client.record("setting up", START_NS - 5 * 10**8, START_NS)
        network = client.network("net")
        play(network, chain(network, ["conv"]), [[949_600]] * 100 + [[2_000_000]] * 100)
    [found] = json.loads(run("report", source, "--format", "json").stdout)["networks"]
    assert "From inference 101, 600 ms in" in run("explain", source, "--network", found["id"]).stdout
    rows = csv.DictReader(run("export", source, "--format", "csv", "--since", "600ms").stdout.splitlines())
    assert next(rows)["inference"] == "101"
