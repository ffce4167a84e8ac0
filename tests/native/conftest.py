import shutil

import pytest

from tests.native.building import HERE, STRICT, call, sdk
from tests.program import is_named

# The compiler with its flags, and what runs its programs. The sanitizers need addresses that are not randomised.
BUILDS = {
    "address": (["gcc", "-g", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"], ["setarch", "-R"]),
    "thread": (["gcc", "-g", "-fsanitize=thread"], ["setarch", "-R", "env", "TSAN_OPTIONS=atexit_sleep_ms=0"]),
    "aarch64": (["aarch64-linux-gnu-gcc"], ["qemu-aarch64", "-L", "/usr/aarch64-linux-gnu"]),
    "arm": (["arm-linux-gnueabihf-gcc"], ["qemu-arm", "-L", "/usr/arm-linux-gnueabihf"]),
}


def pytest_ignore_collect(config):
    return None if is_named(HERE, config) else True


@pytest.fixture(scope="session")
def scenes(tmp_path_factory):
    """The command that runs `scenes.c` with the shared library."""
    path = tmp_path_factory.mktemp("shared") / "scenes"
    call("cc", *STRICT, HERE / "scenes.c", "-o", path, "-pthread", *sdk())
    return [path]


@pytest.fixture(scope="session", params=["shared", *BUILDS])
def each_build(request, tmp_path_factory, missing):
    if request.param == "shared":
        return request.getfixturevalue("scenes")
    compiler, runner = BUILDS[request.param]
    if not shutil.which(compiler[0]) or not shutil.which(runner[0]):
        missing(f"needs {compiler[0]} and {runner[0]}")
    path = tmp_path_factory.mktemp(request.param) / "scenes"
    call(*compiler, *STRICT, "-O1", HERE / "scenes.c", "-o", path, *sdk("--sources"))
    return [*runner, path]
