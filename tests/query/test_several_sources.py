"""Several recordings as one SOURCE, and the flags that all commands share."""

import json
import re

import pytest

import layerscope
from tests import planted, reports
from tests.fleet.fleets import record, segments, steady
from tests.planted import explained
from tests.program import report, run
from tests.viewer.browser import Viewer


@pytest.fixture
def three(store):
    """Two of one model, whose ids differ, and one of another. The second has a stall, in its 36th inference."""
    stalled = [*steady(2000, 35), [10, 2000, 9000, 10], *steady(2000, 4)]
    return [
        record(store, segments(steady(1000, 40)), days=[1], tags={"model": "v3"}, host="a").id,
        record(store, segments(stalled, first_id=7), days=[2], tags={"model": "v3"}, host="b").id,
        record(store, segments(steady(5000, 40)), days=[3], tags={"model": "v4"}, host="b").id,
    ]


def test_a_report_adds_recordings_up(store, three):
    listed, by_tag = (
        report(source, "--warmup", 1, "--store", store.path) for source in (",".join(three[:2]), "model=v3")
    )
    assert listed == by_tag
    [network] = listed["networks"]
    assert (listed["recording"]["sources"], network["inferences"]["count"]) == (three[:2], 78)
    assert reports.layers(listed)["conv"] == 39 * 3000
    assert "model is v3, v4" in run("report", "model=v9", "--store", store.path, status=2).stderr


def test_an_id_is_the_first_recordings_in_every_command(store, tmp_path):
    paths = [tmp_path / f"{name}.bin" for name in ("first", "second")]
    for path in paths:
        with layerscope.connect(path) as client:
            network = client.network(path.stem)
            for number in range(12):
                network.record(100 * number, 100 * number + 50)
    both = ",".join(map(str, paths))
    for command in ["report", both], ["explain", both], ["diff", both, both]:
        answer = json.loads(run(*command, "--network", 1, "--format", "json").stdout)
        assert [network["name"] for network in answer["networks"]] == ["first"]


def test_terms_that_search_an_archive_say_why(store, three, tmp_path):
    run("archive", "--to", tmp_path / "archive", three[0], "--store", store.path)
    refused = run("report", "model=v4", "--from", tmp_path / "archive", "--store", store.path, status=2)
    assert "LAYERSCOPE_ARCHIVE, terms do not search the store" in refused.stderr


def test_explain_finds_the_slowest_of_them_all_against_its_own_recording(store, three):
    found = json.loads(run("explain", "model=v3", "--slowest", 1, "--format", "json", "--store", store.path).stdout)
    assert [(each["recording"], len(each["inferences"])) for each in found["networks"]] == [
        (three[0], 0),
        (three[1], 1),
    ]
    [inference] = found["networks"][1]["inferences"]
    assert (inference["number"], inference["excess_ns"], inference["causes"][0]["name"]) == (36, 8900, "relu")


def test_of_many_recordings_explain_reads_those_with_the_slowest(store):
    recordings = [record(store, segments(steady(1000 + number))) for number in range(12)]
    explanation = explained(recordings, slowest=1)
    assert [each.recording for each in explanation.networks] == [each.id for each in recordings[2:]]
    assert [len(each.inferences) for each in explanation.networks] == [0] * 9 + [1]
    assert "Not read: 2 more" in explanation.notes[-1]
    text = run("explain", "date=2000-01-01..", "--slowest", 1, "--store", store.path).stdout
    assert (text.count("no lasting shift"), "and 7 more" in text, "is in 9 other recordings" in text) == (2, True, True)


def test_explain_keeps_the_numbers_and_groups_its_causes(store, three):
    [network] = explained(store.find(three[1]), by="backend", first=31, slowest=1).networks
    [inference] = network.inferences
    assert (network.count, inference.number) == (10, 36)
    assert [(cause.kind, cause.name, cause.excess_ns) for cause in inference.causes] == [("backend", "CpuRef", 8900)]


def test_diff_sql_and_top_take_terms_too(store, three):
    diff = json.loads(
        run("diff", "model=v3", "model=v4", "--by", "backend", "--format", "json", "--store", store.path).stdout
    )
    assert ([each["id"] for each in diff["base"]], diff["networks"][0]["layers"][0]["name"]) == (three[:2], "CpuRef")
    assert re.search(r"^Op +Verdict", run("diff", *three[:2], "--by", "op", "--store", store.path).stdout, re.MULTILINE)
    assert run("dump", "host=a", "--store", store.path).stdout == run("dump", three[0], "--store", store.path).stdout
    counted = run("sql", "SELECT count(*) FROM inferences", "host=b", "--format", "csv", "--store", store.path)
    assert counted.stdout.split()[-1] == "80"
    screen = run("top", "host=a", "--by", "backend", "--store", store.path).stdout
    assert (three[0] in screen, bool(re.search(r"^CpuRef .* 160$", screen, re.MULTILINE))) == (True, True)
    assert "an export holds one" in run("export", "host=b", "--format", "csv", "--store", store.path, status=2).stderr


def test_the_viewer_lays_them_end_to_end(store, three):
    with Viewer("model=v3", "--warmup", 1, "--store", store.path) as viewer:
        assert viewer.opening.endswith("#/r/all?warmup=1")
        assert [row["id"] for row in viewer.json("")["rows"]] == ["all", *three[:2]]
        latency = viewer.json("/all/latency?warmup=1")
        assert [point["number"] for point in latency["points"]] == [*range(2, 41), *range(42, 81)]
        assert latency["points"][-1]["start_ns"] < viewer.json("/all")["length_ns"]
        assert viewer.json("/all/inference?number=76")["duration_ns"] == latency["max_ns"]
        why = viewer.json("/all/explain?number=76")
        assert (why["causes"][0]["name"], f"inference 36 of {three[1]}" in why["lines"][-1]) == ("relu", True)
        assert "one recording" in viewer.json("/all/timeline", 400)["error"]
        assert viewer.json(f"/{three[1]}/timeline")["tracks"]
        assert f"this viewer has all, {three[0]}" in viewer.json("/latest", 404)["error"]
        viewer.stop()


def test_a_flag_is_the_same_wherever_it_is():
    shared = ("network", "warmup", "since", "until", "inferences")

    def help_of(command):
        text = " ".join(run(command, "--help").stdout.split())
        return [re.search(rf" --{flag} [A-Z].*?\.", text.partition("Options:")[2])[0] for flag in shared]

    wanted = help_of("report")
    assert all(help_of(command) == wanted for command in ("diff", "explain", "export", "fleet", "view"))


def test_the_first_of_several_recordings_is_called_a_mean(tmp_path):
    paths = [planted.record(tmp_path / f"{first}.bin", [[first], [1000], [1000]]) for first in (2600, 4600)]
    assert "mean of the first 4.00 us; the rest p50 1.40 us" in run("report", ",".join(map(str, paths))).stdout
