"""What an answer shows where it has little room, or little to show."""

from pathlib import Path

import pytest

from tests import planted, trees
from tests.program import run
from tests.served import Generator

LONG_NAMES = [f"a_rather_long_name_of_a_module_{part}.with_a_long_name_of_a_layer_in_it" for part in "abcdefghijkl"]


def lines_of(*arguments):
    return run(*arguments, env={"COLUMNS": "80"}).stdout.splitlines()


@pytest.mark.parametrize("count", [2, 4])
def test_each_of_a_few_networks_has_its_figures_and_its_top_rows(tmp_path, monkeypatch, count):
    monkeypatch.chdir(tmp_path)  # A long path would take further lines.
    with planted.connect(path := Path("run.bin")) as client:
        for number in range(count):
            model = Generator(client, f"model{number}")
            layers = [model.network.layer(f"top{number}.part_{part}.{part}") for part in "abcdefghijklmnopqrstuvwxyz"]
            for at, layer in enumerate(layers):
                phase = "decode" if at else "prefill"
                model.step(layer, 1000 * 3**number, phase=phase, tokens=1, context=at)
            client.record(f"span{number}", 1, 2)
    lines = lines_of("report", path)
    assert len(lines) <= 40
    assert sum("tokens a second" in line for line in lines) == count
    assert [line.split()[0] for line in lines if line.startswith("top")] == [f"top{n}" for n in range(count)]


@pytest.mark.parametrize(
    ("backend", "why"), [("CPUExecutionProvider", "LAYERSCOPE_PROFILE_EVERY"), ("cpu", "No layer was timed")]
)
def test_inferences_with_no_layer_times_get_a_reason_and_no_table(tmp_path, backend, why):
    with planted.connect(path := tmp_path / "run.bin") as client:
        network = client.network("net")
        [*_, (_, end)] = planted.play(network, planted.chain(network, "abc", backend=backend), [[1000] * 3] * 2)
        network.record(end, end + 5000)
    text = "\n".join(lines_of("report", path, "--inferences", 3, "--depth", 1))
    assert (why in text, "Share" in text, " 0 ns" in text) == (True, False, False)


def test_tables_keep_to_80_columns_in_a_pipe(tmp_path, monkeypatch):
    monkeypatch.delenv("COLUMNS", raising=False)
    base = planted.record(tmp_path / "base.bin", [[1000] * 12] * 20, LONG_NAMES)
    new = planted.record(tmp_path / "new.bin", [[2000] * 12] * 19 + [[9000] * 12], LONG_NAMES)
    stored = run("import", new).stdout.strip()
    for command in ["diff", base, new], ["explain", new, "--slowest", 1], ["top", "--once", stored]:
        rows = [line for line in run(*command).stdout.splitlines() if "in_it  " in line]
        assert 60 < max(map(len, rows)) <= 80, command


def test_top_and_list_keep_to_the_columns_that_are_set(tmp_path):
    stored = run("import", trees.write(tmp_path / f"{'long' * 12}.bin", blocks=2, inferences=40)).stdout.strip()
    for command in ["top", "--once", stored], ["list"]:
        assert max(map(len, lines_of(*command))) <= 80, command
