"""`explain` sets like against like, and names what held an inference up."""

import contextlib
import gc
import itertools
import mmap
import os
import subprocess
import sys
import threading
import time

import numpy as np
import pytest

from layerscope._spans.kernel import COMPILED
from layerscope_server.api import Views
from layerscope_server.query.conditions import Condition
from tests.planted import START_NS, connect, explained, record
from tests.served import Generator, generating


def with_work(path, inferences):
    """Each is a duration and its attributes."""
    with connect(path) as client:
        network, now = client.network("net"), START_NS
        layer = network.layer("layer")
        for took, attributes in inferences:
            with network.inference(start_ns=now, end_ns=now + int(took), attributes=attributes):
                layer.record(now, now := now + int(took))
    return path


def noisy(seed=0):
    chance = np.random.default_rng(seed)
    return chance, lambda took: took * np.exp(chance.normal(0, 0.03))


def test_a_long_prompt_is_no_stall(tmp_path):
    [network] = explained(generating(tmp_path / "run.bin", [3, 4, 2, 400, 3, 5], new=12), slowest=1).networks
    [long] = network.inferences
    assert (long.pattern, network.stalls, long.attributes["request"]) == ("work", 0, "r3")
    assert "400 tokens, against a median of 1" in long.text


@pytest.mark.parametrize(
    ("attributes", "words"),
    [
        (lambda size: {"tokens": size}, "tokens, against a median of"),
        (lambda size: {"batch": size}, "a batch of"),
        (lambda size: {"shape": f"1x3x{size}"}, "inputs of 1x3x"),
        (lambda size: {"pixels": size}, "pixels "),
    ],
)
def test_only_what_is_slow_for_its_size_is_a_stall(tmp_path, attributes, words):
    chance, jitter = noisy()
    sizes = chance.integers(10, 500, 300).tolist()
    sizes[100] = 20
    times = [jitter(50_000 + 1000 * size) * (3 if at == 100 else 1) for at, size in enumerate(sizes)]
    path = with_work(tmp_path / "run.bin", zip(times, map(attributes, sizes), strict=True))
    [network] = explained(path, slowest=2).networks
    slowest, stall = network.inferences
    assert (slowest.pattern, words in slowest.text, network.shift_count) == ("work", True, 0)
    assert (stall.number, stall.pattern, network.stalls) == (101, "stall", 1)
    assert stall.expected_ns == pytest.approx(70_000, rel=0.1)


def test_a_change_of_work_is_no_shift_and_a_serial_number_explains_none(tmp_path):
    _, jitter = noisy()
    heavier = [(jitter(10**5 * (1 + 3 * (at > 99))), {"batch": 1 + 3 * (at > 99)}) for at in range(200)]
    assert explained(with_work(tmp_path / "heavier.bin", heavier)).networks[0].shift_count == 0
    slower = [(jitter(10**5 * (1 + at % 2) * (1 + (at > 99))), {"batch": 1 + at % 2, "frame": at}) for at in range(200)]
    [shift] = explained(with_work(tmp_path / "slower.bin", slower)).networks[0].shifts
    assert (shift.number, round(shift.change_percent, -1)) == (101, 100)


def test_an_attribute_that_has_nothing_to_do_with_time_excuses_nothing(tmp_path):
    chance, jitter = noisy()
    inferences = [(jitter(10**5), {"user": int(chance.integers(1000)), "zone": f"z{at % 3}"}) for at in range(200)]
    inferences[50] = 4 * 10**5, {"user": 1500, "zone": "new"}
    assert explained(with_work(tmp_path / "run.bin", inferences)).networks[0].inferences[0].pattern == "stall"


@pytest.mark.parametrize(
    "narrow",
    [{"where": (Condition.parse("request=r7"),)}, {"first": 8, "last": 9}, {"since_ns": 7000, "until_ns": 7001}],
)
def test_a_narrow_selection_is_set_against_the_rest(tmp_path, narrow):
    inferences = [(5000 if at == 7 else 1000, {"request": f"r{at}"}) for at in range(30)]
    inferences[20] = 9000, {"request": "slower"}
    [network] = explained(with_work(tmp_path / "run.bin", inferences), slowest=1, **narrow).networks
    [slow] = network.inferences
    assert (network.among, network.usual_ns, network.stalls) == (30, 1000, 1)
    assert (slow.number, slow.pattern, slow.causes[0].excess_ns) == (8, "stall", 4000)
    assert "5.00 times the median" in slow.text


def test_the_many_steps_of_one_request_are_set_against_other_requests(tmp_path):
    steps = [(3000 if at // 20 == 2 else 1000, {"request": f"r{at // 20}"}) for at in range(100)]
    [network] = explained(with_work(tmp_path / "run.bin", steps), where=(Condition.parse("request=r2"),)).networks
    assert (network.count, [shift.number for shift in network.shifts]) == (20, [41])
    assert {(each.pattern, each.usual_ns) for each in network.inferences} == {("shift", 1000)}


def test_a_few_of_one_phase_stay_among_themselves(tmp_path):
    path = generating(tmp_path / "run.bin", [30, 30, 40, 30], new=12)
    [network] = explained(path, where=(Condition.parse("phase=prefill"),)).networks
    assert (network.among, network.usual_ns) == (4, 30_000)


def test_what_failed_is_no_peer(tmp_path):
    with connect(path := tmp_path / "run.bin") as client:
        network, now = client.network("net"), START_NS
        for tokens in [10, 11, 12] * 10 + [400] + [900] * 40 + [10, 11, 12] * 3:
            took, start = 500 if tokens == 900 else 1000 * tokens, now
            timed = network.inference(start_ns=start, end_ns=(now := now + took), attributes={"tokens": tokens})
            with contextlib.suppress(ValueError), timed:
                if tokens == 900:
                    raise ValueError("too long")
    [network] = explained(path, slowest=1).networks
    assert (network.usual_ns, network.stalls, network.shift_count) == (11_000, 0, 0)
    assert network.inferences[0].pattern == "work"


@pytest.fixture(scope="module")
def translating(tmp_path_factory):
    """Twelve requests of five inferences. The fourth has a long prompt, whose last step stalls."""
    with connect(path := tmp_path_factory.mktemp("translating") / "run.bin") as client:
        model = Generator(client)
        for length in [10, 10, 10, 300, *[10] * 8]:
            shape = f"1x1, 1x{length}x512"
            model.step(model.encoder, 3000 * length, phase="encode", module="encoder", tokens=length)
            model.step(model.decoder, 20_000 + 200 * length, phase="prefill", tokens=1, shape=shape)
            for took in 20_000, 20_000, 90_000 if length == 300 else 20_000:
                model.step(model.decoder, took, phase="decode", tokens=1, shape=shape)
    return path


def test_a_decoders_work_includes_the_encoders_length(translating):
    prefill, step = (explained(translating, inference=number).networks[0].inferences[0] for number in (17, 20))
    assert (prefill.pattern, prefill.usual_ns, step.pattern, step.usual_ns) == ("work", 22_000, "stall", 20_000)
    assert "300 positions from the encoder, against a median of 10" in prefill.text


def test_an_encoder_is_set_against_the_encoder(translating):
    [long] = explained(translating, inference=16).networks[0].inferences
    assert [(each.name, each.usual_ns, each.share) for each in long.causes] == [("encoder", 30_000, 1)]
    assert "30.00 times the 30.0 us of a usual call of encoder" in long.text


def test_the_only_one_of_its_kind_is_set_against_nothing(tmp_path):
    [only] = explained(generating(tmp_path / "run.bin", [3], encode_ns=10**6), slowest=1).networks[0].inferences
    assert (only.causes, "times" in only.text, "no other like it" in only.text) == ([], False, True)


def test_a_cold_first_call_is_not_excused_by_less_work_than_quicker_ones_had(tmp_path):
    chance, inferences = np.random.default_rng(0), []
    for tokens, took in (2, 172), (3, 98), (4, 100), (400, 1430), (3, 110), (3, 120):
        inferences.append((1000 * took, {"phase": "prefill", "tokens": tokens}))
        inferences += [(60_000 * np.exp(x), {"phase": "decode", "tokens": 1}) for x in chance.normal(0, 0.2, 11)]
    path = with_work(tmp_path / "run.bin", inferences)
    assert [explained(path, inference=n).networks[0].inferences[0].pattern for n in (1, 61)] == ["first", "work"]


def test_the_usual_parts_add_up_to_the_median_when_a_delay_wanders_among_them(tmp_path):
    times = 1000 + 2000 * np.tile(np.eye(5), (8, 1))
    times[17] = 3000
    path = record(tmp_path / "run.bin", times, [f"h.{at}" for at in range(5)], gaps=np.zeros((40, 6), int))
    [slow] = explained(path, slowest=1).networks[0].inferences
    assert (slow.tree[0].usual_ns, slow.tree[0].share) == pytest.approx((7000, 1), rel=0.001)


def test_work_that_explains_only_part_of_the_time_is_said_to(tmp_path):
    chance = np.random.default_rng(0)
    inferences = [(1000 * x * np.exp(chance.normal(0, 0.2)), {"tokens": x}) for x in [16, 16, 16, 64] * 20]
    path = with_work(tmp_path / "run.bin", [*inferences, (64_000, {"tokens": 64}), (110_000, {"tokens": 64})])
    usual, slower = (explained(path, inference=number).networks[0].inferences[0].text for number in (81, 82))
    assert ("explains that: 64 tokens" in usual, "explains part of that: 64 tokens" in slower) == (True, True)


def test_no_spread_excuses_an_inference_far_beyond_the_median(tmp_path):
    """Half of them waited for a core, as on a crowded machine."""
    microseconds = [500, 4000, 500, 3600, 500, 4200, 1300, 500, 4700, 500] * 3
    microseconds[20] = 300_000
    [network] = explained(with_work(tmp_path / "run.bin", [(1000 * x, {}) for x in microseconds]), slowest=2).networks
    assert (network.stalls, [each.pattern for each in network.inferences]) == (1, ["stall", "ordinary"])


def compute(seconds):
    until = time.thread_time() + seconds
    while time.thread_time() < until:
        pass


def plant_in_the_21st(path, plant, usual=lambda: compute(0.00015)):
    """Of 30 real inferences. They are brief, so that even on a busy machine few lose their core."""
    with connect(path) as client:
        network = client.network("net")
        for number in range(1, 31):
            with network.inference():
                plant(client) if number == 21 else usual()
    return path


def reasons_in(path):
    [inference] = explained(path, inference=21).networks[0].inferences
    assert all(reason.text in inference.text for reason in inference.reasons)
    return {reason.kind: reason for reason in inference.reasons}


def reasons_for(path, plant):
    return reasons_in(plant_in_the_21st(path, plant))


@pytest.mark.skipif(not COMPILED, reason="the twin does not time collections")
def test_a_garbage_collection_is_named(tmp_path):
    kept = [[] for _ in range(300_000)]
    assert "gc" in reasons_for(tmp_path / "run.bin", lambda _: gc.collect())
    del kept


def test_a_sleep_is_named(tmp_path):
    [reason] = reasons_for(tmp_path / "run.bin", lambda _: time.sleep(0.3)).values()
    assert (reason.kind, "asleep" in reason.text, reason.value > 290_000_000) == ("off_cpu", True, True)


def test_a_longer_wait_than_usual_is_no_wait_for_a_core(tmp_path):
    path = plant_in_the_21st(tmp_path / "run.bin", lambda _: time.sleep(0.5), lambda: time.sleep(0.001))
    assert "asleep" in reasons_in(path)["off_cpu"].text


def test_a_wait_for_the_cpu_is_named(tmp_path):
    cores = os.sched_getaffinity(0)
    rival = f"import os; os.sched_setaffinity(0, [{min(cores)}]); print(flush=True); input()\nwhile True: pass"

    def compete(_):
        process.stdin.write(b"\n")
        compute(0.1)
        process.kill()

    with subprocess.Popen(
        [sys.executable, "-c", rival], stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0
    ) as process:
        process.stdout.readline()
        os.sched_setaffinity(0, [min(cores)])
        try:
            found = reasons_for(tmp_path / "run.bin", compete)
        finally:
            os.sched_setaffinity(0, cores)
            process.kill()
    assert "core" in found["off_cpu"].text


def test_page_faults_are_named(tmp_path):
    def touch(_):
        with mmap.mmap(-1, 3000 * mmap.PAGESIZE) as memory:
            memory[:: mmap.PAGESIZE] = bytes(3000)

    def kept_its_core(path):
        with Views(path) as views:
            return views.inferences.filter("number = 21 AND 2 * coalesce(off_cpu_ns, 0) < duration_ns").fetchall()

    # For one that mostly waited for a core, that is rightly the only reason.
    attempts = (plant_in_the_21st(tmp_path / f"{number}.bin", touch) for number in itertools.count())
    assert reasons_in(next(filter(kept_its_core, attempts)))["page_faults"].value >= 3000


def test_other_inferences_are_named(tmp_path):
    def run_beside(client):
        def infer():
            with client.network("other").inference():
                time.sleep(0.3)

        (thread := threading.Thread(target=infer)).start()
        thread.join()

    assert "concurrent" in reasons_for(tmp_path / "run.bin", run_beside)


def test_its_own_request_on_another_thread_is_not_other_work(tmp_path):
    def infer(request, start, took):
        with client.span("generate", parent=request, start_ns=start, end_ns=start + took):
            network.record(start, start + took)

    with connect(path := tmp_path / "run.bin") as client:
        network = client.network("net")
        for number in range(30):
            start, took = START_NS + number * 10**7, 5_000_000 if number == 20 else 1_000_000
            with client.span("request", start_ns=start, end_ns=start + took) as request:
                (thread := threading.Thread(target=infer, args=(request, start, took))).start()
                thread.join()
        client.record("upload", START_NS + 20 * 10**7, START_NS + 21 * 10**7)
    slowest = explained(path).networks[0].inferences[0]
    assert [each.name for each in slowest.meanwhile] == ["upload"]
