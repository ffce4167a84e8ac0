from pathlib import Path

from tests.program import is_named

HERE = Path(__file__).parent


def pytest_ignore_collect(config):
    """These tests download models, so they run only when their folder is named, as `make test-models` does."""
    return None if is_named(HERE, config) else True
