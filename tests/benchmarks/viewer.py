"""The viewer's first views, zooms, response sizes, live updates, and loss from Arm NN.

VIEWER_STORE names a store whose latest recording is to be used, in place of a new one of 10 million spans.
"""

import contextlib
import json
import os
import re
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

import layerscope
from layerscope_server.store.folder import Store
from layerscope_server.store.recording import SEALED
from tests import planted, program, trees
from tests.benchmarks.collector import send, timed
from tests.benchmarks.traffic import SPANS_PER_INFERENCE, synthetic
from tests.viewer.browser import Viewer, chromium, settle, visit

_PIECE = 500  # inferences, in each piece of the synthetic stream
# From the key to the drawn answer, by the page's own clock.
_PRESS = """async ([selector, key, times]) => {
    const began = performance.now();
    for (let n = 0; n < times; n++) document.querySelector(selector).dispatchEvent(new KeyboardEvent("keydown", {key}));
    do await new Promise(requestAnimationFrame); while (document.querySelector("[aria-busy]"));
    await new Promise(requestAnimationFrame);
    return performance.now() - began;
}"""
_CLICK = """async (label) => {
    const began = performance.now();
    document.querySelector(`button[data-key="${label}"]`).click();
    for (const _ of [1, 2]) await new Promise(requestAnimationFrame);
    return performance.now() - began;
}"""
_SCROLL = """async () => {
    const times = [];
    for (let last = await new Promise(requestAnimationFrame); times.length < 200; ) {
        document.querySelector(".graph").scrollTop += 60;
        const now = await new Promise(requestAnimationFrame);
        times.push(now - last);
        last = now;
    }
    return times;
}"""
# Each page's path, what is there once it is drawn, and the chart to zoom.
_PAGES = {
    "overview": ("", ".page:has(.figure a) .share", ".latency canvas"),
    "graph": ("/graph", ".node", None),
    "timeline": ("/timeline", ".flame canvas[style]", ".flame canvas"),
    "inference": ("/inference", ".prose p", None),
}
_SIZES = "performance.getEntriesByType('resource').map((entry) => entry.decodedBodySize)"


def new_page(browser):
    page = browser.new_page(viewport={"width": 1920, "height": 1080})
    page.add_init_script("performance.setResourceTimingBufferSize(1e6)")
    return page


def http_address(server):
    return re.search(r"serving (http://\S+)", "".join(server.lines))[1]


def large_store(folder):
    if given := os.environ.get("VIEWER_STORE"):
        return Path(given)
    with program.Server(folder / "large", "--no-armnn") as server:
        send(server, lambda sock: [sock.sendall(piece) for piece in synthetic(-(-(10**7) // SPANS_PER_INFERENCE))])
        server.stop()
    return server.store


def at_scale(store):
    report = min(timed(lambda: program.report("--store", store))[0] for _ in range(3))
    print(f"The peer, `report` on the same recording: {report:.2f} s")
    sizes = []
    with chromium() as browser:
        for name, (path, drawn, chart) in _PAGES.items():
            views = []
            for attempt in range(3):
                with Viewer("--store", store) as viewer, contextlib.closing(new_page(browser)) as page:
                    began = time.perf_counter()
                    page.goto(f"{viewer.url}#/r/latest{path}", wait_until="commit")
                    page.wait_for_function("(selector) => document.querySelector(selector)", arg=drawn)
                    first = time.perf_counter() - began
                    settle(page)
                    views.append((first, time.perf_counter() - began))
                    if chart and not attempt:
                        zoom(page, name, chart)
                    sizes += page.evaluate(_SIZES)
                    [worker] = psutil.Process(viewer.process.pid).children()
                    peak = int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{worker.pid}/status").read_text())[1])
                    viewer.stop()
            first, whole = min(views)
            print(
                f"{name}, from a cold start: drawn in {first:.2f} s (target 2), {first / report:.1f} times the peer; "
                f"all of it in {whole:.2f} s; the query process peaks at {peak * 1024 / 1e6:.0f} MB"
            )
    print(f"The largest of {len(sizes)} responses: {max(sizes) / 1000:.0f} kB (target 1000)")


def zoom(page, name, chart):
    """Out to the whole, in to a few microseconds with a pan at each level, and out again."""
    steps = [("0", 1), *[("w", 1), ("d", 1)] * 42, *[("s", 1)] * 42]
    times = [page.evaluate(_PRESS, [chart, *step]) for step in steps]
    median = statistics.median(times)
    print(f"{name}, {len(times)} zooms and pans: median {median:.0f} ms, max {max(times):.0f} (target 300)")


def live(folder):
    """From the end of an inference in the application to its being counted on the page."""
    with program.Server(folder / "live", "--no-armnn", "--http", "127.0.0.1:0") as server, chromium() as browser:
        program.eventually(lambda: server.get("/healthz")[0] == 200)
        family = psutil.Process(server.process.pid)
        [web] = [child for child in family.children() if "viewer.server" in child.cmdline()[-1]]
        print(f"The web server, before any viewer: {web.memory_info().rss / 1e6:.0f} MB")
        with layerscope.connect("{}:{}".format(*server.address)) as client:
            network, page, delays = client.network("net"), new_page(browser), []
            layer = network.layer("layer")
            for count in range(1, 22):
                with network.inference(), layer.run():
                    began = time.perf_counter()
                if count == 1:
                    client.flush()
                    page.goto(f"{http_address(server)}#/r/latest")
                page.wait_for_function("(n) => document.querySelector('.figures dd')?.innerText == n", arg=count)
                delays.append(time.perf_counter() - began)
                time.sleep(count % 7 / 10)
        print(f"Live, 20 updates: median {statistics.median(delays[1:]):.2f} s, max {max(delays[1:]):.2f} (target 2)")
        server.stop()


def live_at_scale(folder):
    """As above, for the latency chart and the layer table of a recording that already has 10 million spans."""
    pieces, count, delays = synthetic(10**6), 0, []
    with (
        program.Server(folder / "long", "--no-armnn", "--http", "127.0.0.1:0") as server,
        chromium() as browser,
        socket.create_connection(server.address) as sock,
    ):
        sock.sendall(next(pieces))
        while count * SPANS_PER_INFERENCE < 10**7:
            sock.sendall(next(pieces))
            count += _PIECE
        recording = Store(server.store).find("latest")
        program.eventually(lambda: len(recording.unindexed(recording.parts())) <= 1 and not recording.segments(SEALED))
        page = new_page(browser)
        page.goto(f"{http_address(server)}#/r/latest")
        for _ in range(10):
            settle(page)
            began = time.perf_counter()
            sock.sendall(next(pieces))
            count += _PIECE
            for selector in ".figures", "tbody":
                shows = "([selector, n]) => document.querySelector(selector)?.textContent.includes(n)"
                page.wait_for_function(shows, arg=[selector, f"{count:,}"])
                delays.append(time.perf_counter() - began)
        sock.shutdown(socket.SHUT_WR)
        server.stop()
    for name, times in ("chart", delays[::2]), ("table", delays[1::2]):
        print(f"Live, 10 M spans, {name}: median {statistics.median(times):.2f} s, max {max(times):.2f} (target 2)")


def watch(url, count):
    """Viewers, until standard input ends. It is a process of its own, to be in Arm NN's network namespace."""
    # They stand for browsers on other machines, so they get only the time that is left over.
    os.sched_setscheduler(0, os.SCHED_IDLE, os.sched_param(0))
    with chromium() as browser:
        for process in psutil.Process().children(recursive=True):
            group = Path(f"/proc/{process.pid}/autogroup")  # Chromium starts a session, which is scheduled as one
            if os.getsid(process.pid) == process.pid and group.exists():
                group.write_text("19")
        pages = [new_page(browser) for _ in range(count)]
        for page in pages:
            page.goto(url)
        print("ready", flush=True)
        sys.stdin.readline()
        for page, path in zip(pages, ("", "/timeline", "/graph"), strict=False):
            page.goto(f"{url}#/r/latest{path}")
        sys.stdin.read()
        print(json.dumps([len(page.evaluate(_SIZES)) for page in pages]))


def armnn_loss(folder, count):
    driver, sent = program.build_armnn_driver(), folder / "sent.bin"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with (
        program.network_namespace() as inside,
        program.Server(folder / f"armnn-{count}", "--http", "127.0.0.1:0", prefix=inside) as server,
        subprocess.Popen(
            [*inside, sys.executable, "-m", __name__, http_address(server), str(count)], **pipes
        ) as viewers,
    ):
        viewers.stdout.readline()
        arguments = ["shape=chain", "layers=50", "gap_us=500", "n=40000", "start_ms=200", f"out={sent}"]
        with subprocess.Popen([*inside, driver, *arguments], stdout=subprocess.PIPE) as runtime:
            server.expect("recording [0-9a-f]{12}")
            print(file=viewers.stdin, flush=True)
            outcome = json.loads(runtime.stdout.read())
        requests = json.loads(viewers.communicate()[0])
        server.stop()
    received = program.run("dump", "--format", "raw", "--store", server.store, text=False).stdout
    print(
        f"Arm NN, 50 layers, gap_us=500, {count} viewers making {sum(requests)} requests: {outcome['ok']} inferences, "
        f"{outcome['thrown']} thrown; {sent.stat().st_size - len(received)} of {sent.stat().st_size} bytes lost, "
        f"identical: {received == sent.read_bytes()}"
    )


def large_graphs(folder):
    """5,000 layers, in one chain with no names to nest by, and as a transformer's blocks."""
    flat = planted.record(folder / "flat.bin", [[1000] * 5000] * 3, [f"n{at}" for at in range(5000)])
    sources = {"a chain": flat, "a transformer": trees.write(folder / "nested.bin", blocks=556, inferences=1)}
    with chromium() as browser:
        for name, path in sources.items():
            with Viewer(path) as viewer, contextlib.closing(new_page(browser)) as page:
                visit(page, viewer.opening)
                first, _ = timed(lambda: visit(page, f"{viewer.opening}/graph"))
                opening = page.evaluate(_CLICK, "Open all")
                frames = sorted(page.evaluate(_SCROLL))
                zooms = [page.evaluate(_CLICK, "\N{MINUS SIGN}") for _ in range(10)]
                viewer.stop()
            print(f"The graph of {name}: first view {first:.2f} s, and {opening:.0f} ms to open every block")
            print(f"  scrolling: a median frame of {frames[len(frames) // 2]:.0f} ms, and at most {frames[-1]:.0f} ms")
            print(f"  zooming out: a median of {statistics.median(zooms):.0f} ms, and at most {max(zooms):.0f} ms")


def main(*parts):
    parts = parts or ("scale", "graph", "live", "armnn")
    with tempfile.TemporaryDirectory() as scratch:
        if "scale" in parts:
            at_scale(large_store(Path(scratch)))
        if "graph" in parts:
            large_graphs(Path(scratch))
        if "live" in parts:
            live(Path(scratch))
            live_at_scale(Path(scratch))
        if "armnn" in parts:
            for count in 0, 3:  # with none, it shows whether the machine is quiet enough to judge
                armnn_loss(Path(scratch), count)


if __name__ == "__main__":
    watch(sys.argv[1], int(sys.argv[2]))
