"""The process that answers the viewer's questions: `python -m layerscope_server.viewer.worker`.

It alone loads DuckDB, so the web server stays small and quick. Pickles come on standard input: first what to show, then
questions. Replies go to standard output in any order. When its input ends, it removes its files and exits.
"""

import contextlib
import os
import pickle
import shutil
import signal
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor

from layerscope_server.errors import InputError
from layerscope_server.priority import run_only_when_idle
from layerscope_server.start_up import leave_pandas_out
from layerscope_server.store.folder import Store
from layerscope_server.viewer.answers import Answers
from layerscope_server.viewer.messages import Question

_THREADS = 8
_LOOK_SECONDS = 1.0


class _Threads:
    """While Arm NN is attached, questions go to threads that run only on an idle core."""

    def __init__(self, source: object) -> None:
        self._source, self._looked_at, self._armnn = source, 0.0, False
        self._usual = ThreadPoolExecutor(_THREADS)
        self._idle = ThreadPoolExecutor(_THREADS, initializer=run_only_when_idle)

    def choose(self) -> ThreadPoolExecutor:
        if isinstance(self._source, Store) and time.monotonic() - self._looked_at > _LOOK_SECONDS:
            with contextlib.suppress(InputError, OSError):  # the question will meet the same, and say so
                found, _ = self._source.listing()
                self._armnn = any(manifest.is_local and manifest.ending is None for _, manifest in found)
            self._looked_at = time.monotonic()
        return self._idle if self._armnn else self._usual


def main() -> None:
    leave_pandas_out()
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # a service manager signals every process at once
    replies, replying = os.fdopen(os.dup(1), "wb"), threading.Lock()
    os.dup2(2, 1)  # a library may print
    tempfile.tempdir = scratch = tempfile.mkdtemp(prefix="layerscope-")

    def answer(number: int, question: Question) -> None:
        reply = pickle.dumps((number, answers.answer(question)))
        with replying:
            replies.write(len(reply).to_bytes(4) + reply)
            replies.flush()

    try:
        with contextlib.suppress(EOFError, pickle.UnpicklingError):
            source = pickle.load(sys.stdin.buffer)
            answers, threads = Answers(source), _Threads(source)
            while True:
                number, question = pickle.load(sys.stdin.buffer)
                threads.choose().submit(answer, number, question)
    finally:
        os.rename(scratch, f"{scratch}.old")  # or a query that still runs could put more in it
        shutil.rmtree(f"{scratch}.old", ignore_errors=True)
    os._exit(0)  # nobody waits for the queries that still run


if __name__ == "__main__":
    main()
