"""Takes turns with another program, where `layerscope run --command` compares the two.

Before an inference, the program says with one byte that it is ready. The answer is how many it may then run. Once the
socket is gone, it runs freely.
"""

import os
import socket
import threading

from layerscope._spans.kernel import Queue
from layerscope_protocol.labels import AWAITING_TURN

_NUMBER_SIZE = 4


class _Turns:
    def __init__(self, queue: Queue, path: str) -> None:
        self._queue, self._path, self._pid = queue, path, os.getpid()
        self._socket: socket.socket | None = None
        self._lock = threading.RLock()
        self._left = self._running = 0
        self._is_free = False

    def __call__(self, _network: int, has_ended: bool) -> None:
        if self._is_free or os.getpid() != self._pid:
            return
        with self._lock:
            # To wait while an inference is under way, on any thread, would lengthen that one.
            if not has_ended and not self._running:
                if not self._left:
                    with self._queue.span(AWAITING_TURN):
                        self._left = self._wait()
                self._left -= 1
            self._running += -1 if has_ended else 1

    def _wait(self) -> int:
        answer = b""
        try:
            if not self._socket:
                self._socket = socket.socket(socket.AF_UNIX)
                self._socket.connect(self._path)
            self._socket.send(b"?", getattr(socket, "MSG_NOSIGNAL", 0))
            answer = self._socket.recv(_NUMBER_SIZE)
        except OSError:
            pass
        if len(answer) < _NUMBER_SIZE:
            self._is_free = True
            if self._socket:
                self._socket.close()
        return int.from_bytes(answer)


def take_turns(queue: Queue, path: str) -> None:
    queue.job, queue.on_job = 0, _Turns(queue, path)
