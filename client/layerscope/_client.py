"""`connect`, and the client that it gives.

Pickles of `Stats` name this module, so it stays where it is.
"""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Literal, NamedTuple, Protocol

from layerscope import _lifecycle
from layerscope._log import Warnings
from layerscope._network import Attributes, Network
from layerscope._sending.address import DEFAULT_ADDRESS, Address, parse_address
from layerscope._sending.settings import LinkSettings
from layerscope._spans import kernel
from layerscope._spans.counters import Counter, CounterDefinition, CounterTable
from layerscope._spans.declarations import Declarations, text_of
from layerscope._spans.kernel import Span
from layerscope_protocol.labels import UNNAMED
from layerscope_protocol.span_records import RECORD

if TYPE_CHECKING:
    from layerscope._sending.sender import Sender

DEFAULT_QUEUE_BYTES = 32_000_000
MIN_QUEUE_BYTES = 4096
_ENCODED_BYTES = 130
"""What a record usually becomes on the wire."""
_MAX_BATCH_BYTES = 4_000_000
"""The encoder holds the GIL for a batch, and the compiled one needs under a millisecond for this."""


class Stats(NamedTuple):
    """Counts of spans. After `close`, `recorded` is the sum of `sent`, `dropped` and `unconfirmed`."""

    recorded: int
    dropped: int
    sampled_out: int
    sent: int
    unconfirmed: int = 0


class OpenNamedSpan(Protocol):
    """The type of `Client.span`."""

    def __call__(
        self,
        name: str,
        *,
        parent: Span | None = None,
        start_ns: int | None = None,
        end_ns: int | None = None,
        device_time: bool = False,
        attributes: Attributes | None = None,
    ) -> Span: ...


def connect(
    address: str | os.PathLike[str] | None = None,
    *,
    on_full: Literal["drop", "block"] = "drop",
    enabled: bool = True,
    sample_rate: float = 1.0,
    queue_bytes: int = DEFAULT_QUEUE_BYTES,
    token: str | None = None,
    tags: Mapping[str, str] | None = None,
    ca_file: str | os.PathLike[str] | None = None,
) -> Client:
    """Start a client. It returns at once, and queues spans until a collector answers.

    `address` is `HOST:PORT`, `[IPV6]:PORT`, `tls://HOST:PORT`, `armnn`, `file:PATH` or a path object. It defaults
    to `LAYERSCOPE_ADDRESS`, and then to `127.0.0.1:7317`. `sample_rate` is the share of inferences to record.
    `token` defaults to `LAYERSCOPE_TOKEN`, and `ca_file` to `LAYERSCOPE_TLS_CA`. `tags` add to `LAYERSCOPE_TAGS`.
    With `enabled=False` or `LAYERSCOPE_DISABLE=1`, the client takes every call and does nothing.
    """
    if on_full not in ("drop", "block"):
        raise ValueError(f"on_full must be 'drop' or 'block', not {on_full!r}")
    if not isinstance(sample_rate, int | float) or not 0 <= sample_rate <= 1:
        raise ValueError(f"sample_rate must be a number from 0 to 1, not {sample_rate!r}")
    if not isinstance(queue_bytes, int) or not MIN_QUEUE_BYTES <= queue_bytes < 1 << 48:
        raise ValueError(f"queue_bytes must be an integer from {MIN_QUEUE_BYTES} to 2**48, not {queue_bytes!r}")
    given = None if address is None else parse_address(address)
    settings = LinkSettings(token, tags, ca_file)

    def client_for(destination: Address | None) -> Client:
        return Client(destination, settings, on_full == "block", sample_rate, queue_bytes)

    if not enabled or _is_disabled_by_environment():
        return client_for(None)
    if given is not None:
        return client_for(given if settings.complete(given) else None)
    try:
        found = parse_address(os.environ.get("LAYERSCOPE_ADDRESS") or DEFAULT_ADDRESS)
    except (ValueError, OSError) as error:
        _warn_of_bad_address(error)
        return client_for(None)
    usable = settings.complete(found)  # This raises for a bad `ca_file`, which is the caller's fault.
    try:
        return client_for(found if usable else None)
    except (ValueError, OSError) as error:
        _warn_of_bad_address(error)
        return client_for(None)


def _is_disabled_by_environment() -> bool:
    return os.environ.get("LAYERSCOPE_DISABLE", "").lower() not in ("", "0", "false", "no", "off")


def _warn_of_bad_address(error: Exception) -> None:
    """A slip in a deployment's settings must not stop the application."""
    Warnings().once("switched off, because LAYERSCOPE_ADDRESS cannot be used: %s", error)


class Client:
    """A process's connection to a collector, made by `connect`. `span(name)` times a stretch of code."""

    def __init__(
        self, address: Address | None, settings: LinkSettings, block: bool, sample_rate: float, queue_bytes: int
    ) -> None:
        # The window has room for two batches, so that one is sent while the other waits for its confirm.
        self._window = queue_bytes // 4
        self._batch_bytes = min(queue_bytes // 10, _MAX_BATCH_BYTES)
        self._queue = queue = kernel.Queue((queue_bytes - self._window) // RECORD.size, sample_rate)
        self._address = address
        self._settings = settings
        self._block = block
        self._warnings = Warnings()
        self._declarations = Declarations(queue, self._warnings)
        self._counters = CounterTable(queue, self._warnings)
        self._sender: Sender | None = None
        self._unstarted: list[int] = []
        """In a forked child, the first span's GUID. The thread that pops it starts the sender."""
        self.span: OpenNamedSpan = queue.span
        if address is None:
            queue.close()
            return
        if path := os.environ.get("LAYERSCOPE_TURNS"):
            from layerscope._turns import take_turns

            take_turns(queue, path)
        self._start(queue.next_guid, forked=False)
        queue.find_name, queue.find_failure = self._declarations.find_name, self._declarations.find_failure
        queue.measures_usage = True
        kernel.time_collections()
        _lifecycle.watch(self)

    def network(self, name: str | None = None) -> Network:
        """Load a network. As a context manager, it unloads at the end of the block."""
        return Network(name, self._queue, self._declarations)

    def record(
        self,
        name: str,
        start_ns: int,
        end_ns: int,
        *,
        parent: Span | None = None,
        device_time: bool = False,
        attributes: Attributes | None = None,
    ) -> Span:
        """Add a named span that was measured elsewhere, on the clock of `time.monotonic_ns`."""
        with self.span(
            name, parent=parent, start_ns=start_ns, end_ns=end_ns, device_time=device_time, attributes=attributes
        ) as span:
            return span

    def counter(
        self,
        name: str,
        *,
        kind: Literal["delta", "level"] = "delta",
        unit: str | None = None,
        description: str | None = None,
        category: str = "Application",
        device: str | None = None,
        counter_set: str | None = None,
        multiplier: float = 1.0,
        read: Callable[[], float] | None = None,
    ) -> Counter:
        """Declare a counter, or find the one declared alike. Values are sent in steps of `multiplier`.

        `read` gives the running total of a delta, or the level. It is called on the sender's thread.
        """
        name = text_of(name) or UNNAMED
        definition = CounterDefinition(
            name=name,
            category=text_of(category) or UNNAMED,
            device=text_of(device),
            counter_set=text_of(counter_set),
            kind=kind,
            unit=text_of(unit),
            description=text_of(description) or name,
            multiplier=multiplier,
        )
        return self._counters.declare(definition, read)

    def stats(self) -> Stats:
        queue, sender = self._queue, self._sender
        sent = lost = unconfirmed = 0
        if sender:
            sent, lost, unconfirmed = sender.ledger.sent, sender.ledger.lost, sender.unconfirmed
        # Once closed, whatever is still queued or open will never be sent.
        dropped = queue.recorded - sent - unconfirmed if queue.closed else queue.dropped + lost
        return Stats(queue.recorded, dropped, queue.sampled_out, sent, unconfirmed)

    def flush(self, timeout: float = _lifecycle.CLOSE_TIMEOUT) -> bool:
        """Wait until what is queued has been written, and on a link confirmed, and say whether it was in time."""
        _check_timeout(timeout)
        if self._sender is None or self._queue.closed:
            stats = self.stats()
            return stats.sent == stats.recorded
        return self._sender.flush(timeout)

    def close(self, timeout: float | None = None) -> None:
        """Send what is left, for `timeout` seconds at most. The rest counts as dropped or unconfirmed.

        Without a timeout the limit is 5 seconds, and a collector that was never there gets one more try.
        """
        limit = _lifecycle.CLOSE_TIMEOUT if timeout is None else timeout
        _check_timeout(limit)
        deadline = time.monotonic() + limit
        _lifecycle.run_before_close(self)
        self._close(max(deadline - time.monotonic(), 0), patient=self._block or timeout is not None)

    def __enter__(self) -> Client:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        if self._address is None:
            return "<layerscope.Client switched off>"
        closed = ", closed" if self._queue.closed else ""
        return f"<layerscope.Client to {self._address}{closed}>"

    def _start(self, first_span: int, *, forked: bool) -> None:
        # This imports construct, which is slow: not when layerscope is imported, and never on the sender's
        # thread, where a fork could catch it with the module's lock held.
        from layerscope._sending.sender import Sender
        from layerscope._sending.stream import StreamSource

        assert self._address is not None
        batch = self._batch_bytes // _ENCODED_BYTES
        source = StreamSource(self._queue, self._declarations, self._counters, batch, self._batch_bytes, self._window)
        self._sender = Sender(
            source, self._address, self._settings, self._warnings, first_span=first_span, forked=forked
        )
        self._queue.wait = self._sender.wait_for_room if self._block else None
        self._sender.start()

    def _close(self, timeout: float, *, patient: bool) -> None:
        if self._queue.closed:
            return
        self._queue.close()
        _lifecycle.unwatch(self)
        if self._sender:
            self._sender.close(timeout, patient=patient)

    def _after_fork(self) -> None:
        """Leave the parent's stream to the parent. A child that records nothing gets no stream or thread."""
        if self._sender:
            self._sender.release()
        self._sender = self._queue.wait = None
        self._queue.reset()
        self._counters.renew_lock()
        while self._declarations.unloaded:
            self._declarations.forget_oldest_unloaded()
        self._unstarted = [self._queue.next_guid]
        self._queue.on_use = self._start_in_child

    def _start_in_child(self) -> None:
        self._queue.on_use = None
        try:
            first_span = self._unstarted.pop()
        except IndexError:
            return  # Another thread was quicker.
        for counter in self._counters.all:
            counter._start_from_now("periodic")
        try:
            self._start(first_span, forked=True)
        except OSError as error:
            self._warnings.once("cannot send to %s from this forked process: %s", self._address, error)


def _check_timeout(timeout: object) -> None:
    if not isinstance(timeout, int | float) or not timeout >= 0:
        raise ValueError(f"timeout must be a number of seconds, 0 or more, not {timeout!r}")
