"""Where a collector listens, as users write it. This imports no `construct`."""

from typing import NamedTuple

DEFAULT_PORT = 7317
ARMNN_SOCKET = b"\0gatord_namespace".ljust(108, b"\0")
"""The abstract socket that Arm NN connects to. The padding is part of the name."""

_TLS_SCHEME = "tls://"
_NOT_IN_HOSTS = set("/ \0[]")


class TcpAddress(NamedTuple):
    host: str
    port: int
    tls: bool = False

    def __str__(self) -> str:
        host = f"[{self.host}]" if ":" in self.host else self.host
        return f"{_TLS_SCHEME if self.tls else ''}{host}:{self.port}"


def parse_tcp_address(text: str, forms: str = "HOST:PORT, [IPV6]:PORT and tls://HOST:PORT") -> TcpAddress:
    """Raises `ValueError`. Its message lists `forms`, for a caller that takes other addresses too."""
    stripped = text.strip()
    host, _, port = stripped.removeprefix(_TLS_SCHEME).rpartition(":")
    bracketed = host.startswith("[") and host.endswith("]")
    if bracketed:
        host = host[1:-1]
    if not host or _NOT_IN_HOSTS.intersection(host) or (":" in host and not bracketed):
        raise ValueError(f"the address {text!r} is none of {forms}")
    is_number = port.isascii() and port.isdigit() and len(port) <= 5
    if not is_number or not 0 < int(port) < 1 << 16:
        raise ValueError(f"the address {text!r} needs a port from 1 to 65535, not {port!r}")
    return TcpAddress(host, int(port), tls=stripped.startswith(_TLS_SCHEME))
