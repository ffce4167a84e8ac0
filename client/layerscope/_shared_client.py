"""What instrumented models and sessions default to. They share one client, so that a process is one recording."""

import os

from layerscope._client import Client, connect

_clients: dict[None, Client] = {}


def shared_client() -> Client:
    """It closes when the process ends."""
    if not _clients:
        client = connect()
        if _clients.setdefault(None, client) is not client:
            client.close(0)  # Another thread was quicker.
    return _clients[None]


def wants_connections() -> bool | None:
    """None unless the environment says."""
    given = os.environ.get("LAYERSCOPE_CONNECTIONS", "").strip().lower()
    return given not in ("0", "false", "no", "off") if given else None
