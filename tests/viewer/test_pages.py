"""Each page, in Chromium."""

import csv
import re

import pytest
from playwright.sync_api import expect

from layerscope_server.query.grouping import Grouping
from layerscope_server.text import printable
from layerscope_server.viewer import offline
from tests import captures, program
from tests.selections import selected
from tests.viewer import recordings
from tests.viewer.browser import Viewer, column, figures, forgive, press, settle, visit
from tests.viewer.recordings import MARKUP, PERIOD, SLOW

LEFT, RIGHT, TOP = 132, 120, 10  # the latency chart's margins


def click_the_slow_point(page):
    chart = page.locator(".latency canvas")
    x = LEFT + (chart.bounding_box()["width"] - LEFT - RIGHT) * (SLOW - 1) / 79.14
    chart.hover(position={"x": x, "y": TOP})
    expect(page.get_by_role("tooltip")).to_contain_text("Inference 40: 638 µs")
    chart.click(position={"x": x, "y": TOP})
    expect(page.get_by_role("region", name="Why")).to_contain_text("single stall")
    assert (figures(page)["Inference 40"], figures(page)["Usual"]) == ("638 µs", "139 µs")
    assert (column(page, "Why", "Where"), column(page, "Why", "Excess")) == (["pool"], ["+500 µs"])
    assert page.locator(".flame canvas").count() == 2


def test_the_list_is_searched_and_opened_from_the_keyboard(page, show, shown):
    show("")
    ids = column(page, "Recordings", "Id")
    assert ids[-10:-8] == [shown.slower, shown.planted]  # Other tests add newer ones.
    assert column(page, "Recordings", "Process")[-10] == MARKUP
    assert "1 incomplete inference" in column(page, "Recordings", "Loss")[ids.index(shown.lossy)]
    press(page, "/", *"plant", "Enter")
    assert (column(page, "Recordings", "Inferences"), page.url[-9:]) == (["80"], "/?q=plant")
    press(page, "Enter")
    expect(page.get_by_role("heading", level=1)).to_have_text("planted")


def test_the_overview_sorts_filters_and_keeps_that_in_its_url(page, show, shown):
    show(f"r/{shown.planted}")
    assert figures(page).items() >= {"Inferences": "80", "Min": "138 µs", "Max": "638 µs"}.items()
    assert column(page, "Layers", "Layer") == ["conv", "pool", MARKUP, "output", "input", "(no layer)"]
    assert column(page, "Layers", "Self")[:2] == ["8.04 ms", "2.90 ms"]
    assert page.locator("td .distribution").count() == 5
    page.get_by_role("button", name="Max").click()
    page.get_by_label("Filter layers").fill("o cpuref")
    page.get_by_role("cell", name="pool").click()
    page.reload()
    settle(page)
    assert column(page, "Layers", "Layer") == ["pool", "conv", MARKUP, "output"]
    expect(page.locator(".detail")).to_contain_text("Max530 µs")
    page.get_by_role("link", name="Show in the graph").click()
    expect(page.locator(".node.selected")).to_contain_text("pool")


def test_grouping_and_warm_up(page, show, shown):
    show(f"r/{shown.planted}")
    page.get_by_label("Group").select_option("backend")
    expect(page.get_by_role("cell", name="CpuRef")).to_be_visible()
    page.get_by_label("Leave out the first").fill("40")
    page.keyboard.press("Enter")
    expect(page.get_by_role("cell", name="200", exact=True)).to_be_visible()
    settle(page)
    assert (figures(page)["Inferences"], figures(page)["Max"]) == ("40", "139 µs")


def test_zooming_the_latency_chart_and_clicking_a_slow_point(page, show, shown):
    show(f"r/{shown.planted}")
    box = page.locator(".latency canvas").bounding_box()
    page.mouse.move(box["x"] + LEFT - 5, box["y"] + 50)
    page.mouse.down()
    page.mouse.move(box["x"] + LEFT + (box["width"] - LEFT - RIGHT) * 19.5 / 79.14, box["y"] + 50)
    page.mouse.up()
    page.wait_for_url(re.compile("start=0&end=19"))
    page.reload()
    settle(page)
    assert (figures(page)["Inferences in view"], figures(page)["Max"]) == ("20", "139 µs")
    page.get_by_role("button", name="Reset zoom").click()
    settle(page)
    click_the_slow_point(page)
    page.get_by_role("link", name="Show in the timeline").click()
    expect(page.get_by_text("1.28 ms in view")).to_be_visible()


def test_loss_notes_and_counters(page, show, shown):
    show(f"r/{shown.lossy}")
    expect(page.locator(".notice.loss")).to_contain_text("1 incomplete inference, 1 execution of an unknown layer")
    press(page, "3")
    expect(page.get_by_text("Loss: 1 incomplete inference")).to_be_visible()
    show(f"r/{shown.counters_only}")
    expect(page.locator(".notice.note")).to_contain_text("No timeline came")
    page.locator(".strips canvas").hover(position={"x": LEFT + 1, "y": 20})
    expect(page.get_by_role("tooltip")).to_contain_text("Inferences run")
    page.get_by_label("Inferences run").uncheck()
    expect(page.locator(".strips")).to_be_hidden()


def test_the_timeline_hovers_zooms_pans_and_searches(page, show, shown):
    def view():
        page.wait_for_url(lambda url: url != seen[-1])
        seen.append(page.url)
        return [int(re.search(f"{name}=([0-9]+)", page.url)[1]) for name in ("start", "end")]

    show(f"r/{shown.planted}/timeline?start={39 * PERIOD}&end={39 * PERIOD + 600_000}")
    seen, canvas = [page.url], page.locator(".flame canvas")
    canvas.hover(position={"x": 800, "y": 62})
    expect(page.get_by_role("tooltip")).to_have_text("pool530 µsInference 40")
    press(page, "w")
    assert view() == [39_100_000, 39_500_000]
    press(page, "d")
    assert view() == [39_180_000, 39_580_000]
    page.mouse.wheel(0, 100)
    start, end = view()
    assert 590_000 < end - start < 600_000
    press(page, "0", "/", *"conv", "Enter", "Enter")
    expect(page.locator("footer")).to_contain_text("conv100 µsInference 2")
    canvas.focus()
    press(page, "]")
    expect(page.locator("footer")).to_contain_text("pool30.0 µsInference 2")
    page.get_by_role("link", name="See it beside the median").click()
    expect(page.locator(".figures")).to_contain_text("Inference 2")


def test_comparing(page, show, shown):
    show(f"r/{shown.slower}/compare")
    assert shown.slower not in column(page, "Choose the base", "Id")
    page.get_by_role("link", name="planted").click()
    expect(page.get_by_role("region", name="Comparison")).to_contain_text("conv (+49.8%)")
    first = [column(page, "Layers", title)[0] for title in ("Layer", "Verdict", "Difference", "Change")]
    assert first == ["conv", "slower", "+50.0 µs", "+49.8%"]
    page.get_by_role("link", name="Swap").click()
    expect(page.get_by_role("row", name="conv")).to_contain_text("faster")


@pytest.mark.parametrize("name", ["names", "late_ack", "counters", "counters_only", "threads"])
def test_every_page_of_a_real_capture(page, show, shown, name):
    show(f"r/{getattr(shown, name)}")
    for key, title in enumerate(["Latency", "Graph", "Timeline", "Inference", "Choose the base"], 1):
        press(page, str(key))
        expect(page.get_by_role("region", name=title, exact=True)).to_be_visible()
        settle(page)
        assert page.get_by_role("alert").all_inner_texts() == []
        assert not re.search(r"NaN|undefined|null|Infinity", page.inner_text("main"))


def test_an_export_is_a_download(page, show, shown):
    show(f"r/{shown.planted}")
    page.get_by_role("button", name="Export").click()
    with page.expect_download() as download:
        page.get_by_role("link", name="csv").click()
    assert download.value.suggested_filename == f"layerscope-{shown.planted}.csv"
    assert len(list(csv.DictReader(download.value.path().read_text().splitlines()))) == 80 * 6


def test_an_export_that_fails_says_why(page, store, tmp_path):
    name = recordings.add(store, recordings.write_plain(tmp_path / "plain.bin", "plain", 1))
    page.on("download", lambda download: page.complaints.append(download.url))
    with Viewer("--store", store.path) as viewer:
        visit(page, f"{viewer.url}#/r/{name}")
        page.get_by_role("button", name="Export").click()
        store.remove([store.recording(name)])
        page.get_by_role("link", name="csv").click()
        expect(page.get_by_role("dialog").get_by_role("alert")).to_contain_text("csv export failed: there is no rec")
        viewer.stop()
    assert "404" in page.complaints.pop()


def test_the_theme_follows_the_system_until_it_is_switched(page, show):
    page.emulate_media(color_scheme="dark")
    show("")
    expect(page.locator("html")).to_have_css("color-scheme", "dark")
    press(page, "t", "?")
    expect(page.get_by_role("dialog")).to_contain_text("Switch between light and dark")
    page.reload()
    expect(page.locator("html")).to_have_css("color-scheme", "light")


def test_a_missing_recording_says_so(page, show):
    show("r/ffffffffffff")
    expect(page.get_by_role("alert")).to_contain_text("There is no recording 'ffffffffffff'")
    assert "404" in page.complaints.pop()


def test_trying_again_mends_every_part_that_failed(page, show, shown):
    page.route("**/api/recordings/*/*", lambda route: route.fulfill(status=503, json={"error": "it stopped"}))
    show(f"r/{shown.planted}")
    expect(page.get_by_role("alert")).to_have_count(2)
    # Each part tries once more by itself.
    page.wait_for_function(
        """() => ["/latency", "/tree"].every((name) =>
            performance.getEntriesByType("resource").filter((each) => each.name.includes(name)).length > 1)"""
    )
    settle(page)
    page.unroute("**/api/recordings/*/*")
    page.get_by_role("button", name="Try again").first.click()
    expect(page.get_by_role("alert")).to_have_count(0)
    expect(page.get_by_role("cell", name="conv")).to_be_visible()
    forgive(page, "503")


def test_a_file_behind_a_token(page):
    path = captures.path("20.08/names")
    with Viewer(path, "--token", "open sesame") as viewer:
        visit(page, viewer.opening)
        page.get_by_label("Token", exact=True).fill("wrong")
        page.keyboard.press("Enter")
        expect(page.get_by_role("alert")).to_contain_text("That is not the token")
        page.get_by_label("Token", exact=True).fill("open sesame")
        page.keyboard.press("Enter")
        expect(page.get_by_role("cell", name="output")).to_be_visible()
        page.reload()
        settle(page)
        assert_every_name_is_text(page, path)
        assert str(path.parent) not in page.content()
        assert page.evaluate("document.cookie") == ""
        viewer.stop()


def assert_every_name_is_text(page, path):
    names = [printable(layer["name"]) for layer in program.report(path)["networks"][0]["layers"]]
    cells = [re.sub(r" #\d$", "", cell) for cell in column(page, "Layers", "Layer")]
    assert sorted(cells) == sorted([*names, "(no layer)"])


def test_the_offline_file(page, viewer, shown, tmp_path):
    path = tmp_path / "report.html"
    path.write_bytes(viewer.request(f"/api/recordings/{shown.slower}/export?format=html").body)
    page.context.set_offline(True)
    visit(page, path.as_uri())
    expect(page.get_by_role("heading", level=1)).to_have_text(MARKUP)
    assert MARKUP in column(page, "Layers", "Layer")
    path.write_bytes(viewer.request(f"/api/recordings/{shown.planted}/export?format=html").body)
    visit(page, path.as_uri())
    click_the_slow_point(page)
    assert 8 <= page.get_by_role("combobox").locator("option").count() <= 10
    press(page, "2")
    expect(page.locator(".node")).to_have_count(5)


def test_an_offline_file_of_several_recordings_with_options(page, tmp_path):
    reports, names = [], captures.path("20.08/names")
    for source in names, captures.FOLDER.parent / "profiles/ort-1.32.0-2runs.json":
        with selected(source, warmup=1) as selection:
            reports.append(offline.offline_report(selection, Grouping("backend"), exact=True))
    with (path := tmp_path / "report.html").open("w") as file:
        offline.write(reports, file)
    assert str(captures.FOLDER.parent) not in path.read_text()
    visit(page, path.as_uri())
    page.get_by_role("link", name="driver").click()
    expect(page.get_by_role("cell", name="CpuRef")).to_be_visible()
    assert figures(page)["Inferences"] == "1"
    page.get_by_label("Group").select_option("layer")
    expect(page.get_by_role("cell", name="output")).to_be_visible()
    assert_every_name_is_text(page, names)


def test_the_command_line_writes_the_offline_file(page, tmp_path):
    names, path = captures.path("20.08/names"), tmp_path / "report.html"
    program.run("report", names, "--format", "html", "-o", path)
    visit(page, path.as_uri())
    assert_every_name_is_text(page, names)
