"""The sender's two ways out: a socket and a capture file. No call waits for long, but for a name look-up."""

import _socket as socket  # which gevent leaves alone
import errno
import fcntl
import os
import select
import stat
import struct
from collections.abc import Callable
from typing import Any

from layerscope import _native
from layerscope._sending.address import ArmnnAddress
from layerscope_protocol.addresses import TcpAddress

WRITE_WAIT = 0.02
"""Seconds that one write may wait for room."""

Wait = Callable[[int, int], bool]
"""Waits for a descriptor's `poll` events, and says whether they came."""


class UntrustedError(ConnectionError):
    """TLS could not be set up."""


class SocketTransport:
    is_file = False

    def __init__(self) -> None:
        self._socket = socket.socket.__new__(socket.socket)  # as if closed: it has no descriptor

    @property
    def has_output(self) -> bool:
        """Whether some of what `write` took still waits for another call."""
        return False

    def connect(self, address: TcpAddress | ArmnnAddress, wait: Wait) -> None:
        targets: list[tuple[int, Any]]
        if isinstance(address, ArmnnAddress):
            targets = [(socket.AF_UNIX, address.name)]
        else:
            # As bytes, a plain name needs no codec, whose import on this thread could be caught by a fork.
            host = address.host.encode() if address.host.isascii() else address.host
            found = socket.getaddrinfo(host, address.port, 0, socket.SOCK_STREAM)
            targets = [(family, target) for family, _, _, _, target in found]
        for place, (family, target) in enumerate(targets, 1):
            try:
                return self._connect(family, target, wait)
            except OSError:
                self.close()
                if place == len(targets):
                    raise

    def _connect(self, family: int, target: Any, wait: Wait) -> None:
        self._socket = sock = socket.socket(family, socket.SOCK_STREAM)
        sock.setblocking(False)
        code = sock.connect_ex(target)
        if code == errno.EINPROGRESS:
            in_time = wait(sock.fileno(), select.POLLOUT)
            code = sock.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR) if in_time else errno.ETIMEDOUT
        # With nobody listening on a port of the ephemeral range, TCP can connect a socket to itself.
        if not code and family != socket.AF_UNIX and sock.getsockname() == sock.getpeername():
            code = errno.ECONNREFUSED
        if code:
            raise OSError(code, os.strerror(code))
        if family != socket.AF_UNIX:
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        # Beside a busy thread, each return to Python costs 5 ms of waiting for the GIL. A blocking send with
        # the system's own time limit writes a whole batch in one call.
        sock.setblocking(True)
        # A `timeval` need not be two longs: a 32-bit system may have 64-bit time. So the system is asked its size.
        layout = "qq" if len(sock.getsockopt(socket.SOL_SOCKET, socket.SO_SNDTIMEO, 16)) == 16 else "ii"
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_SNDTIMEO, struct.pack(layout, 0, int(WRITE_WAIT * 1e6)))

    def fileno(self) -> int:
        return self._socket.fileno()

    def write(self, data: memoryview) -> int:
        try:
            return self._socket.send(data, getattr(socket, "MSG_NOSIGNAL", 0))
        except BlockingIOError:
            return 0

    def read(self) -> bytes | None:
        """What has arrived: None for nothing, and empty at the end."""
        try:
            return self._socket.recv(4096, socket.MSG_DONTWAIT)
        except BlockingIOError:
            return None

    def end_writing(self) -> None:
        self._socket.shutdown(socket.SHUT_WR)

    def close(self) -> None:
        """Close this process's descriptor. A parent's copy is not affected."""
        if self.fileno() >= 0:
            self._socket.close()


class FileTransport:
    is_file = True
    has_output = False

    def __init__(self, path: str, *, forked: bool) -> None:
        """Open `path`. A forked child, and a client that finds the file in use, add their pid to its name."""
        pid = str(os.getpid())
        wanted = path.replace("{pid}", pid)
        is_the_parents = forked and "{pid}" not in path
        self._descriptor = -1
        if not is_the_parents and self._claim(wanted):
            return
        stem, suffix = os.path.splitext(wanted)
        candidate, number = f"{stem}.{pid}{suffix}", 1
        while not self._claim(candidate):
            number += 1
            candidate = f"{stem}.{pid}-{number}{suffix}"

    def _claim(self, path: str) -> bool:
        """Open the file and empty it, unless another client has it."""
        self._descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_NONBLOCK, 0o666)
        if not stat.S_ISREG(os.fstat(self._descriptor).st_mode):
            return True
        try:
            fcntl.flock(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            self.close()
            return False
        except OSError:
            pass  # The file system has no locks.
        os.ftruncate(self._descriptor, 0)
        return True

    def write(self, data: memoryview) -> int:
        try:
            return os.write(self._descriptor, data)
        except BlockingIOError:
            poll = _native.poll()
            poll.register(self._descriptor, select.POLLOUT)
            poll.poll(WRITE_WAIT * 1000)
            return 0

    def close(self) -> None:
        descriptor, self._descriptor = self._descriptor, -1
        if descriptor >= 0:
            _native.close(descriptor)


Transport = SocketTransport | FileTransport
