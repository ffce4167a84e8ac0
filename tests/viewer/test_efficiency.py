"""The roofline and the tables beside it, in Chromium."""

from tests import costed, program
from tests.viewer.browser import Viewer, column, settle, visit


def dots(page):
    """Each one's bound, from left to right, with whether it is under the roof."""
    return page.evaluate("""() => {
        const roof = document.querySelector(".roof").cloneNode();
        document.querySelector(".roofline").append(roof);
        roof.setAttribute("d", roof.getAttribute("d") + "V999H0Z");
        const at = (dot) => new DOMPoint(dot.cx.baseVal.value, dot.cy.baseVal.value);
        const found = [...document.querySelectorAll("circle")].sort((a, b) => at(a).x - at(b).x);
        const answer = found.map((dot) => [dot.getAttribute("class"), roof.isPointInFill(at(dot))]);
        roof.remove();
        return answer;
    }""")


def test_stated_peaks_draw_the_roof_and_a_row_picks_out_its_layers(page, tmp_path):
    with Viewer(costed.mixed(tmp_path / "run.bin")) as viewer:
        visit(page, viewer.opening)
        page.get_by_role("link", name="Efficiency").click()
        settle(page)
        assert column(page, "Efficiency", "Block") == ["dense", "add", "tiny"]
        assert (page.locator("circle").count(), page.locator(".roof").count()) == (3, 0)
        for label, value in ("Peak GFLOP/s", "50"), ("Peak GB/s", "10"):
            page.get_by_label(label).fill(value)
            page.keyboard.press("Enter")
            settle(page)
        assert column(page, "Efficiency", "Of limit") == ["20.0%", "0.1%", "160.0%"]
        page.get_by_role("region", name="Efficiency").get_by_role("cell", name="add").click()
        page.reload()
        settle(page)
        assert dots(page) == [["overhead dim", True], ["memory", True], ["compute dim", False]]
        viewer.stop()


def test_the_offline_file_has_it_too(page, tmp_path):
    source, file = costed.mixed(tmp_path / "run.bin"), tmp_path / "report.html"
    program.run("report", source, *costed.PEAKS, "--format", "html", "-o", file)
    visit(page, file.as_uri())
    page.get_by_role("link", name="Efficiency").click()
    settle(page)
    assert column(page, "Efficiency", "Saving") == ["16.0 ms", "8.00 ms", "4.00 ms"]
    assert column(page, "Memory", "Activations") == ["3 kB", "5 kB", "1 kB"]
