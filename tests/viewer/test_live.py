"""The viewer of a running collector."""

import json
import re

import psutil
from playwright.sync_api import expect

import layerscope
from tests.program import Server, eventually
from tests.viewer import recordings
from tests.viewer.browser import column, figures, visit


def workers(server):
    family = psutil.Process(server.process.pid).children(recursive=True)
    return [process for process in family if "layerscope_server.viewer.worker" in process.cmdline()]


def test_a_live_client_appears_updates_and_obeys(page, store, tmp_path):
    def run(count):
        for _ in range(count):
            with network.inference(), conv.run():
                pass
        assert client.flush()

    (scratch := tmp_path / "scratch").mkdir()
    with Server(store.path, "--no-armnn", "--http", "127.0.0.1:0", env={"TMPDIR": str(scratch)}) as server:
        eventually(lambda: server.get("/healthz")[0] == 200)
        assert workers(server) == []
        visit(page, re.search(r"serving (\S+)", "".join(server.lines))[1])
        expect(page.get_by_text("No recordings yet")).to_be_visible()
        with layerscope.connect("{}:{}".format(*server.address), tags={"board": "a53"}) as client:
            network = client.network("detector")
            conv = network.layer("conv")
            client.counter("queue")
            client.counter("heat")
            expect(page.get_by_role("row", name="board=a53")).to_contain_text("live")
            recordings.add(store, recordings.write_planted(tmp_path / "newer.bin"))
            expect(page.get_by_role("row", name="planted")).to_contain_text("imported")
            assert column(page, "Recordings", "State") == ["live", "imported"]
            expect(page.get_by_role("row", name="board=a53")).to_contain_text("0/s")

            page.get_by_role("row", name="board=a53").click()
            expect(page.get_by_text("No inferences yet")).to_be_visible()
            run(3)
            expect(page.locator(".figures dd").first).to_have_text("3")
            run(4)
            expect(page.locator(".figures dd").first).to_have_text("7")
            expect(page.get_by_role("row", name="conv").get_by_role("cell", name="7", exact=True)).to_be_visible()

            page.get_by_role("button", name="Counters").click()
            page.get_by_role("dialog").get_by_label("queue").uncheck()
            page.get_by_role("dialog").get_by_label("heat").check()
            page.get_by_label("Sample every").fill("20")
            page.get_by_role("button", name="Apply").click()
            expect(page.get_by_text("Asked for those counters")).to_be_visible()
            eventually(lambda: samples(server)["heat"] > samples(server)["queue"] + 10)

            for button, recording in ("Pause timeline", False), ("Resume", True):
                page.get_by_role("button", name=button).click()
                eventually(lambda recording=recording: records(client, run) == recording)
            total = client.stats().recorded // 2

            [worker] = workers(server)
            assert worker.nice() >= 10
        expect(page.locator(".facts")).to_contain_text("closed")
        expect(page.get_by_role("button", name="Pause timeline")).to_be_hidden()
        eventually(lambda: figures(page)["Inferences"] == str(total))
        page.goto("about:blank")
        server.stop()
    assert list(scratch.iterdir()) == []
    assert not any("Traceback" in line for line in server.lines)


def samples(server):
    [live] = json.loads(server.get("/api/recordings?q=live")[1])["rows"]
    counters = json.loads(server.get(f"/api/recordings/{live['id']}/report")[1])["counters"]["rows"]
    return {counter["name"]: counter["samples"] for counter in counters}


def records(client, run):
    before = client.stats().recorded
    run(1)
    return client.stats().recorded > before
