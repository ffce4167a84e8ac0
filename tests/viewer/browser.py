"""Chromium under Playwright, and the viewer for it to look at."""

import contextlib
import http.client
import json
import shutil

from playwright.sync_api import expect, sync_playwright

from tests.program import Service

PROXY_NAME = "viewer.test"
"""Chromium takes it for this machine, which layerscope does not."""
# These keep Chromium from calling home.
_FLAGS = "--disable-gpu --disable-quic --no-first-run --disable-background-networking --disable-component-update"
_PATIENCE_MS = 60_000  # only ends a test that would hang
SETTLED = """async () => {
    for (let calm = 0; calm < 2; ) {
        await new Promise(requestAnimationFrame);
        calm = document.querySelector("main > *") && !document.querySelector("[aria-busy]") ? calm + 1 : 0;
    }
}"""


@contextlib.contextmanager
def chromium(missing=None):
    """`missing` is the fixture of that name."""
    if missing and not shutil.which("chromium"):
        missing("needs chromium")
    expect.set_options(timeout=_PATIENCE_MS)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=shutil.which("chromium"),
            args=[*_FLAGS.split(), "--disable-sync", f"--host-resolver-rules=MAP {PROXY_NAME} 127.0.0.1"],
        )
        yield browser
        browser.close()


@contextlib.contextmanager
def strict_page(browser, **options):
    """Anything on its console fails the test, as does a dialog or a request to another place."""
    with browser.new_context(viewport={"width": 1280, "height": 900}, **options) as context:
        page = context.new_page()
        page.set_default_timeout(_PATIENCE_MS)
        page.complaints, here = [], ("http://127.0.0.1:", f"https://{PROXY_NAME}:", "file:", "data:")
        page.on("console", lambda message: page.complaints.append(message.text))
        page.on("pageerror", lambda error: page.complaints.append(error.stack))
        page.on("dialog", lambda dialog: page.complaints.append(dialog.message))
        page.on("request", lambda request: request.url.startswith(here) or page.complaints.append(request.url))
        yield page
    assert page.complaints == [], page.complaints


def forgive(page, *expected):
    """Chromium logs each request that fails."""
    page.complaints[:] = [text for text in page.complaints if not any(part in text for part in expected)]


def settle(page):
    """Wait until every answer that the page has asked for is drawn."""
    page.evaluate(SETTLED)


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


def reopen(page, part):
    """Open the page's URL anew, as someone it was sent to would, once `part` is in it."""
    page.wait_for_function("part => location.hash.includes(part)", arg=part)
    visit(page, page.evaluate("location.href"))


def column(page, card, title):
    """The text of each cell under a heading."""
    table = page.get_by_role("region", name=card, exact=True)
    place = table.locator("th").all_inner_texts().index(title) + 1
    return table.locator(f"tr[data-key] > td:nth-child({place})").all_text_contents()


def figures(page):
    return dict(zip(*(page.locator(f".figures {part}").all_inner_texts() for part in ("dt", "dd")), strict=True))
