"""`layerscope serve` behind a real nginx that speaks TLS, set up as `docs/remote.md` says."""

import contextlib
import http.client
import re
import shutil
import socket
import ssl
import subprocess

import pytest
import trustme
from playwright.sync_api import expect

from tests.program import ROOT, Server, eventually, run
from tests.viewer import recordings
from tests.viewer.browser import PROXY_NAME, forgive, strict_page, visit

TOKEN = "open-sesame"
_TEMPORARY = " ".join(f"{kind}_temp_path {kind};" for kind in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi"))


class Proxy:
    """The documented `server` block, with this test's ports and files."""

    def __init__(self, folder, server, edits):
        authority, self._tls = trustme.CA(), ssl.create_default_context()
        authority.configure_trust(self._tls)
        certificate = authority.issue_cert(PROXY_NAME)
        certificate.cert_chain_pems[0].write_to_path(folder / "server.pem")
        certificate.private_key_pem.write_to_path(folder / "server.key")
        with socket.create_server(("127.0.0.1", 0)) as free:
            self.port = free.getsockname()[1]
        self.url = f"https://{PROXY_NAME}:{self.port}/layerscope/"
        block = re.search(r"```nginx\n(.*?)```", (ROOT / "docs/remote.md").read_text(), re.DOTALL)[1]
        upstream = re.search(r"serving http://(\S+)/", "".join(server.lines))[1]
        own = {"listen 443": f"listen 127.0.0.1:{self.port}", "127.0.0.1:7318": upstream, "/etc/layerscope": folder}
        for old, new in (own | edits).items():
            assert old in block
            block = block.replace(old, str(new))
        main = "daemon off; master_process off; pid nginx.pid; events {}"
        (folder / "nginx.conf").write_text(f"{main} http {{ access_log off; {_TEMPORARY} {block} }}")

    def is_up(self):
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0

    def request(self, path, method="GET", **headers):
        """The status and the text."""
        with contextlib.closing(http.client.HTTPConnection(PROXY_NAME, self.port)) as connection:
            plain = socket.create_connection(("127.0.0.1", self.port))
            connection.sock = self._tls.wrap_socket(plain, server_hostname=PROXY_NAME)
            connection.request(method, f"/layerscope/{path}", headers=headers)
            response = connection.getresponse()
            return response.status, response.read().decode()


@pytest.fixture
def behind_nginx(missing, tmp_path):
    if not (nginx := shutil.which("nginx") or shutil.which("nginx", path="/usr/sbin")):
        missing("needs nginx")

    @contextlib.contextmanager
    def start(server, edits=None):
        proxy = Proxy(tmp_path, server, edits or {})
        with subprocess.Popen([nginx, "-p", tmp_path, "-c", "nginx.conf", "-e", "error.log"]) as process:
            try:
                eventually(lambda: proxy.is_up() or process.poll() is not None)
                assert process.poll() is None, (tmp_path / "error.log").read_text()
                yield proxy
            finally:
                process.terminate()

    return start


def serve(store, tmp_path, *flags):
    (token := tmp_path / "token").write_text(f"{TOKEN}\n")
    return Server(store.path, "--no-armnn", "--http", "127.0.0.1:0", "--token-file", token, *flags)


def test_the_viewer_asks_for_the_token_and_works(browser, behind_nginx, store, tmp_path):
    name = recordings.add(store, recordings.write_planted(tmp_path / "planted.bin"))
    with (
        serve(store, tmp_path, "--require-token") as server,
        behind_nginx(server) as proxy,
        strict_page(browser, ignore_https_errors=True) as page,
    ):
        assert "warning" not in "".join(server.lines)
        for path in "api/recordings", "metrics":
            assert (proxy.request(path)[0], server.get(f"/{path}")[0]) == (401, 401)
            assert proxy.request(path, Authorization=f"Bearer {TOKEN}")[0] == 200
        eventually(lambda: proxy.request("healthz") == (200, "ok\n"))

        visit(page, f"{proxy.url}#/r/{name}")
        page.get_by_label("Token", exact=True).fill(TOKEN)
        page.keyboard.press("Enter")
        expect(page.get_by_role("cell", name="conv")).to_be_visible()
        [cookie] = page.context.cookies()
        assert (cookie["secure"], cookie["httpOnly"]) == (True, True)
        page.get_by_role("button", name="Export").click()
        with page.expect_download() as download:
            page.get_by_role("link", name="csv").click()
        assert len(download.value.path().read_text().splitlines()) == 1 + 80 * 6

        server.stop()
        page.get_by_role("link", name="csv").click()
        expect(page.get_by_role("dialog")).to_contain_text("export failed: layerscope does not answer")
        page.goto("about:blank")
        forgive(page, "502")


def test_without_the_flag_serve_says_that_the_viewer_is_open(behind_nginx, store, tmp_path):
    with serve(store, tmp_path) as server:
        assert "do not ask for the token; --require-token" in "".join(server.lines)
        assert server.get("/api/recordings")[0] == 200
        with behind_nginx(server) as proxy:
            status, text = proxy.request("")
            assert (status, "--require-token" in text) == (421, True)
        with behind_nginx(server, {"proxy_set_header Host $http_host;": ""}) as proxy:
            as_a_page = {"Origin": f"https://{PROXY_NAME}:{proxy.port}", "Sec-Fetch-Site": "same-origin"}
            status, text = proxy.request("api/session", "POST", **as_a_page)
            assert (status, "a proxy must pass it on" in text) == (403, True)
        server.stop()


def test_the_flag_needs_a_token():
    assert "--require-token needs --token" in run("serve", "--require-token", status=2).stderr
