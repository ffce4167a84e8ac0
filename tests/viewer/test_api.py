"""The JSON API, and who may use it."""

import contextlib
import json
import math
import os
from urllib.parse import quote

import psutil
import pytest
import trio

from layerscope_protocol import packets
from layerscope_server.store.appender import Appender
from layerscope_server.store.manifest import Manifest
from layerscope_server.viewer import listing, tracks
from layerscope_server.viewer.list_order import ORDERS
from layerscope_server.viewer.messages import Question
from layerscope_server.viewer.open_recordings import OpenRecordings
from layerscope_server.viewer.page_json import encode
from layerscope_server.viewer.pages import Pages, open_pages
from layerscope_server.viewer.questions import Asker
from tests import program
from tests.selections import selected
from tests.streams import Stream
from tests.viewer import recordings
from tests.viewer.browser import Viewer
from tests.viewer.recordings import CLOCK, FIRST_GUID, PERIOD, SLOW


def test_the_report_is_the_command_lines(viewer, shown):
    printed = program.report(shown.threads, "--store", shown.store.path, "--warmup", 1)
    assert len(printed["networks"]) == 2
    for network in printed["networks"]:
        query = f"?network={network['id']}&warmup=1"
        rows = {row.get("id"): row for row in viewer.json(f"/{shown.threads}/report{query}")["rows"]}
        counts = {
            row["id"]: sum(row["counts"]) for row in viewer.json(f"/{shown.threads}/distributions{query}")["rows"]
        }
        for layer in network["layers"]:
            assert rows[str(layer["id"])].items() >= {k: v for k, v in layer.items() if k.endswith("_ns")}.items()
            assert counts[str(layer["id"])] == layer["count"]
        latency = viewer.json(f"/{shown.threads}/latency{query}")
        assert all(latency[name] == network["inferences"][name] for name in ("count", "min_ns", "p50_ns", "p99_ns"))


def test_large_ids_and_clocks_are_strings(viewer, shown):
    about = viewer.json(f"/{shown.planted}")
    assert (about["origin"], about["networks"][0]["id"]) == (str(CLOCK), str(FIRST_GUID))
    assert viewer.json(f"/{shown.planted}/inference?number=2&network={FIRST_GUID}")["start_ns"] == PERIOD


def test_a_narrow_chart_keeps_the_slowest_of_each_column(viewer, shown):
    latency = viewer.json(f"/{shown.planted}/latency?columns=4&end_ns={80 * PERIOD}")
    assert [point["count"] for point in latency["points"]] == [20] * 4
    assert (latency["points"][1]["number"], latency["points"][1]["max_ns"]) == (SLOW, 638_060)
    counts = latency["histogram"]["counts"]
    assert (counts[0], counts[-1], sum(counts)) == (79, 1, 80)


def test_finding_a_span(viewer, shown):
    def find(query):
        return viewer.json(f"/{shown.planted}/find?{query}")["span"]

    found = find(f"q=CONV&time_ns={PERIOD + 1020}")
    assert found.items() >= {"name": "conv", "number": 3, "start_ns": 2 * PERIOD + 1020, "duration_ns": 100_100}.items()
    assert viewer.json(f"/{shown.planted}/span?id={found['id']}")["span"] == found
    assert find(f"q=conv&time_ns={80 * PERIOD}") is None
    assert find(f"q=conv&time_ns={PERIOD + 1020}&backwards=1")["start_ns"] == 1020
    assert find("q=%25") is None


@pytest.mark.parametrize(
    ("q", "expected"),
    [
        ("loading", ("load", "loading detector", None)),
        ("#101", ("inference", "detector", 101)),
        ("tracker #2", ("inference", "tracker", 2)),
        ("twin #2", ("execution", "twin #2", 1)),
        ("#2 TWIN", ("execution", "twin #2", 1)),
        ("conv stem", ("execution", "stem conv", 1)),
        ("detector", ("load", "loading detector", None)),
        ("decode", ("named", "decode", None)),
        ("tracker #101", None),
        ("twin #3", None),
        ("stem twin", None),
    ],
)
def test_a_search_means_what_the_timeline_shows(viewer, shown, q, expected):
    span = viewer.json(f"/{shown.busy}/find?q={quote(q)}")["span"]
    assert (span and (span["kind"], span.get("title", span["name"]), span.get("number"))) == expected


@pytest.mark.parametrize("backwards", [False, True])
def test_a_search_meets_spans_that_start_together_and_then_wraps(tmp_path, backwards):
    def walk(pages):
        answers = [pages.find("conv", time_ns=1000 if backwards else -1, backwards=backwards)]
        for _ in range(3):
            last = answers[-1]["span"]
            answers.append(pages.find("conv", last["start_ns"], backwards, after=last["id"], wrap=True))
        return [(answer["span"]["duration_ns"], answer["wrapped"]) for answer in answers]

    stream = Stream()
    network, _, (_, workload, _) = stream.chain(["in", "conv", "out"])
    for stream.thread in 1, 2, 3:
        stream.span(workload, stream.inference(network, 0, 100), 10, 10 + stream.thread)
    order = [3, 2, 1] if backwards else [1, 2, 3]
    assert pages_of(stream, tmp_path, walk) == [*((ns, False) for ns in order), (order[0], True)]


def test_a_selection_that_the_collector_did_not_make_is_told_from_the_samples(tmp_path):
    """Counter 0 is sampled every 5 s until 3 s before the end. Counter 1 was, every 100 ms, at the start."""
    stream = Stream()
    stream.inference(stream.network(), 0, 18 * 10**9)
    samples = [(1, 0), (1, 100), (1, 200), (0, 5000), (0, 10_002), (0, 15_001)]
    for counter, ms in samples:
        stream.commit()
        stream.packets.append(packets.encode(packets.PeriodicCapture(ms * 10**6, ((counter, 1),))))
    assert pages_of(stream, tmp_path, Pages.sampled) == {"ids": ["0"], "period_ms": 5000, "estimated": True}


def test_the_list_is_sorted_before_it_is_cut_into_pages(store, tmp_path, monkeypatch):
    def processes(sort):
        pages = [answers.recordings(sort=sort, offset=offset) for offset in (0, 2)]
        return [row["process"] for page in pages for row in page["rows"]]

    monkeypatch.setattr(listing, "_PAGE", 2)
    for process, inferences in ("run10", 2), ("run9", 3), ("Run11", 1):
        recordings.add(store, recordings.write_plain(tmp_path / "plain.bin", process, inferences))
    answers = listing.Listing(OpenRecordings(store))
    monkeypatch.setattr(listing, "_COUNTING_SECONDS", 0)
    assert answers.recordings(sort="inferences")["uncounted"] == 3
    monkeypatch.setattr(listing, "_COUNTING_SECONDS", math.inf)
    assert processes("-inferences") == processes("process") == ["run9", "run10", "Run11"]
    assert processes("spans") == processes("-process") == ["Run11", "run10", "run9"]
    assert all(len(processes(order)) == 3 for order in ORDERS)


def pages_of(stream, tmp_path, question):
    (path := tmp_path / "capture.bin").write_bytes(stream.take())
    with selected(path) as selection, open_pages(selection) as pages:
        return question(pages)


@pytest.mark.parametrize("small", [10**6, 0], ids=["from the spans", "from the overview"])
def test_spans_too_short_to_draw_become_a_strip(tmp_path, monkeypatch, small):
    """One long span, with short ones that fill 1% of its first half, and 3% of its second."""
    monkeypatch.setattr(tracks, "_SMALL", small)
    monkeypatch.setattr(tracks, "MOST_SPANS", 10)
    stream = Stream()
    network, _, (_, workload, _) = stream.chain(["in", "work", "out"])
    inference = stream.inference(network, 0)
    for start in range(0, 10**8, 10**5):
        for step in range(1 if start < 5 * 10**7 else 3):
            stream.span(workload, inference, start + step * 1400, start + step * 1400 + 1000)
    stream.mark(inference, "end", 10**8)
    whole, end = pages_of(stream, tmp_path, lambda p: (p.timeline(columns=4), p.timeline(10**8 - 99_000, columns=100)))
    [track] = whole["tracks"]
    assert ([span["kind"] for span in track["spans"]], track["not_drawn"]) == (["inference"], 2000)
    assert track["busy"] == [1, 1, 3, 3]
    spans = end["tracks"][0]["spans"]
    assert [(span["name"], span["lane"]) for span in spans] == [("network 1", 0)] + [("work", 1)] * 3


def test_overlapping_spans_get_lanes_of_their_own(tmp_path):
    stream = Stream()
    network, _, (_, workload, _) = stream.chain(["in", "work", "out"])
    inference = stream.inference(network, 0)
    for start, end in (0, 50), (10, 60), (50, 70):
        stream.span(workload, inference, start, end)
    stream.mark(inference, "end", 100)
    stream.thread = 9
    stream.inference(network, 20, 30)
    timeline = pages_of(stream, tmp_path, lambda pages: pages.timeline())
    found = {track["thread"]: [(s["lane"], s["number"]) for s in track["spans"]] for track in timeline["tracks"]}
    assert found == {"7": [(0, 1), (1, 1), (2, 1), (1, 1)], "9": [(0, 2)]}


def test_no_answer_is_over_a_megabyte(tmp_path):
    def ask(pages):
        reports = [pages.report()]
        while reports[-1]["next"]:
            reports.append(pages.report(offset=reports[-1]["next"]))
        return reports, [pages.timeline(), pages.inference(), pages.distributions()]

    stream = Stream()
    stream.run(stream.chain([f"{number}{'語' * 400}" for number in range(1500)]), 0, [1000] * 1500)
    reports, others = pages_of(stream, tmp_path, ask)
    assert max(len(encode(answer)) for answer in reports + others) <= 1_000_000
    assert len({row["id"] for report in reports for row in report["rows"] if "id" in row}) == 1500
    assert len(others[0]["tracks"][0]["spans"]) + others[0]["tracks"][0]["not_drawn"] == 1501


@pytest.mark.parametrize(
    ("path", "status", "cause"),
    [
        ("latency?columns=1000000", 400, "columns must be a whole number from 1 to 2000"),
        ("latency?network=1%20OR%201", 400, "no network '1 OR 1'"),
        ("latency?network=5", 400, "no network '5'"),
        ("timeline?start_ns=5&end_ns=5", 400, "end_ns must be after start_ns"),
        (f"timeline?end_ns={2**62}", 400, "beyond the runtime's clock"),
        ("inference?number=81", 400, "this network has 80"),
        ("explain", 400, "the parameter number is needed"),
        ("report?sql=1", 400, "no parameter 'sql'"),
        ("export?format=raw", 400, "format must be one of html, perfetto"),
        ("diff?base=README.md", 404, "no recording 'README.md'"),
        ("whole_report", 404, "the API has no 'whole_report'"),
        ("control?action=deactivate", 405, "POST"),
    ],
)
def test_bad_questions_get_the_cause(viewer, shown, path, status, cause):
    assert cause in viewer.json(f"/{shown.planted}/{path}", status)["error"]


@pytest.mark.parametrize(
    ("body", "status", "cause"),
    [
        ('{"action": "deactivate"}', 400, "has ended"),
        ('{"action": "select", "ids": [65536]}', 400, "ids must be"),
        ("[]", 400, "a JSON object"),
        (" " * 70_000, 413, "65536 bytes"),
    ],
    ids=["ended", "bad counter", "no object", "too long"],
)
def test_bad_commands_get_the_cause(viewer, shown, body, status, cause):
    response = viewer.request(f"/api/recordings/{shown.planted}/control", "POST", body)
    assert (response.status, cause in response.body.decode()) == (status, True)


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Host": "localhost:9"}, 200),
        ({"Host": "[::1]:9"}, 200),
        ({"Host": "localhost:9", "Origin": "http://localhost:9", "Sec-Fetch-Site": "same-origin"}, 200),
        ({"Host": "other.example"}, 421),
        ({"Host": "127.0.0.1.other.example"}, 421),
        ({"Origin": "http://other.example"}, 403),
        ({"Host": "localhost:9", "Origin": "http://localhost:10"}, 403),
        ({"Origin": "null"}, 403),
        ({"Sec-Fetch-Site": "same-site"}, 403),
    ],
)
def test_host_and_origin(viewer, headers, status):
    response = viewer.request("/api/recordings", **headers)
    assert response.status == status
    assert response.getheader("Content-Security-Policy").startswith("default-src 'none'; script-src 'self';")


def test_only_the_front_end_is_served_as_files(viewer):
    assert viewer.request("/static/main.js").status == 200
    assert viewer.request("/static/../server.py").status == 404


def test_a_token_a_damaged_recording_and_a_killed_worker(store, tmp_path):
    name = recordings.add(store, recordings.write_planted(tmp_path / "planted.bin"))
    with Viewer("--store", store.path, "--token", "hunter2", env={"TMPDIR": str(tmp_path)}) as viewer:
        for headers in {}, {"Authorization": "Bearer hunter"}, {"Cookie": "layerscope=hunter2"}:
            assert viewer.request("/api/recordings", **headers).status == 401
            assert viewer.request(f"/api/recordings/{name}/control", "POST", "{}", **headers).status == 401
            assert viewer.request("/api/session", "POST", **headers).getheader("Set-Cookie") is None
        cookie = viewer.request("/api/session", "POST", Authorization="Bearer hunter2").getheader("Set-Cookie")
        assert ("hunter2" in cookie, "HttpOnly" in cookie, "SameSite=strict" in cookie) == (False, True, True)

        def get():
            return viewer.request(f"/api/recordings/{name}", Cookie=cookie.partition(";")[0])

        assert get().status == 200
        [worker] = psutil.Process(viewer.process.pid).children()
        worker.terminate()  # which it leaves to its parent to act on
        assert (get().status, worker.is_running()) == (200, True)
        worker.kill()
        worker.wait()
        next(store.recording(name).index.glob("*/summary.json")).write_text("{")
        assert json.loads(get().body)["inferences"] == 80  # it is rebuilt from the capture
        store.recording(name).manifest_path.write_text("{")
        assert json.loads(get().body)["error"].startswith("manifest.json is damaged")
        viewer.stop()


def test_an_idle_worker_goes_and_another_comes(store):
    async def ask_twice():
        async with trio.open_nursery() as nursery:
            asker = Asker(store, nursery, idle_seconds=0.05)
            for _ in range(2):
                assert (await asker.ask(Question("about", None, {}))).status == 200
                while nursery.child_tasks:
                    await trio.sleep(0.01)

    trio.run(ask_twice)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--http", "0.0.0.0:0"], "beyond loopback, give --token"),
        (["abc123", "--http", "0"], "no recording"),
        ([program.ROOT / "README.md", "--http", "0"], "README.md"),
    ],
)
def test_view_refuses_in_one_line(arguments, cause):
    [line] = program.run("view", *arguments, status=2).stderr.splitlines()
    assert cause in line


def test_the_median_of_those_with_layer_times(tmp_path):
    stream = Stream()
    chain = stream.chain(["in", "work", "out"])
    for number in range(7):
        stream.inference(chain[0], 1000 * number, 1000 * number + 10 + number)
    for number, work in enumerate((300, 200, 100), 7):
        stream.run(chain, 1000 * number, [1, work, 1])
    medians = pages_of(stream, tmp_path, lambda pages: (pages.inference(), pages.inference(layered=True)))
    assert [(median["number"], median["layered"]) for median in medians] == [(5, False), (9, True)]


def test_view_of_an_archived_recording(shown, tmp_path):
    program.run("archive", shown.planted, "--to", tmp_path.as_uri(), "--store", shown.store.path)
    with Viewer(f"{tmp_path.as_uri()}/{shown.planted}") as viewer:
        name = viewer.opening.rpartition("/")[2]
        about = viewer.json(f"/{name}")
        assert (about["inferences"], viewer.json(f"/{about['id']}/latency")["max_ns"]) == (80, 638_060)
        assert [row["id"] for row in viewer.json("")["rows"]] == [name]
        viewer.stop()


def test_queries_take_only_idle_time_while_arm_nn_is_attached(store):
    def idle_threads():
        viewer.json("")
        [worker] = psutil.Process(viewer.process.pid).children()
        with contextlib.suppress(ProcessLookupError):  # DuckDB's come and go
            return [thread for thread in worker.threads() if os.sched_getscheduler(thread.id) == os.SCHED_IDLE]

    with Viewer("--store", store.path) as viewer:
        assert not idle_threads()
        manifest = Manifest(peer="local pid 1 uid 0", process="app", pid=1, software="Armnn 22.0")
        with contextlib.closing(Appender(store, manifest)) as appender:
            appender.append(Stream().take())
            program.eventually(idle_threads)
        viewer.stop()
