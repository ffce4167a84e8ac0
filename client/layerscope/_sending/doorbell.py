"""How the application's threads wake the sender while it waits for a socket."""

import _socket as socket  # which gevent leaves alone
import contextlib
import select

from layerscope import _native

_LONGEST_WAIT = 2.0
"""Seconds. `poll` cannot take the infinite deadline of a patient close."""


class Doorbell:
    """A pair of sockets. Ringing takes no lock, so a signal handler or a finalizer may do it."""

    def __init__(self) -> None:
        self._bell, self._button = socket.socketpair()
        self._bell.setblocking(False)
        self._button.setblocking(False)

    def ring(self) -> None:
        with contextlib.suppress(OSError):
            self._button.send(b"\0", getattr(socket, "MSG_NOSIGNAL", 0))

    def wait(self, seconds: float, descriptor: int = -1, events: int = 0) -> bool:
        """Wait for a ring or for the descriptor's `poll` events, and say whether the descriptor is ready."""
        poll = _native.poll()
        poll.register(self._bell, select.POLLIN)
        if descriptor >= 0:
            poll.register(descriptor, events)
        limit = min(max(seconds, 0), _LONGEST_WAIT)
        ready = dict(poll.poll(1000 * limit))
        if self._bell.fileno() in ready:
            self._bell.recv(4096)
        return descriptor in ready

    def close(self) -> None:
        for end in self._bell, self._button:
            with contextlib.suppress(OSError):
                end.close()
