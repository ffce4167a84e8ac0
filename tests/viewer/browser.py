"""Chromium under Playwright, and the viewer for it to look at."""

import contextlib
import http.client
import json
import shutil

from playwright.sync_api import sync_playwright

from tests.program import Service

# These keep Chromium from calling home.
_FLAGS = "--disable-gpu --disable-quic --no-first-run --disable-background-networking --disable-component-update"
_SETTLED = """async () => {
    for (let calm = 0; calm < 2; ) {
        await new Promise(requestAnimationFrame);
        calm = document.querySelector("main > *") && !document.querySelector("[aria-busy]") ? calm + 1 : 0;
    }
}"""


@contextlib.contextmanager
def chromium():
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=shutil.which("chromium"), args=[*_FLAGS.split(), "--disable-sync"]
        )
        yield browser
        browser.close()


def settle(page):
    """Wait until every answer that the page has asked for is drawn."""
    page.evaluate(_SETTLED)


class Viewer(Service):
    def __init__(self, *arguments, **options):
        super().__init__("view", "--http", "127.0.0.1:0", *arguments, **options)
        self.opening, self.url, port = self.expect(r"serving ((http://.*:(\d+)/)\S*)").groups()
        self.port = int(port)

    def request(self, path, method="GET", body=None, **headers):
        """The response, with its `body` read."""
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.port)) as connection:
            connection.request(method, path, body, {name.replace("_", "-"): value for name, value in headers.items()})
            response = connection.getresponse()
            response.body = response.read()
            return response

    def json(self, path, status=200):
        response = self.request(f"/api/recordings{path}")
        assert response.status == status, response.body
        assert len(response.body) <= 1_000_000
        return json.loads(response.body)


def visit(page, url):
    page.goto("about:blank")
    page.goto(url)
    settle(page)


def press(page, *keys):
    for key in keys:
        page.keyboard.press(key)
        settle(page)


def column(page, card, title):
    """The text of each cell under a heading."""
    table = page.get_by_role("region", name=card, exact=True)
    place = table.locator("th").all_inner_texts().index(title) + 1
    return table.locator(f"tr[data-key] > td:nth-child({place})").all_text_contents()


def figures(page):
    return dict(zip(*(page.locator(f".figures {part}").all_inner_texts() for part in ("dt", "dd")), strict=True))
