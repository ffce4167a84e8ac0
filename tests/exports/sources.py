"""Recordings to export, and the exporting of them."""

from pathlib import Path

from layerscope_server.exports import export
from layerscope_server.store.appender import Appender
from layerscope_server.store.indexing import index_next
from layerscope_server.store.manifest import Manifest
from tests.selections import selected
from tests.streams import Stream

PROFILES = Path(__file__).parents[1] / "data/profiles"


class _Pipe:
    """It has nothing but `write`, which takes nothing but bytes."""

    def __init__(self):
        self.pieces = []

    def write(self, data):
        assert type(data) is bytes
        self.pieces.append(data)


def exported(source, format_, **conditions):
    pipe = _Pipe()
    with selected(source, **conditions) as selection:
        export(selection, format_, pipe)
    return b"".join(pipe.pieces)


def start_recording(store, segment_bytes=1 << 26, **fields):
    """The appender of a live recording, which indexes each segment as it is sealed."""
    manifest = Manifest(**{"peer": "test", "process": "test", "pid": 4242, "software": "test"} | fields)
    return Appender(store, manifest, index_next, segment_bytes)


def two_networks():
    """Inference N of the first runs for 100 ns from 1000 N, and of the second from 1000 N + 500. N is 1 to 5.

    A named span, `idle`, runs from 2150 to 2250.
    """
    stream = Stream()
    chains = stream.chain(["in", "conv", "out"]), stream.chain(["in", "dense", "out"])
    for number in 2, 1, 3, 4, 5:
        for place, chain in enumerate(chains):
            stream.run(chain, 1000 * number + 500 * place, [10, 40, 10])
    stream.span(stream.typed("workload", name="idle"), None, 2150, 2250)
    return stream.take()
