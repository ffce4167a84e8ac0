"""`make bench`, or one part of it: `make bench ARGS="collector rates"`, `make bench ARGS=client`."""

import importlib
import sys

for name in sys.argv[1:2] or ("collector", "client", "runtimes", "answers", "exports", "viewer", "summaries", "fleet"):
    importlib.import_module(f"tests.benchmarks.{name}").main(*sys.argv[2:])
