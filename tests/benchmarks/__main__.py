"""`make bench`, or one part of it: `make bench ARGS="collector rates"`, `make bench ARGS=client`."""

import importlib
import sys

ALL = (
    "collector",
    "compact",
    "client",
    "native",
    "runtimes",
    "attributes",
    "findings",
    "answers",
    "exports",
    "viewer",
    "summaries",
    "definitions",
    "fleet",
    "traces",
)

for name in sys.argv[1:2] or ALL:
    importlib.import_module(f"tests.benchmarks.{name}").main(*sys.argv[2:])
