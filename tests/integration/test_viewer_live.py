"""The viewer in Chromium while things change: a live runtime, a long list, and a server that hangs or restarts."""

import contextlib
import json
import re
import shutil

import psutil
import pytest
from playwright.sync_api import expect

import layerscope
from tests.program import Server, eventually, report, run
from tests.viewer import recordings
from tests.viewer.browser import Viewer, column, forgive, press, settle, strict_page, visit


@pytest.fixture
def page(browser):
    with strict_page(browser) as page:
        yield page


class Live:
    """A collector with its viewer, and a client that has run three inferences."""

    def __init__(self, server, client):
        self.server, self.client = server, client
        self.url = re.search(r"serving (\S+)", "".join(server.lines))[1]
        self.idle, self.network = client.network("tracker"), client.network("detector")
        self.layers = [self.network.layer(name) for name in ("conv", "pool")]
        client.counter("queue")
        client.counter("heat")
        self.now = 10**9
        self.run(3)

    def run(self, count, pool_ns=1000):
        for _ in range(count):
            start, self.now = self.now, self.now + 10**7
            with self.network.inference(start_ns=start, end_ns=start + 5000 + pool_ns):
                self.layers[0].record(start, start + 5000)
                self.layers[1].record(start + 5000, start + 5000 + pool_ns)
        assert self.client.flush()


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("live") / "store", "--no-armnn", "--http", "127.0.0.1:0") as server:
        yield server
        server.stop()
    assert "Traceback" not in "".join(server.lines)


@pytest.fixture
def live(server):
    with layerscope.connect("{}:{}".format(*server.address)) as client:
        yield Live(server, client)


def selected_text(page):
    return page.evaluate("String(getSelection())").strip()


def test_updates_leave_the_selected_text_and_the_focus(page, live):
    def update(**times):
        count = int(inferences.inner_text()) + 1
        live.run(1, **times)
        expect(inferences).to_have_text(str(count))
        expect(page.get_by_role("row", name="pool").get_by_role("cell", name=str(count), exact=True)).to_be_visible()

    visit(page, f"{live.url}#/r/latest")
    inferences, name = page.locator(".figures dd").first, page.locator(".facts code")
    name.select_text()
    update()
    assert selected_text(page) == name.inner_text()

    page.get_by_role("row", name="pool").focus()
    page.get_by_role("cell", name="pool").get_by_text("pool").select_text()
    update(pool_ns=10**6)
    assert (column(page, "Layers", "Layer")[:2], selected_text(page)) == (["pool", "conv"], "pool")
    expect(page.get_by_role("row", name="pool")).to_be_focused()

    # A network that was declared first begins to run.
    press(page, "/", *"ool", "Home")
    with live.idle.inference():
        pass
    update()
    press(page, "p")
    assert page.get_by_label("Filter layers").input_value() == "pool"

    visit(page, live.url)
    row = page.get_by_role("row", name=live_id(live))
    row.locator("code").select_text()
    live.run(1)
    expect(row.get_by_role("cell", name="8", exact=True)).to_be_visible()
    assert selected_text(page) == live_id(live)


def test_typing_goes_on_when_the_first_inference_makes_the_page_anew(page, live):
    live.idle.layer("match")
    assert live.client.flush()
    visit(page, f"{live.url}#/r/latest?network=tracker")
    expect(page.get_by_text("No inferences yet")).to_be_visible()
    press(page, "/", *"ach", "ArrowLeft", "ArrowLeft")
    with live.idle.inference():
        pass
    expect(page.locator(".latency canvas")).to_be_visible()
    press(page, "t")
    assert page.get_by_label("Filter layers").input_value() == "atch"


def live_id(live):
    return json.loads(live.server.get("/api/recordings/latest")[1])["id"]


def test_the_counters_dialog_and_the_state_follow_the_commands(page, live):
    def dialog():
        page.get_by_role("button", name="Counters").click()
        ticked = [page.get_by_role("dialog").get_by_label(name).is_checked() for name in ("queue", "heat")]
        return ticked, page.get_by_label("Sample every").input_value()

    name, store = live_id(live), live.server.store
    eventually(lambda: json.loads(live.server.get(f"/api/recordings/{name}/sampling")[1])["ids"] == ["0", "1"])
    visit(page, f"{live.url}#/r/{name}")
    assert dialog() == ([True, True], "100")
    page.get_by_role("dialog").get_by_label("queue").uncheck()
    page.get_by_label("Sample every").fill("5000")
    page.get_by_role("button", name="Apply").click()
    expect(page.get_by_text("Asked for those counters")).to_be_visible()
    assert dialog() == ([False, True], "5000")
    press(page, "Escape")

    run("control", name, "deactivate", "--store", store)
    expect(page.locator(".badge")).to_have_text("paused")
    visit(page, f"{live.url}#/?q=paused")
    assert (column(page, "Recordings", "Id"), column(page, "Recordings", "State")) == ([name], ["paused"])
    page.get_by_role("row", name=name).click()
    page.get_by_role("button", name="Resume").click()
    expect(page.locator(".badge")).to_have_text("live")
    expect(page.get_by_role("button", name="Resume")).to_be_focused()
    live.client.close()
    expect(page.locator(".badge")).to_have_text("closed")
    assert any("was paused" in note for note in report(name, "--store", store)["notes"])


@contextlib.contextmanager
def hung(process):
    process.suspend()
    try:
        yield
    finally:
        process.resume()


@pytest.mark.parametrize(
    ("part", "path", "said"),
    [("web server", "#/r/latest", "has not answered"), ("collector", "#/?q=live", "The collector is stuck")],
    ids=["web server", "collector"],
)
def test_nothing_is_called_live_while_the_server_hangs(page, live, part, path, said):
    collector = psutil.Process(live.server.process.pid)
    visit(page, live.url + path)
    [web] = [child for child in collector.children() if "layerscope_server.viewer.server" in child.cmdline()]
    expect(page.locator(".badge")).to_have_text("live")
    with hung(collector if part == "collector" else web):
        expect(page.locator(".health")).to_contain_text(said)
        expect(page.locator(".badge")).to_have_text("unknown")
    expect(page.locator(".badge")).to_have_text("live")
    expect(page.locator(".health")).to_be_empty()


def test_a_finished_recordings_page_has_one_error_until_the_server_is_back(page, store, tmp_path):
    name = recordings.add(store, recordings.write_busy(tmp_path / "busy.bin"))
    with Viewer("--store", store.path) as viewer:
        visit(page, f"{viewer.url}#/r/{name}?start=0&end={90 * recordings.PERIOD}")
        expect(page.get_by_text("of 60 inferences in view")).to_be_visible()
        viewer.stop()
    page.locator(".latency canvas").focus()
    press(page, "d", "d", "d", "d")
    expect(page.get_by_role("alert")).to_contain_text("does not answer")
    with Viewer("--store", store.path, "--http", f"127.0.0.1:{viewer.port}") as viewer:
        expect(page.get_by_text("of 42 inferences in view")).to_be_visible()
        expect(page.locator(".figures dd").first).to_have_text("42")
        assert page.get_by_role("alert").count() == 0
        viewer.stop()
    forgive(page, "ERR_CONNECTION_REFUSED")


def test_sorting_the_list_sorts_every_page(page, store, tmp_path):
    recordings.add(store, recordings.write_plain(tmp_path / "oldest.bin", "oldest", 3))
    newer = store.recording(recordings.add(store, recordings.write_plain(tmp_path / "newer.bin", "newer", 1)))
    for number in range(100):
        shutil.copytree(newer.path, newer.path.with_name(f"{number:012x}"))
    with Viewer("--store", store.path) as viewer:
        visit(page, viewer.url)
        assert set(column(page, "Recordings", "Process")) == {"newer"}
        page.get_by_role("link", name="Older").click()
        expect(page.locator("tbody tr")).to_have_count(2)
        page.get_by_role("button", name="Inferences").click()
        expect(page.locator("tbody tr")).to_have_count(100)
        expect(page.locator("tbody tr").first).to_contain_text("oldest")
        page.get_by_role("button", name="Inferences").click()
        expect(page.get_by_role("row", name="oldest")).to_be_hidden()
        settle(page)
        page.get_by_role("link", name="Next").click()
        expect(page.locator("tbody tr").last).to_contain_text("oldest")
        page.goto("about:blank")
        viewer.stop()
