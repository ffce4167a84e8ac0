"""`diff` on models that were edited, converted or given other work, and what it says of them."""

import dataclasses
import io
import re

import numpy as np
import pytest

from layerscope_server.diff.compute import compare
from layerscope_server.diff.outline import present
from layerscope_server.diff.sample import Round
from layerscope_server.render import answer
from tests import trees
from tests.planted import START_NS, connect, noisy, record, summarised
from tests.simulated import as_run

TWINS = [f"h.{block}.{part}" for block in range(12) for part in ("attn", "norm", "mlp", "act")]


@pytest.fixture
def random():
    return np.random.default_rng(2)


def model(random, layers, speed=1.0, count=60):
    """`layers` has each name's operator and microseconds."""
    ops, times = zip(*layers.values(), strict=True)
    return as_run(
        (1000 * speed * np.array(times) * random.lognormal(0, 0.02, (count, len(times)))).astype(int), layers, ops
    )


def on_uneven_machines(random, base, new, **options):
    sides = ([model(random, layers, speed) for speed in (1, 1.3, 1.1)] for layers in (base, new))
    return compare(*sides, **{"fail_above": 5} | options)


def written(diff, format_="table"):
    answer.write([present(diff)], format_, file := io.StringIO())
    return file.getvalue()


CHAIN = {"a": ("Conv", 300), "b": ("Relu", 20), "c_nchwc": ("Conv", 300), "d": ("Pool", 80), "e": ("Gemm", 300)}


def test_an_added_layer_fails_the_check_however_the_machine_varies(random):
    diff = on_uneven_machines(random, CHAIN, CHAIN | {"extra": ("Conv", 200)})
    [network] = diff.networks
    assert (diff.outcome, network.inference.regressed, network.edits.regressed) == ("failed", False, True)
    assert network.edits.change_percent == pytest.approx(20, abs=0.5)
    assert "from added and removed layers alone (+" in diff.summary
    traded = {name: each for name, each in CHAIN.items() if name != "d"} | {"extra": ("Conv", 80)}
    assert on_uneven_machines(random, CHAIN, traded).outcome != "failed"


def test_a_module_that_its_export_has_only_as_a_path_is_not_listed_as_removed(tmp_path):
    module, export = (summarised(trees.write(tmp_path / f"{x}.bin", modules=x)) for x in (True, False))
    diff = compare([module], [export])
    assert {each.name for each in diff.networks[0].removed if each.is_shared_block} >= {"Model", "h.0", "h.0.mlp"}
    assert "removed" not in written(diff)


def test_the_summary_says_if_the_time_in_no_layer_is_slower(tmp_path):
    times = [[100_000] * 2] * 30
    base, new = (summarised(record(tmp_path / f"{x}.bin", times, gaps=np.full((30, 3), x))) for x in (1000, 2000))
    diff = compare([base], [new], fail_above=5)
    assert (diff.outcome, diff.summary.partition("%. ")[2]) == (
        "passed",
        "Slower, but not checked: the time in no layer (+100.0%).",
    )


def test_a_renamed_layer_keeps_its_partner(random):
    new = {
        name.replace("c_", "other_"): (op, time * (1.2 if name == "c_nchwc" else 1))
        for name, (op, time) in CHAIN.items()
    }
    diff = on_uneven_machines(random, CHAIN, new, relative=True)
    assert [(x.base_name, x.name, round(x.change_percent)) for x in diff.regressions] == [
        ("c_nchwc", "other_nchwc", 20)
    ]
    assert (diff.networks[0].added, diff.networks[0].removed) == ([], [])


def blocks(**steps):
    return {f"/encoder/layer.{n}/{step.replace('__', '/')}": each for n in range(4) for step, each in steps.items()}


def test_float_lines_up_with_int8(random):
    base = blocks(dense__MatMul=("MatMul", 400), dense__Add=("Add", 40), norm__Norm=("LayerNorm", 50))
    new = blocks(
        dense__Quantize=("Quantize", 20), dense__MatMul_quant=("MatMulInteger", 200), norm__Norm=("LayerNorm", 50)
    )
    diff = compare([model(random, base)], [model(random, new)], fail_above=5)
    [network] = diff.networks
    assert (diff.outcome, [round(x.change_percent) for x in network.replaced]) == ("passed", [-50] * 4)
    assert all(each.compared_in for each in network.added + network.removed)
    assert re.search(
        r"Faster: the whole inference \(-4\d.\d%\), /encoder/layer.\*/dense \(-[45]\d.\d%\)\.$", diff.summary
    )


def test_pytorch_lines_up_with_its_export(random):
    parts = {"conv": ("Conv2d", 300), "bn": ("BatchNorm2d", 60), "relu": ("ReLU", 40)}
    base = {f"layer.{n}.{name}": each for n in range(3) for name, each in parts.items()}
    new = {f"/model/layer/layer.{n}/conv/Conv": ("Conv", 360) for n in range(3)}
    diff = compare([model(random, base)], [model(random, new)], fail_above=5)
    # The convolution is 20% slower, but has taken the other two in.
    [network] = diff.networks
    assert [x.change_percent for x in network.replaced + network.tree] == pytest.approx([-10] * 4, abs=1)
    assert diff.outcome == "passed"


def test_twins_that_slow_together_are_named_as_their_block_and_found_as_often_as_one_layer(random):
    found = {"one": 0, "twelve": 0}
    for _ in range(12):
        base, new = (noisy(random, 60, 48, noise=0.15) for _ in range(2))
        for case, slowed in ("one", [46]), ("twelve", list(range(2, 48, 4))):
            times = new.copy()
            times[:, slowed] = times[:, slowed] * 1.15
            diff = compare([as_run(base, TWINS)], [as_run(times, TWINS)], fail_above=5)
            failing = [x.name for x in diff.networks[0].changed if x.regressed]
            assert failing in ([], ["h.11.mlp" if case == "one" else "h.*.mlp"])
            found[case] += bool(failing)
    assert found["twelve"] == 12 > found["one"]


def test_one_twin_is_not_blamed_on_its_block(random):
    base, new = (noisy(random, 60, 48, noise=0.02) for _ in range(2))
    new[:, 44:] *= 3
    [network] = compare([as_run(base, TWINS)], [as_run(new, TWINS)], fail_above=5).networks
    assert {x.name for x in network.changed if x.regressed} == set(TWINS[44:])


def test_the_summary_counts_what_the_table_marks_and_each_row_agrees_with_itself(random):
    base, new = noisy(random, 60, 20, noise=0.02), noisy(random, 60, 20, noise=0.02) * 1.4
    new[:, :6] *= 1.5
    new[:, 19] /= 2
    diff = compare([as_run(base)], [as_run(new)], fail_above=5, relative=True)
    assert re.fullmatch(
        r"Slower by more than 5%: (.*?, ){2}.*? and 4 more\. Faster: layer19 \(-\d+.\d%\)\.", diff.summary
    )
    assert written(diff).count("FAILS") == 7
    for row in diff.networks[0].layers:
        assert row.change_percent == pytest.approx(100 * (row.new_ns / row.base_ns - 1), abs=0.01)


def test_recordings_made_apart_say_what_they_show_and_what_a_rerun_might(random):
    sides = ([model(random, CHAIN, speed) for speed in side] for side in ((1, 1.1), (1.33, 1.46)))
    diff = compare(*sides, fail_above=5)
    outlook = diff.networks[0].outlook
    assert outlook.rerun_low_percent < 0 < 32 < outlook.seen_low_percent < 33 < outlook.seen_high_percent < 34
    assert (outlook.slower_share, diff.outcome, diff.undecided) == (1, "undecided", [])
    assert "These runs do show the whole inference (+3" in diff.summary
    assert "should settle it" in written(diff)


def served(path, lengths, slowdown=1.0):
    """Attention grows faster with the length than the rest does."""
    with connect(path) as client:
        network, now = client.network("net"), START_NS
        layers = network.layer("attention"), network.layer("mlp")
        for length in lengths:
            times = 100 * length**2, round(5000 * length * slowdown)
            with network.inference(start_ns=now, end_ns=now + sum(times), attributes={"shape": f"1x{length}"}):
                for layer, time in zip(layers, times, strict=True):
                    layer.record(now, now := now + time)
    return [summarised(path, warmup=0)]


def test_a_changed_mix_is_named_and_only_equal_work_is_compared(tmp_path):
    base, longer = served(tmp_path / "a", [8, 8, 8, 64] * 20), [8, 64, 64, 64] * 20
    diff = compare(base, served(tmp_path / "b", longer), fail_above=5)
    [network] = diff.networks
    assert (diff.outcome, network.changed, network.inference.base_count, network.inference.new_count) == (
        "passed",
        [],
        40,
        40,
    )
    assert network.work_change == "the new inputs are on average 2.27 times as large"
    assert compare(base, served(tmp_path / "c", longer, 1.2), fail_above=5).networks[0].inference.regressed


def test_with_no_equal_work_no_layer_is_blamed(tmp_path):
    diff = compare(served(tmp_path / "a", [128] * 20), served(tmp_path / "b", [136] * 20), fail_above=5)
    assert (diff.outcome, diff.regressions) == ("failed", [])
    assert "the input went from 1x128 to 1x136" in " ".join(written(diff).split())


def rounds(random, slowdown, count=8):
    """The machine's speed changes by the inference, and a neighbour holds a third of them up."""
    sides = [], []
    for number in range(count):
        machine = np.exp(random.normal(0, 0.3) + random.normal(0, 0.3, (60, 1)))
        for side, factor in zip(sides, (1, slowdown), strict=True):
            times = noisy(random, 60, 8, noise=0.05, stalls=0) * machine * factor
            held_up = (random.random(60) < 0.3) * random.uniform(1e6, 4e6, 60)
            times[np.arange(60), random.integers(8, size=60)] += held_up
            run = as_run(times.astype(int))
            network = dataclasses.replace(run.networks[0], held_up=held_up[run.networks[0].numbers])
            side.append(dataclasses.replace(run, networks=[network], round=Round("check", str(number))))
    return sides


def test_rounds_of_turns_see_what_runs_made_apart_cannot(random):
    base, new = rounds(random, 1.08)
    paired = compare(base, new, fail_above=5)
    apart = compare(*([dataclasses.replace(run, round=None) for run in side] for side in (base, new)), fail_above=5)
    assert (paired.outcome, paired.paired, apart.outcome) == ("failed", True, "undecided")
    assert paired.networks[0].inference.change_percent == pytest.approx(8, abs=1)
    assert {compare(*rounds(random, 1), fail_above=5).outcome for _ in range(5)} == {"passed"}


def test_layers_add_up_to_an_inference_that_is_always_held_up(random):
    def held_up(number):
        times = np.tile([10**6, 3 * 10**6], (40, 1))
        run = as_run(times + (lost := (times * random.uniform(0.8, 1.2, times.shape)).astype(int)))
        network = dataclasses.replace(run.networks[0], held_up=lost.sum(axis=1)[run.networks[0].numbers])
        return dataclasses.replace(run, networks=[network], round=Round("check", str(number)))

    [network] = compare(*([held_up(number) for number in range(3)] for _ in range(2))).networks
    assert [x.base_ns for x in (network.inference, *network.layers)] == pytest.approx([4e6, 1e6, 3e6], rel=0.02)


def test_a_layer_that_is_added_to_one_twin_is_not_blamed_on_all(random):
    base = dict.fromkeys(TWINS, ("MatMul", 100))
    diff = compare([model(random, base)], [model(random, base | {"h.2.extra": ("Conv", 900)})], fail_above=5)
    assert (diff.outcome, diff.networks[0].changed) == ("failed", [])
    assert diff.summary.endswith("%, mostly h.2.extra).")


def test_the_markdown_fits_a_pull_requests_comment(random):
    def side(factor):
        times = (noisy(random, 20, 40, noise=0.01, stalls=0) * factor).astype(int)
        [network] = (run := as_run(times, [f"{'_x' * 2000}{n}" for n in range(40)])).networks
        graphs = [network.graph._replace(name=f"{'*' * 2000}{n}") for n in range(30)]
        return [dataclasses.replace(run, networks=[dataclasses.replace(network, graph=each) for each in graphs])]

    assert len(written(compare(side(1), side(2), fail_above=5), "markdown")) < 65_536
