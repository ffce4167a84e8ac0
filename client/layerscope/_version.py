"""The release, apart from `__init__.py` so that any module may import it."""

VERSION = "0.1.0"
