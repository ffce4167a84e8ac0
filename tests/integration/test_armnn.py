"""The unmodified Arm NN runtime against the collector."""

import contextlib
import json
import os
import signal
import subprocess

import pytest
import trustme

from layerscope import machine
from tests import reports
from tests.program import LAYERSCOPE, Relay, Server, eventually, listing, report, run
from tests.stress import kills

CONV = ["input", "conv", "relu", "pool", "softmax", "output"]
# Arm NN throws if its 15 buffers fill before its sender gets a core. Paced so, a test sees none of that.
PACE = "gap_us=20000"


@pytest.fixture
def server(tmp_path, inside):
    with Server(tmp_path / "store", prefix=inside) as server:
        yield server


@pytest.fixture
def start(driver, inside):
    with contextlib.ExitStack() as stack:

        def start(*arguments):
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
            process = stack.enter_context(subprocess.Popen([*inside, driver, PACE, *arguments], **pipes))
            stack.callback(process.kill)
            return process

        yield start


def paused(runtime):
    assert runtime.stdout.readline().startswith("PAUSE")
    return runtime


def resume(runtime):
    print(file=runtime.stdin, flush=True)


def finished(runtime):
    output, _ = runtime.communicate()
    assert runtime.returncode == 0
    return json.loads(output)


def test_record_has_exactly_what_the_runtime_sent(driver, inside, tmp_path):
    sent, result = tmp_path / "sent.bin", tmp_path / "report.json"
    command = [
        *inside,
        LAYERSCOPE,
        "record",
        "--format",
        "json",
        "-o",
        result,
        "--",
        driver,
        "n=20",
        PACE,
        f"out={sent}",
    ]
    outcome = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    result = json.loads(result.read_text())
    assert run("dump", "--format", "raw", text=False).stdout == sent.read_bytes()
    assert reports.layers(result, "count") == dict.fromkeys(CONV, outcome["ok"])
    assert (outcome["ok"], result["recording"]["pid"], result["notes"]) == (20, outcome["pid"], [])
    assert (
        0 < sum(reports.layers(result).values()) < result["networks"][0]["inferences"]["total_ns"] < outcome["busy_ns"]
    )
    assert {counter["name"]: counter["total"] for counter in result["counters"]}["Backends registered"] == 1
    [environment] = result["networks"][0]["environments"]
    assert (environment["runtime"], environment["cpu"]) == ("Arm NN", machine.processor()[0])
    assert environment["cores"] == machine.usable_cores()


def test_a_runtime_without_the_timeline_option_gets_advice(driver, inside):
    command = [*inside, LAYERSCOPE, "record", "--", driver, "timeline=0"]
    assert "m_TimelineEnabled" in subprocess.run(command, capture_output=True, check=True, text=True).stdout


def test_a_file_only_capture(driver, tmp_path):
    subprocess.run([driver, "fileonly=1", f"out={tmp_path / 'out.bin'}", "n=4", PACE], check=True, capture_output=True)
    assert reports.layers(report(tmp_path / "out.bin"), "count") == dict.fromkeys(CONV, 4)


def test_several_runtimes_at_once(server, start):
    runtimes = [start("n=5"), start("n=6", "shape=diamond"), start("n=7", "networks=2", "threads=2")]
    expected = {outcome["pid"]: outcome["ok"] for outcome in map(finished, runtimes)}
    server.stop()
    assert {entry["pid"]: entry["inferences"] for entry in listing(server.store)} == expected


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_stopping_waits_for_the_application_and_goes_on_recording(server, start, number):
    runtime = paused(start("n=6", "pause_at=3"))
    os.killpg(server.process.pid, number)
    server.expect("Arm NN is still attached")
    resume(runtime)
    assert finished(runtime)["ok"] == 6
    assert server.wait() == 0
    assert [(entry["state"], entry["inferences"]) for entry in listing(server.store)] == [("closed", 6)]


def test_a_second_ctrl_c_forces_the_exit_and_keeps_what_came(server, start):
    paused(start("n=6", "pause_at=3"))
    eventually(lambda: report("--store", server.store)["networks"][0]["inferences"]["count"] == 3)
    os.killpg(server.process.pid, signal.SIGINT)
    server.expect("Arm NN is still attached")
    os.killpg(server.process.pid, signal.SIGINT)
    assert server.wait() == 130
    assert reports.layers(report("--store", server.store), "count") == dict.fromkeys(CONV, 3)


def test_a_taken_socket_is_reported_and_tcp_is_served(server, inside, tmp_path):
    with Server(tmp_path / "second", prefix=inside) as second:
        second.stop()
    assert "is taken" in second.lines[0]


def test_activating_a_runtime_that_loaded_with_the_timeline_off(server, start):
    runtime = paused(start("n=5", "timeline=0", "pause_at=2"))
    run("control", "latest", "activate", "--store", server.store)
    eventually(lambda: len(reports.layers(report("--store", server.store))) == len(CONV))
    resume(runtime)
    finished(runtime)
    server.stop()
    assert reports.layers(report("--store", server.store), "count") == dict.fromkeys(CONV, 3)


COLLECTOR = "127.0.0.1:7317"  # in the test's own network namespace


def test_the_relay_spools_while_the_collector_is_away_and_passes_commands_back(start, inside, tmp_path):
    authority, pem, ca = trustme.CA(), tmp_path / "server.pem", tmp_path / "ca.pem"
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem)
    authority.cert_pem.write_to_path(ca)
    store, sent = tmp_path / "store", tmp_path / "sent.bin"
    options = "--tls-ca", ca, "--token", "hunter2", "--tag", "board=a53"
    with Relay(f"tls://{COLLECTOR}", tmp_path / "spool", *options, prefix=inside) as relay:
        runtime = paused(start("n=9", "pause_at=3,6", f"out={sent}"))
        relay.expect("spooling: .*refused")
        with Server(
            store, "--no-armnn", "--listen", COLLECTOR, "--tls-cert", pem, "--token", "hunter2", prefix=inside
        ) as server:
            server.expect("recording [0-9a-f]+: armnn_driver")
            run("control", "latest", "directory", "--store", store)
            eventually(lambda: run("dump", "--store", store).stdout.count("counter_directory") == 2)
        resume(runtime)
        paused(runtime)
        with Server(
            store, "--no-armnn", "--listen", COLLECTOR, "--tls-cert", pem, "--token", "hunter2", prefix=inside
        ) as server:
            relay.process.terminate()
            relay.expect("Arm NN is still attached")
            server.expect("resuming")
            resume(runtime)
            assert finished(runtime)["ok"] == 9
            assert relay.wait() == 0
            server.stop()
    assert run("dump", "--format", "raw", "--store", store, text=False).stdout == sent.read_bytes()
    [entry] = listing(store)
    assert (entry["state"], entry["inferences"], entry["tags"]) == ("closed", 9, {"board": "a53"})
    assert list((tmp_path / "spool").iterdir()) == []


def test_the_next_relay_sends_what_a_killed_one_left(start, inside, tmp_path):
    with Relay(COLLECTOR, tmp_path / "spool", prefix=inside) as relay:
        finished(start("n=4"))
        relay.expect("closed after")
        second = subprocess.run([*inside, LAYERSCOPE, "relay", "--to", COLLECTOR], capture_output=True, text=True)
        assert (second.returncode, "is taken" in second.stderr) == (2, True)
    with (
        Server(tmp_path / "store", "--no-armnn", "--listen", COLLECTOR, prefix=inside) as server,
        Relay(COLLECTOR, tmp_path / "spool", prefix=inside) as relay,
    ):
        relay.expect("delivered")
    assert reports.layers(report("--store", server.store), "count") == dict.fromkeys(CONV, 4)


def test_killing_the_collector_loses_and_doubles_nothing(driver, inside, tmp_path):
    assert kills.run(4, tmp_path, driver, inside)["resumes"] >= 4
