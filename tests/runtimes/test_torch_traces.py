"""Traces that the real torch.profiler writes, against its own tables."""

from collections import Counter

import pytest

from tests import reports

pytestmark = pytest.mark.filterwarnings("ignore:.*Profiler clears events")
STEPS = 3


@pytest.fixture
def trace(torch, models, tmp_path):
    nn = torch.nn
    model = nn.Sequential(*(models.Block(4, 4, 1) for _ in range(3)), nn.Flatten(), nn.Linear(256, 5)).eval()

    def trace(name="trace.json", **options):
        schedule = torch.profiler.schedule(wait=0, warmup=1, active=STEPS, repeat=1)
        with torch.no_grad(), torch.profiler.profile(schedule=schedule, **options) as profile:
            for batch in range(1, STEPS + 2):
                with torch.profiler.record_function("request"):
                    model(torch.ones(batch, 4, 8, 8)).softmax(1).sum()
                    torch.arange(3).to(torch.float32).repeat(2)
                profile.step()
        profile.export_chrome_trace(str(tmp_path / name))
        return profile, reports.of(tmp_path / name)

    return trace


@pytest.mark.parametrize("name", ["trace.json", "trace.json.gz"])
def test_totals_equal_those_of_key_averages(trace, name):
    profile, report = trace(name, profile_memory=True)
    [network] = report["networks"]
    ours = {field: Counter() for field in ("count", "total_ns", "self_ns")}
    for layer in network["layers"]:
        for field, sums in ours.items():
            sums[layer["op"]] += layer[field]
    theirs = {each.key: each for each in profile.key_averages() if each.key != "[memory]"}
    steps = theirs.pop("ProfilerStep*")
    assert network["inferences"]["count"] == steps.count == STEPS
    assert network["inferences"]["total_ns"] == round(steps.cpu_time_total * 1000)
    assert network["other"]["unattributed_ns"] == round(steps.self_cpu_time_total * 1000)
    assert ours["count"] == {key: each.count for key, each in theirs.items()}
    assert ours["total_ns"] == {key: round(each.cpu_time_total * 1000) for key, each in theirs.items()}
    assert ours["self_ns"] == {key: round(each.self_cpu_time_total * 1000) for key, each in theirs.items()}


def test_modules_become_layers_that_fold(trace):
    [network] = trace(with_stack=True, with_modules=True)[1]["networks"]
    assert network["name"] == "Sequential"
    branches = {branch["name"].rpartition("Sequential_0/")[2]: branch["twins"] for branch in network["tree"]}
    assert branches["Block_*"] == branches["Block_*/aten::add"] == 3
    assert branches["Block_*/Conv2d_*/aten::conv2d"] == 6


def test_operators_with_shapes_have_costs_that_follow_each_step(trace):
    [network] = trace(record_shapes=True)[1]["networks"]
    samples, flops = 2 + 3 + 4, Counter()
    for layer in network["layers"]:
        flops[layer["name"].split("/")[:2][-1]] += layer["flops"] or 0
    assert flops["aten::conv2d"] == samples * 6 * 2 * (4 * 8 * 8) * (4 * 3 * 3)
    assert flops["aten::linear"] == samples * 2 * 256 * 5
    assert next(x["flops"] for x in network["layers"] if x["name"] == "request/aten::linear") == 0
