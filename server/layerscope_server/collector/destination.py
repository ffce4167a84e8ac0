"""What a connection and the service behind it, a collector or a relay, may ask of each other."""

from typing import Protocol

import trio

from layerscope_protocol.link import LinkDecline
from layerscope_protocol.packets import Command
from layerscope_server.collector.sinks import Sink
from layerscope_server.store.manifest import Manifest


class Sender(Protocol):
    """A connection, as its destination sees it."""

    sink: Sink | None
    released: trio.Event
    """Set once it has no sink, and never will."""

    def send(self, command: Command | LinkDecline) -> None:
        """Pass a user's command to the runtime."""

    def interrupt(self, cause: str) -> None:
        """Close a connection that is not fragile. A linked peer may resume."""

    def refuse(self, reason: str) -> None:
        """End the recording as a fault."""


class Destination(Protocol):
    """Decides whether a stream may be recorded, and gives it a sink."""

    accepts_links: bool

    def admit_new(self, sender: Sender, manifest: Manifest) -> bool:
        """For a TCP peer, at once: True if its stream is new and there is room for it."""

    async def open_sink(self, sender: Sender, manifest: Manifest, opening: bytes, confirmed: int) -> Sink:
        """For a stream whose metadata packet is `opening`. Raises `RefusedError` or `OSError`."""

    def release(self, sender: Sender, sink: Sink) -> None:
        """The sender has finished with it."""

    def count(self, event: str) -> None:
        """For the metrics."""
