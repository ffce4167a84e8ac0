"""Windows of node times after the first.

A session's profiler cannot be started twice. So the model is loaded once more, and that session takes the next runs.
"""

import math
import os
import threading
import time
from collections.abc import Callable
from typing import Any

from layerscope._client import Client
from layerscope._network import Network
from layerscope_protocol.labels import OWN_WORK

_LOADING = f"{OWN_WORK}loading the model for node times"
_NOTE = "For each later window of node times the model was loaded again, and its first run after that was slower."


class LaterWindows:
    """`model` is a path or bytes. With `every`, a window opens that many seconds after the one before has ended."""

    def __init__(self, model: Any, every: float | None, network: Network, client: Client) -> None:
        self.stand_in: Any = None
        self.is_wanted = every is not None
        self._every = math.inf if every is None else every
        self._network, self._client = network, client
        self._due: float | None = None
        self._opening = threading.Lock()
        self.model = os.path.abspath(model) if isinstance(model, str | os.PathLike) else model
        self._identity = self._identify()

    def open_next(self) -> None:
        self._due, self.is_wanted = 0, True

    def session_for_a_run(self, load: Callable[[], Any]) -> Any:
        """The session of the open window, or None. The caller's own window has ended."""
        if (session := self.stand_in) and not session._layerscope_window.ended:
            return session
        self.stand_in = None
        if self._due is None:
            self._due, self.is_wanted = time.monotonic() + self._every, self._every < math.inf
        # Other threads go on with the application's session meanwhile.
        if time.monotonic() >= self._due and self._opening.acquire(blocking=False):
            try:
                self.stand_in = self.stand_in or self._open(load)
                self._due = None
            finally:
                self._opening.release()
        return self.stand_in

    def _open(self, load: Callable[[], Any]) -> Any:
        try:
            if self._identify() != self._identity:
                raise OSError("its file has changed")
            with self._client.span(_LOADING):
                session = load()
            if session._layerscope_window:
                self._network._note(_NOTE)
                return session
        except Exception as error:
            self._network._note(f"There are no later node times, as the model could not be loaded again: {error}.")
        self._every = math.inf
        return None

    def _identify(self) -> object:
        """The application must never be answered by another model than the one that it loaded."""
        try:
            found = os.stat(self.model) if isinstance(self.model, str) else None
        except OSError:
            return object()
        return found and (found.st_ino, found.st_size, found.st_mtime_ns)
