"""Starts the collector's other processes, restarts them, and takes them down with it."""

import contextlib
import json
import os
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import trio

from layerscope_server.logs import log
from layerscope_server.priority import NICENESS

_RESTART_SECONDS = 1.0


class ChildProcess:
    """A module run as a program. Lines go to its input, and lines of JSON come from its output."""

    def __init__(
        self,
        title: str,
        module: str,
        settings: dict[str, Any],
        *,
        on_line: Callable[[dict[str, Any]], None] = lambda _: None,
        descriptors: Sequence[int] = (),
        environment: Mapping[str, str] | None = None,
    ) -> None:
        self.running = False
        self._title, self._settings = title, settings
        self._on_line, self._descriptors = on_line, descriptors
        self._command = [sys.executable, "-P", "-m", module]  # -P keeps the working directory out of its imports
        self._environment = {**(environment or {}), **os.environ}
        self._waiting: dict[str, str] = {}
        self._changed = trio.Event()
        self._finishing = False

    def send(self, line: str, *, key: str | None = None) -> None:
        """It replaces a waiting line with the same key, so a child that is stuck uses up no memory here."""
        self._waiting[key or line] = line
        self._changed.set()

    def finish(self) -> None:
        """Let `run` return once the child's work is done. Cancelling it instead kills the child."""
        self._finishing = True
        self._changed.set()

    async def run(self) -> None:
        while True:
            last_try = self._finishing
            try:
                status = await self._run_once()
                if status == 0 and self._finishing:
                    return
                cause = f"exited with status {status}"
            except OSError as error:
                cause = f"cannot start ({error})"
            if last_try:
                log.error("the %s %s; the next collector will finish its work", self._title, cause)
                return
            log.warning("the %s %s; restarting it", self._title, cause)
            await trio.sleep(_RESTART_SECONDS)

    async def _run_once(self) -> int:
        # A process group of its own keeps Ctrl-C from it. A new session would also undo its niceness.
        process = await trio.lowlevel.open_process(
            self._command,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            pass_fds=self._descriptors,
            process_group=0,
            env=self._environment,
        )
        assert process.stdin
        assert process.stdout
        self.running = True
        try:
            with contextlib.suppress(ProcessLookupError):
                os.setpriority(os.PRIO_PROCESS, process.pid, os.nice(0) + NICENESS)
            async with trio.open_nursery() as nursery:
                nursery.start_soon(self._write, process.stdin)
                await self._read(process.stdout)
                status = await process.wait()
                nursery.cancel_scope.cancel()
            return status
        finally:
            self.running = False
            process.kill()
            with trio.CancelScope(shield=True):
                await process.stdin.aclose()
                await process.stdout.aclose()
                await process.wait()

    async def _write(self, pipe: trio.abc.SendStream) -> None:
        # Lines that die with a child are not missed: the next indexer looks at the whole store.
        with contextlib.suppress(trio.BrokenResourceError):
            await pipe.send_all(json.dumps(self._settings).encode() + b"\n")
            while self._waiting or not self._finishing:
                if self._waiting:
                    waiting, self._waiting = self._waiting, {}
                    await pipe.send_all("".join(f"{line}\n" for line in waiting.values()).encode())
                else:
                    await self._changed.wait()
                    self._changed = trio.Event()
            await pipe.aclose()

    async def _read(self, pipe: trio.abc.ReceiveStream) -> None:
        rest = b""
        async for data in pipe:
            *lines, rest = (rest + data).split(b"\n")
            for line in lines:
                with contextlib.suppress(ValueError):  # a library may print too
                    self._on_line(json.loads(line))
