"""ClickHouse servers of several releases, played by a stand-in between the real client and the real engine."""

import base64
import http.server
import re
import threading
from urllib.parse import parse_qsl, urlsplit

import pytest

from layerscope_server.errors import InputError
from layerscope_server.query import clickhouse_engine as clickhouse
from tests.fleet.fleets import archive, fleet, record, segments, steady
from tests.fleet.seaweed import KEY, SECRET

OWN_ROLE = "s3_allow_server_credentials_in_user_queries"


class _Handler(http.server.BaseHTTPRequestHandler):
    """As much of ClickHouse's HTTP interface as the client needs. It never reads S3."""

    def do_POST(self):
        settings = dict(parse_qsl(urlsplit(self.path).query))
        query = settings.get("query", "") + self.rfile.read(int(self.headers.get("Content-Length", 0))).decode()
        self.server.queries.append(query)
        status, body = self._answer(query, settings)
        self.send_response(status)
        self.end_headers()
        self.wfile.write(body)

    do_GET = do_POST

    def _answer(self, query, settings):
        import chdb

        lacks = self.server.lacks
        if self.headers["Authorization"] != "Basic " + base64.b64encode(b"me:hunter/2").decode():
            return 403, b"Code: 516. DB::Exception: Authentication failed. (AUTHENTICATION_FAILED)"
        if unknown := settings.keys() & lacks:
            return 404, f"Code: 115. DB::Exception: Unknown setting {unknown}. (UNKNOWN_SETTING)".encode()
        if self.server.release.startswith("24.") and re.search(r"-> [^,]* AS \w+, \w+ AS \(", query):
            return 501, b"Code: 1. DB::Exception: A view cannot use a lambda from its parent. (UNSUPPORTED_METHOD)"
        if "s3(" in query and OWN_ROLE not in lacks and settings.get(OWN_ROLE) != "1":
            return 403, f"Code: 497. DB::Exception: {'Not allowed. ' * 30}`{OWN_ROLE}`.. (ACCESS_DENIED)".encode()
        if "s3(" in query:
            return 500, b"Code: 499. DB::Exception: Access Denied. (S3_ERROR)"
        kept = [f"{name} = '{settings[name]}'" for name in settings.keys() & clickhouse._SETTINGS.keys()]
        text, _, format_ = query.partition("\n FORMAT ")
        text = text.replace("FROM system.settings", f"FROM system.settings WHERE NOT has({['', *lacks]}, name)")
        text = text.replace("version()", f"'{self.server.release}'")
        text += f" SETTINGS {', '.join(kept)}" * bool(kept)
        self.server.settings |= settings
        return 200, chdb.query(text, format_.strip() or "TabSeparated").bytes()

    def log_message(self, *_):
        pass


@pytest.fixture
def server(chdb, store):
    """`lacks` names the settings that its release does not know."""
    record(store, segments(steady(5), steady(7)))
    with http.server.HTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.queries, server.settings, server.release, server.lacks = [], {}, "26.11.1.1", []
        server.address = f"127.0.0.1:{server.server_port}"
        server.url = f"http://me:hunter%2F2@{server.address}"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize(("release", "lacks"), [("26.11.1.1", []), ("24.8.4.1", ["query_plan_join_swap_table"])])
def test_a_server_gets_only_what_its_release_knows(store, folder, server, release, lacks):
    archive(store, folder)
    server.release, server.lacks = release, lacks
    assert fleet(folder, engine=server.url) == fleet(folder)
    assert clickhouse._SETTINGS.keys() - server.settings.keys() == set(lacks)


def test_a_server_that_is_too_old_is_told_so(store, folder, server):
    archive(store, folder)
    server.release = "24.3.18.7"
    with pytest.raises(InputError, match=r"ClickHouse 24\.3\.18\.7 is too old: this needs 24\.8 or later"):
        fleet(folder, engine=server.url)


def test_a_server_gets_its_own_password_and_no_other(store, bucket, server, monkeypatch):
    archive(store, bucket)
    server.lacks = [OWN_ROLE]
    for password, cause in ("hunter3", "Authentication failed"), ("hunter/2", "percent-encoded"):
        with pytest.raises(InputError, match=cause) as raised:
            fleet(bucket, engine=f"http://me:{password}@{server.address}")
        assert "hunter" not in str(raised.value)
    monkeypatch.setenv("CLICKHOUSE_PASSWORD", "hunter/2")
    with pytest.raises(InputError, match="Access Denied"):
        fleet(bucket, engine=f"http://me@{server.address}")
    assert not any(secret in query for query in server.queries for secret in (KEY, SECRET))


def test_a_server_that_keeps_its_role_to_itself_is_named_with_a_remedy_that_works(store, bucket, server):
    archive(store, bucket)
    with pytest.raises(InputError, match="may not read S3 with its own role") as raised:
        fleet(bucket, engine=server.url)
    ending = str(raised.value).rpartition("URL with ")[2]
    with pytest.raises(InputError, match="S3_ERROR"):  # it got as far as S3
        fleet(bucket, engine=server.url + ending)
