import signal
from pathlib import Path

import pytest

from tests.docker import engine as engines
from tests.docker.lab import Images, Lab
from tests.program import is_named

HERE = Path(__file__).parent


def pytest_ignore_collect(config):
    """These tests build images, so they run only when their folder is named, as `make test-docker` does."""
    return None if is_named(HERE, config) else True


@pytest.fixture(scope="session", autouse=True)
def _clean_up_when_terminated():
    """Containers outlive this process, and pytest tears fixtures down after Ctrl-C but not after SIGTERM."""
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
    yield
    signal.signal(signal.SIGTERM, previous)


@pytest.fixture(scope="session")
def engine(missing, tmp_path_factory):
    try:
        return engines.find(tmp_path_factory.mktemp("engine"))
    except engines.Unavailable as reason:
        missing(str(reason))


@pytest.fixture(scope="session")
def images(engine):
    return Images(
        collector=engine.build("collector", "docker/Dockerfile"),
        relay=engine.build("relay", "docker/Dockerfile", "--target=relay"),
        armnn=engine.build("armnn", "tests/docker/armnn.Dockerfile"),
    )


@pytest.fixture
def lab(engine, images, tmp_path):
    with Lab(engine, images, tmp_path) as lab:
        lab.create_network()
        yield lab
