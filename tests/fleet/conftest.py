import os
import secrets
import socket
from pathlib import Path

import pytest

from tests.fleet import seaweed
from tests.fleet.proxy import Proxy


def _needs_s3(item):
    parameters = item.callspec.params if hasattr(item, "callspec") else {}
    return "endpoint" in item.fixturenames or parameters.get("url") == "bucket"


def pytest_collection_modifyitems(items):
    """SeaweedFS holds uploads back for its first 15 s. So it starts early, and the tests that need it come last."""
    places = [at for at, item in enumerate(items) if item.path.parent == Path(__file__).parent]
    for at, item in zip(places, sorted((items[at] for at in places), key=_needs_s3), strict=True):
        items[at] = item


@pytest.fixture(scope="package", autouse=True)
def _early_start(request):
    if seaweed.find_weed() and any(map(_needs_s3, request.session.items)):
        request.getfixturevalue("endpoint")


@pytest.fixture(autouse=True)
def _own_aws_settings(monkeypatch):
    """Until a test asks for `bucket`, S3 is a port of ours that refuses connections."""
    for name in [name for name in os.environ if name.startswith(("AWS_", "CLICKHOUSE_", "LAYERSCOPE_ARCHIVE"))]:
        monkeypatch.delenv(name)
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        for name, value in seaweed.environment(f"http://127.0.0.1:{closed.getsockname()[1]}").items():
            monkeypatch.setenv(name, value)
        yield


@pytest.fixture(scope="package")
def endpoint(missing, tmp_path_factory):
    if not seaweed.find_weed():
        missing(f"SeaweedFS is not installed: {seaweed.INSTALL}")
    with seaweed.seaweed(tmp_path_factory.mktemp("seaweed")) as endpoint:
        yield endpoint


@pytest.fixture
def bucket(endpoint, monkeypatch):
    """The URL of a new archive in S3."""
    monkeypatch.setenv("AWS_ENDPOINT_URL", endpoint)
    return f"s3://{seaweed.BUCKET}/{secrets.token_hex(4)}/it's 100% é"


@pytest.fixture
def folder(tmp_path):
    """The URL of a new archive in a folder."""
    return (tmp_path / "it's [100%] é" / "kind=1").as_uri()


@pytest.fixture(params=["folder", "bucket"])
def url(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def proxy(bucket, endpoint, monkeypatch):
    with Proxy(endpoint) as proxy:
        monkeypatch.setenv("AWS_ENDPOINT_URL", proxy.endpoint)
        yield proxy
