"""Passes the viewer's questions to the worker process, which is started on demand and let go when idle."""

import contextlib
import itertools
import os
import pickle
import subprocess
import sys
from collections.abc import AsyncIterator

import trio

from layerscope_server.priority import NICENESS
from layerscope_server.viewer.messages import Question, Reply

_IDLE_SECONDS = 300.0
_STOPPED = Reply(503, b'{"error":"the query process stopped, perhaps for lack of memory; try again"}')


class Asker:
    """The web server's end of the line to the worker."""

    def __init__(self, source: object, nursery: trio.Nursery, idle_seconds: float = _IDLE_SECONDS) -> None:
        self._source, self._nursery, self._idle_seconds = source, nursery, idle_seconds
        self._numbers = itertools.count()
        self._worker: _Worker | None = None

    def prepare(self) -> "_Worker":
        if not self._worker or self._worker.ended:
            self._worker = _Worker(self._idle_seconds)
            self._worker.outbox.send_nowait(self._source)
            self._nursery.start_soon(self._worker.run)
        return self._worker

    async def ask(self, question: Question) -> Reply:
        worker, number = self.prepare(), next(self._numbers)
        worker.waiting[number], reply = trio.open_memory_channel[Reply](1)
        worker.idle.deadline = float("inf")
        worker.outbox.send_nowait((number, question))
        return await reply.receive()


class _Worker:
    """One life of the worker process."""

    def __init__(self, idle_seconds: float) -> None:
        self.ended = False
        self.outbox, self._unsent = trio.open_memory_channel[object](float("inf"))
        self.waiting: dict[int, trio.MemorySendChannel[Reply]] = {}
        self.idle = trio.CancelScope(deadline=trio.current_time() + idle_seconds)
        self._idle_seconds = idle_seconds

    async def run(self) -> None:
        try:
            with contextlib.suppress(OSError, trio.BrokenResourceError):
                async with _process() as (questions, replies), trio.open_nursery() as nursery:
                    nursery.start_soon(self._write, questions)
                    with self.idle:
                        await self._read(replies)
                    self.ended = True
                    nursery.cancel_scope.cancel()
        finally:
            self.ended = True
            for channel in self.waiting.values():
                channel.send_nowait(_STOPPED)

    async def _write(self, pipe: trio.abc.SendStream) -> None:
        with contextlib.suppress(trio.BrokenResourceError):
            async for message in self._unsent:
                await pipe.send_all(pickle.dumps(message))

    async def _read(self, pipe: trio.abc.ReceiveStream) -> None:
        held = bytearray()
        async for data in pipe:
            held += data
            while len(held) >= (end := 4 + int.from_bytes(held[:4])):
                number, reply = pickle.loads(held[4:end])
                del held[:end]
                self.waiting.pop(number).send_nowait(reply)
                if not self.waiting:
                    self.idle.deadline = trio.current_time() + self._idle_seconds


@contextlib.asynccontextmanager
async def _process() -> AsyncIterator[tuple[trio.abc.SendStream, trio.abc.ReceiveStream]]:
    # A process group of its own keeps Ctrl-C from it: it stops when its input is closed, and tidies up first.
    command = [sys.executable, "-P", "-m", "layerscope_server.viewer.worker"]
    process = await trio.lowlevel.open_process(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, process_group=0)
    assert process.stdin
    assert process.stdout
    try:
        os.setpriority(os.PRIO_PROCESS, process.pid, max(NICENESS, os.nice(0)))
        yield process.stdin, process.stdout
    finally:
        with trio.CancelScope(shield=True):
            await process.stdin.aclose()
            await process.stdout.aclose()
            await process.wait()
