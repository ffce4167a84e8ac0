"""Finding one's way, in Chromium: searches, the keyboard's focus, and URLs that hold the whole view."""

import pytest
from playwright.sync_api import expect

from tests.viewer.browser import column, figures, press, reopen, settle
from tests.viewer.recordings import PERIOD

LEFT = 132  # of every chart over time
# How many pixels of a canvas, between two shares of its width, have a colour and not a grey.
_COLOURED = """(canvas, [from, to]) => {
    const [x, width] = [from, to - from].map((share) => Math.round(share * canvas.width));
    const copy = new OffscreenCanvas(width, canvas.height).getContext("2d");
    copy.drawImage(canvas, -x, 0);
    const { data } = copy.getImageData(0, 0, width, canvas.height);
    return data.filter((red, at) => at % 4 === 0 && data[at + 3] > 40 && data[at + 2] - red > 40).length;
}"""


def find(page, q, *keys):
    page.get_by_label("Find spans").fill(q)
    press(page, *keys)
    return page.locator("footer").inner_text().split("\n")


@pytest.mark.parametrize(("path", "card"), [("", "Recordings"), ("r/{busy}", "Layers")], ids=["list", "layers"])
def test_escape_ends_a_filter_and_frees_the_keys(page, show, shown, path, card):
    show(path.format(busy=shown.busy))
    rows = page.get_by_role("region", name=card).locator("tbody tr")
    everything = rows.count()
    press(page, "/", "z", "z")
    assert rows.count() == 0
    press(page, "Escape", "j")
    assert (page.get_by_role("searchbox").input_value(), rows.count(), "q=" in page.url) == ("", everything, False)
    expect(rows.first).to_be_focused()


def test_escape_leaves_what_was_found_selected_and_gives_its_chart_the_keys(page, show, shown):
    show(f"r/{shown.busy}/graph")
    press(page, "/", *"stem", "Enter", "Escape")
    assert page.locator(".dimmed").count() == 0
    expect(page.locator(".node.selected")).to_be_focused()
    press(page, "3")
    assert find(page, "twin #1", "Enter", "Escape", "]")[0] == "twin #2"


def test_the_timeline_finds_what_it_shows_and_wraps(page, show, shown):
    show(f"r/{shown.busy}/timeline?start=0")
    assert find(page, "load", "Enter")[:2] == ["loading detector", "800 µs"]
    assert find(page, "#2 twin", "Enter", "Enter")[:3] == ["twin #2", "150 µs", "Inference 2"]
    assert find(page, "#101", "Enter")[::2] == ["detector", "Inference 101"]
    assert find(page, "match", "Enter")[:3] == ["match", "350 µs", "Inference 1"]
    expect(page.get_by_text("From the start again")).to_be_visible()
    assert find(page, "match", "Shift+Enter")[2] == "Inference 5"
    find(page, "conv twin", "Enter")
    expect(page.get_by_text("No match")).to_be_visible()


def test_threads_and_a_device_have_tracks_and_a_span_leads_to_its_own_network(page, show, shown):
    window = f"start={900_000}&end={900_000 + PERIOD}"
    show(f"r/{shown.busy}/timeline?{window}")
    canvas, met = page.locator(".flame canvas"), {}
    x = LEFT + 0.2 * (canvas.bounding_box()["width"] - LEFT - 24)
    for y in range(30, 190, 10):
        canvas.click(position={"x": x, "y": y}, force=True)
        met |= dict.fromkeys(page.locator("footer b").all_inner_texts(), y)
    of_detector, of_tracker = ["detector", "stem conv", "gemm"], ["tracker", "match"]
    assert list(met) in (of_detector + of_tracker, of_tracker + of_detector)  # the system numbers the threads
    canvas.click(position={"x": x, "y": met["match"]})
    page.get_by_role("link", name="See it beside the median").click()
    expect(page.locator(".figures")).to_contain_text("Inference 1400 µs")
    press(page, "1")
    assert (figures(page)["Inferences"], column(page, "Layers", "Layer")[0]) == ("5", "match")
    page.get_by_label("Network", exact=True).focus()
    press(page, "ArrowUp")
    expect(page.locator(".figures dd").first).to_have_text("120")
    expect(page.get_by_label("Network", exact=True)).to_be_focused()
    expect(page.get_by_role("row", name="gemm")).to_contain_text("device")


def test_no_line_crosses_a_pause(page, show, shown):
    show(f"r/{shown.busy}?start=0&end={181 * PERIOD}&counters=0")
    for chart in page.locator(".latency canvas"), page.locator(".strips canvas"):
        before, during, after = (chart.evaluate(_COLOURED, [at, at + 0.1]) for at in (0.2, 0.45, 0.7))
        assert (before > 100, during, after > 100) == (True, 0, True)


def test_a_url_holds_the_id_in_place_of_latest(page, show, shown, viewer):
    show("r/latest/compare?base=latest")
    latest = viewer.json("/latest")["id"]
    assert page.url == f"{viewer.url}#/r/{latest}/compare?base={latest}"


def test_a_url_holds_the_timelines_selection_even_when_all_is_in_view(page, show, shown):
    show(f"r/{shown.planted}/timeline")
    selected = find(page, "pool", "Enter", "Escape", "0")
    page.wait_for_url("**start=0**")
    reopen(page, "span=")
    assert (selected[0], page.locator("footer").inner_text().split("\n")) == ("pool", selected)
    expect(page.get_by_text("79.1 ms in view")).to_be_visible()


def test_a_url_holds_an_inferences_zoom_and_its_span_which_is_named(page, show, shown):
    show(f"r/{shown.planted}/inference?number=40")
    canvas = page.locator(".flame canvas").first
    canvas.focus()
    press(page, *"]]]f")
    page.wait_for_url("**span=**")
    reopen(page, "to=")
    expect(page.locator("footer")).to_have_text("conv100 µsInference 40")
    canvas.hover(position={"x": 1000, "y": 62})  # which is pool, until the view is zoomed
    expect(page.get_by_role("tooltip")).to_contain_text("conv")


@pytest.mark.parametrize("by", ["layer", "tree"])
def test_a_url_holds_a_layer_far_down_the_table(page, show, shown, viewer, by):
    last = [row for row in viewer.json(f"/{shown.deep}/report")["rows"] if "id" in row][-1]
    show(f"r/{shown.deep}?by={by}&fold=0&layer={last['id']}")
    expect(page.locator("tr.open")).to_be_in_viewport()
    assert page.locator("tr.open").evaluate("row => row.rowIndex") > 100


def test_stepping_between_inferences_keeps_the_focus(page, show, shown):
    show(f"r/{shown.planted}/inference?number=78")
    page.get_by_role("button", name="Next").focus()
    for number in 79, 80, 80:
        press(page, "Enter")
        expect(page.locator(".figures")).to_contain_text(f"Inference {number}")
        expect(page.get_by_role("button", name="Next")).to_be_focused()
    press(page, "Shift+Tab", "ArrowDown")
    expect(page.locator(".figures")).to_contain_text("Inference 79")
    settle(page)
    expect(page.get_by_label("Number")).to_be_focused()
