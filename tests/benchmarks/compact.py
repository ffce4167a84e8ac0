"""The collector on compact packets, beside the first release's on the same spans, and what a stored span takes.

Tracy's capture tool is in no registry, so the peer is the first release, built from this clone's history.
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from layerscope._spans import kernel
from layerscope_protocol.describing import DescriptionWriter
from layerscope_protocol.guids import dynamic_guids
from layerscope_protocol.handshake import RuntimeEnd
from layerscope_protocol.layers import LayerDefinition
from layerscope_protocol.link import LinkEnd, LinkHello
from layerscope_protocol.metadata import COMPACT_PACKET_VERSIONS, StreamMetadata
from layerscope_protocol.packets import Ack, encode
from layerscope_protocol.span_records import END, EXECUTION, FIRST_GUID, GUID_STRIDE, INFERENCE
from layerscope_server.store.checking import summary_of
from layerscope_server.store.folder import Store
from tests import program
from tests.benchmarks.collector import peak_memory, send, timed, warm_server
from tests.benchmarks.traffic import LAYERS, SPANS_PER_INFERENCE

FIRST_RELEASE = "816f612"
SPANS, FIRST_RELEASES_SPANS = 30_000_000, 5_000_000
_RECORD = np.dtype("u8,u8,u8,u8,u8,u4,u1,u1,u2")
_BLOCK = 300


def stream(spans, *, compact):
    """With the times of `traffic.synthetic`, as the client encodes them."""
    yield encode(StreamMetadata(pid=1, info="layerscope", process="benchmark"))
    writer, random = DescriptionWriter(guids := dynamic_guids(1)), np.random.default_rng(0)
    writer.open_timeline()
    writer.network(network := next(guids))
    layers = [LayerDefinition(next(guids), next(guids), f"layer{n}", "", "", "", 0, ()) for n in range(LAYERS)]
    for layer in layers:
        writer.layer(network, layer)
    yield writer.take()
    records = np.zeros((_BLOCK, 2 * SPANS_PER_INFERENCE), _RECORD)
    guid, root, head, subject, clock, thread, kind = (records[f"f{field}"] for field in range(7))
    thread[:], kind[:], kind[:, 0], kind[:, 1:-1:2] = 7, END, INFERENCE, EXECUTION
    subject[:, 0], subject[:, 1:-1:2] = network, [layer.workload for layer in layers]
    usual, now = np.full(records.shape[1], 300.0), 10**12
    usual[2:-1:2] = np.geomspace(2_000, 200_000, LAYERS)[random.permutation(LAYERS)]
    numbers = np.array([0, *np.repeat(range(1, SPANS_PER_INFERENCE), 2), 0])
    for done in range(0, spans // SPANS_PER_INFERENCE, _BLOCK):
        root[:] = FIRST_GUID + GUID_STRIDE * SPANS_PER_INFERENCE * np.arange(done, done + _BLOCK)[:, None]
        guid[:], head[:, 1:-1:2] = root + (GUID_STRIDE * numbers).astype("u8"), root[:, :1]
        clock[:] = now + (usual * random.lognormal(0, 0.1, records.shape)).astype("i8").cumsum().reshape(records.shape)
        now = int(clock[-1, -1])
        size = kernel.encode(records.tobytes(), 0, {}, packets := bytearray(), True, compact)[0]
        yield packets[:size]


def linked(path):
    """A sender's part in a link, which the collector needs before it takes compact packets."""

    def write(sock):
        end = RuntimeEnd(StreamMetadata(pid=1, info="layerscope", packet_versions=COMPACT_PACKET_VERSIONS))
        sock.sendall(end.hello())
        assert end.receive(sock.recv(4096))[0].compact
        sock.sendall(end.send(LinkHello(stream_id=os.urandom(16))))
        while Ack() not in end.receive(sock.recv(4096)):
            pass
        with path.open("rb") as file:
            sock.sendfile(file, len(next(stream(0, compact=True))))
        sock.sendall(end.send(LinkEnd()))

    return write


def plainly(path):
    def write(sock):
        with path.open("rb") as file:
            sock.sendfile(file)

    return write


def first_release(folder):
    """Gives the environment in which `layerscope` is that one."""
    archive = subprocess.check_output(["git", "archive", FIRST_RELEASE], cwd=program.ROOT)
    subprocess.run(["tar", "x"], input=archive, cwd=folder, check=True)
    subprocess.run([sys.executable, "setup.py", "-q", "build_ext", "--inplace"], cwd=folder, check=True)
    return {"PYTHONPATH": os.pathsep.join(str(folder / part) for part in ("protocol", "client", "server"))}


def rate(folder, write, environment=None):
    """Spans a second from the socket to Parquet, and with no `environment` the memory and the bytes for each."""
    with warm_server(folder, "--no-armnn", env=environment or {}) as server, peak_memory(server.process.pid) as peak:
        seconds, recording = timed(lambda: send(server, write))
        spans = summary_of(recording.parts()[-1]).spans
        if environment:
            return (spans / seconds,)
        program.eventually(lambda: not any(recording.capture.glob("*.bin")))
        time.sleep(3)  # for the summaries
        server.stop()
        files = Store(server.store).find("latest").path.rglob("*.*")
        return spans / seconds, peak[0], sum(path.stat().st_size for path in files) / spans


def main():
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        old = first_release(folder)
        for name, spans in ("compact", SPANS), ("plain", FIRST_RELEASES_SPANS):
            with (folder / name).open("wb") as file:
                file.writelines(stream(spans, compact=name == "compact"))
        rounds = [
            (rate(folder, linked(folder / "compact")), rate(folder, plainly(folder / "plain"), old)) for _ in range(3)
        ]
        (ours, memory, stored), (theirs,) = map(max, zip(*rounds, strict=True))
        print(f"The first release: {theirs / 1e6:.2f} M spans/s")
        print(f"Compact packets: {ours / 1e6:.2f} M spans/s, {ours / theirs:.1f} times that (target 4)")
        print(f"{(folder / 'compact').stat().st_size / SPANS:.1f} bytes a span on the wire, in {memory / 1e6:.0f} MB")
        print(f"{stored:.1f} bytes a span stored, capture and index together (target 12)")
