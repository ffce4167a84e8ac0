"""Closes the open clients when the process ends, and renews them in a forked child."""

from __future__ import annotations

import atexit
import os
import sys
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Protocol

if TYPE_CHECKING:

    class OpenClient(Protocol):
        """What this module needs of a `Client`."""

        def _close(self, timeout: float, *, patient: bool) -> None: ...

        def _after_fork(self) -> None: ...


CLOSE_TIMEOUT = 5.0

_open: set[OpenClient] = set()
_hooked = False
before_close: dict[Callable[[], object], OpenClient] = {}
"""Functions that have spans still to record, each with the client that they are for."""


class _LastHandler:
    """Other exit handlers may record spans after this one's turn, and one that is registered during them gets no turn.

    But Python lets go of them all only once all have run, and that is when this closes the clients.
    """

    _was_called = False

    def __call__(self) -> None:
        self._was_called = True

    def __del__(self) -> None:
        # With Python code beneath it, the handlers are only being cleared, as in a new worker of `multiprocessing`.
        if self._was_called or sys._getframe().f_back is None:
            _close_all()


def watch(client: OpenClient) -> None:
    global _hooked
    _open.add(client)
    if not _hooked:
        _hooked = True
        atexit.register(_LastHandler())
        os.register_at_fork(after_in_child=_renew_all)
    _hook_workers()
    hook_uvicorn()


def unwatch(client: OpenClient) -> None:
    _open.discard(client)


def run_before_close(client: OpenClient) -> None:
    for record_the_rest, its_client in before_close.copy().items():
        if its_client is client:
            record_the_rest()


def _close_all() -> None:
    for client in list(_open):
        run_before_close(client)
    deadline = time.monotonic() + CLOSE_TIMEOUT
    for client in list(_open):
        client._close(max(deadline - time.monotonic(), 0), patient=False)


def _renew_all() -> None:
    for client in list(_open):
        client._after_fork()
    _hook_workers()


def hook_uvicorn() -> None:
    """After a graceful SIGTERM, uvicorn raises the signal again. The process then dies, and `atexit` never hears."""
    server = getattr(sys.modules.get("uvicorn.server"), "Server", None)
    shutdown = getattr(server, "shutdown", None)
    if server is None or shutdown is None or hasattr(shutdown, "_closes_layerscope"):
        return
    import signal

    async def shut_down_and_close(self: object, *arguments: object, **keywords: object) -> None:
        try:
            await shutdown(self, *arguments, **keywords)
        finally:
            if signal.SIGTERM in getattr(self, "_captured_signals", ()):
                _close_all()

    vars(shut_down_and_close)["_closes_layerscope"] = True
    server.shutdown = shut_down_and_close


class _WorkerHook:
    """A `multiprocessing` worker leaves through `os._exit`, so `atexit` never hears of it.

    Its own finalizers do run. It clears them as it starts, and then calls the after-fork functions.
    """

    registered = False
    finalizer: object = None

    def add_finalizer(self) -> None:
        import multiprocessing
        from multiprocessing.util import Finalize

        active = isinstance(self.finalizer, Finalize) and self.finalizer.still_active()
        if multiprocessing.parent_process() is not None and not active:
            # The lowest priority runs last, after the finalizers that might still record.
            self.finalizer = Finalize(None, _close_all, exitpriority=-sys.maxsize)


_worker_hook = _WorkerHook()


def _hook_workers() -> None:
    util = sys.modules.get("multiprocessing.util")
    if util is None or not hasattr(util, "Finalize"):
        return
    if not _worker_hook.registered:
        _worker_hook.registered = True
        util.register_after_fork(_worker_hook, _WorkerHook.add_finalizer)
    _worker_hook.add_finalizer()
