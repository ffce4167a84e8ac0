"""TLS over the sender's socket. Only a `tls://` address imports this, and with it `ssl`.

OpenSSL works on memory and never sees the socket. So a forked child cannot disturb its parent's session, and one
call encrypts many records, where an `SSLSocket` that is full would wait for the GIL again and again.
"""

import contextlib
import encodings.idna  # noqa: F401 - `ssl` would import it on the sender's thread, where a fork could catch it.
import os
import select
import ssl

from layerscope import _native
from layerscope._sending.address import ArmnnAddress
from layerscope._sending.transports import SocketTransport, UntrustedError, Wait
from layerscope_protocol.addresses import TcpAddress

_SLICE = 1 << 20
"""Bytes encrypted at a time."""
_FORK_WAIT = 1.0
"""Seconds. The longest call, which loads the system's roots, takes a fraction of this."""


class _ForkGuard:
    """OpenSSL runs without the GIL and has global locks. A fork waits for our calls, so that none is copied held."""

    def __init__(self) -> None:
        self.lock = _native.RLock()
        os.register_at_fork(before=self._hold, after_in_parent=self._release, after_in_child=self._renew)

    def _hold(self) -> None:
        self.lock.acquire(timeout=_FORK_WAIT)

    def _release(self) -> None:
        with contextlib.suppress(RuntimeError):
            self.lock.release()

    def _renew(self) -> None:
        self.lock = _native.RLock()


_guard = _ForkGuard()


class Trust:
    """The certificates of `ca_file`, or else the system's, which are slow to load and so are left to the sender."""

    def __init__(self, ca_file: str | os.PathLike[str] | None) -> None:
        self._loaded = ca_file is not None
        with _guard.lock:
            # This protocol checks the certificate and the host name, and needs TLS 1.2 or later.
            self._context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
            if ca_file is not None:
                self._context.load_verify_locations(ca_file)

    def start(self, host: str, incoming: ssl.MemoryBIO, outgoing: ssl.MemoryBIO) -> ssl.SSLObject:
        with _guard.lock:
            if not self._loaded:
                self._context.load_default_certs()
                self._loaded = True
            return self._context.wrap_bio(incoming, outgoing, server_hostname=host)


class TlsTransport(SocketTransport):
    _session: ssl.SSLObject

    def __init__(self, trust: Trust) -> None:
        super().__init__()
        self._trust = trust
        self._encrypted = memoryview(b"")

    @property
    def has_output(self) -> bool:
        return bool(self._encrypted)

    def connect(self, address: TcpAddress | ArmnnAddress, wait: Wait) -> None:
        assert isinstance(address, TcpAddress)
        self._incoming, self._outgoing, self._encrypted = ssl.MemoryBIO(), ssl.MemoryBIO(), memoryview(b"")
        self._session = self._trust.start(address.host, self._incoming, self._outgoing)
        super().connect(address, wait)
        while not self._shake_hands():
            self._send()
            if not wait(self.fileno(), select.POLLOUT if self._encrypted else select.POLLIN):
                raise TimeoutError("the TLS handshake got no answer")
            if not self._take_in():
                raise UntrustedError("the peer hung up in the handshake; is it serving TLS?")

    def write(self, data: memoryview) -> int:
        count = 0
        if data and not self._encrypted:
            with _guard.lock:
                count = self._session.write(data[:_SLICE])
        self._send()
        return count

    def read(self) -> bytes | None:
        still_open = self._take_in()
        data = b""
        # All is decrypted now, because `poll` cannot see what waits in memory.
        with _guard.lock, contextlib.suppress(ssl.SSLWantReadError):
            with contextlib.suppress(ssl.SSLZeroReturnError):
                while piece := self._session.read(4096):
                    data += piece
            still_open = False
        if data:
            return data
        return None if still_open else b""

    def end_writing(self) -> None:
        with _guard.lock, contextlib.suppress(ssl.SSLError):
            self._session.unwrap()
        self._send()
        super().end_writing()

    def _shake_hands(self) -> bool:
        try:
            with _guard.lock:
                self._session.do_handshake()
        except ssl.SSLWantReadError:
            return False
        except ssl.SSLError as error:
            with contextlib.suppress(OSError):
                self._send()  # The alert tells the collector why.
            raise UntrustedError(str(error)) from error
        return True

    def _take_in(self) -> bool:
        """Say whether the peer is still there."""
        if data := super().read():
            self._incoming.write(data)
        return data != b""

    def _send(self) -> None:
        self._encrypted = self._encrypted or memoryview(self._outgoing.read())
        if self._encrypted:
            self._encrypted = self._encrypted[super().write(self._encrypted) :]
