"""A machine's cores and calibration, and how a recording comes by its peaks."""

import json
import os
import socket
import subprocess

import pytest
import trio
from click.testing import CliRunner

import layerscope
from layerscope import machine
from layerscope_protocol.environment import Calibration, Environment, Rates
from layerscope_server.calibration import calibrating
from layerscope_server.cli.main import layerscope_command
from layerscope_server.collector.local_machine import note_this_machine
from layerscope_server.errors import InputError
from layerscope_server.query.grouping import Grouping
from layerscope_server.query.machine import peaks_of
from layerscope_server.query.measuring import measure
from layerscope_server.store.manifest import Manifest
from tests import reports
from tests.selections import selected

SAVED = Calibration({1: Rates({"float32": 100.0}, 10.0), 4: Rates({"float32": 250.0}, 15.0)}, {})
linux = pytest.mark.skipif(not hasattr(os, "sched_getaffinity"), reason="needs Linux")


@pytest.fixture
def record(tmp_path):
    def record(name="run", **facts):
        with layerscope.connect(tmp_path / f"{name}.bin") as client:
            network = client.network("net")
            network._tell({"cores": 64, **facts})
            for _ in range(3):
                with network.inference():
                    pass
        return tmp_path / f"{name}.bin"

    return record


def run(*arguments):
    return CliRunner().invoke(layerscope_command, list(map(str, arguments)), catch_exceptions=False)


def peaks(*paths, device=False):
    with selected(list(paths)) as selection:
        [network] = measure(selection, Grouping(), exact=False).cohorts[0].networks.values()
        return peaks_of(network, device=device)


def test_a_recording_carries_the_calibration(record):
    path = calibrating.save(SAVED)
    recording = record(threads=4)
    path.unlink()
    found = peaks(recording)
    assert (found.flops_per_second, found.bytes_per_second, found.threads) == ({"float32": 250}, 15, 4)
    assert (found.source, peaks(recording, device=True)) == ("calibrated with 4 threads", None)


@pytest.mark.parametrize(
    ("facts", "wanted"),
    [
        ({"threads": 2}, (200, 15, True)),
        ({"threads": 8}, (500, 30, True)),
        ({"threads": 8, "cores": 0.5}, (100, 10, False)),
        ({"cores": 4}, (250, 15, False)),
    ],
)
def test_peaks_follow_the_threads_that_could_run(record, facts, wanted):
    calibrating.save(SAVED)
    found = peaks(record(**facts))
    assert (found.flops_per_second["float32"], found.bytes_per_second, "scaled" in found.source) == wanted


def test_an_earlier_recording_gets_it_only_on_its_own_machine(record, monkeypatch):
    recording = record(threads=1)
    assert peaks(recording) is None
    calibrating.save(SAVED)
    assert peaks(recording).bytes_per_second == 10
    monkeypatch.setattr(socket, "gethostname", lambda: "elsewhere")
    assert peaks(recording) is None


def test_another_processor_ignores_it(record, monkeypatch):
    calibrating.save(SAVED)
    ours = record("ours", threads=1)
    monkeypatch.setattr(machine, "processor", lambda: ("Other", "0"))
    theirs = record("theirs", threads=1)
    assert (peaks(theirs), peaks(ours, theirs), peaks(ours).threads) == (None, None, 1)
    differences = json.loads(run("diff", ours, theirs, "--format", "json").stdout)["differences"]
    assert {each["key"]: each["new"] for each in differences} == {"cpu": ["Other"], "cpu_id": ["0"]}


def test_a_devices_peaks_go_by_its_name(record):
    calibrating.save(Calibration({}, {"A": Rates({"float16": 9.0}, 7.0)}))
    assert peaks(record(device="A"), device=True).bytes_per_second == 7
    assert peaks(record(device="B"), device=True) is None


@pytest.mark.parametrize("nonsense", [None, "x", -1, 0, True, float("nan"), 10**400, [], {"threads": {"²": {}}}])
def test_nonsense_is_unknown(nonsense):
    rates = {"flops_per_second": {"float32": nonsense}, "bytes_per_second": nonsense}
    for calibration in nonsense, {"threads": {"1": rates, "x": nonsense}, "devices": nonsense}:
        assert Environment.of({"threads": nonsense, "cores": nonsense, "calibration": calibration}) == Environment()


def test_a_damaged_file_is_no_calibration(record):
    calibrating.save(SAVED).write_text("{")
    assert reports.of(record())["networks"][0]["environments"][0]["cpu"] == machine.processor()[0]
    assert machine.saved_calibration() is None


@linux
def test_the_collector_describes_a_local_peer():
    calibrating.save(SAVED)
    manifest = Manifest(peer=f"local pid {os.getpid()} uid 0", process="", pid=1, software="")
    trio.run(note_this_machine, manifest)
    found = Environment.of(manifest.machine)
    assert (found.calibration, found.cores) == (SAVED, machine.usable_cores())


@linux
@pytest.mark.parametrize(
    ("group", "mount", "files", "quota"),
    [
        ("0::/", "/ {} rw - cgroup2 none rw", {"cpu.max": "50000 100000\n"}, 0.5),
        ("0::/", "/ {} rw - cgroup2 none rw", {"cpu.max": "max 100000\n"}, None),
        ("0::/a/b", "/ {} rw shared:4 - cgroup2 none rw", {"a/cpu.max": "1 4", "a/b/cpu.max": "1 2"}, 0.25),
        ("0::/../a", "/ {} rw - cgroup2 none rw", {"cpu.max": "1 4"}, None),
        ("2:cpu,cpuacct:/d/1", "/d/1 {} ro - cgroup c rw,cpu,cpuacct", {"cpu.cfs_quota_us": "75000\n"}, 0.75),
        ("2:cpu:/", "/ {} ro - cgroup c rw,cpu", {"cpu.cfs_quota_us": "-1\n"}, None),
        ("2:cpuset:/", "/ {} ro - cgroup c rw,cpuset", {"cpu.cfs_quota_us": "75000\n"}, None),
    ],
)
def test_a_quota_limits_the_cores(tmp_path, group, mount, files, quota):
    contents = {f"control groups/{name}": text for name, text in (files | {"cpu.cfs_period_us": "100000\n"}).items()}
    point = str(tmp_path / "control groups").replace(" ", "\\040")
    contents |= {
        "self/cgroup": group,
        "self/mountinfo": f"30 20 0:1 {mount.format(point)}",
        f"self/task/{os.getpid()}": "",
    }
    for name, text in contents.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert machine.usable_cores(proc=str(tmp_path)) == (quota or len(os.sched_getaffinity(0)))


@linux
def test_affinity_limits_the_cores():
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as child:
        os.sched_setaffinity(child.pid, {min(os.sched_getaffinity(0))})
        assert machine.usable_cores(child.pid) <= 1


def test_calibrate_saves_what_it_shows_and_keeps_other_thread_counts(monkeypatch):
    monkeypatch.setattr(calibrating, "installed", lambda: ["numpy"])
    monkeypatch.setattr(calibrating, "working_set", lambda: 1 << 20)
    calibrating.save(SAVED)
    [row] = json.loads(run("calibrate", "--threads", "1", "--format", "json").stdout)["peaks"]
    assert machine.saved_calibration().by_threads == {
        1: Rates(row["flops_per_second"], row["bytes_per_second"]),
        4: SAVED.by_threads[4],
    }
    assert row["flops_per_second"]["float32"] > 1e8


def test_a_runtime_that_fails_is_named_and_nothing_is_saved(tmp_path, monkeypatch):
    (tmp_path / "numpy.py").write_text("raise ImportError('broken')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    warnings = []
    with pytest.raises(InputError, match="nothing was saved"):
        calibrating.calibrate([1], ["numpy"], 1 << 20, warnings.append)
    assert warnings == ["NumPy did not finish its trials: ImportError: broken"]
