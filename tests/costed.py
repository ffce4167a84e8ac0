"""Recordings whose layers declare their costs, for a machine of 100 GFLOP/s and 10 GB/s."""

from tests.planted import START_NS, connect, play
from tests.served import DECODE_NS, Generator

PEAKS = "--peak-flops", "100G", "--peak-bandwidth", "10GB"
MILLISECOND = 10**6


def mixed(path, inferences=4):
    """An inference takes 20 ms and a little. The limits are 8, 1 and 0.001 ms, and the last layer's is unknown."""
    with connect(path) as client:
        network = client.network("net")
        dense = network.layer(
            "dense", flops=8e8, bytes=4e6, activation_bytes=3000, parameters=500, weight_bytes=2000, dtype="float32"
        )
        add = network.layer("add", inputs=[dense], flops=1e6, bytes=1e7, activation_bytes=5000)
        tiny = network.layer("tiny", inputs=[add], flops=10, bytes=1e4, activation_bytes=1000)
        mystery = network.layer("=mystery", inputs=[tiny])
        times = [10 * MILLISECOND, 5 * MILLISECOND, MILLISECOND, 4 * MILLISECOND]
        play(network, [dense, add, tiny, mystery], [times] * inferences)
    return path


def decoding(path, *, flops, bytes):
    """What a decode step does in its 10 us."""
    assert DECODE_NS == 10_000
    with connect(path) as client:
        model = Generator(client)
        model.decoder = model.network.layer("blocks", flops=flops, bytes=bytes)
        model.request(prompt=5, new=6)
    return path


def growing(path):
    """Inference N says that it did N thousand operations, and the last says nothing."""
    with connect(path) as client:
        network = client.network("net")
        declared, bare = network.layer("declared", flops=7, bytes=9), network.layer("bare")
        for number in range(1, 5):
            start, own = START_NS + number * MILLISECOND, {"flops": 1000 * number} if number < 4 else None
            with network.inference(start_ns=start, end_ns=start + 2000):
                declared.record(start, start + 1000, attributes=own)
                bare.record(start + 1000, start + 2000, attributes=own)
    return path
