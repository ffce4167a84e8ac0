"""`layerscope top`"""

import contextlib
import math
import os
import re
import select
import signal
import sys
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING

import click

from layerscope_server.cli import selecting
from layerscope_server.cli.options import complete_recording, give_way_to, store_option
from layerscope_server.priority import run_only_when_idle
from layerscope_server.sources.finding import is_terms

if TYPE_CHECKING:
    from rich.console import Console

    from layerscope_server.live.monitor import Monitor
    from layerscope_server.live.screen import Screen
    from layerscope_server.store.folder import Store

_READING_SECONDS = 0.7  # at most, for one screen
_POLL_SECONDS = 0.1  # how soon a new size is noticed
_WIDE = 160  # for --all in a pipe
_KEY = re.compile(rb"\x1b[\[O][0-9;]*.|.", re.DOTALL)
_STEPS = {b"j": 1, b"\x1b[B": 1, b"\x1bOB": 1, b"k": -1, b"\x1b[A": -1, b"\x1bOA": -1}


@click.command("top")
@click.argument("recordings", metavar="[RECORDING]...", nargs=-1, shell_complete=complete_recording)
@click.option(
    "--interval", type=click.FloatRange(0.1, 3600), default=1, metavar="SECONDS", help="Between screens. By default, 1."
)
@click.option("--once", is_flag=True, help="Print one screen, as it does where there is no terminal.")
@selecting.flags_options("network", "by", *selecting.SHOWING)
@store_option
def command(recordings: tuple[str, ...], interval: float, once: bool, flags: selecting.Flags, store: "Store") -> None:
    """Watch the live runtimes: rate, latency, hottest layers and loss.

    It reads the store, so it runs beside `layerscope serve` or `record`. Each RECORDING is an id, the start of one,
    `latest`, or terms such as model=v3,host=cam-*; with any, only those are shown.
    """
    if math.isnan(interval):
        raise click.UsageError("--interval is not a number.")
    names = (name for text in recordings if not is_terms(text) for name in text.split(","))
    chosen = list(dict.fromkeys(map(store.find, names)))
    give_way_to(*(recording for recording, manifest in store.listing()[0] if not manifest.ending))
    from layerscope_server.live.monitor import Monitor
    from layerscope_server.live.screen import Screen
    from layerscope_server.render.table import TextConsole, has_width
    from layerscope_server.sources.terms import Terms

    terms = [Terms.parse(text) for text in recordings if is_terms(text)]
    console, monitor = TextConsole(highlight=False), Monitor(store, chosen, give_way_to, terms)
    interactive = not once and sys.stdout.isatty() and not console.is_dumb_terminal
    screen = Screen(
        monitor,
        flags.selection(()),
        flags.grouping(),
        flags.showing(),
        ascii_only=console.options.ascii_only,
        interactive=interactive,
    )
    monitor.refresh(_READING_SECONDS)
    if interactive:
        _watch(console, monitor, screen, interval)
    else:
        is_whole = flags.showing().everything and not has_width(console)
        for line in screen.lines(_WIDE if is_whole else console.width, None):
            console.print(line, soft_wrap=not has_width(console))


def _watch(console: "Console", monitor: "Monitor", screen: "Screen", interval: float) -> None:
    due, keyboard = time.monotonic() + interval, [sys.stdin] if sys.stdin and sys.stdin.isatty() else []
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # so that the terminal is put back
    while True:
        with _keys_at_once(bool(keyboard)), console.screen() as display, _noting(signal.SIGTSTP) as suspended:
            size = None
            while not suspended:
                if time.monotonic() >= due:
                    _idle_beside_armnn(monitor)
                    monitor.refresh(_READING_SECONDS)
                    due, size = time.monotonic() + interval, None
                if size != console.size:
                    size = console.size
                    display.update(*screen.lines(size.width, size.height))
                if select.select(keyboard, [], [], _POLL_SECONDS)[0]:
                    for key in _KEY.findall(os.read(sys.stdin.fileno(), 1024) or b"q"):
                        if key in (b"q", b"Q"):
                            return
                        if key in _STEPS:
                            screen.move(_STEPS[key])
                    size = None
        signal.raise_signal(signal.SIGTSTP)


def _idle_beside_armnn(monitor: "Monitor") -> None:
    if any(r.manifest.is_local and not r.manifest.ending for r in monitor.runtimes):
        run_only_when_idle()


@contextlib.contextmanager
def _noting(number: signal.Signals) -> Iterator[list[int]]:
    received: list[int] = []
    before = signal.signal(number, lambda *_: received.append(number))
    try:
        yield received
    finally:
        signal.signal(number, before)


@contextlib.contextmanager
def _keys_at_once(wanted: bool) -> Iterator[None]:
    import termios
    import tty

    with contextlib.ExitStack() as stack:
        if wanted:
            stack.callback(termios.tcsetattr, sys.stdin, termios.TCSANOW, termios.tcgetattr(sys.stdin))
            tty.setcbreak(sys.stdin, termios.TCSANOW)
        yield
