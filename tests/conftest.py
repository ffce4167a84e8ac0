import importlib.util
import os
import signal

import pytest
from hypothesis import settings

from layerscope_server.store.folder import Store

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=100)
settings.load_profile("seeded")
# A shell ignores it for a job in the background, and the programs that the tests interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture
def store(tmp_path):
    # DuckDB would take these characters for a pattern and a partition.
    store = Store(tmp_path / "my store [1]" / "kind=*")
    store.create()
    return store


@pytest.fixture(autouse=True, scope="session")
def _no_calibration(tmp_path_factory):
    """For the fixtures that several tests share."""
    os.environ["XDG_STATE_HOME"] = str(tmp_path_factory.mktemp("state"))


@pytest.fixture(autouse=True)
def _own_environment(tmp_path, monkeypatch):
    monkeypatch.setenv("LAYERSCOPE_STORE", str(tmp_path / "default store"))
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    for name in "LAYERSCOPE_ADDRESS", "LAYERSCOPE_DISABLE", "FORCE_COLOR", "NO_COLOR", "COLUMNS":
        monkeypatch.delenv(name, raising=False)


@pytest.fixture(scope="session")
def missing():
    """Call it with the reason when a real component is absent: a skip, or in CI a failure."""
    return pytest.fail if os.environ.get("CI") == "true" else pytest.skip


@pytest.fixture(scope="session")
def chdb(missing):
    if not importlib.util.find_spec("chdb"):
        missing("chdb is not installed: make setup EXTRA_GROUPS='--group chdb'")
    return "chdb://"
