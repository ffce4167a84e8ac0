"""The collector: keeps each stream in the store, with an indexer, an archiver and a web server beside it."""

import contextlib
import functools
import json
import socket
from collections.abc import Callable, Sequence
from typing import Any

import trio

from layerscope_protocol.link import Refusal
from layerscope_server.collector.acceptor import Acceptor
from layerscope_server.collector.children import ChildProcess
from layerscope_server.collector.destination import Sender
from layerscope_server.collector.refusals import RefusedError
from layerscope_server.collector.settings import Settings
from layerscope_server.collector.sinks import Sink
from layerscope_server.collector.status import CollectorStatus
from layerscope_server.errors import InputError
from layerscope_server.logs import log
from layerscope_server.store.appender import Appender, CannotResumeError
from layerscope_server.store.commands import take_commands
from layerscope_server.store.manifest import Manifest
from layerscope_server.store.recording import Recording

_COMMAND_POLL_SECONDS = 0.1
_STATUS_SECONDS = 0.5
_LAST_ARCHIVING_SECONDS = 30.0  # a backlog or a silent object store must not keep the collector from stopping

_KEEPING_MEMORY = {"MALLOC_MMAP_THRESHOLD_": "4000000", "MALLOC_TRIM_THRESHOLD_": "32000000"}
"""glibc would hand each batch of the indexer's back to the system, and fresh pages cost a fifth of its time."""


class Collector:
    """The `Destination` that appends each stream to the store, and tells its child processes what is new."""

    accepts_links = True

    def __init__(
        self,
        listeners: list[socket.socket],
        settings: Settings,
        on_recorded: Callable[[Recording], None] = lambda _: None,
        *,
        http: Sequence[socket.socket] = (),
        web_settings: dict[str, Any] | None = None,
    ) -> None:
        self.acceptor = Acceptor(listeners, settings.admission, self)
        self._settings, self._on_recorded = settings, on_recorded
        self._status = CollectorStatus()
        self._writers: dict[str, Sender] = {}
        """By id, the connection that is appending to each live recording."""
        self._streams: dict[str, Sender] = {}
        """By digest, the connection that has each resumable stream, or is next to."""
        self._opening = trio.CapacityLimiter(2)  # in a crowd, handshakes get the rest of the GIL
        shared = {name: getattr(settings, name) for name in ("max_bytes", "max_seconds", "log_format", "archive")}
        shared["store"] = str(settings.store.path)
        self._archiver: ChildProcess | None = None
        self._archive_failing = False
        if settings.archive:
            self._archiver = ChildProcess(
                "archiver", "layerscope_server.upkeep.archiver", shared, on_line=self._on_archived
            )
            shared = shared | {"max_bytes": None, "max_seconds": None}  # the archiver prunes, as it knows what is safe
        self._indexer = ChildProcess(
            "indexer", "layerscope_server.upkeep.indexer", shared, on_line=self._on_indexed, environment=_KEEPING_MEMORY
        )
        descriptors = [listener.fileno() for listener in http]
        web_settings = {
            "log_format": settings.log_format,
            "descriptors": descriptors,
            "store": str(settings.store.path),
            **(web_settings or {}),
        }
        self._web = (
            ChildProcess("web server", "layerscope_server.viewer.server", web_settings, descriptors=descriptors)
            if http
            else None
        )

    def stop(self) -> None:
        """Let `run` return once no runtime could be harmed, and all is indexed. Cancelling it does not wait."""
        self.acceptor.stopping.set()

    async def run(self) -> None:
        async with trio.open_nursery() as archiving:
            if self._archiver:
                archiving.start_soon(self._archiver.run)
            await self._collect()
            if self._archiver:
                self._archiver.finish()
                archiving.cancel_scope.relative_deadline = _LAST_ARCHIVING_SECONDS
        if archiving.cancel_scope.cancelled_caught:
            log.warning("archiving took too long; the next collector, or `layerscope archive`, will send the rest")

    async def _collect(self) -> None:
        async with trio.open_nursery() as outer:
            outer.start_soon(self._indexer.run)
            async with trio.open_nursery() as background:
                background.start_soon(self._pass_commands)
                if self._web:
                    background.start_soon(self._web.run)
                    background.start_soon(self._publish_status, self._web)
                await self.acceptor.run()
                background.cancel_scope.cancel()
            self._indexer.finish()

    def count(self, event: str) -> None:
        self._status.count(event)

    def admit_new(self, sender: Sender, manifest: Manifest) -> bool:
        digest = manifest.stream_digest
        if digest and (digest in self._streams or self._settings.store.recording_for(digest).path.exists()):
            return False
        self.acceptor.admit(sender)
        return True

    async def open_sink(self, sender: Sender, manifest: Manifest, opening: bytes, confirmed: int) -> Sink:
        digest = manifest.stream_digest
        try:
            if digest:
                await self._displace(digest, sender)
            self.acceptor.admit(sender)
            settings = self._settings
            make = functools.partial(
                Appender, settings.store, manifest, self._on_sealed, settings.segment_bytes, confirmed=confirmed
            )
            appender = await trio.to_thread.run_sync(make, limiter=self._opening)
        except BaseException as error:
            self._forget(sender, digest)
            if isinstance(error, CannotResumeError | InputError):
                raise RefusedError(Refusal.NEW_STREAM, f"cannot resume: {error}") from None
            raise
        self._writers[appender.id] = sender
        self._status.opened(appender.id, appender.manifest, appender.size)
        if appender.size:
            self.count("resume")
            self._indexer.send(appender.id)  # for what a killed collector left
        return appender

    async def _displace(self, digest: str, sender: Sender) -> None:
        """The sender knows that its old connection is dead before we do."""
        previous = self._streams.get(digest)
        self._streams[digest] = sender
        if previous:
            previous.interrupt("it has connected again")
            await previous.released.wait()

    def _forget(self, sender: Sender, digest: str | None) -> None:
        self.acceptor.release(sender)
        if digest and self._streams.get(digest) is sender:
            del self._streams[digest]

    def release(self, sender: Sender, sink: Sink) -> None:
        self._forget(sender, sink.manifest.stream_digest)
        del self._writers[sink.id]
        self._status.sealed(sink.id, sink.size)
        self._status.closed(sink.id)
        self._indexer.send(sink.id)
        self._on_recorded(self._settings.store.recording(sink.id))

    def _on_sealed(self, recording: Recording) -> None:
        if sink := self._writers[recording.id].sink:
            self._status.sealed(recording.id, sink.size)
        self._indexer.send(recording.id)

    def _on_indexed(self, progress: dict[str, Any]) -> None:
        self._status.indexed(progress["id"], progress["end"])
        for name in "spans", "evicted":
            self._status.count(name, progress.get(name, 0))
        if progress.get("over_limit") and (sender := self._writers.get(progress["id"])):
            sender.refuse(progress["over_limit"])
        if self._archiver:
            self._archiver.send(progress["id"])

    def _on_archived(self, progress: dict[str, Any]) -> None:
        self._status.count("archived_bytes", progress.get("bytes", 0))
        self._archive_failing = progress.get("failing", False)

    async def _pass_commands(self) -> None:
        while True:
            await trio.sleep(_COMMAND_POLL_SECONDS)
            if self._writers:
                with contextlib.suppress(OSError):  # the sender notices, and says so
                    for recording_id, command in take_commands(self._settings.store, self._writers):
                        self._writers[recording_id].send(command)

    async def _publish_status(self, web: ChildProcess) -> None:
        while True:
            figures = self._status.figures() | {
                "connections": len(self.acceptor.connections),
                "bytes": self.acceptor.bytes_received,
                "indexer_running": self._indexer.running,
                "archive_failing": int(self._archive_failing),
            }
            web.send(json.dumps(figures), key="status")
            await trio.sleep(_STATUS_SECONDS)
