"""The sockets that runtimes connect to."""

import contextlib
import errno
import ipaddress
import socket
import struct
import sys
from collections.abc import Iterator, Sequence
from typing import Any

from layerscope_protocol.addresses import ARMNN_SOCKET, DEFAULT_PORT
from layerscope_server.errors import InputError
from layerscope_server.logs import log

_CREDENTIALS = struct.Struct("iII")  # pid, uid, gid


def parse_address(text: str) -> tuple[str, int]:
    """`HOST:PORT`, `[IPV6]:PORT`, or a port alone on loopback."""
    host, _, port = text.rpartition(":")
    bracketed = host.startswith("[") and host.endswith("]")
    is_port = port.isascii() and port.isdigit() and len(port) <= 5 and int(port) < 1 << 16
    if not is_port or (":" in host and not bracketed):
        raise InputError(f"{text!r} is not an address: write HOST:PORT, such as 127.0.0.1:7317 or [::1]:7317")
    if bracketed:
        host = host[1:-1]
    return host or "127.0.0.1", int(port)


def format_address(address: Any) -> str:
    host, port = address[:2]
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def is_local(sock: socket.socket) -> bool:
    return sock.family == socket.AF_UNIX


def describe_peer(sock: socket.socket, address: Any) -> str:
    if not is_local(sock):
        return format_address(address)
    pid, uid, _ = _CREDENTIALS.unpack(sock.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size))
    return f"local pid {pid} uid {uid}"


def is_loopback(listener: socket.socket) -> bool:
    return is_local(listener) or ipaddress.ip_address(listener.getsockname()[0]).is_loopback


@contextlib.contextmanager
def listening(
    addresses: Sequence[str], *, armnn: bool, beyond_loopback: str | None = None
) -> Iterator[list[socket.socket]]:
    """TCP listeners, then Arm NN's if it can be had. With no addresses, loopback in both families.

    `beyond_loopback`, if given, is the reason to refuse any other address.
    """
    with contextlib.ExitStack() as stack:
        listeners: list[socket.socket] = []
        for address in addresses or [f"127.0.0.1:{DEFAULT_PORT}"]:
            listeners += map(stack.enter_context, _listen_tcp(address, beyond_loopback))
        if not addresses:
            with contextlib.suppress(InputError):  # not every machine has IPv6
                listeners += map(stack.enter_context, _listen_tcp(f"[::1]:{DEFAULT_PORT}", None))
        if armnn:
            try:
                listeners.append(stack.enter_context(listen_for_armnn()))
            except InputError as error:
                log.warning("%s; serving TCP only", error)
        yield listeners


def _listen_tcp(address: str, beyond_loopback: str | None) -> Iterator[socket.socket]:
    host, port = parse_address(address)
    try:
        for family, *_, where in dict.fromkeys(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)):
            if beyond_loopback and not ipaddress.ip_address(where[0]).is_loopback:
                raise InputError(f"will not listen on {address}: {beyond_loopback}")
            listener = socket.create_server(where, family=family, backlog=socket.SOMAXCONN)
            listener.setblocking(False)
            yield listener
    except (OSError, UnicodeError) as error:
        taken = isinstance(error, OSError) and error.errno == errno.EADDRINUSE
        cause = "it is in use, perhaps by another collector" if taken else error
        raise InputError(f"cannot listen on {address}: {cause}") from None


def listen_for_armnn() -> socket.socket:
    if sys.platform != "linux":
        raise InputError("Arm NN's socket exists only on Linux")
    listener = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
    try:
        listener.bind(ARMNN_SOCKET)
        listener.listen(socket.SOMAXCONN)
    except OSError as error:
        listener.close()
        cause = "taken, by gatord, a collector or a relay" if error.errno == errno.EADDRINUSE else f"refused ({error})"
        raise InputError(f"Arm NN's socket @gatord_namespace is {cause}") from None
    return listener
