"""The viewer's main pages in Debian's Firefox. It is one test, as Firefox is slow to start."""

import re
import shutil

import layerscope
from tests.program import Server, eventually
from tests.viewer import recordings
from tests.viewer.firefox import ENTER, ESCAPE, firefox
from tests.viewer.recordings import MARKUP

_IS_DRAWN = """(selector) => [...document.querySelectorAll(selector)].map((canvas) =>
    canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height).data.some(Boolean))"""


def test_the_main_pages(missing, store, tmp_path):
    if not (program := shutil.which("firefox-esr")):
        missing("needs firefox-esr")
    planted = recordings.add(store, recordings.write_planted(tmp_path / "planted.bin"))
    slower = recordings.add(store, recordings.write_planted(tmp_path / "slower.bin", conv=150_000, process="slower"))
    with Server(store.path, "--no-armnn", "--http", "127.0.0.1:0") as server, firefox(program, tmp_path) as browser:
        url = re.search(r"serving (\S+)", "".join(server.lines))[1]
        browser.visit(url)
        browser.press(f"/pla{ESCAPE}")
        assert browser.texts("tbody a") == ["slower", "planted"]
        browser.press(f"jj{ENTER}")
        check_overview(browser)
        check_other_pages(browser)
        browser.visit(f"{url}#/r/{slower}/compare?base={planted}")
        assert "conv (+49.8%)" in browser.texts(".prose")[0]

        browser.visit(f"{url}#/r/{planted}")
        browser.click('[data-key="Export…"]')
        browser.click('a[href$="format=html"]')
        saved = tmp_path / f"layerscope-{planted}.html"
        eventually(lambda: saved.exists() and saved.read_text().endswith("</html>\n"))
        browser.visit(saved.as_uri())
        check_overview(browser)

        check_live_update(browser, server, url)
        assert browser.script_errors() == []
        browser.command("WebDriver:Navigate", url="about:blank")
        server.stop()


def check_overview(browser):
    eventually(lambda: browser.texts(".figures dd")[::5] == ["80", "638 µs"])
    eventually(lambda: browser.texts("td.name")[:3] == ["conv", "pool", MARKUP])
    assert browser.evaluate(_IS_DRAWN, ".latency canvas") == [True]


def check_other_pages(browser):
    browser.press("2")
    eventually(lambda: len(browser.texts(".node")) == 5)
    browser.press("3")
    browser.press(f"/#40{ENTER}{ESCAPE}]]")
    assert browser.texts("footer > *")[:3] == ["conv", "100 µs", "Inference 40"]
    assert browser.evaluate(_IS_DRAWN, "canvas") == [True, True]
    browser.press(ENTER)
    eventually(lambda: "single stall" in "".join(browser.texts(".prose")))
    assert browser.evaluate(_IS_DRAWN, "canvas") == [True, True]
    browser.click('[aria-label="Next"]')
    browser.press(ENTER)
    eventually(lambda: browser.texts(".figures dt")[:1] == ["Inference 42"])


def check_live_update(browser, server, url):
    with layerscope.connect("{}:{}".format(*server.address)) as client:
        network = client.network("detector")
        for count in "1", "2":
            with network.inference():
                pass
            assert client.flush()
            if count == "1":
                browser.visit(f"{url}#/r/latest")
                browser.evaluate("() => getSelection().selectAllChildren(document.querySelector('.facts code'))")
            eventually(lambda count=count: browser.texts(".figures dd")[:1] == [count])
        assert [browser.evaluate("() => String(getSelection())")] == browser.texts(".facts code")
