"""Importing, exiting and forking, each in a process of its own."""

import subprocess

import pytest

from tests.client.programs import run_program
from tests.client.recording import Recording, tally


def recordings(folder):
    return [Recording(path.read_bytes()) for path in sorted(folder.glob("*.bin"))]


def test_importing_and_a_disabled_client_are_light(tmp_path, kernel):
    source = """
        import os, sys, threading
        import layerscope
        from layerscope._spans import kernel

        with layerscope.connect() as client, client.span("off"):
            assert threading.active_count() == 1
        assert not {"construct", "trio", "asyncio", "numpy", "duckdb", "logging", "ssl"} & sys.modules.keys()
        assert kernel.COMPILED == (os.environ["LAYERSCOPE_PURE_PYTHON"] == "0")
    """
    run_program(tmp_path, source, LAYERSCOPE_DISABLE="1", LAYERSCOPE_ADDRESS="file:off.bin")
    assert recordings(tmp_path) == []


def test_the_twin_serves_where_the_kernel_is_missing(tmp_path):
    source = """
        import sys
        sys.modules["layerscope._span_kernel"] = None
        import layerscope
        print(layerscope._spans.kernel.COMPILED, layerscope.Span.__module__)
    """
    assert run_program(tmp_path, source, LAYERSCOPE_PURE_PYTHON="").stdout == "False layerscope._spans.twin\n"


@pytest.mark.parametrize(("value", "used"), [("", True), ("0", True), ("1", False), ("yes", False)])
def test_one_variable_chooses_both_kernels(tmp_path, compiled, value, used):
    source = """
        from layerscope._spans import kernel as spans
        from layerscope_server.timeline import kernel as ingest
        print(spans.COMPILED, ingest.COMPILED)
    """
    assert run_program(tmp_path, source, LAYERSCOPE_PURE_PYTHON=value).stdout.split() == [str(used)] * 2


def test_a_process_flushes_at_exit(tmp_path, kernel):
    source = """
        import layerscope, threading, time

        def late():
            threading.main_thread().join()
            client.record("after the main thread", 1, 2)

        client = layerscope.connect()
        threading.Thread(target=late).start()
        with client.span("exiting"):
            raise SystemExit(0)
    """
    assert run_program(tmp_path, source, LAYERSCOPE_ADDRESS="file:exit.bin").stderr == ""
    [recording] = recordings(tmp_path)
    assert recording.paths == ["exiting", "after the main thread"]
    assert recording.packets[0].process == "program.py"


def test_exiting_without_a_collector_warns_once(tmp_path, collector):
    source = """
        import layerscope
        layerscope.connect().record("lost", 1, 2)
    """
    [line] = run_program(tmp_path, source, LAYERSCOPE_ADDRESS=collector.address).stderr.splitlines()
    assert collector.address in line
    assert "Connection refused" in line


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
@pytest.mark.parametrize("where", ["module", "worker"])
def test_multiprocessing_workers_flush(tmp_path, method, where):
    source = """
        import multiprocessing, sys
        import layerscope

        method, where = sys.argv[1:]
        client = layerscope.connect() if where == "module" else None

        def work(name):
            (client or layerscope.connect()).record(name, 1, 2)

        if __name__ == "__main__":
            work("parent")
            for name in "first", "second":
                worker = multiprocessing.get_context(method).Process(target=work, args=[name])
                worker.start()
                worker.join()
                assert worker.exitcode == 0
    """
    run_program(tmp_path, source, method, where, LAYERSCOPE_ADDRESS="file:work.bin")
    assert sorted(each.paths for each in recordings(tmp_path) if each.paths) == [["first"], ["parent"], ["second"]]


def test_a_forked_child_has_its_own_recording(tmp_path, kernel):
    source = """
        import os, sys, threading
        import layerscope
        from tests.client.programs import chain, leaf

        client = layerscope.connect("file:fork.bin")
        network, infer = chain(client, layers=1)
        frames = client.counter("frames")
        frames.add(100)
        leaf(client, "before")
        if not os.fork():
            assert threading.active_count() == 1
            sys.exit()
        assert os.wait()[1] == 0
        with network.inference():
            child = os.fork()
            leaf(client, "parent" if child else "child")
        infer()
        frames.add()
        assert not child or os.wait()[1] == 0
        assert client.stats().recorded == (5 if child else 3)
    """
    run_program(tmp_path, source)
    child, parent = recordings(tmp_path)
    assert parent.paths == ["before", "net", "net/parent", "net", "net/layer0"]
    assert child.paths == ["child", "net", "net/layer0"]
    assert (sum(parent.samples("frames")), sum(child.samples("frames"))) == (101, 1)
    pid = child.packets[0].pid
    assert child.typed("network")[0].tags["processId"] == str(pid)
    assert {span.start.thread for span in child.spans} == {pid}


def test_a_fork_in_mid_send_harms_neither_stream(tmp_path, kernel):
    source = """
        import os, sys
        import layerscope
        from tests.client.collector import Collector
        from tests.client.programs import chain

        with Collector() as collector:
            client = layerscope.connect(collector.listen())
            parent, infer = collector.accept(link=False), chain(client, layers=99)[1]
            infer(50)
            while client.flush(0.3):
                infer(50)
            if not os.fork():
                infer()
                sys.exit()
            open("child", "wb").write(collector.accept().drain())
            assert os.wait()[1] == 0
            open("parent", "wb").write(parent.finish(client))
        print(client.stats().recorded)
    """
    recorded = int(run_program(tmp_path, source).stdout)
    assert tally((tmp_path / "parent").read_bytes())[0] == recorded
    assert len(Recording((tmp_path / "child").read_bytes()).spans) == 100


def test_signals_stay_with_the_application(tmp_path):
    source = """
        import os, signal
        import layerscope
        from tests.client.collector import Collector

        signal.signal(signal.SIGPIPE, signal.SIG_DFL)
        with Collector() as collector:
            client = layerscope.connect(collector.listen())
            collector.accept(link=False).socket.close()
            client.record("to a closed socket", 1, 2)
            peer = collector.accept()
            signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
            os.kill(os.getpid(), signal.SIGTERM)
            peer.flush(client)
            print(signal.sigwait([signal.SIGTERM]).name)
            peer.finish(client)
    """
    assert run_program(tmp_path, source).stdout == "SIGTERM\n"


def test_a_signal_handler_may_record_while_its_thread_is_blocked(tmp_path, kernel):
    source = """
        import signal
        import layerscope
        from tests.client.programs import chain, leaf

        def handle(*_):
            leaf(client, "signal")
            signal.setitimer(signal.ITIMER_REAL, 0.0002)

        with layerscope.connect("file:signals.bin", on_full="block", queue_bytes=4096) as client:
            signal.signal(signal.SIGALRM, handle)
            handle()
            chain(client)[1](2000)
            signal.signal(signal.SIGALRM, signal.SIG_IGN)
        print(client.stats().recorded)
    """
    recorded = int(run_program(tmp_path, source).stdout)
    assert tally((tmp_path / "signals.bin").read_bytes())[0] == recorded > 6001


def test_arm_nns_socket(tmp_path):
    alone = "unshare", "-rn"
    if subprocess.run(["sh", "-c", " ".join([*alone, "true"])], capture_output=True).returncode:
        pytest.skip("cannot make a network namespace")
    source = """
        import socket
        import layerscope
        from tests.client.collector import Collector

        with Collector(socket.AF_UNIX, b"\\0gatord_namespace".ljust(108, b"\\0")) as collector:
            client = layerscope.connect("armnn")
            client.record("local", 1, 2)
            print(collector.accept(link=False).recording(client).paths)
    """
    assert run_program(tmp_path, source, before=alone).stdout == "['local']\n"
