"""What summaries are for: answers whose time does not grow with a recording. Its parts are `report`, `viewer`, `live`.

The recording of 100 million spans is made once, in .cache/long-benchmark. That takes three minutes, and 500 MB.
"""

import contextlib
import dataclasses
import os
import shutil
import statistics
import tempfile
import time
from pathlib import Path

from layerscope_server.store.appender import SEGMENT_BYTES, Appender
from layerscope_server.store.files import locked
from layerscope_server.store.folder import Store
from layerscope_server.store.indexing import index_next
from layerscope_server.store.manifest import Ending, Manifest
from layerscope_server.store.recording import COMPRESSED, OPEN, SEALED
from layerscope_server.upkeep.summaries import summarise
from tests import program
from tests.benchmarks.collector import timed
from tests.benchmarks.traffic import SPANS_PER_INFERENCE, synthetic
from tests.viewer.browser import Viewer, chromium, settle

LONG = program.ROOT / ".cache/long-benchmark"
_SMALL_INFERENCES = 100


def make_store(path, spans):
    """The captures are emptied as they are indexed: no report reads them, and they would take 4 GB."""
    seconds = {"indexing": 0.0, "summarising": 0.0}

    def catch_up(recording):
        while (step := timed(lambda: index_next(recording)))[1]:
            seconds["indexing"] += step[0]
        for offset in recording.segments(SEALED):
            recording.segment_path(offset, COMPRESSED).touch()
            recording.segment_path(offset, SEALED).unlink()
        seconds["summarising"] += timed(lambda: summarise(recording))[0]

    (store := Store(path)).create()
    appender = Appender(store, Manifest(peer="127.0.0.1:1", process="bench", pid=1, software="Armnn 22.0"), catch_up)
    for piece in synthetic(-(-spans // SPANS_PER_INFERENCE)):
        appender.append(bytes(piece))
    appender.finish(Ending.CLOSED)
    catch_up(appender.recording)
    print(f"{spans:,} spans: " + ", ".join(f"{name} took {took:.1f} s" for name, took in seconds.items()))
    return path


def long_store():
    if not LONG.exists():
        shutil.rmtree(draft := LONG.with_suffix(".draft"), ignore_errors=True)
        make_store(draft, 10**8).rename(LONG)
    return LONG


def small_file(folder):
    (path := folder / "small.bin").write_bytes(b"".join(map(bytes, synthetic(_SMALL_INFERENCES))))
    return path


def report(folder):
    def best(*arguments, tries=5):
        return min(timed(lambda: program.run("report", *arguments))[0] for _ in range(tries))

    store = long_store()
    small = best(small_file(folder))
    print(f"The peer, `report` on a file of {_SMALL_INFERENCES * SPANS_PER_INFERENCE:,} spans: {small:.2f} s")
    stored = best("--store", make_store(folder / "short", _SMALL_INFERENCES * SPANS_PER_INFERENCE))
    print(f"The same spans in a store, where they need no indexing: {stored:.2f} s")
    for options, tries in ([], 5), (["--warmup", 10], 3), (["--percentiles", "exact"], 1):
        took = best("--store", store, *options, tries=tries)
        print(f"100 million spans {' '.join(map(str, options))}: {took:.2f} s, {took / small:.2f} times the peer")
    [recording] = Store(store).recordings()
    sizes = [sum(path.stat().st_size for path in recording.index.glob(each)) for each in ("layers/*", "*-*/*")]
    print(f"The summaries take {sizes[0] / 1e6:.1f} MB, beside {sizes[1] / 1e6:.0f} MB of parts")


def viewer(folder):
    """From a cold start, until the overview has its latency figures and its layer table, and until its chart too."""

    def first_view(page_name, *arguments):
        with Viewer(*arguments) as served, contextlib.closing(browser.new_page()) as page:
            began, took = time.perf_counter(), []
            page.goto(f"{served.url}#/r/{page_name}", wait_until="commit")
            for selector in ".page:has(.figure) .share", ".page:has(.figure a) .share":
                page.wait_for_function("(selector) => document.querySelector(selector)", arg=selector)
                took.append(time.perf_counter() - began)
            settle(page)
            served.stop()
        return took

    store = long_store()
    with chromium() as browser:
        small = min(first_view("file", small_file(folder)) for _ in range(5))
        large = min(first_view("latest", "--store", store) for _ in range(5))
    for what, few, many in zip(("The first view", "With its chart"), small, large, strict=True):
        print(f"{what}: {few:.2f} s for the small file, {many:.2f} s for 100 million spans: {many / few:.2f}x")


def live(folder):
    """What the page asks for its table, each time that more has come, until the open segment is full."""
    for spans in 10**6, 10**7, 10**8:
        path = folder / f"live-{spans}"
        store = (
            shutil.copytree(long_store(), path, copy_function=os.link) if spans == 10**8 else make_store(path, spans)
        )
        [recording] = Store(store).recordings()
        dataclasses.replace(recording.manifest(), ending=None).write(recording.manifest_path)
        last, times = recording.parts()[-1], []
        pieces = synthetic(10**9, after=last.summary().inferences)
        with (
            locked(recording.path),
            recording.segment_path(last.end, OPEN).open("wb", buffering=0) as segment,
            Viewer("--store", store) as served,
        ):
            while segment.tell() < SEGMENT_BYTES:
                segment.write(next(pieces))
                time.sleep(0.6)
                took, table = timed(
                    lambda: (served.json("/latest"), served.json("/latest/report?percentiles=approximate"))[1]
                )
                assert table["rows"][0]["count"] == last.summary().inferences + 500 * (len(times) + 1)
                times.append(took)
            served.stop()
        del times[0]  # which starts the query process
        print(f"The live table at {spans:,} spans: median {statistics.median(times):.2f} s, max {max(times):.2f} s")


def main(*parts):
    LONG.parent.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=LONG.parent) as scratch:
        for part in report, viewer, live:
            if not parts or part.__name__ in parts:
                part(Path(scratch))
