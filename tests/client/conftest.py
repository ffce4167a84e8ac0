import importlib
import os

import pytest

import layerscope
from layerscope._spans import kernel as kernel_in_use
from layerscope._spans import twin as span_twin
from layerscope_protocol import span_encoder
from tests.client.collector import Collector
from tests.client.recording import Recording


@pytest.fixture(autouse=True)
def plain_environment(monkeypatch):
    for name in "ADDRESS", "DISABLE", "TOKEN", "TAGS", "TLS_CA":
        monkeypatch.delenv(f"LAYERSCOPE_{name}", raising=False)


@pytest.fixture(scope="session")
def compiled():
    try:
        return importlib.import_module("layerscope._span_kernel")
    except ImportError as error:
        if os.environ.get("CI") == "true":
            raise
        pytest.skip(f"the span kernel is not built: {error}")


@pytest.fixture(params=["compiled", "twin"])
def kernel(request, monkeypatch):
    """Runs a test on each kernel, in this process and in those that it starts."""
    twin = request.param == "twin"
    spans, encoder = (span_twin, span_encoder) if twin else 2 * [request.getfixturevalue("compiled")]
    monkeypatch.setattr(kernel_in_use, "Queue", spans.Queue)
    monkeypatch.setattr(kernel_in_use, "encode", encoder.encode)
    monkeypatch.setenv("LAYERSCOPE_PURE_PYTHON", str(int(twin)))
    return kernel_in_use


@pytest.fixture
def connect(kernel):
    clients = []

    def connect(*arguments, **options):
        clients.append(layerscope.connect(*arguments, **options))
        return clients[-1]

    yield connect
    for client in clients:
        client.close(timeout=1)


@pytest.fixture
def collector():
    with Collector() as collector:
        yield collector


@pytest.fixture
def client(connect, tmp_path):
    return connect(tmp_path / "capture.bin")


@pytest.fixture
def finish(client, tmp_path):
    """Closes `client`, and gives what it recorded."""

    def finish():
        client.close(timeout=60)
        recording = Recording((tmp_path / "capture.bin").read_bytes())
        stats = client.stats()
        assert (len(recording.spans), recording.loss.dropped) == (stats.recorded - stats.dropped, stats.dropped)
        return recording

    return finish
