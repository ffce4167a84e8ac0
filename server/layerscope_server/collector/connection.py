"""One runtime's connection: the handshake, appending, and never hanging up on Arm NN."""

import contextlib
import math

import trio

from layerscope_protocol import link
from layerscope_protocol.dialect import is_early_release
from layerscope_protocol.errors import RemoteProtocolError
from layerscope_protocol.framing import RawPacket
from layerscope_protocol.handshake import Arrival, CollectorEnd
from layerscope_protocol.labels import ARMNN_INFO, CLIENT_INFO
from layerscope_protocol.packets import Command, DeactivateTimeline, PeriodicSelection, RequestDirectory
from layerscope_server import text
from layerscope_server.collector.commanded import PAUSED, save_commands
from layerscope_server.collector.counters import SAMPLING_STOPPED, CounterChoice
from layerscope_server.collector.destination import Destination
from layerscope_server.collector.hello import Answer, bytes_owed, check_token, describe_sender
from layerscope_server.collector.link_session import LinkSession
from layerscope_server.collector.local_machine import note_this_machine
from layerscope_server.collector.peer_socket import PeerSocket
from layerscope_server.collector.refusals import RefusedError, as_refusal, first_error, metric_for
from layerscope_server.collector.settings import Admission
from layerscope_server.collector.sinks import Sink, sync_limiter
from layerscope_server.logs import log
from layerscope_server.store.appender import Appender
from layerscope_server.store.manifest import Ending, Manifest

PARTING_SECONDS = 1.0
"""How long a peer that may be hung up on is still read, once the collector stops or has refused it."""
_CHORE_SECONDS = 0.25
_IDLE_SECONDS = 10.0


class Connection:
    """`serve` takes it from the handshake to the close. Its destination sees it as a `Sender`."""

    def __init__(
        self, stream: trio.abc.Stream, *, peer: str, local: bool, admission: Admission, destination: Destination
    ) -> None:
        self.name = peer
        self.sink: Sink | None = None
        self.socket = PeerSocket(stream)
        self.released = trio.Event()
        self._peer, self._local = peer, local
        self._admission, self._destination = admission, destination
        self._end = CollectorEnd(accept_link=destination.accepts_links)
        self._link: LinkSession | None = None
        self._counters = CounterChoice(admission.counter_period_us)
        self._unanswered_directory: RawPacket | None = None
        self._unsaved_commands: list[Command] = []
        self._chores = trio.Event()
        self._reading = trio.CancelScope()
        self._stopping = False
        self._interruption: str | None = None
        self._refusal: RefusedError | None = None

    @property
    def _is_armnn(self) -> bool:
        return not self._end.linked and self._end.metadata is not None and self._end.metadata.info == ARMNN_INFO

    @property
    def fragile(self) -> bool:
        """Whether closing could kill the peer: Arm NN aborts, or dies of SIGPIPE. So could a bridge to it."""
        end = self._end
        if not self._local:
            return self._is_armnn and self._admission.token is None
        if end.metadata:
            return not end.linked and end.metadata.info != CLIENT_INFO
        speaks_another_protocol = end.error is not None and end.framer.order is None
        return not speaks_another_protocol

    def send(self, command: Command | link.LinkDecline) -> None:
        if isinstance(command, link.LinkDecline):
            return self.socket.queue(self._end.send(command))
        if isinstance(command, PeriodicSelection):
            self._counters.leave_to_user()
        self._queue_command(command)

    def _queue_command(self, command: Command) -> None:
        self.socket.queue(self._end.send(command))
        if isinstance(command, PeriodicSelection) and self.sink:
            self.sink.manifest.counters_chosen = True
            self.sink.manifest_changed = True
        if isinstance(self.sink, Appender):  # a relay only passes on what its collector has saved
            self._unsaved_commands.append(command)
            self._chores.set()
            if isinstance(command, DeactivateTimeline) and PAUSED not in self.sink.manifest.notes:
                self.sink.manifest.notes.append(PAUSED)
                self.sink.manifest_changed = True

    def stop(self) -> None:
        """The collector is stopping. Ask the peer to leave, unless it is fragile."""
        self._stopping = True
        self._set_deadline()

    def interrupt(self, cause: str) -> None:
        self._interruption = cause
        self._reading.cancel()

    def refuse(self, reason: str) -> None:
        self._refusal = RefusedError(link.Refusal.NEW_STREAM, reason)
        self._reading.cancel()

    def _set_deadline(self) -> None:
        if self.fragile or (self.sink and not self._stopping):
            self._reading.deadline = math.inf
        elif self._stopping:
            self._reading.relative_deadline = PARTING_SECONDS
            if self.sink and not self._link:
                self.socket.queue_eof()
        else:
            self._reading.relative_deadline = self._admission.handshake_seconds

    async def serve(self) -> None:
        log.info("%s: connected", self.name)
        try:
            try:
                await self._record()
                return
            except Exception as error:
                refusal = self._log_failure(error)
            finally:
                self.released.set()
            await self._part_after_refusal(refusal)
        finally:
            await self.socket.close()

    def _log_failure(self, error: BaseException) -> RefusedError:
        refusal = as_refusal(error)
        cause = first_error(error)
        expected = isinstance(cause, RefusedError | RemoteProtocolError | OSError)
        log.warning("%s: %s", self.name, refusal, exc_info=None if expected else cause)
        self._destination.count(metric_for(error))
        return refusal

    async def _part_after_refusal(self, refusal: RefusedError) -> None:
        if self.fragile:
            log.info("%s: draining: what it sends is discarded, as closing could kill it", self.name)
            if self._counters.sampling:
                await self.socket.send(self._end.send(PeriodicSelection()))
            await self.socket.drain()
        elif self._end.linked:
            await self._say_last(self._end.send(link.LinkRefuse(refusal.refusal, str(refusal))))
        log.info("%s: closed", self.name)

    async def _say_last(self, packets: bytes) -> None:
        await self.socket.send(packets)
        # Closing with bytes unread resets the connection, and the peer might never see those packets.
        with trio.move_on_after(PARTING_SECONDS):
            await self.socket.drain()

    async def _record(self) -> None:
        ending, fault, farewell = Ending.STOPPED, None, b""
        try:
            with self._reading:
                self._set_deadline()
                if arrival := await self._shake_hands():
                    await self._receive_stream(arrival)
            if self._refusal:
                raise self._refusal
            if not self.sink:
                log.warning("%s: closed: %s", self.name, self._why_no_handshake())
            elif self._link:
                ending, farewell = await self._end_link(self._link)
            elif self.fragile or not self._stopping:
                ending = Ending.CLOSED
        except Exception as error:
            refusal = as_refusal(error)
            if self._link and refusal.refusal == link.Refusal.LATER:
                ending = Ending.DISCONNECTED  # its sender may resume
            else:
                ending, fault = Ending.FAULT, str(refusal)
            raise
        finally:
            await self._finish(ending, fault)
        if farewell and not self._interruption:
            self.released.set()
            await self._say_last(farewell)

    async def _end_link(self, session: LinkSession) -> tuple[Ending, bytes]:
        """Gives how the recording ends, and the packets to send once it has."""
        confirmation = await session.confirmation()
        if session.ended:
            return Ending.CLOSED, confirmation + self._end.send(link.LinkEnd())
        ending = Ending.STOPPED if self._stopping else Ending.DISCONNECTED
        return ending, confirmation

    def _why_no_handshake(self) -> str:
        if self._interruption:
            return self._interruption
        if self.socket.tls_error:
            return f"TLS failed: {self.socket.tls_error}"
        waited = self._reading.cancelled_caught and not self._stopping
        when = f"in {self._admission.handshake_seconds:g} s" if waited else "before the end"
        missing = "hello" if self._end.metadata else "stream metadata"
        return str(RemoteProtocolError(self.socket.received, f"no {missing} came {when}"))

    async def _shake_hands(self) -> Arrival | None:
        """Gives what came with the handshake's last packet, or None if the peer left first."""
        while data := await self.socket.receive():
            arrival = self._end.receive(data)
            if arrival.hello or (arrival.reply and not self._end.linked):
                with trio.CancelScope(shield=True):
                    await self._admit(arrival)
                return arrival
            if self._end.error:
                raise self._end.error
            if arrival.reply:
                await self.socket.send(arrival.reply)
        return None

    async def _admit(self, arrival: Arrival) -> None:
        """Open the stream's sink, and end the handshake."""
        end, hello = self._end, arrival.hello
        assert end.metadata
        self._reading.deadline = math.inf
        check_token(None if self._local else self._admission.token, hello)
        manifest = Manifest.for_connection(end.metadata, self._peer, end.layout.order, self._admission.tags)
        if hello:
            describe_sender(manifest, hello)
        elif manifest.is_local:
            await note_this_machine(manifest)
        answer = Answer(self.socket, end, arrival)
        confirmed = bytes_owed(hello, end.opening)
        try:
            # TCP holds a sender back until the recording is open. Arm NN's socket would overflow instead.
            if not self._local and not confirmed and self._destination.admit_new(self, manifest):
                await answer.send(len(end.opening))
            self.sink = sink = await self._destination.open_sink(self, manifest, end.opening, confirmed)
        finally:
            if not hello:  # even with no recording, or Arm NN would hold up its application for 3 s
                await answer.send(0)
        self.name, resumed_at = sink.id, sink.size
        if hello:
            await self._start_link(sink, answer)
        if hello and hello.opening:
            self._counters.leave_to_user()  # the relay chooses them, as only it can react in time
        elif resumed_at and not sink.manifest.counters_chosen and self._admission.counter_period_us:
            self._queue_command(RequestDirectory())  # the last collector died before it could select any
        self._set_deadline()
        if resumed_at:
            log.info("%s: resuming %s at byte %d", self._peer, sink.id, resumed_at)
        else:
            runtime = f"{manifest.process}, pid {manifest.pid}, {manifest.software}"
            log.info("%s: recording %s: %s", self._peer, sink.id, runtime)

    async def _start_link(self, sink: Sink, answer: Answer) -> None:
        assert isinstance(sink, Appender)  # a relay accepts no links
        self._link = LinkSession(self.socket, self._end, sink)
        if sink.size == 0:
            sink.append(self._end.opening)
        elif answer.sent:  # the sender was told that its stream is new
            raise RefusedError(link.Refusal.LATER, "another collector has just begun this recording")
        await answer.send(sink.size)

    async def _receive_stream(self, arrival: Arrival) -> None:
        sink = self.sink
        assert sink
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self.socket.write_queued)
            nursery.start_soon(self._do_chores, sink)
            if self._link:
                nursery.start_soon(self._link.keep_confirming)
                nursery.start_soon(self._give_up_on_silence, self._link)
            while self._append(arrival, sink) and (data := await self.socket.receive()):
                arrival = self._end.receive(data)
            nursery.cancel_scope.cancel()

    def _append(self, arrival: Arrival, sink: Sink) -> bool:
        """Says whether more may come."""
        end = self._end
        for packets in arrival.capture:
            sink.append(packets)
        if end.error:
            raise end.error
        if self._link:
            self._link.take_link_packets(arrival)
        if self._is_armnn and self._counters.must_stop(trio.current_time(), end.framer.packet_count):
            log.warning("%s: %s", self.name, SAMPLING_STOPPED)
            sink.manifest.notes.append(SAMPLING_STOPPED)
            self._queue_command(PeriodicSelection())
        if arrival.counter_directory and end.metadata and not is_early_release(end.metadata):
            self._unanswered_directory = arrival.counter_directory
        if self._unanswered_directory or sink.manifest_changed:
            self._chores.set()
        return not (self._link and self._link.ended)

    async def _give_up_on_silence(self, session: LinkSession) -> None:
        await session.wait_for_silence()
        self.interrupt(f"silent for {link.SILENCE_SECONDS:g} s")

    async def _do_chores(self, sink: Sink) -> None:
        """What can wait, at a rate that the peer cannot raise."""
        while True:
            with trio.move_on_after(_IDLE_SECONDS):
                await self._chores.wait()
            self._chores = trio.Event()
            directory, self._unanswered_directory = self._unanswered_directory, None
            if directory and (selection := self._counters.for_directory(directory, self._end.layout)):
                self._queue_command(selection)
            sink.seal_if_due()
            await self._save_commands(sink)
            await trio.sleep(_CHORE_SECONDS)
            if sink.manifest_changed and not self._link:  # a link saves it with each confirm
                with contextlib.suppress(OSError):  # appending will find out whether the disk is really full
                    await trio.to_thread.run_sync(sink.save_manifest, limiter=sync_limiter())

    async def _save_commands(self, sink: Sink) -> None:
        if self._unsaved_commands and isinstance(sink, Appender):
            commands, self._unsaved_commands = self._unsaved_commands, []
            with contextlib.suppress(OSError):  # only the viewer reads them
                await trio.to_thread.run_sync(save_commands, sink.recording, commands, limiter=sync_limiter())

    async def _finish(self, ending: Ending, fault: str | None) -> None:
        if not (sink := self.sink):
            return
        self.sink = None
        try:
            # A linked peer sends the whole of that packet again.
            if not fault and not self._link and (cut_off := self._end.framer.cut_off()):
                log.warning("%s: %s", self.name, cut_off)
                with contextlib.suppress(OSError):
                    sink.append(self._end.framer.pending)
            with trio.CancelScope(shield=True):
                await self._save_commands(sink)
                await trio.to_thread.run_sync(sink.finish, ending, fault, limiter=sync_limiter())
        finally:
            sink.close()
            self._destination.release(self, sink)
        if not fault:
            cause = f": {self._interruption}" if self._interruption else ""
            log.info("%s: %s after %s%s", self.name, ending, text.size(sink.size), cause)
