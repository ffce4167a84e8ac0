"""What attributes cost the collector and the questions: a million requests, each with an id of its own.

The peers are a tenth as many requests, and the same million with no attributes.
"""

import tempfile
import threading
from pathlib import Path

import psutil

import layerscope
from tests import program
from tests.benchmarks.collector import timed


def resident(processes):
    return sum(process.memory_info().rss for process in processes) / 1e6


def record(store, count, with_attributes):
    """Gives the growth of this process, and the peaks of the reader and of its children, in MB."""
    peaks, done, own = [0, 0], threading.Event(), psutil.Process()

    def watch():
        while not done.wait(0.05):
            peaks[:] = map(max, peaks, (resident([reader]), resident(reader.children())))

    with program.Server(store, "--no-armnn") as server:
        reader = psutil.Process(server.process.pid)
        (watcher := threading.Thread(target=watch)).start()
        with layerscope.connect("{}:{}".format(*server.address), on_full="block") as client:
            network = client.network("net")
            layer, before = network.layer("layer"), resident([own])
            for number in range(count):
                request = {"request": f"{number * 0x9E3779B97F4A7C15 % 2**64:016x}", "route": "/embed"}
                work = {"tokens": number % 500}
                with (
                    client.span("request", attributes=request if with_attributes else None),
                    network.inference(attributes=work if with_attributes else None),
                    layer.run(),
                ):
                    pass
            growth = resident([own]) - before
        program.eventually(lambda: all(path.suffix == ".zst" for path in store.glob("recordings/*/capture/*")))
        done.set()
        watcher.join()
        server.stop()
    return growth, *peaks


def main():
    questions = ["report"], ["report", "--where", "tokens>250"], ["report", "--split", "tokens"], ["explain"]
    with tempfile.TemporaryDirectory() as scratch:
        for count, with_attributes in (10**5, True), (10**6, True), (10**6, False):
            store = Path(scratch, f"{count}-{with_attributes}")
            client, reader, indexer = record(store, count, with_attributes)
            size = sum(path.stat().st_size for path in store.glob("recordings/*/index/*/attributes.parquet"))
            print(f"{count:,} requests, {'3 attributes' if with_attributes else 'no attributes'} each:")
            print(f"  the client grew {client:.0f} MB; the reader peaked at {reader:.0f}, the indexer at {indexer:.0f}")
            print(f"  their attributes take {size / count:.1f} bytes a request in the index")
            for question in questions if with_attributes else questions[::3]:
                took, _ = timed(lambda question=question, store=store: program.run(*question, "--store", store))
                print(f"  {' '.join(question)}: {took:.2f} s")
