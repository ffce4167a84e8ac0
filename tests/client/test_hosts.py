"""Unusual hosts: exit handlers, gevent, 32-bit systems, Python without a GIL, and programs that declare a lot."""

import os
import socket
import struct
import subprocess
import sysconfig
from concurrent.futures import ThreadPoolExecutor

import pytest

import layerscope
from layerscope._sending import transports
from layerscope_protocol import limits
from layerscope_server.api import Views
from tests import reports
from tests.client.programs import chain, run_program
from tests.client.recording import Recording
from tests.program import ROOT


def paths(folder):
    return [Recording(path.read_bytes()).paths for path in sorted(folder.glob("*.bin"))]


def test_spans_in_exit_handlers_arrive_whenever_those_were_registered(tmp_path, kernel):
    source = """
        import atexit
        atexit.register(lambda: client.record("before", 1, 2))
        import layerscope
        client = layerscope.connect("file:a.bin")
        atexit.register(lambda: client.record("after", 1, 2))
        atexit.register(lambda: layerscope.connect("file:b.bin").record("own client", 1, 2))
    """
    assert run_program(tmp_path, source).stderr == ""
    assert paths(tmp_path) == [["after", "before"], ["own client"]]


def test_the_first_client_may_be_made_in_an_exit_handler(tmp_path, kernel):
    source = """
        import atexit

        @atexit.register
        def last_words():
            import layerscope
            layerscope.connect("file:a.bin").record("late", 1, 2)
    """
    assert run_program(tmp_path, source).stderr == ""
    assert paths(tmp_path) == [["late"]]


@pytest.mark.parametrize("patched", ["before", "after"])
def test_gevent_may_patch_before_or_after_connecting(tmp_path, collector, kernel, patched):
    source = """
        import sys
        from gevent import monkey
        if sys.argv[1] == "before":
            monkey.patch_all()
        import gevent, layerscope
        client = layerscope.connect(on_full="block", queue_bytes=4096)
        if sys.argv[1] == "after":
            monkey.patch_all()

        def work(name):
            for _ in range(100):
                with client.span(name), client.span("inside"):
                    gevent.sleep(0)

        gevent.joinall([gevent.spawn(work, name) for name in "abc"], raise_error=True)
    """
    collector.listen()
    with ThreadPoolExecutor() as pool:
        drained = pool.submit(lambda: collector.accept().drain())
        assert run_program(tmp_path, source, patched, LAYERSCOPE_ADDRESS=collector.address).stderr == ""
    assert sorted(Recording(drained.result()).paths) == sorted(
        100 * ["a", "a/inside", "b", "b/inside", "c", "c/inside"]
    )


@pytest.mark.parametrize("layout", ["ii", "qq"])
def test_the_send_timeout_has_the_size_that_the_system_wants(connect, collector, monkeypatch, layout):
    """Time has 32 bits on older 32-bit systems and 64 on newer ones, where a `long` still has 32."""
    timeouts = []

    class Socket(transports.socket.socket):
        def getsockopt(self, level, option, *size):
            is_timeout = (level, option) == (socket.SOL_SOCKET, socket.SO_SNDTIMEO)
            return struct.pack(layout, 0, 0) if is_timeout else super().getsockopt(level, option, *size)

        def setsockopt(self, level, option, value):
            if (level, option) == (socket.SOL_SOCKET, socket.SO_SNDTIMEO):
                timeouts.append(struct.unpack(layout, value))
                value = struct.pack("ll", *timeouts[-1])
            super().setsockopt(level, option, value)

    monkeypatch.setattr(transports.socket, "socket", Socket)
    client = connect(collector.address)
    chain(client)[1]()
    assert len(collector.accept().recording(client).spans) == 3
    assert timeouts == [(0, int(transports.WRITE_WAIT * 1e6))]


def test_ids_stay_distinct_without_a_gil(tmp_path, missing):
    python = ROOT / ".cache/python-free-threaded/bin/python"
    if not python.exists():
        missing(f"needs conda-forge's python-freethreading in {python.parents[1]}")
    source = """
import layerscope, sys, threading
client = layerscope.connect("file:a.bin", on_full="block")

def work():
    for _ in range(1500):
        with client.span("outer"), client.span("inner"):
            pass

threads = [threading.Thread(target=work) for _ in range(4)]
[thread.start() for thread in threads], [thread.join() for thread in threads]
client.close(60)
print(sys._is_gil_enabled(), client.stats().recorded, client.stats().sent)
"""
    (tmp_path / "construct").symlink_to(f"{sysconfig.get_path('purelib')}/construct")
    folders = os.pathsep.join([str(ROOT / "client"), str(ROOT / "protocol")])
    environment = {"PYTHONPATH": folders, "PYTHONPYCACHEPREFIX": str(ROOT / ".cache/pycache")}
    done = subprocess.run([python, "-c", source], env=environment, cwd=tmp_path, capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("False 12000 12000\n", "")
    with Views(tmp_path / "a.bin") as views:
        assert views.spans.aggregate("count(*), count(DISTINCT id)").fetchall() == [(12000, 12000)]


def test_the_report_names_the_limit_that_the_sender_met(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "LIMITS", limits.LIMITS._replace(entities=40))
    with layerscope.connect(tmp_path / "a.bin") as client:
        for number in range(9):
            chain(client, layers=5, name=f"net {number}")[1]()
    monkeypatch.undo()
    [note] = [note for note in reports.of(tmp_path / "a.bin")["notes"] if "limit" in note]
    assert note.startswith("net 6: With this network the recording would have more than 36 networks")


def test_a_sender_learns_of_a_limit_and_repeated_loads_meet_none(client, monkeypatch, caplog):
    monkeypatch.setattr(limits, "LIMITS", limits.LIMITS._replace(entities=40))
    for _ in range(20):
        network, infer = chain(client, layers=5)
        infer()
        network.unload()
        assert client.flush(60)
    assert caplog.text == ""
    for number in range(20):
        chain(client, layers=5, name=f"net {number}")[1]()
    client.close(60)
    assert "more than 36 networks, layers and span names" in caplog.text
