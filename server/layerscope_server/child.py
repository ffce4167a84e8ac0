"""The inside of a process that the collector starts. `collector/children.py` is the outside."""

import contextlib
import json
import os
import queue
import signal
import threading
from collections.abc import Iterator
from typing import Any

from layerscope_server.logs import logging_to_stderr
from layerscope_server.start_up import leave_pandas_out


@contextlib.contextmanager
def child_process() -> Iterator[tuple[dict[str, Any], "queue.SimpleQueue[str | None]"]]:
    """Its settings, which come on standard input where `ps` cannot show them, and the lines that follow.

    The last line is None: the collector has finished, or has been killed.
    """
    leave_pandas_out()
    # A service manager signals every process at once, but it is the collector that says when to stop.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    signal.signal(signal.SIGTTOU, signal.SIG_IGN)  # it logs from a background process group
    lines: queue.SimpleQueue[str | None] = queue.SimpleQueue()

    def listen() -> None:
        with os.fdopen(os.dup(0)) as pipe:
            for line in pipe:
                if line.endswith("\n"):
                    lines.put(line.strip())
        lines.put(None)

    threading.Thread(target=listen, daemon=True).start()
    if (first := lines.get()) is None:
        raise SystemExit
    settings = json.loads(first)
    with logging_to_stderr(settings["log_format"]):
        yield settings, lines
