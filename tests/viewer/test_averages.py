"""The pages of a profile that has only means."""

import pytest
from playwright.sync_api import expect

from layerscope_server.importers.files import open_file
from layerscope_server.store.folder import Store
from layerscope_server.store.importing import import_capture
from tests import benchmark_files as made
from tests.viewer.browser import Viewer, figures, visit


@pytest.fixture
def ids(tmp_path):
    slower = [(*made.NODES[0][:2], 5.0, 1), *made.NODES[1:]]
    for name, nodes in ("base", made.NODES), ("new", slower):
        (tmp_path / name).write_text(made.litert_table(nodes))
    return [import_capture(Store(tmp_path / "store"), tmp_path / name, opener=open_file).id for name in ("base", "new")]


def test_each_page_gives_the_means_or_says_what_is_missing(page, ids, tmp_path):
    base, new = ids
    with Viewer("--store", tmp_path / "store") as viewer:
        assert page.request.get(f"{viewer.url}api/recordings/{base}").json()["inferences"] is None
        visit(page, f"{viewer.url}#/r/{base}")
        assert figures(page) == {"Inferences": "50", "Mean": "4.00 ms", "Min": "3.90 ms", "Max": "8.00 ms"}
        expect(page.locator("table").first).to_contain_text("2.50 ms")
        expect(page.locator("body")).not_to_contain_text("p99")
        for path in "timeline", "inference":
            visit(page, f"{viewer.url}#/r/{base}/{path}")
            expect(page.get_by_text("This profile has no single inferences")).to_be_visible()
        visit(page, f"{viewer.url}#/r/{new}/compare?base={base}")
        assert (figures(page)["Change"], figures(page)["Verdict"]) == ("+62.5%", "no interval")
        page.goto("about:blank")
        viewer.stop()
