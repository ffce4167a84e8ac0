"""`diff` on recordings with planted changes, and its error rates."""

import dataclasses
import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from layerscope_server.diff.compute import compare
from layerscope_server.diff.matching import Graph, Node, match_layers, match_networks, unite
from layerscope_server.errors import InputError
from layerscope_server.query.estimates import estimate, intervals
from tests import planted, simulated
from tests.planted import chain, connect, noisy, play, record, summarised
from tests.simulated import as_run


@pytest.fixture
def random():
    return np.random.default_rng(1)


@pytest.fixture
def diff_of(tmp_path):
    """Compares what two functions send through a client."""

    def diff_of(*senders, **options):
        runs = []
        for number, send in enumerate(senders):
            with connect(path := tmp_path / f"{number}.bin") as client:
                send(client)
            runs.append([summarised(path)])
        return compare(*runs, **{"fail_above": 5} | options)

    return diff_of


def steady(client, times, name="net", count=30, **options):
    network = client.network(name)
    play(network, chain(network, list(times), **options), [list(times.values())] * count)


def changes(network):
    return {(x.title, x.device_time): x.change_percent and round(x.change_percent, 3) for x in network.layers}


def test_a_planted_slowdown_is_named_through_real_recordings(tmp_path, random):
    base, new = noisy(random), noisy(random)
    new[:, 17] = new[:, 17] * 1.15
    runs = [[summarised(record(tmp_path / name, times))] for name, times in (("base", base), ("new", new))]
    diff = compare(*runs, fail_above=5)
    (layer,) = diff.regressions
    assert (diff.outcome, layer.name, layer.verdict, layer.base_count) == ("failed", "layer17", "slower", 180)
    assert 5 < layer.low_percent < 15 < layer.high_percent
    assert layer.base_ns == round(stats.trim_mean(base[20:, 17], 0.2))
    assert "variation between runs is unknown" in diff.notes[0]
    # The simulations below skip the recording, and get the very same.
    assert diff.networks == compare([as_run(base)], [as_run(new)], fail_above=5).networks


def test_false_alarms_and_power():
    rates = simulated.diff_rates(150)
    assert rates["failed"] <= rates["changed"] < 0.02
    assert min(rates["named"], rates["covered"]) >= 0.95


@pytest.mark.parametrize(
    ("runs", "conditions"), [((1, 1), {"memory": 0.7}), ((1, 1), {"drift": 0.1}), ((3, 3), {"between": (0.05, 0.03)})]
)
def test_intervals_hold_when_inferences_or_layers_move_together(runs, conditions):
    rates = simulated.diff_rates(60, runs, layers=12, **conditions)
    assert rates["changed"] <= 0.1
    assert rates["covered"] >= 0.95


def test_one_run_a_side_cannot_see_the_variation_between_runs():
    assert simulated.diff_rates(20, layers=12, between=(0.05, 0.03))["changed"] > 0.5


def test_several_runs_find_a_slowdown():
    assert simulated.diff_rates(20, (3, 3), layers=12)["named"] >= 0.95


def test_a_lone_row_gets_students_interval_over_the_runs():
    base, new = [100, 104, 98], [120, 113, 125]
    ((log, margin),) = intervals([tuple([estimate(np.full(20, x)) for x in side] for side in (base, new))], 1)
    expected = stats.ttest_ind(np.log(new), np.log(base)).confidence_interval(0.99)
    assert (log - margin, log + margin) == pytest.approx(expected)


def test_a_disturbed_run_is_left_out_and_a_steadily_slow_one_is_not(random):
    base, new = ([noisy(random, layers=8, noise=0.03) for _ in range(4)] for _ in range(2))
    for times in new:
        times[:, 3] = times[:, 3] * 1.15
    disturbed, slow = base[0].copy(), base[0] * 2
    disturbed[100:] *= 2
    diff = compare([*map(as_run, [disturbed, *base[1:]])], [*map(as_run, new)], fail_above=5)
    assert ([x.name for x in diff.regressions], diff.networks[0].base_runs) == (["layer3"], 3)
    assert diff.notes == ["net: left out 1 run far less steady than the rest."]
    diff = compare([*map(as_run, [slow, *base[1:]])], [*map(as_run, new)], fail_above=5)
    assert (diff.outcome, diff.networks[0].base_runs) == ("undecided", 4)
    assert ("neither shown nor ruled out for the whole inference" in diff.summary, diff.undecided) == (True, [])
    assert "times as many runs should settle it" in diff.unsettled[1]


def test_relative_sees_through_machines_of_different_speeds(random):
    base, new = ([noisy(random, layers=12) * speed for speed in side] for side in ((1, 1.6, 1.2), (1.5, 1, 1.3)))
    for times in new:
        times[:, 3] = times[:, 3] * 1.3
    sides = [*map(as_run, base)], [*map(as_run, new)]
    assert compare(*sides, fail_above=5).regressions == []
    (layer,) = compare(*sides, fail_above=5, relative=True).regressions
    assert (layer.name, layer.change_percent) == ("layer3", pytest.approx(30, abs=3))


def test_relative_sees_through_a_machine_whose_speed_changes_within_a_run(random):
    speeds = [np.where(np.arange(200) < change, 1, 1.6)[:, None] for change in (80, 130)]
    base, new = (noisy(random, layers=12, noise=0.05) * speed for speed in speeds)
    new[:, 3] *= 1.15
    assert compare([as_run(base)], [as_run(new)], fail_above=5).regressions == []
    (layer,) = compare([as_run(base)], [as_run(new)], fail_above=5, relative=True).regressions
    assert (layer.name, layer.change_percent) == ("layer3", pytest.approx(15, abs=3))


def test_when_everything_is_slower(random):
    times = noisy(random, layers=8)
    sides = [as_run(times)], [as_run(times * 2)]
    assert "Nearly all layers of net are slower, typically +100.0%" in compare(*sides).notes[1]
    diff = compare(*sides, fail_above=5, relative=True)
    assert (diff.outcome, diff.regressions, diff.networks[0].inference.regressed) == ("failed", [], True)


def test_warm_up_is_left_out(tmp_path):
    times = np.full((40, 2), 1000)
    times[:15] = 9000
    path = record(tmp_path / "run.bin", times)
    whole = [compare(*[[summarised(path, warmup=n)]] * 2).networks[0].inference for n in (0, None, 15)]
    assert [x.base_count for x in whole] == [40, 36, 25]
    assert whole[0].base_ns > whole[1].base_ns > whole[2].base_ns == 2600


@pytest.mark.parametrize(
    ("new", "options", "regressions", "outcome"),
    [
        ({"small": 7_500}, {}, [], "passed"),
        ({"small": 7_500}, {"min_share": 0.5}, ["small"], "failed"),
        ({"small": 20_000}, {}, ["small"], "failed"),
        ({"big": 1_049_000}, {}, [], "passed"),
        ({"big": 1_051_000}, {}, ["big"], "failed"),
        ({"big": 1_020_000}, {"fail_above": None}, ["big"], None),
        ({"big": 500_000}, {"fail_above": 0}, [], "passed"),
        ({"added": 100_000}, {}, [], "failed"),
    ],
)
def test_what_fails_the_check(diff_of, new, options, regressions, outcome):
    times = {"big": 1_000_000, "small": 5_000}
    diff = diff_of(lambda c: steady(c, times), lambda c: steady(c, times | new), **options)
    assert ([layer.name for layer in diff.regressions], diff.outcome) == (regressions, outcome)


@pytest.mark.parametrize(
    ("new", "reason"),
    [
        (lambda c: steady(c, {"a": 900}, count=10), "too few inferences to compare: 27 in the base and 9 in the new"),
        (lambda c: steady(c, {"a": 900}, count=0), "the new side has no inferences"),
        (lambda c: steady(c, {}), "the new side has too few layer times"),
        (
            lambda c: [steady(c, {name: 900}, name) for name in "xy"],
            "no network of the base has the name or the layers",
        ),
    ],
)
def test_a_check_that_cannot_be_made_does_not_pass(diff_of, new, reason):
    diff = diff_of(lambda c: steady(c, {"a": 900}), new)
    assert (diff.outcome, diff.regressions) == ("undecided", [])
    assert reason in diff.summary


def test_added_removed_and_moved_layers_whatever_their_guids_and_network(diff_of):
    def new(client):
        client.network("never run").layer("unused")
        network = client.network("renamed")
        layers = [network.layer("a", backend="gpu", op="Conv"), network.layer("b", backend="cpu", op="Gemm")]
        layers += [network.layer("c", backend="cpu", op="Conv"), network.layer("d")]
        play(network, layers, [[500, 1000, 1200, 70]] * 30)

    (network,) = diff_of(lambda c: steady(c, dict.fromkeys("cab", 1000), backend="cpu", op="Conv"), new).networks
    assert (network.base_name, network.name) == ("net", "renamed")
    assert changes(network) == {("a", False): -50, ("c", False): 20}
    assert [(x.name, x.base_backend, x.new_backend) for x in network.moved] == [("a", "cpu", "gpu")]
    assert [(x.name, x.op, x.time_ns) for x in network.added] == [("b", "Gemm", 1000), ("d", None, 70)]
    assert [(x.name, x.op) for x in network.removed] == [("b", "Conv")]


def test_several_networks(diff_of):
    def base(client):
        for name, layers in (None, "abc"), (None, "xyz"), ("gone", "q"):
            steady(client, dict.fromkeys(layers, 1000), name)

    def new(client):
        steady(client, {"x": 1000, "y": 2000, "w": 10}, None)
        steady(client, dict.fromkeys("abc", 1000), None)

    diff = diff_of(base, new)
    assert [(x.base_name, x.name) for x in diff.networks] == [("network 1", "network 2"), ("network 2", "network 1")]
    assert [(x.network, x.name) for x in diff.regressions] == [("network 1", "y")]
    assert diff.undecided == ["gone ran only in the base."]
    assert diff_of(base, base, network="gone").outcome == "passed"
    with pytest.raises(InputError, match=r"no network 'typo'; there are network 1 \(id 1\), network 2 .*, gone"):
        diff_of(base, new, network="typo")


def test_nested_layers_kernels_named_spans_and_failures(diff_of):
    def sender(inner, kernel, kernel_name, calls):
        def send(client):
            network = client.network("net")
            block = network.layer("block")
            conv = network.layer("conv", parent=block)
            gemm = network.layer(kernel_name, parent=conv)
            for now in range(10**9, 10**9 + 30 * 10**5, 10**5):
                with network.inference(start_ns=now, end_ns=now + 50_000):
                    with block.run(start_ns=now, end_ns=now + inner + 1000), conv.run(start_ns=now, end_ns=now + inner):
                        gemm.record(now, now + kernel, device_time=True)
                    for call in range(calls):
                        client.record("copy", now + 20_000 + 1000 * call, now + 21_000 + 1000 * call)
            with pytest.raises(KeyError), network.inference(start_ns=2 * now, end_ns=2 * now + 5):
                raise KeyError

        return send

    diff = diff_of(sender(4000, 8000, "gemm_v1", 1), sender(6000, 10_000, "gemm_v2", 3))
    (network,) = diff.networks
    assert changes(network) == {("block", False): 0, ("conv", False): 50, ("conv", True): 25, ("copy", False): 200}
    assert (network.added, network.no_layer.base_ns, network.no_layer.new_ns) == ([], 44_000, 40_000)
    assert diff.base[0].notes == ["net: left out 1 inference that failed."]


def test_only_a_window_of_inferences_has_layers_and_they_come_late(diff_of):
    def sender(count):
        def send(client):
            network = client.network("net")
            node = network.layer("node")
            for number in range(count):
                now = planted.START_NS + 10_000 * number
                inference = network.record(now, now + (5000 if number < 20 else 2000))
                if number < 20:
                    node.record(now, now + 1500, parent=inference)

        return send

    diff = diff_of(sender(500), sender(20))
    (network,) = diff.networks
    assert (diff.outcome, network.inference.base_count, network.inference.change_percent) == ("passed", 18, 0)
    assert (network.layers[0].base_ns, network.no_layer.base_ns) == (1500, 3500)


def test_a_long_recording_is_sampled_and_says_so(tmp_path, monkeypatch):
    monkeypatch.setattr("layerscope_server.diff.runs._MOST_SPANS", 900)
    run = summarised(record(tmp_path / "run.bin", [[1000, 3000]] * 1100))
    (network,) = compare([run], [run]).networks
    assert [(x.base_count, x.base_ns) for x in (network.inference, network.layers[1])] == [(1000, 4600), (273, 3000)]
    assert run.notes == ["net: layer times are of 273 inferences, drawn at random."]


@pytest.mark.parametrize("path", planted.REAL_SOURCES, ids=lambda p: p.name)
def test_every_real_source_equals_itself(path):
    run = summarised(path)
    diff = compare([run], [run], fail_above=0)
    assert json.loads(json.dumps(dataclasses.asdict(diff), allow_nan=False))["regressions"] == []
    assert not any(x.added or x.removed or x.moved or x.inference.change_percent for x in diff.networks)
    assert (diff.outcome == "passed") == bool(
        diff.networks and all(x.inference.base_count >= 10 for x in diff.networks)
    )


def line(names):
    return tuple(Node(name, inputs=(i - 1,) * bool(i)) for i, name in enumerate(names))


def test_repeated_names_go_by_their_place():
    assert match_layers(line("arbrcr"), line("arxrbrcr")) == {0: 0, 1: 1, 2: 4, 3: 5, 4: 6, 5: 7}
    left = Node("a"), Node("b"), Node("relu", parent=0), Node("relu", parent=1)
    right = Node("b"), Node("relu", parent=0), Node("a"), Node("relu", parent=2)
    assert match_layers(left, right) == {0: 2, 1: 0, 2: 3, 3: 1}
    assert match_layers((Node("a", "Conv"),), (Node("a"),)) == {0: 0}
    assert len(match_layers(line("r" * 5000), line("r" * 5001))) == 5000


def test_networks_go_by_name_before_layers():
    left, right = [Graph("one", line("ab")), Graph("two", line("cd"))], [Graph("two", line("ab")), Graph("one", ())]
    assert match_networks(left, right) == {0: 1, 1: 0}


@given(st.lists(st.text("abc", max_size=8), min_size=2, max_size=4))
def test_each_layer_gets_one_partner_of_its_name(texts):
    left, right = texts[:2]
    found = match_layers(line(left), line(right))
    assert len(set(found.values())) == len(found) == sum(min(left.count(c), right.count(c)) for c in "abc")
    assert all(left[i] == right[j] for i, j in found.items())
    whole, places = unite(map(line, texts))
    assert ["".join(whole[i].name for i in place) for place in places] == texts
