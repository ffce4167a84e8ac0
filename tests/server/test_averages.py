"""Every command on files that hold only means: each gives what is known, and invents nothing."""

import csv
import io
import json
import random

import pytest
from click.testing import CliRunner

from layerscope_server.cli.main import layerscope_command
from tests import benchmark_files as made


def layerscope(*arguments):
    words = list(map(str, arguments))
    return CliRunner().invoke(layerscope_command, words, standalone_mode=False, catch_exceptions=False)


def answer(*arguments):
    return json.loads(layerscope(*arguments, "--format", "json").stdout)


@pytest.fixture
def write(tmp_path):
    def write(name, text):
        (path := tmp_path / name).parent.mkdir(exist_ok=True)
        path.write_text(text)
        return path

    return write


@pytest.fixture
def profile(write):
    return write("profile.txt", made.litert_log())


@pytest.fixture
def side(write):
    """A folder of runs, each of which is up to 1% off as a whole, and as much again in each layer."""

    def side(name, runs=4, slower=1.0):
        chance = random.Random(name)
        for run in range(runs):
            speed = chance.uniform(0.99, 1.01)
            layers = {f"/block.{n}/Conv": (1 + n) * speed * chance.uniform(0.99, 1.01) for n in range(8)}
            layers["/block.3/Conv"] *= slower
            path = write(f"{name}/{run}.json", made.trt_profile(layers))
        return path.parent

    return side


def test_a_report_has_means_and_no_percentiles(profile):
    [network] = answer("report", profile)["networks"]
    for times in network["inferences"], *network["layers"]:
        assert [times[key] for key in ("p50_ns", "p95_ns", "p99_ns", "first_ns")] == [None] * 4
    assert (network["layers"][0]["mean_ns"], network["layers"][0]["min_ns"]) == (2_500_000, None)
    rows = list(csv.DictReader(io.StringIO(layerscope("report", profile, "--format", "csv").stdout)))
    assert [(row["kind"], row["p99_ns"]) for row in rows] == [("inference", ""), *[("layer", "")] * 3]
    for format_ in "table", "markdown":
        text = layerscope("report", profile, "--format", format_).stdout
        assert "means over 50 inferences" in text
        assert "2.50 ms" in text
        assert not [word for word in ("p50", "p99", "(no layer)") if word in text]


def test_efficiency_is_of_one_inference_too(write):
    profile, layers = write("profile", made.trt_profile()), write("layers", made.trt_layers())
    assert "55.3 kFLOP in 512 us" in layerscope("report", f"{profile},{layers}", "--efficiency").stdout
    assert "For TensorRT or OpenVINO, also give" in layerscope("report", profile, "--efficiency").stdout


def test_several_files_add_up_by_their_runs_and_lose_their_medians(write):
    paths = write("a", made.trt_profile({"Conv_0": 1.0}, 100)), write("b", made.trt_profile({"Conv_0": 2.0}, 300))
    [layer] = answer("report", f"{paths[0]},{paths[1]}")["networks"][0]["layers"]
    assert (layer["count"], layer["mean_ns"], layer["p50_ns"]) == (400, 1_750_000, None)


def test_a_warm_up_is_not_claimed_to_be_left_out(profile):
    report = answer("report", profile, "--warmup", "5")
    assert report["networks"][0]["inferences"]["count"] == 50
    assert "--warmup changes nothing in the layers' means." in report["notes"]


def test_means_outlast_the_store_and_the_archive(profile, tmp_path):
    imported = layerscope("import", profile)
    id_ = imported.stdout.strip()
    assert imported.stderr.startswith("note: benchmark_model gives a mean")
    assert [each["inferences"] for each in answer("list")] == [None]
    layerscope("archive", id_, "--to", archive := tmp_path / "archive")
    [expected] = answer("report", profile)["networks"]
    assert answer("report", id_)["networks"] == answer("report", f"{archive}/{id_}")["networks"] == [expected]
    [network] = answer("fleet", "--from", archive)["networks"]
    assert (network["inferences"], network["averages"]) == (expected["inferences"], expected["averages"])
    assert "mean 4.00 ms" in layerscope("fleet", "--from", archive).stdout
    screen = layerscope("top", "--once", id_).stdout
    assert "It has only means" in screen
    assert "62.5%" in screen


def test_sql_has_them_in_a_view_of_their_own(profile):
    query = (
        "SELECT (SELECT count(*) FROM spans) AS spans, sum(self_ns)::BIGINT AS ns, max(calls) AS calls FROM averages"
    )
    assert answer("sql", query, profile) == [{"spans": 0, "ns": 4_000_000, "calls": 4}]


def test_export_makes_up_no_timeline(profile, tmp_path):
    with pytest.raises(Exception, match="has no spans to export, only means"):
        layerscope("export", profile, "-o", tmp_path / "trace.json")
    assert not (tmp_path / "trace.json").exists()


def test_explain_says_what_it_cannot_know(profile):
    explanation = answer("explain", profile)
    assert explanation["networks"] == []
    assert "nothing tells which were slow" in explanation["notes"][0]
    assert "62% in [net/conv/Relu" in explanation["notes"][1]


def test_one_file_a_side_gives_changes_with_no_verdict(side):
    base, new = side("base", 1), side("new", 1, slower=2)
    diff = answer("diff", base, new)
    changed = max(diff["networks"][0]["layers"], key=lambda layer: layer["change_percent"])
    assert (changed["name"], changed["verdict"], changed["low_percent"]) == ("/block.3/Conv", "no_interval", None)
    assert changed["change_percent"] == pytest.approx(100, abs=8)
    with pytest.raises(Exception, match=r"the check could not be made.*give several"):
        layerscope("diff", base, new, "--fail-above", "5")


@pytest.mark.parametrize(("slower", "outcome", "blamed"), [(1, "passed", []), (1.3, "failed", ["/block.3/Conv"])])
def test_several_files_a_side_are_judged_by_their_spread(side, slower, outcome, blamed):
    diff = answer("diff", side("base"), side("new", slower=slower), "--fail-above", "5")
    assert (diff["outcome"], [layer["name"] for layer in diff["regressions"]]) == (outcome, blamed)
    assert not [note for note in diff["notes"] if "both sides" in note]


def test_timed_inferences_are_not_set_against_a_sum_of_layers(side, write):
    base, new = side("base", 2), side("new", 2)
    for run in range(2):
        write(f"base/times{run}.json", made.trt_times([20.0] * 20))
    diff = answer("diff", base, new)
    assert diff["networks"][0]["inference"]["change_percent"] is None
    assert "Only some runs" in diff["summary"]


def test_a_file_that_is_cut_off_does_not_pass_for_a_faster_model(side):
    base, new = side("base"), side("new")
    for path in new.iterdir():
        path.write_text(path.read_text()[:500])
    diff = answer("diff", base, new)
    assert diff["networks"][0]["inference"]["change_percent"] is None
    assert "cut off" in diff["summary"]


@pytest.mark.parametrize("medians", [False, True])
def test_a_twin_stands_out_only_by_its_median(write, medians):
    layers = {f"/block.{n}/Conv": 9.0 if n == 2 else 1.0 for n in range(5)}
    [network] = answer("report", write("a", made.trt_profile(layers, medians=medians)))["networks"]
    assert ("stands_out" in [finding["kind"] for finding in network["findings"]]) == medians
