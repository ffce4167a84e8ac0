from types import SimpleNamespace

import pytest

from layerscope_server.store.folder import Store
from tests import captures
from tests.viewer import recordings
from tests.viewer.browser import Viewer, chromium, strict_page, visit


@pytest.fixture(scope="package")
def shown(tmp_path_factory):
    """A store, and the id of each recording in it."""
    folder = tmp_path_factory.mktemp("viewer")
    store = Store(folder / "my store [1]")
    paths = {
        name: captures.path(f"20.08/{name}") for name in ("names", "lossy", "late_ack", "counters", "counters_only")
    }
    paths |= {
        "threads": captures.path("20.08/two_threads"),
        "deep": recordings.write_deep(folder / "deep.bin"),
        "busy": recordings.write_busy(folder / "busy.bin"),
        "planted": recordings.write_planted(folder / "planted.bin"),
        "slower": recordings.write_planted(folder / "slower.bin", conv=150_000, process=recordings.MARKUP),
    }
    return SimpleNamespace(store=store, **{name: recordings.add(store, path) for name, path in paths.items()})


@pytest.fixture(scope="package")
def viewer(shown):
    with Viewer("--store", shown.store.path) as viewer:
        yield viewer
        viewer.stop()
    assert viewer.lines[1:] == []


# Playwright keeps an event loop running in this thread, so it ends with this folder's tests.
@pytest.fixture(scope="package")
def browser(missing):
    with chromium(missing) as browser:
        yield browser


@pytest.fixture
def page(browser):
    with strict_page(browser) as page:
        yield page


@pytest.fixture
def show(page, viewer):
    return lambda path: visit(page, f"{viewer.url}#/{path}")
