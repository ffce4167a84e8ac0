"""Runs a collector or a relay as a program: until a signal, or for as long as a command."""

import contextlib
import gc
import os
import resource
import signal
import socket
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

import trio

from layerscope_server.collector.acceptor import Acceptor
from layerscope_server.collector.listeners import format_address, is_local, listening
from layerscope_server.collector.service import Collector
from layerscope_server.collector.settings import Settings
from layerscope_server.errors import InputError
from layerscope_server.logs import log
from layerscope_server.store.recording import Recording

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


class Service(Protocol):
    """A collector or a relay. `run` returns some time after its acceptor's `stopping` is set."""

    acceptor: Acceptor

    async def run(self) -> None: ...


@dataclass(slots=True)
class RunResult:
    """How a service ended, and for `record`, what came of its command."""

    forced: bool = False
    """By a second signal."""
    status: int = 0
    """The command's, as a shell would give it."""
    had_armnn_socket: bool = False
    recordings: list[Recording] = field(default_factory=list)


def run_until_signal(make: Callable[[], Service], listeners: list[socket.socket], *announcements: str) -> int:
    """Gives the exit status."""
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):  # a recording takes three, and the usual limit is 1024
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    listening_on = [f"listening on {_describe_listener(listener)}" for listener in listeners]
    result = RunResult()
    run = _ServiceRun(result, [*listening_on, *announcements])
    _tell_systemd_ready()
    trio.run(run.main, make)
    return 128 + signal.SIGINT if result.forced else 0


def _describe_listener(listener: socket.socket) -> str:
    return "Arm NN's socket @gatord_namespace" if is_local(listener) else format_address(listener.getsockname())


def _tell_systemd_ready() -> None:
    """The sockets are bound, so a unit that is ordered after this one can connect."""
    if address := os.environ.pop("NOTIFY_SOCKET", None):
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as manager, contextlib.suppress(OSError):
            manager.sendto(b"READY=1", "\0" + address[1:] if address.startswith("@") else address)


def record(
    command: Sequence[str],
    addresses: Sequence[str],
    settings: Settings,
    *,
    armnn: bool,
    environment: Mapping[str, str] = {},
) -> RunResult:
    """Collect for as long as `command` runs, with `environment` added to its own."""
    refusal = "record listens only on loopback; for remote runtimes, use serve"
    with listening(addresses or ["127.0.0.1:0"], armnn=armnn, beyond_loopback=refusal) as listeners:
        settings.store.create()
        result = RunResult(had_armnn_socket=any(map(is_local, listeners)))
        recorded: dict[Recording, None] = {}  # a set that keeps its order, as a resumed recording is told again
        address = format_address(listeners[0].getsockname())
        run = _ServiceRun(result, [], command, {**os.environ, **environment, "LAYERSCOPE_ADDRESS": address})
        trio.run(run.main, lambda: Collector(listeners, settings, on_recorded=recorded.setdefault))
        result.recordings += recorded
        return result


@dataclass
class _ServiceRun:
    """Runs a service, and beside it the command if there is one, until a signal or the command's exit."""

    result: RunResult
    announcements: list[str]
    command: Sequence[str] = ()
    environment: dict[str, str] | None = None
    process: trio.Process | None = None

    async def main(self, make: Callable[[], Service]) -> None:
        service = make()
        stopping = service.acceptor.stopping
        gc.freeze()  # a full collection over every module's objects would stall the reader
        # A signal that is ignored, as under nohup, stays ignored for us and for the command.
        wanted = [n for n in _STOP_SIGNALS if n != signal.SIGHUP or signal.getsignal(n) != signal.SIG_IGN]
        with trio.open_signal_receiver(*wanted) as signals:
            if self.command:
                self.process = await self._start()
            for announcement in self.announcements:
                log.info("%s", announcement)
            async with trio.open_nursery() as nursery:
                nursery.start_soon(self._obey_signals, signals, stopping, nursery)
                if self.process:
                    nursery.start_soon(self._await_command, self.process, stopping)
                await service.run()
                nursery.cancel_scope.cancel()

    async def _obey_signals(self, signals: AsyncIterator[int], stopping: trio.Event, nursery: trio.Nursery) -> None:
        asked = False
        async for number in signals:
            if asked and number != signal.SIGHUP:
                self._force(nursery)
                return
            asked = True
            self._stop(number, stopping)

    async def _start(self) -> trio.Process:
        try:
            return await trio.lowlevel.open_process(self.command, env=self.environment, close_fds=False)
        except OSError as error:
            raise InputError(f"cannot run {self.command[0]}: {error.strerror}") from None

    async def _await_command(self, process: trio.Process, stopping: trio.Event) -> None:
        status = await process.wait()
        self.result.status = status if status >= 0 else 128 - status  # negative after a signal
        stopping.set()

    def _stop(self, number: int, stopping: trio.Event) -> None:
        if self.process and self.process.returncode is None:
            # The terminal sends Ctrl-C to the command too, and a second one could cut its own clean-up short.
            if number != signal.SIGINT or not _in_foreground():
                self.process.send_signal(number)
            log.info("waiting for the command to exit; Ctrl-C again forces the exit")
        elif not stopping.is_set():
            log.info("stopping")
            stopping.set()

    def _force(self, nursery: trio.Nursery) -> None:
        log.warning("forced to exit; the next start will finish the work")
        self.result.forced = True
        nursery.cancel_scope.cancel()


def _in_foreground() -> bool:
    try:
        with open("/dev/tty", "rb", buffering=0) as terminal:
            return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    except OSError:
        return False
