"""Recordings with known times, for the viewer to show."""

from concurrent.futures import ThreadPoolExecutor

import layerscope
from layerscope_protocol import packets
from layerscope_server.store.importing import import_capture
from tests.streams import Stream

MARKUP = "</script><img src=x onerror=alert(1)><!--"
# Neither survives a JavaScript number.
CLOCK, FIRST_GUID = 2**62 + 1, 2**60 + 1
SLOW, PERIOD = 40, 1_000_000


def write_planted(path, *, conv=100_000, process="planted"):
    """80 inferences, one each millisecond. In the 40th, pool takes 500 us more."""
    stream = Stream(process=process)
    stream.guids = iter(range(FIRST_GUID, 2**61))
    chain = stream.chain(["input", "conv", "pool", MARKUP, "output"])
    for number in range(1, 81):
        durations = [1000, conv + 100 * (number * 7 % 10), 30_000 + 500_000 * (number == SLOW), 5000, 2000]
        stream.run(chain, CLOCK + (number - 1) * PERIOD, durations)
    path.write_bytes(stream.take())
    return path


def write_deep(path, blocks=125):
    """Four layers to a block, with a connection that skips over two of them, and one named span to an inference."""
    with layerscope.connect(path, on_full="block") as client:
        network, now = client.network("deep"), 10**9
        layers = [network.layer("input", op="Input")]
        for block in range(blocks):
            for op in "conv", "norm", "relu":
                layers.append(network.layer(f"block{block}/{op}", inputs=[layers[-1]], op=op))
            layers.append(network.layer(f"block{block}/add", inputs=[layers[-4], layers[-1]], op="add"))
        for _ in range(3):
            client.record("decode", now - 500, now)
            with network.inference(start_ns=now, end_ns=now + 10**6):
                for place, layer in enumerate(layers):
                    layer.record(now + 1000 * place, now + 1000 * place + (900 if place == 401 else 100))
            now += 2 * 10**6
    return path


def write_plain(path, process, inferences):
    stream = Stream(process=process)
    chain = stream.chain(["input", "conv", "output"])
    for number in range(inferences):
        stream.run(chain, number * PERIOD, [10, 1000, 10])
    path.write_bytes(stream.take())
    return path


def write_busy(path):
    """Two networks on two threads, with a load, twins, a kernel on a device, a named span and a counter.

    The detector runs each millisecond, 120 times, but for a pause of 60 ms after its 60th. The counter stops then too.
    """
    starts = [10**9 + PERIOD * (number + 60 * (number >= 60)) for number in range(120)]
    with layerscope.connect(path, on_full="block") as client:
        client.counter("heat", kind="level")
        detector, tracker = client.network("detector"), client.network("tracker")
        conv, *twins = (detector.layer(name) for name in ("stem conv", "twin", "twin"))
        gemm, match = detector.layer("gemm", parent=conv), tracker.layer("match")
        with detector.loading(start_ns=starts[0] - 900_000, end_ns=starts[0] - 100_000):
            pass
        for start in starts:
            client.record("decode", start - 50_000, start)
            with detector.inference(start_ns=start, end_ns=start + 600_000 + start // PERIOD % 7 * 1000):
                launch = conv.record(start, start + 300_000)
                gemm.record(start + 50_000, start + 250_000, parent=launch, device_time=True)
                twins[0].record(start + 300_000, start + 400_000)
                twins[1].record(start + 400_000, start + 550_000)

        def track():
            for start in starts[:5]:
                with tracker.inference(start_ns=start + 100_000, end_ns=start + 500_000):
                    match.record(start + 100_000, start + 450_000)

        with ThreadPoolExecutor(1) as other_thread:
            other_thread.submit(track).result()
    with path.open("ab") as file:
        for number, start in enumerate(starts):
            file.write(packets.encode(packets.PeriodicCapture(start, ((0, 40 + number % 5),))))
    return path


def add(store, path):
    return import_capture(store, path).id
