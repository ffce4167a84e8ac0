"""The Compare page, in Chromium at 1280 pixels, and the sides that its API takes."""

import json
import re
from types import SimpleNamespace

import pytest
from playwright.sync_api import expect

from layerscope_server.store.importing import import_capture
from layerscope_server.viewer.answers import Answers
from layerscope_server.viewer.messages import Question
from tests import planted, served, trees
from tests.selections import selected
from tests.viewer import recordings
from tests.viewer.browser import column, figures, press, reopen, settle

TIMES, MINUS = "\N{MULTIPLICATION SIGN}", "\N{MINUS SIGN}"


def side(number):
    return f"paired.check=c1,paired.side={number}"


@pytest.fixture(scope="module")
def run(shown, tmp_path_factory):
    """Three rounds of a paired run. On side 2, every `mlp.fc` takes 1.5 times as long, and the head half as long."""
    folder, ids = tmp_path_factory.mktemp("paired"), {1: [], 2: []}
    for turn in 1, 2, 3:
        for number, factors in (1, {}), (2, {"fc": 1.5, "head": 0.5}):
            path = trees.write(
                folder / f"{turn}-{number}.bin",
                blocks=3,
                inferences=20 + turn,
                scale=lambda _, name, factors=factors: factors.get(name.rpartition(".")[2], 1),
            )
            manifest = (recording := import_capture(shown.store, path)).manifest()
            manifest.tags |= {"paired.check": "c1", "paired.side": str(number), "paired.round": str(turn)}
            manifest.write(recording.manifest_path, durably=False)
            ids[number].append(recording.id)
    return SimpleNamespace(base=ids[1], new=ids[2])


def cells(page, card, *titles):
    """By each row's name."""
    names, *others = (column(page, card, title) for title in ("Layer", *titles))
    return {name.strip("▾▸"): tuple(texts) for name, *texts in zip(names, *others, strict=True)}


def click(page, name):
    page.get_by_role("link", name=name, exact=True).click()
    settle(page)


def test_a_paired_run_is_a_folded_tree_coloured_by_change(page, show, run):
    show(f"r/{run.new[0]}/compare")
    click(page, "Compare sides 1 and 2 of this paired run")
    expect(page.locator(".sides")).to_contain_text("3 rounds")
    tree = cells(page, "Layers", "Verdict", "Base", "New", "Change")
    assert tree[f"mlp{TIMES}3"] == ("slower", "240 µs", "300 µs", "+25.0%")
    assert tree["head"] == ("faster", "200 µs", "100 µs", f"{MINUS}50.0%")
    assert cells(page, "What changed", "Change") == {f"h.*.mlp.fc{TIMES}3": ("+50.0%",), "head": (f"{MINUS}50.0%",)}
    assert page.evaluate("[...document.querySelectorAll('.table')].every((x) => x.scrollWidth <= x.clientWidth)")

    def colour(element):
        return element.evaluate("(x) => getComputedStyle(x).backgroundColor")

    icicle, legend = page.get_by_role("group", name="Change by block"), page.get_by_label("Legend").locator("i")
    blocks = [icicle.get_by_label(name) for name in (f"head {MINUS}50", "mlp +25", "mlp.fc +50", "attn no clear")]
    assert list(map(colour, blocks)) == [colour(legend.nth(place)) for place in (2, 4, 5, 6)]
    assert len(set(map(colour, blocks))) == 4
    icicle.get_by_role("button").first.focus()
    press(page, *["ArrowDown"] * 3)
    expect(page.get_by_role("tooltip")).to_contain_text("120 µs → 180 µsslower: +50.0% (")
    press(page, "Enter")
    reopen(page, "layer=")
    expect(page.locator(".detail")).to_contain_text("h.*.mlp.fc")


def test_the_sides_and_flags_stay_through_swap_and_other_pages(page, show, run):
    show(f"r/{run.new[0]}/compare")
    for id_ in run.base[:2]:
        page.get_by_label(f"{id_} in Base").check()
    page.get_by_label(f"{run.new[2]} in New").check()
    page.get_by_label("Warm-up").fill("7")
    page.get_by_label("Fail above").fill("30")
    press(page, "Enter")
    comparison = page.get_by_role("region", name="Comparison")
    expect(comparison).to_contain_text("Check failed. Slower by more than 30%: h.*.mlp.fc (+50.0%).")
    assert [name for name, (said,) in cells(page, "Layers", "Verdict").items() if said == "fails"] == [f"fc{TIMES}3"]
    for name in "Swap", "Timeline", "Compare":
        click(page, name)
    expect(comparison).to_contain_text("Slower by more than 30%: head (+100.0%).")
    expect(comparison).to_contain_text("Times are trimmed means. Left out as warm-up: 7 of each run.")
    expect(comparison).to_contain_text("The base has 30 inferences in 2 runs, and the new side 29 in 2.")
    expect(comparison).to_contain_text("A rerun might show")
    page.get_by_label("Group").select_option("op")
    settle(page)
    assert column(page, "Layers", "Operator")[:1] == ["MatMul"]


def test_edits_are_listed_as_text(page, show, shown, tmp_path):
    def record(name, names, times):
        return recordings.add(shown.store, planted.record(tmp_path / name, [times] * 20, names, op="Op"))

    base = record("a.bin", ["in", recordings.MARKUP, "mid", "out"], [10_000, 40_000, 30_000, 20_000])
    new = record("b.bin", ["in", "conv", "mid", "out", "extra"], [10_000, 40_000, 30_000, 20_000, 25_000])
    show(f"r/{new}/compare?base={base}")
    edits = {"conv": ("renamed", f"was {recordings.MARKUP}"), "extra": ("added", "")}
    assert cells(page, "Edits", "Edit", "Detail") == edits
    assert next(iter(cells(page, "Layers", "Verdict", "Difference").items())) == ("extra", ("added", "+25.0 µs"))
    expect(page.get_by_role("region", name="Comparison")).to_contain_text(re.compile(r"edits alone.* to 126 µs"))


def test_the_phase_that_changed_opens_first(page, show, shown, tmp_path):
    base, new = (
        recordings.add(shown.store, served.generating(tmp_path / f"{ns}.bin", [prompt] * 14, encode_ns=ns))
        for prompt, ns in ((2, 30_000), (9, 60_000))
    )
    show(f"r/{new}/compare?base={base}")
    assert (figures(page)["Network"], figures(page)["Change"]) == ("model, phase=encode", "+100.0%")
    page.get_by_role("cell", name="phase=prefill").click()
    reopen(page, "part=")
    assert (figures(page)["Base"], figures(page)["New"]) == ("2.00 µs", "9.00 µs")
    expect(page.locator(".notice.finding")).to_contain_text("The work changed")


def ask(answers, recording, status=200, **given):
    reply = answers.answer(Question("compare", recording, given))
    assert reply.status == status, reply.body
    return json.loads(reply.body)


def test_a_side_is_ids_or_terms_and_never_a_path(shown, run, tmp_path):
    answers, path = Answers(shown.store), recordings.write_plain(tmp_path / "plain.bin", "plain", 1)
    for base, status, cause in [
        (side(3), 404, f"no recording matches {side(3)}"),
        (f"{run.base[0]},{run.base[0][:8]}", 400, "more than once"),
        (f"{run.base[0]},", 400, "an empty id"),
        (str(path), 404, "there is no recording"),
    ]:
        assert cause in ask(answers, run.new[0], status, base=base)["error"]
    assert "a percentage" in ask(answers, run.new[0], 400, base=side(1), fail_above="nan")["error"]


def test_terms_select_among_what_is_served(shown, run):
    with selected([shown.store.find(id_) for id_ in (*run.base[:2], *run.new[:2])]) as selection:
        found = ask(Answers(selection), "all", base=side(1), new=side(2))
    assert (found["base"]["ids"], found["new"]["ids"], found["paired"]) == (run.base[:2], run.new[:2], True)
