"""`top`: its figures, its following of a store, and its screen in a terminal."""

import contextlib
import os
import signal
import termios
import time

import pytest

import layerscope
from layerscope_server.live import monitor as monitoring
from layerscope_server.live.monitor import Monitor
from layerscope_server.live.screen import Screen
from layerscope_server.store import pruning
from layerscope_server.store.appender import Appender
from layerscope_server.store.importing import import_capture
from layerscope_server.store.indexing import compress_next
from layerscope_server.store.manifest import Ending, Manifest
from layerscope_server.store.recording import Recording
from layerscope_server.timeline.indexer import Indexer
from tests import captures
from tests.exports.sources import start_recording
from tests.exports.terminal import Terminal
from tests.program import eventually, run
from tests.server.test_formats import HOSTILE
from tests.streams import Stream

TENTH = 10**8


class Sender:
    """Ten inferences a second on its own clock, of 1 ms unless `conv` says otherwise."""

    def __init__(self, appender, names=("in", "conv", "out")):
        self.appender, self.stream, self.count = appender, Stream(), 0
        self.chain = self.stream.chain(list(names))

    def send(self, count, conv=800_000):
        for _ in range(count):
            durations = [100_000, conv, *[100_000] * (len(self.chain[1]) - 2)]
            self.stream.run(self.chain, self.count * TENTH, durations, gap=0)
            self.appender.append(self.stream.take())
            self.count += 1
        return self


@pytest.fixture
def connect(store):
    with contextlib.ExitStack() as stack:

        def connect(*arguments, names=("in", "conv", "out"), **fields):
            return Sender(stack.enter_context(contextlib.closing(start_recording(store, *arguments, **fields))), names)

        yield connect


def watching(store):
    return Monitor(store, (), lambda _: None)


def text(monitor, width=120, height=None):
    monitor.refresh(60)
    return [line.plain for line in Screen(monitor, ascii_only=False, interactive=False).lines(width, height)]


def test_figures_are_of_the_last_ten_seconds(store, connect):
    sender = connect().send(500).send(98, conv=1_800_000).send(2, conv=8_800_000)
    sender.appender.finish(Ending.CLOSED)
    lines = text(watching(store))
    *row, sparkline = lines[2].split()
    assert " ".join(row[1:]) == "test network 1 closed 10.0/s 2.00 ms 9.00 ms 0"
    assert (set(sparkline[:40]), set(sparkline[-8:])) == ({"▅"}, {"█"})
    assert " ".join(lines[7].split()) == "conv CpuRef ██████████ 90.7% 1.94 ms 100"


def test_the_rate_of_a_silent_runtime_falls_to_nothing(store, connect):
    sender = connect().send(200)
    (segment,) = sender.appender.recording.capture.iterdir()
    os.utime(segment, (0, segment.stat().st_mtime - 20))
    lines = text(watching(store))
    assert lines[2].split()[4:7] == ["live", "0.0/s", "0"]
    assert lines[5].endswith("s ago")


def test_a_refresh_reads_only_what_is_new(store, connect, monkeypatch):
    sender, monitor = connect(20_000).send(300), watching(store)
    recording, resumed, listed = sender.appender.recording, [], []
    monitor.refresh(60)
    (runtime,) = monitor.runtimes
    assert runtime.follower.indexer.summary.inferences == 300
    assert round(runtime.activity.pace(0, None, 1).history_ns / TENTH) < 50
    parts, start = Recording.parts, Indexer.__init__
    for count in range(301, 340):
        sender.send(1)
        while count % 5 == 0 and compress_next(recording):
            pass
        with monkeypatch.context() as patch:
            patch.setattr(Recording, "parts", lambda self: listed.append(1) or parts(self))
            patch.setattr(Indexer, "__init__", lambda *arguments: resumed.append(1) or start(*arguments))
            monitor.refresh(60)
        assert runtime.follower.indexer.summary.inferences == count
    assert runtime.activity.pace(0, None, 1).per_second == pytest.approx(10, abs=0.3)  # none twice, and none missed
    assert resumed == []
    assert 1 <= len(listed) <= 4


def test_it_skips_what_was_pruned_meanwhile(store, connect):
    sender, monitor = connect(20_000).send(10), watching(store)
    monitor.refresh(60)
    sender.send(200)
    assert pruning.carry_out(store, pruning.Cut(sender.appender.recording, 5, False, 0))
    assert text(monitor)[4].endswith("210 inferences in all")
    assert monitor.runtimes[0].activity.pace(0, None, 1).per_second == pytest.approx(10, abs=0.5)


def test_with_no_index_it_catches_up_a_little_at_a_time(store):
    with contextlib.closing(
        Appender(store, Manifest(peer="", process="", pid=1, software=""), segment_bytes=400_000)
    ) as appender:
        Sender(appender).send(600)
        monitor = watching(store)
        monitor.refresh(0)
        (runtime,) = monitor.runtimes
        assert runtime.follower.behind
        assert 0 < runtime.follower.indexer.summary.inferences < 600
        while runtime.follower.behind:
            monitor.refresh(0)
        assert runtime.follower.indexer.summary.inferences == 600


def test_runtimes_come_and_go(store, connect, monkeypatch):
    def states():
        monitor.refresh(60)
        return [(runtime.manifest.process, runtime.manifest.state) for runtime in monitor.runtimes]

    monitor = watching(store)
    assert "Waiting for a runtime" in text(monitor)[-1]
    first, second = connect(process="a").send(1), connect(process="b")
    assert states() == [("a", "live"), ("b", "live")]
    first.appender.close()
    connect(process="brief").send(1).appender.finish(Ending.CLOSED)
    assert states() == [("a", "interrupted"), ("b", "live"), ("brief", "closed")]
    monkeypatch.setattr(monitoring, "LINGER_SECONDS", 0)
    assert states() == [("b", "live")]
    second.appender.finish(Ending.CLOSED)
    assert states() == [("brief", "closed")]
    store.remove(store.recordings())
    assert states() == []


def test_loss_late_layers_and_damage_are_shown(store, ort_session, tmp_path):
    with layerscope.connect(application := tmp_path / "capture.bin") as client, client.span("decode"):
        client.record("gemm", time.monotonic_ns() - 100, time.monotonic_ns(), device_time=True)
    sources = captures.path("20.08/lossy"), ort_session, application, captures.path("20.08/conv3")
    *_, damaged = recordings = [import_capture(store, source) for source in sources]
    (damaged.parts()[0].path / "spans.parquet").write_bytes(b"junk")
    next(damaged.capture.iterdir()).write_bytes(b"junk")
    shown = run("top", *(recording.id for recording in recordings), "--store", store.path).stdout
    for expected in "Loss: 1 incomplete inference", "\nloop  ", "gemm (device)", "(named spans)", "unreadable":
        assert expected in shown


@pytest.mark.parametrize(("width", "height"), [(200, 50), (80, 24), (50, 10), (24, 6), (1, 1)])
def test_any_names_fit_any_screen(store, connect, width, height):
    for process in "推論" * 40, *HOSTILE:
        connect(process=process, names=HOSTILE).send(2)
    monitor = watching(store)
    monitor.refresh(60)
    lines = Screen(monitor, ascii_only=False, interactive=True).lines(width, height)
    assert len(lines) <= height
    assert all(line.cell_len <= width and line.plain.isprintable() for line in lines)
    assert width < 50 or "1.60 ms" in lines[2].plain


def test_it_gives_way_to_a_local_armnn(store, connect):
    with contextlib.ExitStack() as stack:
        terminal = Terminal(stack, store)
        terminal.expect("Waiting for a runtime")
        assert os.sched_getscheduler(terminal.process.pid) != os.SCHED_IDLE
        connect(peer="local pid 1").send(1)
        eventually(lambda: terminal.discard() or os.sched_getscheduler(terminal.process.pid) == os.SCHED_IDLE)
        assert os.getpriority(os.PRIO_PROCESS, terminal.process.pid) >= 10


@pytest.mark.parametrize("ending", ["q", signal.SIGTERM])
def test_in_a_terminal(store, connect, ending):
    with contextlib.ExitStack() as stack:
        terminal = Terminal(stack, store)
        terminal.expect("Waiting for a runtime")
        connect(process="first").send(5)
        terminal.expect("first: network 1")
        connect(process="second", names=HOSTILE[2:5]).send(5)
        terminal.expect("2 live runtimes")
        terminal.type(b"\x1b[B")
        terminal.expect("[bold red]x[/] :smile:")
        assert terminal.screen.title == ""
        terminal.resize(40, 12)
        eventually(lambda: "p99" not in terminal.text() and "Share" in terminal.text())
        terminal.type(b"q") if ending == "q" else terminal.process.send_signal(ending)
        eventually(lambda: terminal.text() and terminal.process.poll() is not None)
        assert terminal.process.returncode == (0 if ending == "q" else 128 + ending)
        assert termios.tcgetattr(terminal.slave) == terminal.modes
        terminal.text()
        assert terminal.output.endswith(b"\x1b[?1049l\x1b[?25h")
