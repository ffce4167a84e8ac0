"""Export rates and memory, and what `top` costs."""

import contextlib
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from perfetto.protos.perfetto.trace.perfetto_trace_pb2 import Trace

import layerscope
from layerscope_server.exports import FORMATS
from layerscope_server.live.monitor import Monitor
from layerscope_server.live.screen import Screen
from layerscope_server.store.folder import Store
from layerscope_server.store.importing import import_capture
from tests import program
from tests.benchmarks.collector import best_rate, send, timed, warm_server
from tests.benchmarks.traffic import SPANS_PER_INFERENCE, synthetic
from tests.exports.sources import start_recording
from tests.exports.terminal import Terminal

_FEW = 200_000  # spans, for the formats that take Python for each
# A child's peak memory starts from its parent's, so the parent is a small process.
_MEASURE = """
import resource, subprocess, sys, time
start = time.perf_counter()
subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL)
used = resource.getrusage(resource.RUSAGE_CHILDREN)
print([time.perf_counter() - start, used.ru_utime + used.ru_stime, used.ru_maxrss * 1.024e-3])
"""


def measured(*arguments):
    """The wall time, the CPU time and the peak memory in MB of a command."""
    command = [sys.executable, "-c", _MEASURE, program.LAYERSCOPE, *map(str, arguments)]
    return json.loads(subprocess.run(command, check=True, capture_output=True).stdout)


@contextlib.contextmanager
def stored(spans, folder):
    with warm_server(folder, "--no-armnn") as server:
        send(server, lambda sock: [sock.sendall(piece) for piece in synthetic(-(-spans // SPANS_PER_INFERENCE))])
        server.stop()
        yield server.store


def without_layers(spans, folder):
    """A store of inferences alone, as ONNX Runtime sends after its window. Each has to be numbered."""
    with layerscope.connect(capture := folder / "bare.bin", on_full="block") as client:
        network = client.network("bare")
        for number in range(spans):
            network.record(start := 10**12 + 20_000 * number, start + 9_000 + number % 977)
    import_capture(store := Store(folder / "bare"), capture)
    capture.unlink()
    return store.path


def with_perfettos_classes(count=100_000):
    """The peer: it only encodes a named slice's two packets."""
    trace = Trace()
    for number in range(count):
        for type_ in 1, 2:
            packet = trace.packet.add(timestamp=10**12 + number, trusted_packet_sequence_id=1)
            packet.track_event.type, packet.track_event.track_uuid = type_, 1
        trace.packet[-2].track_event.name_iid = 1
    trace.SerializeToString()
    return count


def export(store, format_, spans, folder, peer=None):
    path = folder / "export"
    last = -(-spans // SPANS_PER_INFERENCE)
    limit = ["--inferences", f"1-{last}"] if spans == _FEW else []
    wall, cpu, memory = measured("export", "--store", store, "--format", format_, "-o", path, *limit)
    beside = f" (target 500), {spans / wall / peer:.1f} times Perfetto's classes" if peer else ""
    print(
        f"{format_}, {spans / 1e6:g} M spans: {spans / wall / 1e3:,.0f} k spans/s{beside}; "
        f"{cpu / spans * 1e6:.2f} us of CPU and {path.stat().st_size / spans:.0f} B a span, {memory:.0f} MB"
    )
    path.unlink()


def refresh(spans, folder):
    """Of a live recording that has `spans` already, and gets 26,500 more for each screen."""
    with tempfile.TemporaryDirectory(dir=folder) as path:
        (store := Store(Path(path))).create()
        pieces = synthetic(spans // SPANS_PER_INFERENCE + 20_000)
        with contextlib.closing(start_recording(store)) as appender:
            for _ in range(1 + spans // SPANS_PER_INFERENCE // 500):
                appender.append(next(pieces))
            wall, _, memory = min(measured("top", "--once", "--store", path) for _ in range(3))
            monitor, costs = Monitor(store, (), lambda _: None), []
            for piece in pieces:
                appender.append(piece)
                start = time.process_time()
                monitor.refresh(60)
                Screen(monitor, ascii_only=False, interactive=True).lines(120, 40)
                costs.append(time.process_time() - start)
    print(
        f"top, {spans // 10**6} M spans: first screen {wall:.2f} s (target 3), {memory:.0f} MB (target 1,000); "
        f"a refresh {sorted(costs)[len(costs) // 2] * 1e3:.0f} ms of CPU"
    )


def beside_armnn(folder, watched):
    """Arm NN also loses packets on a busy machine, so it is run with and without `top`."""
    sent = folder / f"sent-{watched}.bin"
    with contextlib.ExitStack() as stack:
        inside = stack.enter_context(program.network_namespace())
        server = stack.enter_context(warm_server(folder, prefix=inside))
        if terminal := watched and Terminal(stack, Store(server.store)):
            terminal.expect("Waiting")
        command = [program.build_armnn_driver(), "shape=chain", "layers=50", "gap_us=500", "n=20000", "start_ms=200"]
        runtime = stack.enter_context(subprocess.Popen([*inside, *command, f"out={sent}"], stdout=subprocess.PIPE))
        while terminal and runtime.poll() is None:
            terminal.discard()
            time.sleep(0.05)
        outcome = json.load(runtime.stdout)
        server.stop()
        lost = sent.stat().st_size - Store(server.store).find("latest").parts()[-1].end
    print(
        f"Arm NN, 50 layers, gap_us=500, {'with top at 10 screens a second' if watched else 'alone'}: "
        f"{outcome['ok']} inferences, {outcome['thrown']} thrown, {lost} of {sent.stat().st_size} bytes lost"
    )


def main(*parts):
    parts = parts or ("perfetto", "formats", "top", "armnn")
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        if "perfetto" in parts:
            peer = best_rate(lambda: timed(with_perfettos_classes))
            print(f"Perfetto's own classes encode {peer / 1e3:,.0f} k bare slices/s")
            for spans in 2_000_000, 10_000_000:
                with stored(spans, folder) as store:
                    export(store, "perfetto", spans, folder, peer)
            print("Inferences with no layers:")
            export(without_layers(4_000_000, folder), "perfetto", 4_000_000, folder, peer)
        if "formats" in parts:
            with stored(2_000_000, folder) as store:
                for format_ in list(FORMATS)[1:]:
                    export(store, format_, _FEW if format_.startswith("otlp") else 2_000_000, folder)
        if "top" in parts:
            for spans in 1_000_000, 10_000_000:
                refresh(spans, folder)
        if "armnn" in parts:
            try:
                for watched in False, True:
                    beside_armnn(folder, watched)
            except (OSError, subprocess.CalledProcessError) as error:
                print(f"Loss from Arm NN is not measured: {error}")
