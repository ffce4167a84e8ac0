"""Where a client sends: the forms of an address."""

import os
from typing import NamedTuple

from layerscope_protocol.addresses import ARMNN_SOCKET, DEFAULT_PORT, TcpAddress, parse_tcp_address

DEFAULT_ADDRESS = f"127.0.0.1:{DEFAULT_PORT}"


class ArmnnAddress(NamedTuple):
    name: bytes = ARMNN_SOCKET

    def __str__(self) -> str:
        return "Arm NN's socket"


class FileAddress(NamedTuple):
    path: str

    def __str__(self) -> str:
        return self.path


Address = TcpAddress | ArmnnAddress | FileAddress


def parse_address(address: str | os.PathLike[str]) -> Address:
    if isinstance(address, os.PathLike):
        return FileAddress(os.path.abspath(address))
    if not isinstance(address, str):
        raise TypeError(f"an address is a string such as {DEFAULT_ADDRESS!r}, or a path, not {address!r}")
    if address == "armnn":
        return ArmnnAddress()
    if address.startswith("file:"):
        if address == "file:":
            raise ValueError("the address 'file:' has no path")
        # Absolute, because a forked child opens its file later, perhaps from another directory.
        return FileAddress(os.path.abspath(address.removeprefix("file:")))
    return parse_tcp_address(address, forms="HOST:PORT, [IPV6]:PORT, tls://HOST:PORT, armnn and file:PATH")
