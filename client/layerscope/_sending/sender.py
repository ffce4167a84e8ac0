"""The thread that connects, reconnects, and moves each stream's packets to the transport."""

import contextlib
import logging  # noqa: F401 - Were a warning to import it on this thread, a fork could catch its lock held.
import math
import os
import select
import signal
import socket
import threading
import time

from layerscope._log import Warnings
from layerscope._sending.address import Address, FileAddress
from layerscope._sending.connection import Connection, RefusedError
from layerscope._sending.outbox import SpanLedger
from layerscope._sending.settings import LinkSettings
from layerscope._sending.stream import Stream, StreamSource, process_metadata
from layerscope._sending.transports import WRITE_WAIT, FileTransport, SocketTransport, Transport, UntrustedError
from layerscope_protocol.addresses import TcpAddress
from layerscope_protocol.link import Refusal

TICK = 0.02
"""Seconds between looks at an empty queue. Spans never wake the sender: that would be a system call."""
BUSY_PERIOD = 0.1
"""Seconds between loss reports, and between looks for commands, while the queue has a backlog. Each is a system
call, after which the sender must win the GIL again."""
POLL = 0.001
"""Seconds between looks by an application that waits. With a lock in place of this, a signal handler or a
finalizer that records a span could deadlock."""
FIRST_RETRY, LAST_RETRY = 0.05, 2.0
CONNECT_WAIT = 5.0
FAREWELL = 0.5
"""Seconds for the last packets to a plain collector that has half-closed. It reads for about a second more."""

_REFUSALS: dict[int, str] = {
    Refusal.LATER: "the collector at %s refused for now, so spans are queued: %s",
    Refusal.TOKEN: "the collector at %s refused the token, so spans are queued: %s",
    Refusal.NEW_STREAM: "the collector at %s cannot go on with the recording, so a new one starts: %s",
}
_FAULTS = {signal.SIGSEGV, signal.SIGBUS, signal.SIGFPE, signal.SIGILL, signal.SIGABRT}


def _transport_for(address: Address, settings: LinkSettings, *, forked: bool) -> Transport:
    if isinstance(address, FileAddress):
        return FileTransport(address.path, forked=forked)
    if isinstance(address, TcpAddress) and address.tls:
        from layerscope._sending.tls import TlsTransport

        assert settings.trust is not None
        return TlsTransport(settings.trust)
    return SocketTransport()


class Sender:
    def __init__(
        self,
        source: StreamSource,
        address: Address,
        settings: LinkSettings,
        warnings: Warnings,
        *,
        first_span: int,
        forked: bool,
    ) -> None:
        self.ledger = SpanLedger(first_span)
        self._last_error = ""
        self._source = source
        self._address = address
        self._settings = settings
        self._warnings = warnings
        self._transport = _transport_for(address, settings, forked=forked)
        stream = Stream(source, self.ledger, process_metadata(), to_file=self._transport.is_file)
        self._connection = Connection(stream, settings)
        self._bell, self._ringer = socket.socketpair()
        self._bell.setblocking(False)
        self._ringer.setblocking(False)
        self._flush_asked, self._flushed = -1, 0
        """In nanoseconds. Whatever was queued before `_flushed` has been written, and on a link confirmed."""
        self._closing = self._patient = self._stopped = self._ever_acked = self._ever_linked = False
        self._last_spans = self._deadline = math.inf
        """When closing: the times to give up on the spans, and on everything."""
        self._thread = threading.Thread(target=self._run, name="layerscope sender", daemon=True)

    @property
    def unconfirmed(self) -> int:
        """After closing, this includes the spans of a thread that is stuck, in a name look-up for example."""
        return self.ledger.unconfirmed + (self._connection.stream.outbox.spans_in_flight if self._closing else 0)

    def start(self) -> None:
        try:
            self._thread.start()
        except RuntimeError as error:
            self._warnings.once("cannot start the sender, so all spans are dropped: %s", error)
            self._stopped = True
            self.release()

    def wait_for_room(self) -> bool:
        """For `on_full="block"`. Says whether room may still come."""
        if self._stopped or threading.current_thread() is self._thread:
            return False
        self._ring()
        time.sleep(POLL)
        return True

    def flush(self, timeout: float) -> bool:
        asked, deadline = time.monotonic_ns(), time.monotonic() + timeout
        self._flush_asked = asked
        self._ring()
        while self._flushed <= asked and not self._stopped and time.monotonic() < deadline:
            time.sleep(POLL)
            self._flush_asked = max(self._flush_asked, asked)  # Another thread may have put an earlier time.
        return self._flushed > asked

    def close(self, timeout: float, *, patient: bool) -> None:
        """Send what is left, within `timeout`. Only a `patient` close waits for a first collector to appear."""
        end = time.monotonic() + timeout
        # The sender stops a little early, so that the counts are final when this returns.
        self._deadline = end - min(2 * WRITE_WAIT, timeout / 4)
        self._last_spans = self._deadline - min(FAREWELL, timeout / 8)
        self._patient, self._closing = patient, True
        self._ring()
        if self._thread.is_alive() and threading.current_thread() is not self._thread:
            self._thread.join(min(timeout, threading.TIMEOUT_MAX))
        self._warn_of_drops(final=True)

    def release(self) -> None:
        """Close the descriptors, and write nothing to them."""
        for resource in self._transport, self._bell, self._ringer:
            with contextlib.suppress(OSError):
                resource.close()

    def _ring(self) -> None:
        with contextlib.suppress(OSError):
            self._ringer.send(b"\0", getattr(socket, "MSG_NOSIGNAL", 0))

    def _run(self) -> None:
        try:
            # The application may block signals and wait for them; this thread must not take them first.
            signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals() - _FAULTS)
            if isinstance(self._transport, SocketTransport):
                self._keep_connected(self._transport)
            else:
                self._connection.accept_as_file()
                self._serve()
        except BaseException as error:
            self._warnings.once("stopped sending to %s, so further spans are dropped: %r", self._address, error)
        finally:
            self._connection.stream.abandon()
            self._stopped = True
            self.release()

    def _keep_connected(self, transport: SocketTransport) -> None:
        pause = FIRST_RETRY
        while True:
            began, was_closing, sent = time.monotonic(), self._closing, self.ledger.sent
            refusal = self._attempt(transport)
            connection, stream = self._connection, self._connection.stream
            self._ever_acked |= connection.acked
            self._ever_linked |= connection.linked
            if refusal == Refusal.NEW_STREAM or (stream.begun and not stream.resumable):
                stream = stream.successor()
            now = time.monotonic()
            self._connection = Connection(stream, self._settings)
            if connection.ended or now >= self._last_spans or self._gives_up(stream, was_closing=was_closing):
                return
            worked = now - began > CONNECT_WAIT + LAST_RETRY or (connection.linked and self.ledger.sent > sent)
            if refusal == Refusal.TOKEN:
                pause = LAST_RETRY
            elif self._closing or (worked and refusal is None):
                pause = FIRST_RETRY
            # The jitter keeps a fleet from coming back all at once, and leaves `random`'s state alone.
            until = min(now + pause * (0.5 + os.urandom(1)[0] / 510), self._last_spans)
            while self._closing == was_closing and (left := until - time.monotonic()) > 0:
                self._wait(left)
            pause = min(2 * pause, LAST_RETRY)

    def _gives_up(self, stream: Stream, *, was_closing: bool) -> bool:
        """Whether a closing client should stop trying, before its deadline."""
        if len(self._source.queue):
            return was_closing and not (self._patient or self._ever_linked)
        if stream.resumable:
            return was_closing and not stream.is_owed
        return was_closing or (self._closing and self._ever_acked)

    def _attempt(self, transport: SocketTransport) -> int | None:
        """Make one connection and use it up. Gives the collector's refusal, if there was one."""
        assert not isinstance(self._address, FileAddress)
        try:
            transport.connect(self._address, self._wait_to_connect)
            self._connection.start_clock()
            self._serve()
        except RefusedError as error:
            self._last_error = f"refused: {error}"
            self._warnings.once(_REFUSALS.get(error.refusal, _REFUSALS[Refusal.LATER]), self._address, str(error))
            return error.refusal
        except OSError as error:
            self._last_error = str(error)
            if isinstance(error, UntrustedError):
                self._warnings.once("nothing is sent to %s while TLS fails: %s", self._address, str(error))
        finally:
            transport.close()
        return None

    def _wait_to_connect(self, descriptor: int, events: int) -> bool:
        until = time.monotonic() + CONNECT_WAIT
        while (left := min(until, self._deadline) - time.monotonic()) > 0:
            if self._wait(left, descriptor, events):
                return True
        return False

    def _serve(self) -> None:
        """Send over one connection, until the client closes or the collector does."""
        connection, transport = self._connection, self._transport
        for_good = self._pump()
        if not connection.acked or (connection.linked and not for_good):
            return
        deadline = self._deadline if for_good else time.monotonic() + FAREWELL
        if for_good:
            connection.stream.outbox.drop_unwritten_spans()
        connection.stream.finish()
        if self._write_all(deadline):
            connection.end()
            self._write_all(deadline)
        if connection.linked:
            while self._listen() and not connection.ended and (left := deadline - time.monotonic()) > 0:
                self._wait_for_input(left)
        elif isinstance(transport, SocketTransport):
            self._hang_up(transport, deadline)

    def _pump(self) -> bool:
        """Send until the client closes, which gives True, or the collector does."""
        connection = self._connection
        listen_at = report_at = 0.0
        emptied = was_closing = False
        filled_at = 0
        flushing: tuple[int, int] | None = None  # A time, and the offset below which all that is older lies.
        while (now := time.monotonic()) < self._last_spans:
            if now >= listen_at or not (self._has_output or connection.stream.has_room):
                if not self._listen():
                    return False
                listen_at = time.monotonic() + BUSY_PERIOD
            stream = connection.stream
            if self._has_output:
                self._write()
                continue
            if connection.acked and (stream.finished or (emptied and was_closing)):
                return True
            if emptied and not flushing and self._flushed <= self._flush_asked < filled_at:
                flushing = filled_at, stream.outbox.end
            if emptied or now >= report_at:
                report_at = now + BUSY_PERIOD
                connection.report_loss()
            connection.beat(urgent=not stream.has_room or bool(flushing and flushing[1] == stream.outbox.end))
            if self._has_output:
                continue
            if flushing and flushing[1] <= stream.outbox.confirmed:
                self._flushed, flushing = flushing[0], None
            ready = connection.acked and stream.has_room
            if ready and (not emptied or stream.commands or self._closing != was_closing):
                was_closing, filled_at = self._closing, time.monotonic_ns()
                emptied = stream.fill()
            else:
                if self._wait_for_input(min(TICK, stream.sampler.due - now) if ready else TICK):
                    listen_at = 0.0
                emptied = False
        return True

    @property
    def _has_output(self) -> bool:
        return self._connection.has_output or self._transport.has_output

    @property
    def _takes_input(self) -> bool:
        return not self._connection.acked or self._connection.stream.takes_input

    def _listen(self) -> bool:
        """Take in what the collector has sent, and say whether it is still there."""
        self._warn_of_drops()
        if not isinstance(self._transport, SocketTransport):
            return True
        data = self._transport.read() if self._takes_input else None
        if data:
            self._connection.receive(data)
        self._connection.check_pulse()
        return data != b""

    def _write(self) -> None:
        connection, transport = self._connection, self._transport
        try:
            if connection.has_output:
                connection.advance(transport.write(connection.peek()))
            else:
                transport.write(memoryview(b""))
        except OSError:
            # The collector may have confirmed or refused just before it closed.
            if connection.linked and isinstance(transport, SocketTransport) and (data := transport.read()):
                connection.receive(data)
            raise

    def _write_all(self, deadline: float) -> bool:
        while self._has_output and time.monotonic() < min(deadline, self._deadline):
            self._write()
            if self._connection.linked and self._has_output and not self._listen():
                raise ConnectionResetError("the collector closed the connection")
        return not self._has_output

    def _hang_up(self, transport: SocketTransport, deadline: float) -> None:
        # Closing with a command unread would reset the connection, and lose what the collector has not read.
        with contextlib.suppress(OSError):
            transport.end_writing()
            while transport.read() != b"" and (left := min(deadline, self._deadline) - time.monotonic()) > 0:
                self._wait(left, transport.fileno(), select.POLLIN)

    def _wait_for_input(self, seconds: float) -> bool:
        if isinstance(self._transport, SocketTransport) and self._takes_input:
            return self._wait(seconds, self._transport.fileno(), select.POLLIN)
        return self._wait(seconds)

    def _wait(self, seconds: float, descriptor: int = -1, events: int = 0) -> bool:
        """Wait for the descriptor or the bell, and say whether the descriptor is ready."""
        self._warn_of_drops()
        poll = select.poll()
        poll.register(self._bell, select.POLLIN)
        if descriptor >= 0:
            poll.register(descriptor, events)
        ready = dict(poll.poll(1000 * min(max(seconds, 0), LAST_RETRY)))
        if self._bell.fileno() in ready:
            self._bell.recv(4096)
        return descriptor in ready

    def _warn_of_drops(self, *, final: bool = False) -> None:
        queue = self._source.queue
        cause = f" (last error: {self._last_error})" if self._last_error else ""
        if unconfirmed := self.unconfirmed if final else self.ledger.unconfirmed:
            self._warnings.once("some spans sent to %s were not confirmed%s; stats() counts them", self._address, cause)
        if queue.recorded > self.ledger.sent + unconfirmed if final else queue.dropped or self.ledger.lost:
            self._warnings.once("some spans for %s were dropped%s; stats() counts them", self._address, cause)
