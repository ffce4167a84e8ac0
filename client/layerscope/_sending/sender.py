"""The sender's thread: it connects, reconnects, and has a `Pump` use up each connection."""

import contextlib
import logging  # noqa: F401 - Were a warning to import it on this thread, a fork could catch its lock held.
import os
import signal
import time

from layerscope import _native
from layerscope._log import Warnings
from layerscope._sending.address import Address, FileAddress
from layerscope._sending.connection import Connection, RefusedError
from layerscope._sending.doorbell import Doorbell
from layerscope._sending.outbox import SpanLedger
from layerscope._sending.pump import FAREWELL, Pump, Requests
from layerscope._sending.settings import LinkSettings
from layerscope._sending.stream import Stream, StreamSource, process_metadata
from layerscope._sending.transports import WRITE_WAIT, FileTransport, SocketTransport, Transport, UntrustedError
from layerscope_protocol.addresses import TcpAddress
from layerscope_protocol.link import Refusal

POLL = 0.001
"""Seconds between looks by an application that waits. With a lock in place of this, a signal handler or a
finalizer that records a span could deadlock."""
FIRST_RETRY, LAST_RETRY = 0.05, 2.0
"""Seconds. The pause between attempts doubles from the first to the last."""
CONNECT_WAIT = 5.0

_REFUSALS: dict[int, str] = {
    Refusal.LATER: "the collector at %s refused for now, so spans are queued: %s",
    Refusal.TOKEN: "the collector at %s refused the token, so spans are queued: %s",
    Refusal.NEW_STREAM: "the collector at %s cannot go on with the recording, so a new one starts: %s",
}
_FAULTS = {signal.SIGSEGV, signal.SIGBUS, signal.SIGFPE, signal.SIGILL, signal.SIGABRT}


class Sender:
    """Owns the thread. The public methods are for the application's threads, and `_run` is the thread itself."""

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
        self._queue = source.queue
        self._address = address
        self._settings = settings
        self._warnings = warnings
        self._transport = _transport_for(address, settings, forked=forked)
        to_file = self._transport.is_file
        stream = Stream(source, self.ledger, process_metadata(to_file=to_file), to_file=to_file)
        self._connection = Connection(stream, settings)
        self._doorbell = Doorbell()
        self._requests = Requests()
        self._last_error = ""
        self._stopped = False
        self._ever_acked = False
        self._ever_linked = False
        self._thread: int | None = None
        """None if none could be started."""

    @property
    def unconfirmed(self) -> int:
        """After closing, this includes the spans of a thread that is stuck, in a name look-up for example."""
        if self._requests.closing:
            return self.ledger.unconfirmed + self._connection.stream.outbox.spans_in_flight
        return self.ledger.unconfirmed

    def start(self) -> None:
        """It is no `threading.Thread`, which gevent would make a greenlet, or lose track of."""
        try:
            self._thread = _native.start_thread(self._run_as_thread, ())
        except RuntimeError as error:
            if "shutdown" not in str(error):  # Some releases of Python start none in an exit handler.
                self._warnings.once("cannot start the sender, so nothing is sent until close(): %s", error)

    def wait_for_room(self) -> bool:
        """For `on_full="block"`. Says whether room may still come."""
        if self._stopped or self._thread in (None, _native.thread_id()):
            return False
        self._doorbell.ring()
        time.sleep(POLL)
        return True

    def flush(self, timeout: float) -> bool:
        requests = self._requests
        deadline = time.monotonic() + timeout
        requests.flush_asked_ns = asked_ns = time.monotonic_ns()
        self._doorbell.ring()
        while requests.flushed_ns <= asked_ns and self._thread and not self._stopped and time.monotonic() < deadline:
            time.sleep(POLL)
            # Another thread may have put an earlier time.
            requests.flush_asked_ns = max(requests.flush_asked_ns, asked_ns)
        return requests.flushed_ns > asked_ns

    def close(self, timeout: float, *, patient: bool) -> None:
        """Send what is left, within `timeout`. Only a `patient` close waits for a first collector to appear."""
        requests = self._requests
        # The sender stops a little early, so that the counts are final when this returns.
        margin = min(2 * WRITE_WAIT, timeout / 4)
        requests.deadline = time.monotonic() + timeout - margin
        requests.spans_deadline = requests.deadline - min(FAREWELL, timeout / 8)
        requests.patient = patient
        requests.closing = True
        self._doorbell.ring()
        if self._thread is None:
            self._run()
        while (
            not self._stopped and self._thread != _native.thread_id() and time.monotonic() < requests.deadline + margin
        ):
            time.sleep(POLL)
        unconfirmed = self.unconfirmed
        self._warn(unconfirmed=unconfirmed > 0, dropped=self._queue.recorded > self.ledger.sent + unconfirmed)

    def release(self) -> None:
        """Close the descriptors, and write nothing to them."""
        with contextlib.suppress(OSError):
            self._transport.close()
        self._doorbell.close()

    def _run_as_thread(self) -> None:
        # The application may block signals and wait for them; this thread must not take them first.
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals() - _FAULTS)
        self._run()

    def _run(self) -> None:
        try:
            if isinstance(self._transport, SocketTransport):
                self._keep_connected(self._transport)
            else:
                self._connection.accept_as_file()
                self._pump()
        except BaseException as error:
            self._warnings.once("stopped sending to %s, so further spans are dropped: %r", self._address, error)
        finally:
            self._connection.stream.abandon()
            self.release()
            self._stopped = True

    def _pump(self) -> None:
        Pump(self._connection, self._transport, self._requests, self._doorbell, self._warn_of_drops).run()

    def _keep_connected(self, transport: SocketTransport) -> None:
        requests = self._requests
        pause = FIRST_RETRY
        while True:
            began = time.monotonic()
            was_closing = requests.closing
            sent_before = self.ledger.sent
            refusal = self._attempt(transport)
            used = self._renew_connection(refusal)
            now = time.monotonic()
            if used.ended or now >= requests.spans_deadline or self._gives_up(was_closing=was_closing):
                return
            lasted = now - began > CONNECT_WAIT + LAST_RETRY
            delivered = used.linked and self.ledger.sent > sent_before
            if refusal == Refusal.TOKEN:
                pause = LAST_RETRY
            elif requests.closing or (refusal is None and (lasted or delivered)):
                pause = FIRST_RETRY
            self._pause_until(now + _with_jitter(pause), was_closing=was_closing)
            pause = min(2 * pause, LAST_RETRY)

    def _attempt(self, transport: SocketTransport) -> int | None:
        """Make one connection and use it up. Gives the collector's refusal, if there was one."""
        assert not isinstance(self._address, FileAddress)
        try:
            transport.connect(self._address, self._wait_to_connect)
            self._connection.start_clock()
            self._pump()
        except RefusedError as error:
            self._last_error = f"refused: {error}"
            template = _REFUSALS.get(error.refusal, _REFUSALS[Refusal.LATER])
            self._warnings.once(template, self._address, str(error))
            return error.refusal
        except OSError as error:
            self._last_error = str(error)
            if isinstance(error, UntrustedError):
                self._warnings.once("nothing is sent to %s while TLS fails: %s", self._address, str(error))
        finally:
            transport.close()
        return None

    def _renew_connection(self, refusal: int | None) -> Connection:
        """Prepare the next connection, with a new stream unless the old one can go on. Gives the one that was used."""
        used = self._connection
        self._ever_acked |= used.acked
        self._ever_linked |= used.linked
        stream = used.stream
        if refusal == Refusal.NEW_STREAM or (stream.begun and not stream.resumable):
            stream = stream.successor()
        self._connection = Connection(stream, self._settings)
        return used

    def _gives_up(self, *, was_closing: bool) -> bool:
        """Whether to stop before the deadline. `was_closing` says that the last attempt began after `close`."""
        stream = self._connection.stream
        if len(self._queue):
            worth_waiting = self._requests.patient or self._ever_linked
            return was_closing and not worth_waiting
        if stream.resumable:
            return was_closing and not stream.is_owed
        return was_closing or (self._requests.closing and self._ever_acked)

    def _pause_until(self, end: float, *, was_closing: bool) -> None:
        """A call of `close` cuts the pause short."""
        end = min(end, self._requests.spans_deadline)
        while self._requests.closing == was_closing and (left := end - time.monotonic()) > 0:
            self._wait(left)

    def _wait_to_connect(self, descriptor: int, events: int) -> bool:
        end = time.monotonic() + CONNECT_WAIT
        while (left := min(end, self._requests.deadline) - time.monotonic()) > 0:
            if self._wait(left, descriptor, events):
                return True
        return False

    def _wait(self, seconds: float, descriptor: int = -1, events: int = 0) -> bool:
        self._warn_of_drops()
        return self._doorbell.wait(seconds, descriptor, events)

    def _warn_of_drops(self) -> None:
        """The warnings come from this thread, as logging on the application's would add to a span's cost."""
        self._warn(unconfirmed=self.ledger.unconfirmed > 0, dropped=self._queue.dropped + self.ledger.lost > 0)

    def _warn(self, *, unconfirmed: bool, dropped: bool) -> None:
        if limit := self._connection.stream.limit_met:
            self._warnings.once("the recording has %s, which is the limit, so further ones have no names", limit)
        cause = f" (last error: {self._last_error})" if self._last_error else ""
        if unconfirmed:
            self._warnings.once("some spans sent to %s were not confirmed%s; stats() counts them", self._address, cause)
        if dropped:
            self._warnings.once("some spans for %s were dropped%s; stats() counts them", self._address, cause)


def _transport_for(address: Address, settings: LinkSettings, *, forked: bool) -> Transport:
    if isinstance(address, FileAddress):
        return FileTransport(address.path, forked=forked)
    if isinstance(address, TcpAddress) and address.tls:
        from layerscope._sending.tls import TlsTransport

        assert settings.trust is not None
        return TlsTransport(settings.trust)
    return SocketTransport()


def _with_jitter(pause: float) -> float:
    """From half of `pause` to all of it, so that a fleet does not come back all at once."""
    share = os.urandom(1)[0] / 255  # `random` would change the application's sequence.
    return pause * (1 + share) / 2
