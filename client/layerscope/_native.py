"""The system's own threads and waits. gevent replaces them with ones that run only while the application yields."""

import importlib
import sys
from typing import Any


def _original(module: str, name: str) -> Any:
    """What is taken before gevent patches is the original anyway."""
    patcher = sys.modules.get("gevent.monkey")
    return patcher.get_original(module, name) if patcher else getattr(importlib.import_module(module), name)


start_thread, thread_id, RLock = (_original("_thread", name) for name in ("start_new_thread", "get_ident", "RLock"))
poll, close = _original("select", "poll"), _original("os", "close")
