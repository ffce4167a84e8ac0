"""How connections are treated, by a collector or a relay."""

import ssl
from dataclasses import dataclass, field

from layerscope_server.store.appender import SEGMENT_BYTES
from layerscope_server.store.folder import Store

MAX_CONNECTIONS = 2000
HANDSHAKE_SECONDS = 10.0


@dataclass(frozen=True, slots=True, kw_only=True)
class Admission:
    """Who may connect, and what each recording starts with."""

    counter_period_us: int = 100_000
    """0 selects no counters. Arm NN waits out one period when it exits."""
    tags: dict[str, str] = field(default_factory=dict)
    token: str | None = field(default=None, repr=False)
    """Asked of every TCP peer."""
    tls: ssl.SSLContext | None = None
    max_connections: int = MAX_CONNECTIONS
    handshake_seconds: float = HANDSHAKE_SECONDS


@dataclass(frozen=True, slots=True)
class Settings:
    """A collector's options: where its recordings go, and for how long they stay."""

    store: Store
    admission: Admission = field(default_factory=Admission)
    segment_bytes: int = SEGMENT_BYTES
    max_bytes: int | None = None
    max_seconds: float | None = None
    archive: str | None = None
    """Its URL."""
    log_format: str = "text"
