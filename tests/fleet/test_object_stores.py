"""What Amazon, other object stores, slow links and short-lived credentials do, played by a stand-in over HTTPS."""

import base64
import errno
import hashlib
import http.server
import io
import json
import ssl
import threading
import time

import pytest
import trustme

from layerscope_server.archive import s3
from layerscope_server.archive.location import parse_location
from layerscope_server.archive.storage import StorageError
from tests.fleet.fleets import record, segments, steady
from tests.fleet.seaweed import KEY, SECRET
from tests.program import Server, eventually, run

URL = "s3://bucket/prefix"
LONG_AGO = "2020-01-01T00:00:00Z"


class _Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_PUT(self):
        self.server.before_the_body()
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if not self._refused():
            self.server.objects[self.path] = body
            self._answer(200, b"")

    def do_GET(self):
        if not self._refused():
            self._answer(200, b"<ListBucketResult/>" if "?" in self.path else self.server.objects[self.path])

    def _refused(self):
        self.server.seen.append(self.headers)
        code = "ExpiredToken" if self.headers["X-Amz-Security-Token"] == "stale" else None
        if any("checksum" in name.lower() or "trailer" in name.lower() for name in self.headers):
            code = "NotImplemented"
        if code:
            self._answer(400, f"<Error><Code>{code}</Code></Error>".encode())
        return code

    def _answer(self, status, body):
        self.send_response_only(status)
        self.send_header("Content-Length", len(body))
        self.send_header("Connection", "close")
        self.end_headers()
        self.wfile.write(body)
        if self.headers["Transfer-Encoding"]:
            self.rfile.read()  # closing on an unread body would reset the connection

    def log_message(self, *_):
        pass


@pytest.fixture
def stand_in(monkeypatch, tmp_path):
    """It knows none of Amazon's checksum headers, and lists nothing."""
    authority, context = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    authority.cert_pem.write_to_path(tmp_path / "authority.pem")
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.socket = context.wrap_socket(server.socket, server_side=True)
        server.objects, server.seen, server.before_the_body = {}, [], lambda: None
        server.handle_error = lambda *_: None
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"https://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("AWS_CA_BUNDLE", str(tmp_path / "authority.pem"))
        monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


def open_bucket():
    return s3.Bucket(parse_location(URL))


@pytest.mark.parametrize("content", [b"", b"small", bytes(range(256)) * 5000], ids=len)
def test_another_store_gets_the_plain_content_with_its_md5(stand_in, content):
    bucket = open_bucket()
    bucket.put("key", io.BytesIO(content))
    assert bucket.get("key") == content
    assert base64.b64decode(stand_in.seen[0]["Content-MD5"]) == hashlib.md5(content).digest()


def test_amazon_still_gets_its_own_checksums(stand_in, monkeypatch):
    """Its directory buckets take no MD5."""
    ours = (
        "https://s3.amazonaws.com",
        "https://s3.cn-north-1.amazonaws.com.cn",
        "https://s3.eu-west-1.amazonaws.com:443",
    )
    assert all(map(s3.is_amazon, ours))
    assert not any(map(s3.is_amazon, ["https://amazonaws.com.example", "https://example/.amazonaws.com"]))
    monkeypatch.setattr(s3, "is_amazon", lambda _: True)
    bucket = open_bucket()
    for request in lambda: bucket.put("key", io.BytesIO(b"content")), lambda: bucket.get("key"):
        with pytest.raises(StorageError, match="NotImplemented"):
            request()
    put, get = stand_in.seen
    assert (put["X-Amz-Trailer"], put["Content-MD5"]) == ("x-amz-checksum-crc32", None)
    assert get["X-Amz-Checksum-Mode"] == "ENABLED"


def test_an_upload_may_stall_for_longer_than_a_connection_may_take(stand_in, monkeypatch):
    monkeypatch.setattr(s3, "_QUICK", (0.1, 0.1))
    stand_in.before_the_body = lambda: time.sleep(0.5)
    bucket, content = open_bucket(), bytes(20_000_000)
    bucket.put("large", io.BytesIO(content))
    assert stand_in.objects == {"/bucket/prefix/large": content}
    with pytest.raises(StorageError, match="there is no answer"):
        bucket.put("small", io.BytesIO(b"content"))


@pytest.fixture
def profile(stand_in, monkeypatch, tmp_path):
    """Writes the one profile that the credentials come from."""
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))

    def write(**settings):
        (tmp_path / "draft").write_text("[default]\n" + "".join(f"{key}={value}\n" for key, value in settings.items()))
        (tmp_path / "draft").replace(tmp_path / "config")

    return write


def keys(token):
    return {"aws_access_key_id": KEY, "aws_secret_access_key": SECRET, "aws_session_token": token}


def expired_process(folder):
    answer = {"Version": 1, "AccessKeyId": KEY, "SecretAccessKey": SECRET, "Expiration": LONG_AGO}
    (folder / "answer").write_text(json.dumps(answer))
    return {"credential_process": f"cat {folder / 'answer'}"}


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        (expired_process, "the credentials have expired"),
        (lambda _: keys("stale"), "ExpiredToken to PutObject: the credentials have expired"),
        (
            lambda _: {"credential_process": "sh -c 'echo hunter2 >&2; false'"},
            "no credentials came from custom-process",
        ),
        (lambda _: {"credential_process": "echo []"}, "check the credentials"),
        (lambda folder: {"credential_process": folder / "gone"}, "the AWS settings name .*gone: No such file"),
        (
            lambda folder: {"role_arn": "arn:aws:iam::000000000000:role/r", "web_identity_token_file": folder / "gone"},
            "the AWS settings name .*gone: No such file",
        ),
    ],
    ids=["expired", "refused", "failing", "garbled", "no-program", "no-token"],
)
def test_any_fault_of_the_credentials_is_the_archives(profile, settings, cause, tmp_path):
    profile(**settings(tmp_path))
    with pytest.raises(StorageError, match=cause) as raised:
        open_bucket().put("key", io.BytesIO())
    assert not any(secret in str(raised.value) for secret in ("hunter2", KEY, SECRET))


def test_renewed_credentials_are_taken_up(profile):
    profile(**keys("stale"))
    bucket = open_bucket()
    with pytest.raises(StorageError, match="expired"):
        bucket.keys("")
    profile(**keys("fresh"))
    assert bucket.keys("") == []


def test_a_full_disk_is_not_blamed_on_the_bucket(stand_in):
    class Full(io.BytesIO):
        def write(self, _):
            raise OSError(errno.ENOSPC, "No space left on device")

        writelines = io.IOBase.writelines

    stand_in.objects["/bucket/prefix/key"] = b"content"
    with pytest.raises(OSError, match="No space"):
        open_bucket()._download("key", Full())


def test_expired_credentials_stop_the_command_with_one_line(store, stand_in, monkeypatch):
    record(store, segments(steady(5)))
    monkeypatch.setenv("AWS_CREDENTIAL_EXPIRATION", LONG_AGO)
    done = run("archive", "--to", URL, "--store", store.path, status=2)
    assert done.stderr == f"layerscope: cannot use {URL}: the credentials have expired; renew them\n"


def test_the_collector_shows_expired_credentials_as_an_outage_until_they_are_renewed(
    store, stand_in, profile, tmp_path
):
    record(store, segments(steady(5)))
    profile(**expired_process(tmp_path))
    with Server(store.path, "--no-armnn", "--archive", URL, "--http", "127.0.0.1:0") as server:
        server.expect("the credentials have expired.*collecting goes on")
        eventually(lambda: "layerscope_archive_failing 1" in server.get("/metrics")[1])
        profile(**keys("fresh"))
        server.expect("the archive answers again")
        eventually(lambda: "layerscope_archive_failing 0" in server.get("/metrics")[1])
        server.stop()
    assert any("/commits/" in path for path in stand_in.objects)
    assert not any("cannot archive it" in line or "Traceback" in line for line in server.lines)
