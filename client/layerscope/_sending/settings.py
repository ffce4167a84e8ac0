"""The token, tags and trusted certificates, from arguments and the environment. Only a bad argument raises."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import TYPE_CHECKING

from layerscope._log import Warnings
from layerscope._sending.address import Address
from layerscope_protocol.addresses import TcpAddress
from layerscope_protocol.tags import check_tags, parse_tags

if TYPE_CHECKING:
    from layerscope._sending.tls import Trust

MAX_TOKEN = 1024
"""Characters. With the most tags, a hello then fits the collector's limit."""


class LinkSettings:
    """What a client shows to a collector, and expects of it. Not a tuple, whose `repr` would show the token."""

    def __init__(self, token: str | None, tags: Mapping[str, str] | None, ca_file: str | os.PathLike[str] | None):
        if token is not None and not (isinstance(token, str) and len(token) <= MAX_TOKEN):
            raise ValueError(f"token must be a string of {MAX_TOKEN} characters at most")
        tags = {} if tags is None else tags
        if not isinstance(tags, Mapping) or not all(isinstance(each, str) for each in (*tags, *tags.values())):
            raise ValueError(f"tags must be a mapping of strings to strings, not {tags!r}")
        if not isinstance(ca_file, str | os.PathLike | None):
            raise ValueError(f"ca_file must be a path, not {ca_file!r}")
        self.token = token or ""
        self.tags = tuple(check_tags(tags.items()).items())
        self.trust: Trust | None = None
        self._has_token = token is not None
        self._ca_file = ca_file

    def complete(self, address: Address) -> bool:
        """Add the environment's part, and say whether the address can be used."""
        self._add_token(os.environ.get("LAYERSCOPE_TOKEN", "").strip())
        try:
            from_environment = parse_tags(os.environ.get("LAYERSCOPE_TAGS", ""))
            merged = check_tags([*from_environment.items(), *self.tags])
            self.tags = tuple(merged.items())
        except ValueError as error:
            Warnings().once("LAYERSCOPE_TAGS is ignored: %s", error)
        return self._add_trust(address) if isinstance(address, TcpAddress) else True

    def _add_token(self, token: str) -> None:
        if self._has_token:
            return
        if len(token) > MAX_TOKEN:
            Warnings().once("LAYERSCOPE_TOKEN is ignored: it has over %d characters", MAX_TOKEN)
        else:
            self.token = token

    def _add_trust(self, address: TcpAddress) -> bool:
        ca_file = self._ca_file
        if ca_file is None:
            ca_file = os.environ.get("LAYERSCOPE_TLS_CA") or None
        if not address.tls:
            if ca_file is not None:
                Warnings().once("%s is not encrypted, though a CA file is given: write tls://%s", address, address)
            return True
        try:
            from layerscope._sending.tls import Trust

            self.trust = Trust(ca_file)
        except (ImportError, OSError, ValueError) as error:
            if self._ca_file is not None:
                raise ValueError(f"ca_file must be a file of PEM certificates, not {ca_file!r}: {error}") from error
            culprit = "LAYERSCOPE_TLS_CA" if ca_file else "TLS"
            Warnings().once("switched off, because %s cannot be used: %s", culprit, error)
            return False
        return True
