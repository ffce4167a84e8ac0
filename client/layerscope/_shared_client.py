"""What instrumented models and sessions default to. They share one client, so that a process is one recording."""

import os
import threading
from contextvars import ContextVar

from layerscope._client import Client, connect
from layerscope._spans.kernel import Span

_shared: Client | None = None
_connecting = threading.RLock()
serving: ContextVar[tuple[Client, Span] | None] = ContextVar("layerscope HTTP request", default=None)


def shared_client() -> Client:
    """It closes when the process ends."""
    global _shared
    with _connecting:  # A second client would leave an empty recording behind.
        _shared = _shared or connect()
    return _shared


def _renew_lock() -> None:
    global _connecting
    _connecting = threading.RLock()


os.register_at_fork(after_in_child=_renew_lock)


def wants(feature: str) -> bool | None:
    """None unless the environment says, as in `LAYERSCOPE_CONNECTIONS=0`."""
    given = os.environ.get(f"LAYERSCOPE_{feature.upper()}", "").strip().lower()
    return given not in ("0", "false", "no", "off") if given else None
