"""What a runtime was last told to do. Its stream does not say that it is paused, so the collector keeps that here."""

import dataclasses
from dataclasses import dataclass
from pathlib import Path

from layerscope_protocol.packets import ActivateTimeline, Command, DeactivateTimeline, PeriodicSelection
from layerscope_server.errors import InputError
from layerscope_server.fields import known_fields
from layerscope_server.store.files import read_json, write_json
from layerscope_server.store.recording import Recording

PAUSED = "The timeline was paused by a command, and whatever ran in the pause was not recorded."


@dataclass(frozen=True, slots=True)
class Commanded:
    """It is a file in the recording's folder, so it outlasts a collector, as a resumed runtime's state does."""

    paused: bool = False
    period_us: int | None = None
    """None until the collector has selected counters. A relay selects them by itself."""
    counters: list[int] = dataclasses.field(default_factory=list)

    def after(self, command: Command) -> "Commanded":
        if isinstance(command, ActivateTimeline | DeactivateTimeline):
            return dataclasses.replace(self, paused=isinstance(command, DeactivateTimeline))
        if isinstance(command, PeriodicSelection):
            counters = sorted(command.uids) if command.period_us else []
            return dataclasses.replace(self, period_us=command.period_us or 0, counters=counters)
        return self

    @classmethod
    def read(cls, recording: Recording) -> "Commanded":
        """No answer about the spans depends on it, so one that is damaged counts as none."""
        try:
            return known_fields(cls, read_json(_path(recording)))
        except (OSError, InputError, TypeError):
            return cls()


def save_commands(recording: Recording, commands: list[Command]) -> None:
    commanded = Commanded.read(recording)
    for command in commands:
        commanded = commanded.after(command)
    write_json(_path(recording), dataclasses.asdict(commanded), durably=False)


def _path(recording: Recording) -> Path:
    return recording.path / "commanded.json"
