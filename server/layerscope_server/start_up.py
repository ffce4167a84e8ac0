"""What each of layerscope's own processes does first. A notebook that uses `api` does none of it."""

import sys


class _NoPandas:
    """An import finder. None in `sys.modules` would not do, as PyArrow takes that for the module."""

    @staticmethod
    def find_spec(name: str, *_: object, **__: object) -> None:
        if name == "pandas":
            raise ModuleNotFoundError("layerscope does without pandas", name=name)


def leave_pandas_out() -> None:
    """Where it is installed, PyArrow and DuckDB import it just to check types. That takes 0.3 s and 50 MB."""
    sys.meta_path.insert(0, _NoPandas)
