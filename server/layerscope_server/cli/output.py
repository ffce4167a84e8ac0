"""Progress and asides on standard error, and answers on standard output or in a file."""

import contextlib
import os
import sys
import time
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any, TextIO, cast

import click

from layerscope_server.errors import InputError
from layerscope_server.render import answer as rendering
from layerscope_server.sources.finding import Source
from layerscope_server.sources.retrying import tries
from layerscope_server.store.files import replacing
from layerscope_server.text import printable

if TYPE_CHECKING:
    from layerscope_server.store.captures import Progress
    from layerscope_server.store.snapshot import Snapshot

_QUIET_SECONDS = 0.5


def say(message: str) -> None:
    if tries().is_news(message):
        click.echo(printable(message), err=True)


@contextlib.contextmanager
def progress_bar(description: str) -> "Iterator[Progress]":
    """Shown only on a terminal, and only once the work has proved long."""
    shown_from = time.monotonic() + _QUIET_SECONDS if sys.stderr.isatty() else float("inf")
    bars: list[tuple[Any, int]] = []
    with contextlib.ExitStack() as stack:

        def update(done: int, total: int | None) -> None:
            if not bars and time.monotonic() >= shown_from:
                import rich.console
                import rich.progress

                bar = rich.progress.Progress(console=rich.console.Console(stderr=True), transient=True)
                bars.append((stack.enter_context(bar), bar.add_task(description)))
            for bar, task in bars:
                bar.update(task, completed=done, total=total)

        yield update


@contextlib.contextmanager
def opened(sources: Sequence[Source]) -> "Iterator[list[Snapshot]]":
    """With a progress bar, for the files that have to be indexed."""
    from layerscope_server.sources.opening import open_sources

    with contextlib.ExitStack() as stack:
        with progress_bar("Indexing") as progress:
            snapshots = stack.enter_context(open_sources(sources, progress))
        yield snapshots


def check_output(output: Path | None, sources: Sequence[Source] = ()) -> None:
    """Before the work, so that none is wasted."""
    if output and not output.parent.is_dir():
        raise InputError(f"cannot write {output}: there is no folder {output.parent}")
    given = (each for source in sources for each in (source, *getattr(source, "beside", ())))
    files = (source for source in given if isinstance(source, Path) and source.is_file())
    if output and output.is_file() and any(map(output.samefile, files)):
        raise InputError(f"{output} is the input itself, and would be overwritten")


def write_answers(answers: Sequence[rendering.Answer], format_: str, output: Path | None) -> None:
    with open_text(output) as file:
        rendering.write(answers, format_, file)
    for line in (line for answer in answers for line in answer.asides) if format_ == "csv" else ():
        say(line)


def is_file(output: Path | None) -> bool:
    return output is not None and str(output) != "-"


def refuse_terminal(output: Path | None, format_: str) -> None:
    if not is_file(output) and sys.stdout.isatty():
        raise click.UsageError(f"The format {format_} is binary: give -o FILE.")


@contextlib.contextmanager
def open_text(output: Path | None) -> Iterator[TextIO]:
    tries().may_repeat = False
    if output and is_file(output):
        with output.open("w", encoding="utf-8", errors="backslashreplace") as file:
            yield file
    else:
        yield sys.stdout
        sys.stdout.flush()


class _Irrevocable:
    """A stream whose first byte rules out another try at the command."""

    def __init__(self, stream: IO[bytes]) -> None:
        self._stream, self._tries = stream, tries()

    def write(self, data: bytes) -> int:
        self._tries.may_repeat = False
        return self._stream.write(data)

    def writelines(self, pieces: Iterable[bytes]) -> None:
        for piece in pieces:
            self.write(piece)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


@contextlib.contextmanager
def open_binary(output: Path | None) -> Iterator[IO[bytes]]:
    """A file appears whole or not at all. A pipe or a device is written as it is."""
    if not output or not is_file(output):
        yield cast(IO[bytes], _Irrevocable(sys.stdout.buffer))
    elif output.exists() and not output.is_file():
        tries().may_repeat = False  # Closing a pipe tells its reader that this was all.
        with output.open("wb") as file:
            yield file
    else:
        with contextlib.ExitStack() as stack:
            try:
                draft = stack.enter_context(replacing(Path(os.path.realpath(output)), durably=False))
                file = stack.enter_context(draft.open("wb"))
            except OSError as error:  # which would name the draft
                raise InputError(f"cannot write {output}: {error.strerror}") from None
            yield file
