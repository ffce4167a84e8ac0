"""Measures one contender of `client.py`, and prints its figures as JSON, in nanoseconds for each span.

`thread` is the CPU time of the thread that records. `total` is that of the whole process until the spans have
been sent, or for VizTracer saved. A sink in another process reads what is sent, confirms it as the
collector does, and discards it.
"""

import contextlib
import json
import os
import socket
import subprocess
import sys
import tempfile
import time

SPANS_IN_INFERENCE = 100
TRACY_PORT, TRACY_PROTOCOL = 8086, 76


class Empty:
    def __enter__(self):
        pass

    def __exit__(self, kind, error, traceback):
        pass


def empty_loop(count):
    empty = Empty()
    for _ in range(count):
        with empty:
            pass


def measure(loop, count, *, finish=None, rounds=60):
    best = {}
    for _ in range(rounds):
        began = time.thread_time_ns()
        empty_loop(50_000)
        figures = {"empty": (time.thread_time_ns() - began) / 50_000}
        process, thread = time.process_time_ns(), time.thread_time_ns()
        loop(count)
        figures["thread"] = (time.thread_time_ns() - thread) / count
        if finish:
            finish()
            figures["total"] = (time.process_time_ns() - process) / count
        best = {key: min(value, best.get(key, value)) for key, value in figures.items()}
    return best


def sink(pause=0):
    from layerscope_protocol.handshake import CollectorEnd
    from layerscope_protocol.link import LinkConfirm, LinkEnd, LinkHeartbeat

    with socket.create_server(("127.0.0.1", 0)) as listener:
        print(listener.getsockname()[1], flush=True)
        connection, _ = listener.accept()
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    end, offset, confirmed, confirmed_at = CollectorEnd(), 0, 0, time.monotonic()
    while data := connection.recv(1 << 20):
        arrival = end.receive(data)
        reply = arrival.reply
        if arrival.hello:
            reply += end.resume(offset := len(end.opening))
        offset += sum(map(len, arrival.capture))
        overdue = arrival.capture and time.monotonic() - confirmed_at > 2
        if offset - confirmed >= 1 << 20 or LinkHeartbeat() in arrival.link or overdue:
            confirmed, confirmed_at = offset, time.monotonic()
            reply += end.send(LinkConfirm(offset))
        connection.sendall(reply + (end.send(LinkEnd()) if LinkEnd() in arrival.link else b""))
        if pause and arrival.capture:
            time.sleep(pause)


def absent():
    with socket.socket() as nobody:
        nobody.bind(("127.0.0.1", 0))
        print(nobody.getsockname()[1], flush=True)
        time.sleep(3600)


def tracy_viewer():
    """Tracy records only while a viewer is attached. This shakes hands as one of version 0.13 does."""
    with socket.create_connection(("127.0.0.1", TRACY_PORT)) as connection:
        connection.sendall(b"TracyPrf" + TRACY_PROTOCOL.to_bytes(4, "little"))
        assert connection.recv(1) == b"\x01", "Tracy refused the protocol version"
        print(flush=True)
        drain(connection)


def drain(connection):
    buffer = bytearray(1 << 20)
    with connection:
        while connection.recv_into(buffer):
            pass


@contextlib.contextmanager
def helper_process(role):
    with subprocess.Popen([sys.executable, "-P", __file__, role], stdout=subprocess.PIPE) as process:
        try:
            yield process.stdout.readline().decode().strip()
        finally:
            process.kill()


def layer_loop(client):
    network = client.network("network")
    layer = network.layer("layer", backend="cpu")

    def loop(count):
        for _ in range(count // SPANS_IN_INFERENCE):
            with network.inference():
                for _ in range(SPANS_IN_INFERENCE - 1):
                    with layer.run():
                        pass

    return loop


def named_loop(client):
    network = client.network("network")

    def loop(count):
        for _ in range(count // SPANS_IN_INFERENCE):
            with network.inference():
                for _ in range(SPANS_IN_INFERENCE - 1):
                    with client.span("name"):
                        pass

    return loop


def attribute_loop(count_of_attributes):
    """Named spans with so many attributes: texts, integers and floats in turn. The dict is written out in the call."""
    values = ['"a1b2c3d4e5f60718"', "number", "0.25"] * 2
    written = ", ".join(f'"key{place}": {value}' for place, value in enumerate(values[:count_of_attributes]))
    source = f"""
def loop(count):
    for _ in range(count // {SPANS_IN_INFERENCE}):
        with network.inference():
            for number in range({SPANS_IN_INFERENCE} - 1):
                with client.span("name", attributes={{{written}}}):
                    pass
"""

    def make_loop(client):
        exec(source, names := {"client": client, "network": client.network("network")})
        return names["loop"]

    return make_loop


def inference_loop(client):
    network = client.network("network")

    def loop(count):
        for _ in range(count):
            with network.inference():
                pass

    return loop


def connected(make_loop, count=100_000):
    import layerscope
    from layerscope._spans.kernel import COMPILED

    with helper_process("sink") as port, layerscope.connect(f"127.0.0.1:{port}") as client:
        figures = measure(make_loop(client), count if COMPILED else 5000, finish=client.flush)
    stats = client.stats()
    assert stats.sent == stats.recorded > 0, stats
    return figures | {"compiled": COMPILED}


def task():
    import asyncio

    async def inside():
        return connected(layer_loop)

    return asyncio.run(inside())


def off():
    import layerscope

    return measure(layer_loop(layerscope.connect(enabled=False)), 100_000)


def memory(collector):
    """Growth of the resident set, in MB, once the queue is full and after ten times as many spans again."""
    import logging

    import psutil

    import layerscope

    logging.disable()
    with helper_process(collector) as port:
        client = layerscope.connect(f"127.0.0.1:{port}")
        loop, before = layer_loop(client), psutil.Process().memory_info().rss
        growth = {}
        for moment, count in ("full", 600_000), ("later", 6_000_000):
            loop(count)
            assert client.stats().dropped
            growth[moment] = (psutil.Process().memory_info().rss - before) / 1e6
        client.close(timeout=0)
    return growth


def opentelemetry():
    """The SDK with its batch processor. Spans are encoded as OTLP if that is installed, and not sent."""
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter, SpanExportResult

    try:
        from opentelemetry.exporter.otlp.proto.common.trace_encoder import encode_spans
    except ImportError:
        encode_spans = None

    class Discard(SpanExporter):
        def export(self, spans):
            if encode_spans:
                encode_spans(spans).SerializeToString()
            return SpanExportResult.SUCCESS

    provider = TracerProvider()
    provider.add_span_processor(BatchSpanProcessor(Discard(), max_queue_size=10_000))
    tracer = provider.get_tracer("benchmark")

    def loop(count):
        with tracer.start_as_current_span("inference"):
            for _ in range(count - 1):
                with tracer.start_as_current_span("layer"):
                    pass

    return measure(loop, 1000, finish=provider.force_flush) | {"encoded": bool(encode_spans)}


def viztracer():
    # The empty context manager is timed first, because making a tracer slows it too.
    empty = measure(empty_loop, 1000)["empty"]
    from viztracer import VizTracer

    tracer = VizTracer(verbose=0, log_sparse=True)

    def loop(count):
        for _ in range(count):
            with tracer.log_event("layer"):
                pass

    with tempfile.TemporaryDirectory() as folder:

        def save():
            tracer.save(os.path.join(folder, "trace.json"))
            tracer.clear()

        return measure(loop, 10_000, finish=save, rounds=7) | {"empty": empty}


def tracy():
    """A zone is a call of an empty function, less the cost of that call without Tracy."""
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    import tracypy

    def layer():
        pass

    def loop(count):
        for _ in range(count):
            layer()

    call = measure(loop, 100_000)
    with helper_process("tracy_viewer"):
        while not tracypy.is_connected():
            time.sleep(0.01)

        def traced_loop(count):
            with tracypy.profile():
                loop(count)

        zone = measure(traced_loop, 100_000, finish=lambda: time.sleep(0.05))
        assert tracypy.is_connected()
    return zone | {key: zone[key] - call["thread"] for key in ("thread", "total")}


CONTENDERS = {
    "tracy": tracy,
    "tracy_viewer": tracy_viewer,
    "sink": sink,
    "layer": lambda: connected(layer_loop),
    "named": lambda: connected(named_loop),
    **{f"attributes {count}": lambda count=count: connected(attribute_loop(count), 40_000) for count in (1, 3, 6)},
    "inference": lambda: connected(inference_loop),
    "task": task,
    "off": off,
    "absent": absent,
    "stalled": lambda: sink(pause=3600),
    "slow": lambda: sink(pause=0.02),
    "memory absent": lambda: memory("absent"),
    "memory stalled": lambda: memory("stalled"),
    "memory slow": lambda: memory("slow"),
    "opentelemetry": opentelemetry,
    "viztracer": viztracer,
}

if __name__ == "__main__":
    print(json.dumps(CONTENDERS[sys.argv[1]]()))
