"""Moves packets between one connection and its transport, until the client closes or the collector does."""

import contextlib
import math
import select
import time
from collections.abc import Callable
from typing import NamedTuple

from layerscope._sending.connection import Connection
from layerscope._sending.doorbell import Doorbell
from layerscope._sending.transports import SocketTransport, Transport

TICK = 0.02
"""Seconds between looks at an empty queue. Spans never wake the sender: that would be a system call."""
BUSY_PERIOD = 0.1
"""Seconds between loss reports, and between looks for commands, while the queue has a backlog. Each is a system
call, after which the sender must win the GIL again."""
FAREWELL = 0.5
"""Seconds for the last packets to a plain collector that has half-closed. It reads for about a second more."""


class Requests:
    """What the application has asked of the sender: to flush, or to close. Both sides use it without a lock."""

    def __init__(self) -> None:
        self.flush_asked_ns = -1
        self.flushed_ns = 0
        """Whatever was queued before this time has been written, and on a link confirmed."""
        self.closing = False
        self.patient = False
        """Whether closing waits for a first collector to appear."""
        self.spans_deadline = math.inf
        """When a closing sender gives up on the spans, so that it has time to end the stream."""
        self.deadline = math.inf
        """When it gives up on everything."""


class _Flush(NamedTuple):
    """A flush under way: all that was queued before `time_ns` lies below `offset` in the stream."""

    time_ns: int
    offset: int


class Pump:
    """The sender's loop for one connection: listen, write what is encoded, encode more, or else wait."""

    def __init__(
        self,
        connection: Connection,
        transport: Transport,
        requests: Requests,
        doorbell: Doorbell,
        warn_of_drops: Callable[[], None],
    ) -> None:
        self._connection = connection
        self._transport = transport
        self._socket = transport if isinstance(transport, SocketTransport) else None
        self._requests = requests
        self._doorbell = doorbell
        self._warn_of_drops = warn_of_drops
        self._listen_at = 0.0
        self._report_loss_at = 0.0
        self._flush: _Flush | None = None
        # These three describe the latest filling of the stream from the queue.
        self._filled_at_ns = 0
        self._filled_while_closing = False
        self._queue_emptied = False

    def run(self) -> None:
        """Use the connection up, and end the stream unless it can be resumed on another."""
        connection = self._connection
        client_closed = self._send_until_closed()
        if not connection.acked:
            return
        if client_closed:
            connection.stream.outbox.drop_unwritten_spans()
            self._end_stream(self._requests.deadline)
        elif not connection.linked:
            self._end_stream(time.monotonic() + FAREWELL)

    def _send_until_closed(self) -> bool:
        """Gives True if it was the client that closed, and False if the collector."""
        while (now := time.monotonic()) < self._requests.spans_deadline:
            needs_confirm = not self._has_output and not self._connection.stream.has_room
            if now >= self._listen_at or needs_confirm:
                if not self._listen():
                    return False
                self._listen_at = time.monotonic() + BUSY_PERIOD
            if self._has_output:
                self._write()
            elif self._has_sent_all:
                return True
            else:
                self._find_work(now)
        return True

    @property
    def _has_output(self) -> bool:
        return self._connection.has_output or self._transport.has_output

    @property
    def _has_sent_all(self) -> bool:
        took_last_spans = self._queue_emptied and self._filled_while_closing
        return self._connection.acked and (self._connection.stream.finished or took_last_spans)

    def _find_work(self, now: float) -> None:
        """All is written. The link's own packets come next, then the stream's."""
        self._begin_flush()
        self._add_link_packets(now)
        if not self._has_output:
            self._complete_flush()
            self._fill_or_wait(now)

    def _begin_flush(self) -> None:
        requests = self._requests
        asked_before_filling = requests.flushed_ns <= requests.flush_asked_ns < self._filled_at_ns
        if self._flush is None and self._queue_emptied and asked_before_filling:
            self._flush = _Flush(self._filled_at_ns, self._connection.stream.outbox.end)

    def _complete_flush(self) -> None:
        if self._flush is not None and self._flush.offset <= self._connection.stream.outbox.confirmed:
            self._requests.flushed_ns = self._flush.time_ns
            self._flush = None

    def _add_link_packets(self, now: float) -> None:
        stream = self._connection.stream
        if self._queue_emptied or now >= self._report_loss_at:
            self._report_loss_at = now + BUSY_PERIOD
            self._connection.report_loss()
        flush_awaits_confirm = self._flush is not None and self._flush.offset == stream.outbox.end
        self._connection.beat(urgent=flush_awaits_confirm or not stream.has_room)

    def _fill_or_wait(self, now: float) -> None:
        stream = self._connection.stream
        if not self._connection.acked or not stream.has_room:
            self._rest(TICK)
            return
        began_closing = self._requests.closing != self._filled_while_closing
        if self._queue_emptied and not stream.commands and not began_closing:
            self._rest(min(TICK, stream.sampler.due - now))
            return
        self._filled_while_closing = self._requests.closing
        self._filled_at_ns = time.monotonic_ns()
        self._queue_emptied = stream.fill()

    def _rest(self, seconds: float) -> None:
        if self._wait_for_input(seconds):
            self._listen_at = 0.0
        self._queue_emptied = False

    def _end_stream(self, deadline: float) -> None:
        connection = self._connection
        connection.stream.finish()
        if self._write_all(deadline):
            connection.end()
            self._write_all(deadline)
        if connection.linked:
            self._await_echo_of_end(deadline)
        elif self._socket:
            self._hang_up(self._socket, deadline)

    def _await_echo_of_end(self, deadline: float) -> None:
        while self._listen() and not self._connection.ended:
            left = deadline - time.monotonic()
            if left <= 0:
                return
            self._wait_for_input(left)

    def _hang_up(self, socket: SocketTransport, deadline: float) -> None:
        # Closing with a command unread would reset the connection, and lose what the collector has not read.
        with contextlib.suppress(OSError):
            socket.end_writing()
            while socket.read() != b"" and (left := self._time_left(deadline)) > 0:
                self._warn_of_drops()
                self._doorbell.wait(left, socket.fileno(), select.POLLIN)

    def _time_left(self, deadline: float) -> float:
        """The application may ask to close, with an earlier deadline, at any moment."""
        return min(deadline, self._requests.deadline) - time.monotonic()

    @property
    def _takes_input(self) -> bool:
        return not self._connection.acked or self._connection.stream.takes_input

    def _listen(self) -> bool:
        """Take in what the collector has sent, and say whether it is still there."""
        self._warn_of_drops()
        if not self._socket:
            return True
        data = self._socket.read() if self._takes_input else None
        if data:
            self._connection.receive(data)
        self._connection.check_pulse()
        return data != b""

    def _wait_for_input(self, seconds: float) -> bool:
        self._warn_of_drops()
        if self._socket and self._takes_input:
            return self._doorbell.wait(seconds, self._socket.fileno(), select.POLLIN)
        return self._doorbell.wait(seconds)

    def _write(self) -> None:
        connection = self._connection
        try:
            if connection.has_output:
                written = self._transport.write(connection.peek())
                connection.advance(written)
            else:
                self._transport.write(memoryview(b""))  # TLS still holds some of an earlier write.
        except OSError:
            # The collector may have confirmed or refused just before it closed.
            if connection.linked and self._socket and (data := self._socket.read()):
                connection.receive(data)
            raise

    def _write_all(self, deadline: float) -> bool:
        """Says whether all was written in time."""
        while self._has_output and self._time_left(deadline) > 0:
            self._write()
            if self._connection.linked and self._has_output and not self._listen():
                raise ConnectionResetError("the collector closed the connection")
        return not self._has_output
