"""`explain` on recordings with planted causes."""

import dataclasses
import json
import threading

import numpy as np
import pytest

from layerscope_server.errors import InputError
from layerscope_server.explain.shifts import SHORTEST, stretches
from tests import planted, reports, simulated
from tests.planted import GAP_NS, chain, connect, explained, noisy, play, record
from tests.streams import Stream


@pytest.fixture
def times():
    return noisy(np.random.default_rng(2), 400, 5, noise=0.05, stalls=0)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.bin"


def only(source, **options):
    (network,) = explained(source, **options).networks
    return network


def test_a_stall_in_a_layer_and_one_in_a_gap(path, times):
    gaps = np.full((400, 6), GAP_NS)
    times[99, 2] += 3_000_000
    gaps[199, 4], gaps[299, 5], gaps[349, 0] = 2_000_200, 1_000_200, 900_200
    network = only(record(path, times, gaps=gaps), slowest=4)
    assert (network.count, network.stalls, network.shifts) == (400, 4, [])
    assert network.median_ns == reports.of(path)["networks"][0]["inferences"]["p50_ns"]
    assert [(x.number, x.pattern, x.causes[0].kind, x.causes[0].title) for x in network.inferences] == [
        (100, "stall", "layer", "layer2"),
        (200, "stall", "gap", "the gap between layer3 and layer4"),
        (300, "stall", "gap", "the gap after layer4"),
        (350, "stall", "gap", "the gap before layer0"),
    ]
    assert all(x.causes[0].share == pytest.approx(1, abs=0.05) for x in network.inferences)
    assert (network.inferences[0].causes[0].time_ns, network.inferences[1].causes[0].excess_ns) == (times[99, 2], 2e6)


def test_the_first_a_burst_and_an_ordinary_one(path, times):
    times[0, 0] *= 20
    times[200:206] *= 2
    record(path, times)
    assert [only(path, inference=n).inferences[0].pattern for n in (1, 203, 300)] == ["first", "burst", "ordinary"]
    network = only(path, warmup=1)
    assert network.shifts == []
    assert all("from 201 to 206" in x.text and 201 <= x.number <= 206 for x in network.inferences)
    with pytest.raises(InputError, match="no inference 401: they run from 1 to 400"):
        only(path, inference=401)


@pytest.mark.parametrize("begin", [60, 333])
def test_a_lasting_shift_with_a_stall_on_top(path, times, begin):
    times[begin:, 3] *= 2
    times[380, 1] += 2_000_000
    network = only(record(path, times), slowest=2)
    (shift,) = network.shifts
    assert (shift.number, shift.settled, shift.until) == (begin + 1, begin + 1, 400)
    assert shift.start_ns == planted.START_NS + times[:begin].sum() + begin * (6 * GAP_NS + planted.PAUSE_NS)
    assert shift.change_percent == pytest.approx(24, abs=2)
    assert (shift.causes[0].name, shift.causes[0].share) == ("layer3", pytest.approx(1, abs=0.1))
    assert [x.pattern for x in network.inferences] == ["stall", "shift"]
    assert "on top of the slower stretch" in network.inferences[0].text


def test_a_shift_that_passes_and_one_that_creeps(path, times):
    passing = times.astype(float)
    passing[150:200] *= 1.4
    assert [(x.number, x.until, x.change_percent > 0) for x in only(record(path, passing)).shifts] == [
        (151, 200, True),
        (201, 400, False),
    ]
    (shift,) = only(record(path, times * np.interp(range(400), [100, 300], [1, 1.5])[:, None])).shifts
    assert (shift.number, shift.settled, shift.change_percent) == pytest.approx((100, 300, 50), abs=20)
    assert "gradually" in shift.text


def test_a_shift_in_every_layer_is_blamed_on_none(path):
    (shift,) = only(record(path, [[1000] * 60] * 30 + [[1500] * 60] * 30)).shifts
    assert (shift.number, "spread widely" in shift.text) == (31, True)
    assert {(x.excess_ns, x.share) for x in shift.causes} == {(500, 1 / 60)}


def test_every_level_that_a_shift_leaves_has_lasted():
    random = np.random.default_rng(0)
    for _ in range(100):
        corners = np.sort(random.integers(0, 400, 8))
        course = np.interp(np.arange(400), corners, random.uniform(1000, 3000, 8))
        found = stretches(course * np.exp(random.normal(0, 0.02, 400)))
        assert all(each.end - each.begin >= SHORTEST for each in found), found


def test_how_often_shifts_are_right():
    rates = simulated.shift_rates(100, 400)
    assert rates["false"] <= 0.02
    assert rates["found"] >= 0.9


@pytest.mark.parametrize("noise", [{"memory": 0.9}, {"drift": 0.1}], ids=["alone", "under quick noise"])
def test_noise_that_wanders_is_not_taken_for_shifts(noise):
    assert simulated.shift_rates(150, 1000, **noise)["false"] <= 0.02


def on_another_thread(work):
    thread = threading.Thread(target=work)
    thread.start()
    thread.join()


def test_what_ran_meanwhile(path, times):
    times[99, 2] += 3_000_000
    with connect(path) as client:
        network, rival = client.network("net"), client.network("rival")
        windows = play(network, chain(network, "abcde"), times)
        start, end = windows[99]

        def others():
            client.record("always", windows[0][0], windows[-1][1])
            client.record("earlier", start - 1000, start)
            client.record("collect garbage", start - 10, start + 2_000_000)
            rival.record(end - 1_000_000, end + 10)

        on_another_thread(others)
        client.record("on the same thread", start - 5, end + 5)
    (slow,) = only(path, network="net", slowest=1).inferences
    assert [(x.kind, x.name, x.overlap_ns, round(x.usual_share, 3), x.unusual) for x in slow.meanwhile] == [
        ("span", "collect garbage", 2_000_000, 0, True),
        ("inference", "rival", 1_000_000, 0, True),
        ("span", "always", end - start, 1, False),
    ]
    assert slow.meanwhile[0].threads != [threading.get_native_id()]


def test_throttling_shows_in_the_counters(path, times):
    times[250:] = times[250:] * 1.5
    times[99, 0] += 30_000_000
    with connect(path) as client:
        client.counter("Clock", kind="level", unit="MHz", multiplier=0.5)
        client.counter("Volts", kind="level")
        client.counter("Page faults", unit="faults")
        network = client.network("net")
        windows = play(network, chain(network, "abcde"), times)
    clock, volts, faults = (counter["id"] for counter in reports.of(path)["counters"][-3:])
    samples = Stream(opening=False)
    samples.take()
    for now in range(windows[0][0], windows[-1][1] + 10**7, 10**7):
        values = clock, 3600 if now < windows[250][0] else 2400, volts, 900 + now // 10**7 % 3
        values += faults, 500 if windows[99][0] < now <= windows[99][1] else 2
        samples.packet(3 << 26, samples.pack("QHIHIHI", now, *values))
    path.write_bytes(path.read_bytes() + samples.take())

    network = only(path, slowest=1)
    (shift,), (slow,) = network.shifts, network.inferences
    assert (shift.number, slow.number) == (251, 100)
    assert [(x.name, x.value, x.usual, x.unit) for x in shift.counters if x.unusual] == [("Clock", 1200, 1800, "MHz")]
    assert [(x.name, x.usual, x.value > 30_000) for x in slow.counters if x.unusual] == [("Page faults", 200, True)]


def test_nesting_devices_and_late_layers(path):
    extras = {10: "inner", 20: "span", 30: "guest", 35: "kernel"}
    with connect(path) as client:
        network, guest = client.network("net"), client.network("guest")
        outer = network.layer("twin")
        inner = network.layer("twin", parent=outer)
        kernel = network.layer("gemm", parent=inner)
        for number in range(1, 41):
            a, b, c, d = (1000 + 9000 * (extras.get(number) == name) for name in extras.values())
            now, wait = number * 10**6, d - 1000
            with (
                network.inference(start_ns=now, end_ns=now + a + b + c + wait),
                outer.run(start_ns=now, end_ns=now + a + b + c),
            ):
                with inner.run(start_ns=now, end_ns=now + a):
                    kernel.record(now, now + d, device_time=True)
                client.record("copy", now + a, now + a + b)
                guest.record(now + a + b, now + a + b + c)
    found = only(path, network="net", slowest=4).inferences
    assert {x.number: [(c.kind, c.title, c.excess_ns) for c in x.causes] for x in found} == {
        10: [("layer", "twin #2", 9000)],
        20: [("span", "copy", 9000)],
        30: [("inference", "an inference of guest", 9000)],
        35: [("gap", "the gap after twin #1", 9000), ("device", "gemm (device)", 9000)],
    }


def test_a_window_of_late_layers_and_inferences_that_arrive_out_of_order(path):
    with connect(path) as client:
        network = client.network("net")
        node = network.layer("node")
        for number in range(100, 0, -1):
            now, extra = number * 10**6, {7: 50_000, 70: 90_000}.get(number, 0)
            inference = network.record(now, now + extra + (5000 if number <= 20 else 2000))
            if number <= 20:
                node.record(now + 100, now + 1600 + extra, parent=inference)
    explanation = explained(path, slowest=2)
    bare, layered = explanation.networks[0].inferences
    assert (bare.number, bare.causes, "no layer times" in bare.text) == (70, [], True)
    assert (layered.number, [(x.name, x.share) for x in layered.causes]) == (7, [("node", 1)])
    assert "may be the profiler's own" in explanation.notes[0]


def test_inferences_that_take_no_time_or_an_age(path):
    stream = Stream()
    network = stream.chain(["in", "a", "out"])
    for _ in range(40):
        stream.run(network, 5, [0, 0, 0], gap=0)
    stream.run(network, 6, [0, 2**63 - 10, 0], gap=0)
    path.write_bytes(stream.take())
    slow, tied, _ = only(path).inferences
    assert (slow.number, slow.causes[0].name, tied.number, tied.pattern) == (41, "a", 1, "ordinary")


@pytest.mark.parametrize("source", planted.REAL_SOURCES, ids=lambda path: path.name)
def test_every_real_source_agrees_with_its_report(source):
    explanation, report = explained(source), reports.of(source)
    described = [network["inferences"] for network in report["networks"]]
    wanted = [
        (x["count"], x["p50_ns"], x["max_ns"]) for x in (*described, report["undescribed"]["inferences"]) if x["count"]
    ]
    assert sorted((x.count, x.median_ns, x.inferences[0].duration_ns) for x in explanation.networks) == sorted(wanted)
    assert json.loads(json.dumps(dataclasses.asdict(explanation), allow_nan=False))["loss"] == report["loss"]


def test_frequent_stalls_are_not_taken_for_shifts():
    chance = np.random.default_rng(7)
    steady, stalled = chance.uniform(180_000, 220_000, (100, 200)), chance.uniform(5e6, 3e7, (100, 200))
    runs = np.where(chance.random((100, 200)) < 0.3, stalled, steady)
    assert sum(len(stretches(durations)) > 1 for durations in runs) <= 2
