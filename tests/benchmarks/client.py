"""What a span costs, beside an empty context manager and the peers, and what importing the client costs.

Each contender runs in a process of its own (`client_contenders.py`), since VizTracer slows all other code.
Every figure is the best of several rounds, and every ratio is to an empty context manager in the same rounds.
"""

import importlib.util
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

CONTENDERS = Path(__file__).with_name("client_contenders.py")
TRACY_PYTHON = "LAYERSCOPE_BENCH_TRACY_PYTHON"
"""Names a Python 3.13 that has `tracypy`, and layerscope with its kernel."""


def run(contender, *, python=sys.executable, twin=False, alone=False):
    environment = {key: value for key, value in os.environ.items() if not key.startswith("LAYERSCOPE_")}
    environment["LAYERSCOPE_PURE_PYTHON"] = "1" if twin else "0"
    # Tracy listens on every interface and announces itself, so it gets a network namespace of its own.
    command = [*(["unshare", "-rn"] if alone else []), python, "-P", str(CONTENDERS), contender]
    done = subprocess.run(command, env=environment, stdout=subprocess.PIPE, check=True, text=True)
    return json.loads(done.stdout.splitlines()[-1])


def show(title, figures):
    def cell(key):
        return f"{figures[key]:10,.0f} ns {figures[key] / figures['empty']:6.2f}x" if key in figures else ""

    print(f"{title:38}{cell('thread'):21}{cell('total'):21}{figures['empty']:10.0f} ns")
    return figures


def import_ms():
    code = "import time; t = time.perf_counter(); import layerscope; print(time.perf_counter() - t)"
    with tempfile.TemporaryDirectory() as cache:
        # An installed package has its bytecode, whatever the settings of this shell.
        environment = os.environ | {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": cache}
        runs = (subprocess.check_output([sys.executable, "-c", code], env=environment) for _ in range(7))
        return 1000 * min(map(float, runs))


def main():
    print(f"{'One span':38}{'Calling thread':>21}{'With the sender':>21}{'Empty':>13}")
    kernel = show("layerscope, in an inference", run("layer"))
    if not kernel["compiled"]:
        print("The span kernel is not built, so these figures are the twin's.")
    named = show("  a named span", run("named"))
    for count in 1, 3, 6:
        figures = show(f"  the same with {count} attributes", run(f"attributes {count}"))
        thread, total = (
            (figures[key] / figures["empty"] - named[key] / named["empty"]) * named["empty"] / count
            for key in ("thread", "total")
        )
        print(f"    each adds {thread:.0f} ns to the calling thread (target: 100), and {total:.0f} ns in all")
    show("  an empty inference", run("inference"))
    show("  in an asyncio task", run("task"))
    off = show("  switched off", run("off"))
    twin = show("  Python twin", run("layer", twin=True))
    show("  Python twin, switched off", run("off", twin=True))
    peers = {}
    for module, title in ("opentelemetry", "OpenTelemetry SDK"), ("viztracer", "VizTracer log_event"):
        if importlib.util.find_spec(module):
            peers[module] = show(title, run(module))
        else:
            print(f"{title:38}not installed")
    if not peers.get("opentelemetry", {}).get("encoded", True):
        print("OpenTelemetry's sender only discards: opentelemetry-exporter-otlp-proto-common is not installed.")
    if python := os.environ.get(TRACY_PYTHON):
        show("layerscope, on Tracy's Python", run("layer", python=python))
        show("Tracy zone", run("tracy", python=python, alone=True))
    else:
        print(f"{'Tracy':38}not run: set {TRACY_PYTHON}")

    print(f"\nCalling thread   {kernel['thread'] / kernel['empty']:6.2f} empty context managers (target: 2)")
    print(f"With the sender  {kernel['total'] / kernel['empty']:6.2f} (target: 2.5)")
    print(f"Switched off     {off['thread'] / off['empty']:6.2f} (target: 1)")
    if peer := peers.get("opentelemetry"):
        thread, total = ((peer[key] / peer["empty"]) / (twin[key] / twin["empty"]) for key in ("thread", "total"))
        print(f"Twin             {thread:6.1f} times cheaper than OpenTelemetry, {total:.1f} in all (target: 12)")
    print(f"import layerscope{import_ms():6.1f} ms (target: 50)")
    for collector in "absent", "stalled", "slow":
        memory = run(f"memory {collector}")
        print(f"Collector {collector:7}{memory['full']:6.1f} MB with the queue full, {memory['later']:.1f} MB later")


if __name__ == "__main__":
    main()
