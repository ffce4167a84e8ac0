"""Ingest rates, memory, index size, report time, and loss."""

import contextlib
import json
import lzma
import os
import shutil
import socket
import struct
import subprocess
import tempfile
import threading
import time
from pathlib import Path

import psutil

from layerscope_server.report.compute import build_report
from layerscope_server.store.checking import summary_of
from layerscope_server.store.folder import Store
from tests import program
from tests.benchmarks.traffic import SPANS_PER_INFERENCE, synthetic
from tests.selections import selected

BIG = Path(os.environ.get("BIG_CAPTURE", program.ROOT.parent / "shared/captures/23.08/big.bin.xz"))


def walk(data):
    """The peer: unpacks every message and does nothing with it. Gives the number of spans."""
    header, word = struct.Struct("<II").unpack_from, struct.Struct("<I").unpack_from
    label, entity, event_class, link, event = (
        struct.Struct(layout).unpack_from for layout in ("<QI", "<Q", "<QQ", "<IQQQQ", "<QIQ")
    )
    at = events = 0
    while at + 8 <= len(data):
        word0, length = header(data, at)
        at += 8
        if (end := at + length) > len(data):
            break
        while word0 == 0x04010000 and at < end:
            (kind,) = word(data, at)
            if kind == 3:
                link(data, at + 4)
                at += 40
            elif kind == 4:
                event(data, at + 4)
                at += 24
                events += 1
            elif kind == 1:
                entity(data, at + 4)
                at += 12
            elif kind == 0:
                at += 16 + (label(data, at + 4)[1] + 3 & ~3)
            else:
                event_class(data, at + 4)
                at += 20
        at = end
    return events // 2


def timed(work):
    start = time.perf_counter()
    result = work()
    return time.perf_counter() - start, result


def best_rate(work, rounds=3):
    """`work` gives seconds and spans."""
    return max(spans / seconds for seconds, spans in (work() for _ in range(rounds)))


def send(server, write):
    """Stream over TCP. Gives the recording, once all of it is in Parquet."""
    with socket.create_connection(server.address) as sock:
        write(sock)
        sock.shutdown(socket.SHUT_WR)
        while sock.recv(4096):
            pass
    recording = Store(server.store).find("latest")
    program.eventually(lambda: not recording.unindexed(recording.parts()))
    return recording


@contextlib.contextmanager
def warm_server(folder, *arguments, **options):
    """With its indexer started, and idle."""
    with (
        tempfile.TemporaryDirectory(dir=folder) as store,
        program.Server(Path(store), *arguments, **options) as server,
    ):
        if "prefix" not in options:
            send(server, lambda sock: [sock.sendall(piece) for piece in synthetic(10)])
        yield server


def socket_to_parquet(path, folder):
    with warm_server(folder, "--no-armnn") as server, path.open("rb") as file:
        seconds, recording = timed(lambda: send(server, lambda sock: sock.sendfile(file)))
        return seconds, summary_of(recording.parts()[-1]).spans


def file_to_report(path):
    with selected(path) as selection:
        return build_report(selection).recording.spans


def rates(name, path, folder):
    with path.open("rb") as file:
        sample = file.read(50 << 20)
    peer = best_rate(lambda: timed(lambda: walk(sample)))
    print(f"{name}: the struct loop walks {peer / 1e6:.2f} M spans/s")
    for title, work in (
        ("socket to Parquet", lambda: socket_to_parquet(path, folder)),
        ("file to report", lambda: timed(lambda: file_to_report(path))),
    ):
        rate = best_rate(work)
        print(f"  {title}: {rate / 1e6:.2f} M spans/s, {rate / peer:.1f} times the loop (target 4)")


@contextlib.contextmanager
def peak_memory(pid):
    """Gives a list whose last item is the highest total RSS of a process and its children."""
    peak, done, parent = [0], threading.Event(), psutil.Process(pid)

    def watch():
        while not done.wait(0.05):
            with contextlib.suppress(psutil.Error):
                peak[0] = max(peak[0], sum(p.memory_info().rss for p in (parent, *parent.children())))

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        yield peak
    finally:
        done.set()
        watcher.join()


def at_scale(spans, folder):
    inferences = -(-spans // SPANS_PER_INFERENCE)
    with warm_server(folder, "--no-armnn") as server:
        with peak_memory(server.process.pid) as peak:
            recording = send(server, lambda sock: [sock.sendall(piece) for piece in synthetic(inferences)])
            server.stop()
        runs = [timed(lambda: program.report("--store", server.store)) for _ in range(3)]
        assert runs[0][1]["recording"]["spans"] == inferences * SPANS_PER_INFERENCE
        index, capture = (
            sum(path.stat().st_size for path in part.rglob("*.*")) / spans
            for part in (recording.index, recording.capture)
        )
    print(
        f"{spans // 10**6} M spans: collector {peak[0] / 1e6:.0f} MB (target 400), "
        f"index {index:.1f} B/span (target 12), capture {capture:.1f} B/span, "
        f"report {min(seconds for seconds, _ in runs):.2f} s (target 1.5 at 10 M)"
    )


def armnn_loss(folder):
    driver, sent = program.build_armnn_driver(), folder / "sent.bin"
    with program.network_namespace() as inside, warm_server(folder, prefix=inside) as server:
        arguments = ["shape=chain", "layers=50", "gap_us=500", "n=40000", "start_ms=200", f"out={sent}"]
        with subprocess.Popen([*inside, driver, *arguments], stdout=subprocess.PIPE) as runtime:
            server.expect("recording [0-9a-f]{12}")
            reports = 0
            while runtime.poll() is None:
                program.report("--store", server.store)
                reports += 1
            outcome = json.loads(runtime.stdout.read())
        server.stop()
        received = program.run("dump", "--format", "raw", "--store", server.store, text=False).stdout
    print(
        f"Arm NN, 50 layers, gap_us=500: {outcome['ok']} inferences, {outcome['thrown']} thrown, "
        f"{reports} reports alongside; {sent.stat().st_size - len(received)} of {sent.stat().st_size} bytes lost, "
        f"identical: {received == sent.read_bytes()}"
    )


def main(*parts):
    parts = parts or ("help", "rates", "scale", "armnn")
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        if "help" in parts:
            seconds = min(timed(lambda: program.run("--help"))[0] for _ in range(10))
            print(f"--help: {seconds:.3f} s (target 0.25)")
        if "rates" in parts:
            path = folder / "capture.bin"
            with path.open("wb") as file:
                file.writelines(synthetic(3_000_000 // SPANS_PER_INFERENCE))
            rates("Synthetic, 3 M spans", path, folder)
            if BIG.exists():
                with lzma.open(BIG) as source, path.open("wb") as file:
                    shutil.copyfileobj(source, file)
                rates(BIG.name, path, folder)
            else:
                print("No real capture is measured: set BIG_CAPTURE to an xz-compressed one")
        if "scale" in parts:
            for spans in 3_000_000, 10_000_000, 30_000_000:
                at_scale(spans, folder)
        if "armnn" in parts:
            try:
                armnn_loss(folder)
            except (OSError, subprocess.CalledProcessError) as error:
                print(f"Loss from Arm NN is not measured: {error}")
