import contextlib
import subprocess

import pytest

from tests import program
from tests.viewer.browser import chromium


@pytest.fixture(scope="session")
def driver(missing):
    try:
        return program.build_armnn_driver()
    except (OSError, subprocess.CalledProcessError) as error:
        missing(f"needs g++, libarmnn-dev and libarmnn-cpuref-backend22: {error}")


# Playwright keeps an event loop running in this thread, so it ends with each file's tests.
@pytest.fixture(scope="module")
def browser(missing):
    with chromium(missing) as browser:
        yield browser


@pytest.fixture
def inside(missing):
    """The prefix of commands that share a network namespace of their own."""
    with contextlib.ExitStack() as stack:
        try:
            prefix = stack.enter_context(program.network_namespace())
        except OSError as error:
            missing(str(error))
        yield prefix
