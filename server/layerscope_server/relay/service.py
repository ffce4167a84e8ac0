"""The relay: a spool and a forwarder for each runtime, and for each spool that an earlier relay left."""

import contextlib
import fcntl
import shutil
import socket
from collections.abc import Iterator
from pathlib import Path

import trio

from layerscope_protocol.link import LinkDecline, Refusal
from layerscope_protocol.packets import Command
from layerscope_server import text
from layerscope_server.collector.acceptor import Acceptor
from layerscope_server.collector.destination import Sender
from layerscope_server.collector.refusals import RefusedError
from layerscope_server.collector.settings import Admission
from layerscope_server.collector.sinks import Sink
from layerscope_server.errors import InputError
from layerscope_server.logs import log
from layerscope_server.relay.forwarder import Forwarder, Upstream
from layerscope_server.relay.spool import OVERHEAD, Spool, SpoolBudget
from layerscope_server.store.files import locked
from layerscope_server.store.manifest import Manifest

PARTING_SECONDS = 5.0
"""How long a relay that is stopping goes on forwarding."""


@contextlib.contextmanager
def claim_spool_folder(folder: Path) -> Iterator[None]:
    folder.mkdir(0o700, parents=True, exist_ok=True)
    with contextlib.ExitStack() as stack:
        try:
            stack.enter_context(locked(folder, fcntl.LOCK_EX | fcntl.LOCK_NB))
        except BlockingIOError:
            raise InputError(f"another relay is using {folder}; give this one its own --spool") from None
        yield


class Relay:
    """The `Destination` that appends each stream to a spool, and forwards the spools."""

    accepts_links = False

    def __init__(
        self, listeners: list[socket.socket], admission: Admission, upstream: Upstream, folder: Path, spool_bytes: int
    ) -> None:
        self.acceptor = Acceptor(listeners, admission, self)
        self._upstream, self._folder, self._budget = upstream, folder, SpoolBudget(spool_bytes)
        self._forwarders: dict[str, Forwarder] = {}
        self._leftovers = sorted(self._load_spools(), key=lambda spool: spool.manifest.started_unix_ns)

    def _load_spools(self) -> Iterator[Spool]:
        for path in self._folder.glob("*/definitions.bin"):
            if not path.with_name("spool.json").exists():
                if not path.stat().st_size:
                    shutil.rmtree(path.parent)  # the relay was killed while making it
                continue
            try:
                yield Spool.load(path.parent, self._budget)
            except (InputError, OSError, KeyError, TypeError, ValueError) as error:
                log.error("%s is left as it is, as it cannot be read: %s", path.parent, error)

    async def run(self) -> None:
        async with trio.open_nursery() as self._forwarding:
            if self._leftovers:
                log.info("sending %s that an earlier relay left", text.plural(len(self._leftovers), "spool"))
            for spool in self._leftovers:
                forwarder = self._start_forwarding(spool, None)
                forwarder.complete = True
            self._leftovers.clear()
            await self.acceptor.run()
            for forwarder in self._forwarders.values():
                forwarder.hurry()
            self._forwarding.cancel_scope.relative_deadline = PARTING_SECONDS
        if self._forwarders:
            log.warning("%s will be sent at the next start", text.plural(len(self._forwarders), "spool"))

    def _start_forwarding(self, spool: Spool, sender: Sender | None) -> Forwarder:
        def pass_back(command: Command | LinkDecline) -> None:
            if sender and sender.sink:
                sender.send(command)

        async def forward() -> None:
            try:
                await forwarder.run()
            except Exception:
                log.exception("%s: forwarding failed, and waits for the next start", spool.id)
                return
            spool.remove()
            del self._forwarders[spool.id]
            log.info("%s: delivered", spool.id)

        forwarder = self._forwarders[spool.id] = Forwarder(spool, self._upstream, pass_back)
        self._forwarding.start_soon(forward)
        return forwarder

    def admit_new(self, sender: Sender, manifest: Manifest) -> bool:
        return False  # it has no TCP peers

    async def open_sink(self, sender: Sender, manifest: Manifest, opening: bytes, confirmed: int) -> Sink:
        self.acceptor.admit(sender)
        if not self._budget.has_room(OVERHEAD + 2 * len(opening)):
            await self._note_refusal()
            raise RefusedError(Refusal.LATER, "the spool is too full to take another runtime")
        spool = Spool(self._folder, manifest, opening, self._budget)
        try:
            await trio.to_thread.run_sync(spool.create)
        except OSError:
            spool.remove()
            raise
        self._start_forwarding(spool, sender)
        return spool

    async def _note_refusal(self) -> None:
        """The runtime gets no recording, so the newest one that waits takes the news to the collector."""
        if forwarder := next(reversed(self._forwarders.values()), None):
            forwarder.spool.note_refusal()
            with contextlib.suppress(OSError):
                await trio.to_thread.run_sync(forwarder.spool.save_manifest)

    def release(self, sender: Sender, sink: Sink) -> None:
        self.acceptor.release(sender)
        self._forwarders[sink.id].complete = True

    def count(self, event: str) -> None:
        """A relay has no metrics. Its log has a line for each of these."""
