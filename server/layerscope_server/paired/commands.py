"""A round of commands. Each runs once, under a collector of its own.

A program that uses layerscope's client waits for its turn before an inference: see the client's `_turns.py`. The next
command is started only when the last one waits or has ended, so any other program simply runs alone.
"""

import contextlib
import os
import select
import shlex
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from layerscope_server.errors import InputError
from layerscope_server.paired.turns import next_turn
from layerscope_server.store.folder import Store
from layerscope_server.store.recording import Recording

_POLL_SECONDS = 0.05
_LAST_OUTPUT = 1000  # characters, of a command that failed


class _Player:
    """One command, running."""

    def __init__(self, command: str, folder: Path, store: Store, auto: bool) -> None:
        folder.mkdir()
        self._command, self._store, self._ids, self._output = command, store, folder / "ids", folder / "output"
        self._listener = socket.socket(socket.AF_UNIX)
        self._link: socket.socket | None = None
        self._listener.bind(str(folder / "turns"))
        self._listener.listen()
        recorder = [sys.executable, "-m", "layerscope_server.paired.recorder", str(store.path), str(self._ids)]
        with self._output.open("wb") as output:
            self._process = subprocess.Popen(
                [*recorder, "auto" * auto, *words_of(command)],
                env={**os.environ, "LAYERSCOPE_TURNS": str(folder / "turns")},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                process_group=0,
            )

    def wait_until_ready(self) -> bool:
        """False once it has ended, and its collector too."""
        while not self._link and self._process.poll() is None:
            if select.select([self._listener], [], [], _POLL_SECONDS)[0]:
                self._link = self._listener.accept()[0]
                self._listener.close()  # Any further process of the command runs freely.
        with contextlib.suppress(ConnectionError):
            if self._link and self._link.recv(1):
                return True
        self._process.wait()
        return False

    def take_a_turn(self, inferences: int) -> bool:
        assert self._link
        with contextlib.suppress(ConnectionError):
            self._link.sendall(inferences.to_bytes(4))
        return self.wait_until_ready()

    def recording(self) -> Recording:
        """The largest, if several processes sent one."""
        if status := self._process.wait():
            said = self._output.read_text(errors="replace")[-_LAST_OUTPUT:].strip()
            raise InputError(f"`{self._command}` ended with status {status}" + f": {said}" * bool(said))
        if not (recordings := list(map(self._store.recording, self._ids.read_text().split()))):
            raise InputError(f"`{self._command}` sent no recording; for PyTorch or ONNX Runtime, add --auto")
        return max(recordings, key=Recording.disk_size)

    def close(self) -> None:
        for each in filter(None, (self._listener, self._link)):
            each.close()
        if self._process.poll() is None:
            os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()


def words_of(command: str) -> list[str]:
    try:
        if words := shlex.split(command):
            return words
    except ValueError as error:
        raise InputError(f"cannot read the command `{command}`: {error}") from None
    raise InputError("a command is empty")


@dataclass(frozen=True, slots=True)
class CommandRounds:
    """Call it to play a round. It gives a recording of each command."""

    store: Store
    commands: Sequence[str]
    auto: bool

    def __call__(self, number: int) -> list[Recording]:
        order = [(at + number) % len(self.commands) for at in range(len(self.commands))]
        with tempfile.TemporaryDirectory(prefix="layerscope-") as scratch, contextlib.ExitStack() as stack:
            players, ready = {}, []
            for at in order:
                players[at] = _Player(self.commands[at], Path(scratch, str(at)), self.store, self.auto)
                stack.callback(players[at].close)
                ready += [players[at]] * players[at].wait_until_ready()
            turn = 1
            while ready:
                went_on = list(_one_turn_each(ready, turn))
                ready = [player for player, _ in went_on]
                turn = next_turn(turn, max((seconds for _, seconds in went_on), default=0))
            return [players[at].recording() for at in sorted(players)]


def _one_turn_each(players: Sequence[_Player], inferences: int) -> Iterator[tuple[_Player, float]]:
    """Gives those that have more to run, with the seconds that they took."""
    for player in players:
        start = time.monotonic()
        if player.take_a_turn(inferences):
            yield player, time.monotonic() - start
