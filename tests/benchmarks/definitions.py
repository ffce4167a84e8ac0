"""Streams that declare nearly as much as they may. The peer is the first, whose loads fold into one network."""

import tempfile
from pathlib import Path

import layerscope
from tests.benchmarks.answers import measured

_CASES = {
    "one model of 50 layers, loaded 6,000 times": (["m"] * 6000, 50, 1),
    "5,000 networks of 40 layers": ([f"m{number}" for number in range(5000)], 40, 1),
    "one network of 200,000 layers": (["m"], 200_000, 2),
}


def record(path, names, count, inferences):
    with layerscope.connect(path, on_full="block") as client:
        for name in names:
            with client.network(name) as network:
                layers = []
                for at in range(count):
                    layers.append(
                        network.layer(f"blk.{at // 10}.l{at % 10}", inputs=layers[-1:], op="Conv", backend="cpu")
                    )
                for _ in range(inferences):
                    with network.inference():
                        for layer in layers:
                            with layer.run():
                                pass
        client.close(600)


def main():
    print("Targets: report in 5 s, and the indexer in 300 MB")
    for title, case in _CASES.items():
        with tempfile.TemporaryDirectory() as folder:
            record(path := Path(folder, "run.bin"), *case)
            indexing, _, memory = measured("import", path, "--store", folder)
            report = min(measured("report", "--store", folder) for _ in range(2))[0]
            print(f"  {title}: import {indexing:.1f} s and {memory:.0f} MB; report {report:.1f} s")
