"""The icicle, the tree table and the graph, in Chromium at 1280 pixels: served, as a file, and in a notebook."""

import itertools

import pytest
from playwright.sync_api import expect

import layerscope
from tests import planted, program, trees
from tests.viewer import recordings
from tests.viewer.browser import column, figures, press, settle, visit

TIMES = "\N{MULTIPLICATION SIGN}"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """In the second half of its inferences, which have a batch of 2, attention takes ten times as long."""
    return trees.write(
        tmp_path_factory.mktemp("tree") / "model.bin",
        scale=lambda number, name: 10 if number > 15 and ".attn." in name else 1,
        attributes=lambda number: {"batch": 1 + (number > 15)},
    )


@pytest.fixture(scope="module")
def urls(model, viewer, shown):
    program.run("report", model, "--split", "batch", "-o", file := model.with_suffix(".html"))
    return {"served": f"{viewer.url}#/r/{recordings.add(shown.store, model)}?split=batch", "offline": file.as_uri()}


@pytest.fixture(params=["served", "offline"])
def opened(request, page, urls):
    page.set_viewport_size({"width": 1280, "height": 800})
    visit(page, urls[request.param])
    return page


def rows(page):
    return [name.strip("▾▸") for name in column(page, "Layers", "Layer")]


def width_of(page, name):
    cell = page.locator(f".icicle [aria-label^='{name} ']")
    return cell.bounding_box()["width"] / page.locator(".icicle").bounding_box()["width"]


def test_both_follow_the_zoom_and_the_filters(opened):
    page, attention = opened, opened.locator("tr", has_text=f"attn{TIMES}6")
    expect(attention).to_contain_text("65.7%")
    assert width_of(page, "h.*.attn") == pytest.approx(0.657, abs=0.005)
    visit(page, f"{page.url.partition('?')[0]}?split=batch&start=0&end=10000000")
    expect(attention).to_contain_text("25.9%")
    assert width_of(page, "h.*.attn") == pytest.approx(0.259, abs=0.005)
    page.get_by_role("button", name="Reset zoom").click()
    expect(attention).to_contain_text("65.7%")
    page.get_by_role("region", name="By attribute").locator("tbody tr").last.click()
    expect(attention).to_contain_text("77.7%")
    assert width_of(page, "h.*.attn") == pytest.approx(0.777, abs=0.005)


def test_the_table_opens_sorts_and_searches_by_keyboard_and_keeps_that_in_its_url(opened):
    page = opened
    page.get_by_role("button", name="Close all").click()
    page.get_by_role("region", name="Layers").locator("tbody tr").first.focus()
    press(page, "ArrowRight", "j", "ArrowRight", "j", "ArrowLeft")
    expect(page.locator("tr:focus")).to_contain_text("h.*")
    page.get_by_role("region", name="Layers").get_by_role("button", name="Layer", exact=True).click()
    in_order = ["(no layer)", "Model", f"h.*{TIMES}6", *(f"{name}{TIMES}6" for name in ("attn", "mlp", "norm")), "head"]
    assert rows(page) == in_order
    visit(page, page.url)
    assert rows(page) == in_order
    page.get_by_label("Filter layers").fill("h.3.mlp.fc")
    assert rows(page) == ["Model", "h.3", "mlp", "fc"]
    page.get_by_label("Filter layers").fill("")
    page.locator(".icicle button").first.focus()
    press(page, "ArrowDown", "ArrowDown", "ArrowRight", "Enter")
    visit(page, page.url)
    assert width_of(page, "h.*.mlp") == pytest.approx(1, abs=0.005)
    assert page.locator(".twins a").count() == 6


def test_the_graph_has_the_connections_and_its_blocks_open_and_close(opened):
    page = opened
    page.get_by_role("link", name="Graph").click()
    page.get_by_role("button", name="Close all").click()
    page.locator(".node").focus()
    press(page, "Enter", "ArrowDown", "ArrowDown", "ArrowRight")
    labels = ["Model", "h.0", "h.1", "h.1.attn", "h.1.mlp", "h.1.norm", "h.2", "h.3", "h.4", "h.5", "head"]
    for _ in range(2):
        nodes = page.locator(".node").evaluate_all("all => all.map(x => [x.ariaLabel, x.getBoundingClientRect().y])")
        assert [label.split()[0] for label, _ in nodes] == labels
        assert all(above < below for (_, above), (_, below) in itertools.pairwise(nodes))
        assert (page.locator(".edge").count(), page.locator(".edge.guessed").count()) == (8, 0)
        visit(page, page.url)
    page.get_by_label("Find layers").fill("h.4.mlp.act")
    page.get_by_label("Find layers").press("Enter")
    expect(page.locator(".node.selected")).to_be_in_viewport()
    expect(page.locator("aside")).to_contain_text("Inputsh.4.mlp.fc")


def test_a_graph_of_5000_layers_keeps_only_what_is_near_the_view_in_the_page(page, viewer, shown, tmp_path):
    path = planted.record(tmp_path / "flat.bin", [[1000] * 5000], [f"n{at}" for at in range(5000)])
    visit(page, f"{viewer.url}#/r/{recordings.add(shown.store, path)}/graph?open=all")
    page.locator(".graph").evaluate("graph => graph.scrollTo(0, graph.scrollHeight)")
    expect(page.locator(".node[aria-label^='n4999 ']")).to_be_in_viewport()
    assert page.locator(".node").count() < 100


def test_a_long_name_keeps_its_end_in_sight(page, viewer, shown, tmp_path):
    names = [f"{'resnet.encoder.stages.' * 6}convolution{at}" for at in range(3)]
    path = planted.record(tmp_path / "long.bin", [[1000] * 3] * 3, names, op="Conv2d")
    page.set_viewport_size({"width": 1280, "height": 800})
    visit(page, f"{viewer.url}#/r/{recordings.add(shown.store, path)}?by=layer")
    cell = page.locator("td.name").first
    text, room = cell.locator("bdi").bounding_box(), cell.bounding_box()
    assert text["width"] > room["width"]
    assert room["x"] < text["x"] + text["width"] <= room["x"] + room["width"]


def test_a_block_whose_twins_hold_different_layers_has_no_self_time(page, viewer, shown, tmp_path):
    names = [*(f"/h.{at}/norm/Plain" for at in range(4)), "/h.0/norm/Cast", *(f"/h.{at}/mlp" for at in range(4))]
    path = planted.record(tmp_path / "run.bin", [[1000] * len(names)] * 3, names, op="Op")
    visit(page, f"{viewer.url}#/r/{recordings.add(shown.store, path)}")
    expect(page.locator("tr", has_text=f"norm{TIMES}4")).to_contain_text("45.5%")
    assert dict(zip(rows(page), column(page, "Layers", "Self"), strict=True))[f"norm{TIMES}4"] == ""


def test_the_list_is_searched_by_network(page, viewer, shown):
    visit(page, f"{viewer.url}#/?q=deep")
    assert column(page, "Recordings", "Networks") == ["deep"]
    listed = program.run("list", "--network", "deep", "--store", shown.store.path).stdout.splitlines()
    assert [line.split()[0] for line in listed[1:]] == [shown.deep]


def test_a_notebook_shows_the_viewer_in_a_frame(page, model, tmp_path):
    with layerscope.profile(tmp_path / "run.bin") as run:
        pass
    run.path.write_bytes(model.read_bytes())
    (notebook := tmp_path / "notebook.html").write_text(run._repr_html_())
    page.goto(notebook.as_uri())
    frame = page.frame_locator("iframe")
    expect(frame.locator(".icicle")).to_contain_text("mlp")
    frame.get_by_role("link", name="Graph").click()
    frame.locator(".node", has_text="head").click()
    expect(frame.locator("aside h2")).to_have_text("head")
    settle(page.frames[1])
    assert page.url == notebook.as_uri()


def test_an_excess_that_is_spread_is_folded_and_has_one_ratio(page, show, shown, tmp_path):
    """The median has a batch of 1, and would give another ratio."""
    path = trees.write(
        tmp_path / "stall.bin",
        scale=lambda number, name: (1 + (number % 3 == 0)) * (4 if number == 18 and ".mlp." in name else 1),
        attributes=lambda number: {"batch": 1 + (number % 3 == 0)},
    )
    show(f"r/{recordings.add(shown.store, path)}/inference?number=18")
    assert [figures(page)[name] for name in ("Usual", "Difference", "Ratio")] == ["1.85 ms", "+2.88 ms", f"2.55{TIMES}"]
    expect(page.get_by_role("region", name="Why")).to_contain_text("2.55 times")
    found = list(zip(column(page, "Why", "Layer"), column(page, "Why", "Share of the excess"), strict=True))
    assert found[2:4] == [(f"▾mlp{TIMES}6", "100.0%"), (f"fc{TIMES}6", "50.0%")]
