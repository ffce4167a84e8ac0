"""The process's memory for each inference, from the kernel to the report, and growth that does not stop."""

import mmap
import os
import resource
import time

import pytest

import layerscope
from layerscope._spans import kernel
from layerscope_server.api import Views
from layerscope_server.query.conditions import Condition
from tests import reports

pytestmark = pytest.mark.skipif(not os.path.exists("/proc/self/statm"), reason="needs Linux")
MB = 1 << 20
LONG_ENOUGH = 0.0041 if kernel.COMPILED else 0.021


def touched(size):
    return mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_POPULATE)


@pytest.fixture
def record(tmp_path):
    """Runs `step` with each number, in an inference that gets the attributes that it gives."""

    def record(step, count=48):
        with layerscope.connect(tmp_path / "run.bin", on_full="block") as client:
            network = client.network("net")
            for number in range(count):
                with network.inference() as inference:
                    for key, value in (step(number) or {}).items():
                        inference.set(key, value)
                    time.sleep(LONG_ENOUGH)
        return tmp_path / "run.bin"

    return record


def growth(path, **conditions):
    findings = reports.of(path, **conditions)["networks"][0]["findings"]
    return [each["text"] for each in findings if each["kind"] == "memory_growth"]


def test_a_leak_is_found_in_the_inferences_that_have_it(record):
    kept = []

    def step(number):
        kept.extend([touched(MB)] if number < 48 else [])
        return {"early": number < 48}

    path = record(step, 96)
    [text] = growth(path, last=48)
    assert ("over 32 inferences" in text, "are kept" in text) == (True, True)
    assert growth(path, where=(Condition.parse("early=true"),)) == [text]
    assert growth(path) == growth(path, warmup=48) == []
    memory = reports.of(path, last=48)["networks"][0]["process_memory"]
    assert memory["inferences"] == 48
    assert memory["last_bytes"] - memory["first_bytes"] == pytest.approx(47 * MB, abs=4 * MB)


def test_growth_that_slows_down_is_no_leak(record):
    kept = []
    assert growth(record(lambda number: kept.append(touched(int(4 * MB * 0.95**number))))) == []


@pytest.mark.parametrize("steps", [6, 48])
def test_a_decoders_cache_is_no_leak(record, steps):
    cache = []

    def step(number):
        cache[number % steps :] = [touched(MB)]
        return {"phase": "decode" if number % steps else "prefill", "context": number % steps}

    assert growth(record(step)) == []


def test_memory_that_is_freed_now_and_then_is_no_leak(record):
    held = []
    assert growth(record(lambda n: held.__setitem__(slice(n % 10, None), [touched(4 * MB)]))) == []


def test_ever_larger_inputs_are_no_leak(record):
    kept = []
    assert growth(record(lambda number: kept.append(touched(MB)) or {"batch": 1 + number // 12})) == []


@pytest.mark.parametrize(("megabytes", "found"), [(1, 0), (4, 1)])
def test_with_inputs_of_many_sizes_a_little_growth_is_the_allocators(record, megabytes, found):
    kept = []
    assert len(growth(record(lambda n: kept.append(touched(megabytes * MB)) or {"batch": 1 + n % 8}))) == found


def peaks_above_the_end(path):
    with Views(path) as views:
        return [row[0] for row in views.inferences.order("number").select("peak_bytes - resident_bytes").fetchall()]


def test_a_new_high_is_exact_and_the_programs_own_mark_is_kept(record):
    def high_water():
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024

    with open("/proc/self/statm") as file:
        size = high_water() - int(file.read().split()[1]) * mmap.PAGESIZE + 30 * MB
    path = record(lambda number: None if number else touched(size).close(), 2)
    assert peaks_above_the_end(path) == [pytest.approx(size, abs=5 * MB), 0]
    assert reports.of(path)["networks"][0]["process_memory"]["peak_bytes"] == pytest.approx(high_water(), abs=MB)


@pytest.mark.skipif(not kernel.COMPILED, reason="only the compiled kernel reads it between layers")
def test_a_peak_below_an_earlier_one_is_seen_at_the_end_of_a_layer(tmp_path):
    touched(60 * MB).close()
    with layerscope.connect(tmp_path / "run.bin") as client:
        network = client.network("net")
        layer = network.layer("grow")
        with client.network("outer").inference(), network.inference():
            with layer.run():
                activations = touched(30 * MB)
                time.sleep(0.005)
            activations.close()
    assert peaks_above_the_end(tmp_path / "run.bin") == [pytest.approx(30 * MB, abs=3 * MB)] * 2


def test_it_is_null_where_it_was_not_read(tmp_path):
    with layerscope.connect(tmp_path / "run.bin") as client, client.network("net").inference(start_ns=1, end_ns=10**9):
        pass
    assert peaks_above_the_end(tmp_path / "run.bin") == [None]
    assert reports.of(tmp_path / "run.bin")["networks"][0]["process_memory"] is None
