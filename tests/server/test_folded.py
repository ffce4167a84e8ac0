"""A large model in each command's answer."""

import contextlib
import csv
import io
import json
import shlex

import pytest

from layerscope_server.report.compute import build_report
from layerscope_server.report.model import median_self_times
from tests import planted, reports, trees
from tests.program import run
from tests.selections import selected
from tests.trees import HEAD_NS, OWN_NS, PARTS

MLP_NS = sum(time for name, time in PARTS.items() if name.startswith("mlp"))


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return trees.write(tmp_path_factory.mktemp("trees") / "model.bin", blocks=12)


def table(*arguments, **options):
    return run(*arguments, env={"COLUMNS": "80"}, **options).stdout.splitlines()


def names(lines):
    """Of the first table's rows, with their indents."""
    rows = lines[next(at for at, line in enumerate(lines) if line.startswith(("Layer ", "Block ", "Where "))) + 1 :]
    rows = rows[: rows.index("")] if "" in rows else rows
    return [
        row[: len(row) - len(row.lstrip())] + row.strip().split("  ")[0].replace("\N{MULTIPLICATION SIGN}", "x")
        for row in rows
    ]


@pytest.mark.parametrize(("modules", "mlp"), [(True, "h.*.mlp"), (False, "/h.*/mlp")])
def test_a_block_has_its_total_and_its_self_time(tmp_path, modules, mlp):
    [network] = reports.of(trees.write(tmp_path / "run.bin", modules=modules, inferences=3), by="block")["networks"]
    own = 3 * 6 * OWN_NS * modules
    total = 3 * 6 * MLP_NS + 6 * 3 * (1 + 2) + own
    [branch], [group] = ([each for each in network[key] if each["name"] == mlp] for key in ("tree", "groups"))
    assert (branch["twins"], branch["total_ns"], branch["self_ns"]) == (6, total, own)
    assert (group["total_ns"], group["self_ns"], group["layers"]) == (total, own, 6 * modules)
    inside = network["inferences"]["total_ns"] - network["other"]["unattributed_ns"]
    assert sum(each["total_ns"] for each in network["tree"] if not each["depth"]) == inside
    assert sum(each["self_ns"] for each in network["groups"]) == inside


def test_a_shared_module_and_an_operator_inside_itself_count_once(tmp_path):
    with planted.connect(path := tmp_path / "run.bin") as client:
        network = client.network("net")
        first, second = (network.layer(name, op="Block") for name in "ab")
        inner, shared = network.layer("a.inner", op="Block", parent=first), network.layer("a.act", parent=first)
        with network.inference(start_ns=1000, end_ns=2000):
            with first.run(start_ns=1000, end_ns=1400):
                inner.record(1000, 1100), shared.record(1100, 1150)
            with second.run(start_ns=1400, end_ns=2000):
                shared.record(1400, 1450)
    [network] = reports.of(path, by="op")["networks"]
    assert {each["name"]: each["total_ns"] for each in network["tree"]} == {
        "a": 450,
        "a.inner": 100,
        "a.act": 100,
        "b": 550,
    }
    assert [(group["name"], group["total_ns"]) for group in network["groups"]] == [("Block", 1000)]


def test_the_report_is_the_folded_tree_and_its_next_command_runs(model):
    lines = table("report", model)
    assert names(lines)[:4] == ["Model", "  h.* x12", "    mlp x12", "      fc x12"]
    *_, last = lines
    assert last.startswith("Next: layerscope ")
    assert run(*shlex.split(last.replace("view", "report"))[2:]).stdout


def test_any_size_fits_a_screen(tmp_path):
    with planted.connect(path := tmp_path / "run.bin") as client:
        for number in range(9):
            network = client.network(f"network {number}")
            layers = planted.chain(
                network, [f"{'long' * 30}{at % 40}x/part{at}x/end" for at in range(400)], op="Op" * 20
            )
            planted.play(network, layers, [[1000 + at for at in range(400)]] * 2)
            client.counter(f"counter {number}").add(1), client.record(f"span {number}", 1, 2)
    for flags in [], ["--network", "network 3"], ["--by", "block"]:
        lines = table("report", path, *flags)
        assert len(lines) <= 40
        assert max(len(line) for line in lines[:-1]) <= 80
        assert any("more" in name for name in names(lines))
    assert all(name.endswith("x/end") for name in names(lines)[:3])


def test_the_flags_say_how_much_is_shown(model):
    assert names(table("report", model, "--depth", "1")) == ["Model", "  h.* x12", "  head", "(no layer)"]
    assert names(table("report", model, "--top", "1")) == ["head", "(109 more layers)", "(no layer)"]
    assert len(names(table("report", model, "--all"))) == 111
    assert len(names(table("report", model, "--tree"))) == 12
    assert "    mlp" in names(table("report", model, "--tree", "--all"))
    assert "&ensp;&ensp;h.\\* " in run("report", model, "--format", "markdown").stdout
    assert len(list(csv.DictReader(io.StringIO(run("report", model, "--top", "1", "--format", "csv").stdout)))) == 112


def test_only_some_layers(model):
    assert names(table("report", model, "--layer", "h.*.mlp"))[:2] == ["h.*.mlp x12", "  fc x12"]
    [network] = json.loads(run("report", model, "--layer", "h.1.attn", "--layer", "head", "--format", "json").stdout)[
        "networks"
    ]
    assert [layer["name"] for layer in network["layers"]] == ["h.1.attn", "h.1.attn.qkv", "h.1.attn.out", "head"]
    rest = network["other"]["other_layers_ns"] + network["other"]["unattributed_ns"]
    assert sum(layer["self_ns"] for layer in network["layers"]) + rest == network["inferences"]["total_ns"]
    for command in ["report"], ["explain"], ["diff", model]:
        assert "no layer or block matches 'mlp'; try '*mlp*'" in run(*command, model, "--layer", "mlp", status=2).stderr


@pytest.mark.parametrize(
    ("scale", "found"),
    [
        (lambda number, name: 3 if name == "h.4.mlp.fc" else 1, ["h.4.mlp.fc takes 3.0 times as long as its 5 twins"]),
        (lambda number, name: 2 if name.startswith("h.4.") else 1, ["h.4 takes 2.0 times as long as its 5 twins"]),
        (lambda number, name: 500 if (number, name) == (9, "h.4.mlp.fc") else 1, []),
    ],
)
def test_a_twin_that_stands_out_is_a_finding_and_a_stall_is_none(tmp_path, scale, found):
    [network] = reports.of(trees.write(tmp_path / "run.bin", scale=scale))["networks"]
    assert [finding["text"].partition(":")[0] for finding in network["findings"]] == found


@pytest.mark.parametrize(
    ("odd", "others", "stands_out"),
    [
        pytest.param([3] * 9, [1] * 9, False, id="few inferences"),
        pytest.param([1] * 8 + [5] * 12, [1] * 17 + [5] * 3, False, id="its quickest run is like theirs"),
        pytest.param([2] * 9 + [4] * 11, [1] * 11 + [6] * 9, False, id="its mean is like theirs"),
        pytest.param([1] * 80 + [5] * 120, [1] * 200, True, id="mostly slow among many"),
    ],
)
def test_chance_makes_no_twin_stand_out(tmp_path, odd, others, stands_out):
    times = [[1000 * usual] * 3 + [1000 * own] for own, usual in zip(odd, others, strict=True)]
    [network] = reports.of(planted.record(tmp_path / "run.bin", times, [f"h.{at}" for at in range(4)]))["networks"]
    assert [finding["kind"] for finding in network["findings"]] == ["stands_out"] * stands_out


def test_a_twin_that_runs_in_few_inferences_has_its_own_time_in_the_finding(tmp_path):
    with planted.connect(path := tmp_path / "run.bin") as client:
        network = client.network("net")
        encoder, decoder = planted.chain(network, [f"encoder.{at}" for at in range(4)]), network.layer("decoder")
        windows = planted.play(network, encoder, [[1000, 1000, 9000, 1000]] * 10)
        planted.play(network, [decoder], [[1000]] * 50, now=windows[-1][1])
    texts = [
        each["text"] for each in reports.of(path, warmup=0)["networks"][0]["findings"] if each["kind"] == "stands_out"
    ]
    assert [text.partition(": ")[2] for text in texts] == ["9.00 us each time it runs, against 1.00 us."]


def test_a_container_is_not_given_the_time_of_the_layers_in_it(tmp_path):
    """A list of modules never runs. And each layer here is slow in turn, so their medians add up to too little."""
    with planted.connect(path := tmp_path / "run.bin") as client:
        network, now = client.network("net"), planted.START_NS
        stage = network.layer("stage")
        layers = planted.chain(network, "abc", parent=network.layer("stage.layers", parent=stage))
        for number in range(12):
            with network.inference(start_ns=now, end_ns=now + 7100), stage.run(start_ns=now, end_ns=now + 7100):
                for at, layer in enumerate(layers):
                    layer.record(now, now := now + (5000 if at == number % 3 else 1000))
            now += 10_000
    with selected(path) as selection:
        [found] = build_report(selection).networks
    assert list(median_self_times(found).values()) == [100, 1000, 1000, 1000]


def test_twins_of_other_sizes_may_differ(tmp_path):
    with planted.connect(path := tmp_path / "run.bin") as client:
        network = client.network("net")
        layers = [network.layer(f"stage.{at}", op="Conv", shapes=f"1x{8 << at}") for at in range(4)]
        planted.play(network, layers, [[1000, 1000, 1000, 9000]] * 20)
    assert reports.of(path)["networks"][0]["findings"] == []


def test_diff_explain_top_and_fleet_fold_too(model, tmp_path):
    slower = trees.write(tmp_path / "slower.bin", blocks=12, scale=lambda number, name: 1.5 if ".attn." in name else 1)
    [network] = json.loads(run("diff", model, slower, "--format", "json").stdout)["networks"]
    changes = {each["name"]: (each["verdict"], round(each["change_percent"])) for each in network["tree"]}
    assert (changes["h.*.attn"], changes["h.*.mlp"]) == (("slower", 50), ("no_clear_change", 0))
    assert names(table("diff", model, slower))[2:4] == ["  h.* x12", "    attn x12"]

    stalled = trees.write(
        tmp_path / "stalled.bin", scale=lambda number, name: 4 if number == 9 and "mlp" in name else 1
    )
    lines = run("explain", stalled, "--slowest", "1").stdout.splitlines()
    assert "50% is in h.*.mlp.fc and 44% is in h.*.mlp.proj" in "".join(lines)
    assert names(lines)[:3] == ["Model", "  h.* x6", "    mlp x6"]

    ids = [run("import", path).stdout.strip() for path in (model, slower)]
    assert names(table("top", ids[0]))[:3] == ["Model", "  h.* x12", "    mlp x12"]
    run("archive", "--to", tmp_path / "archive")
    assert names(table("fleet", "--from", tmp_path / "archive"))[:2] == ["Model", "  h.* x12"]
    apart = run("fleet", "--from", tmp_path / "archive", "--group-by", "recording").stdout
    [row] = [line.split() for line in apart.splitlines() if line.startswith("    attn")]
    assert sorted(row[2::2]) == ["481", "721"]
    assert int(next(line.split()[1] for line in apart.splitlines() if line.startswith("  head"))) == HEAD_NS // 1000


def test_a_failed_run_is_not_told_to_open_another_window_of_node_times(tmp_path):
    with planted.connect(path := tmp_path / "run.bin") as client:
        network = client.network("net")
        network.layer("conv", backend="CPUExecutionProvider")
        with contextlib.suppress(ValueError), network.inference():
            raise ValueError
    assert "These inferences failed, and have no layer times." in run("report", path).stdout


def test_a_source_with_no_operators_says_so(tmp_path):
    path = planted.record(tmp_path / "run.bin", [[1000, 2000]] * 20)
    for command in ["report"], ["explain"], ["diff", path]:
        assert "This source names no operators" in run(*command, path, "--by", "op").stdout
