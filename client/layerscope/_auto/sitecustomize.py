"""Instruments PyTorch, ONNX Runtime and ASGI servers when the program imports them. Until then, nothing else is loaded.

Python runs this as it starts, perhaps an old Python, or one in an environment that has no layerscope.
"""

from __future__ import annotations

import importlib.machinery
import importlib.util
import os
import sys
from typing import Any

_HERE = os.path.dirname(__file__)
_LENT = ("layerscope", "layerscope_protocol", "construct")


def _instrument_torch(_: Any) -> None:
    from layerscope.torch._automatic import Automatic

    Automatic()


def _instrument_onnxruntime(module: Any) -> None:
    from layerscope.onnxruntime._session import InferenceSession

    module.InferenceSession = module.capi.onnxruntime_inference_collection.InferenceSession = InferenceSession


def instrument_generation(module: Any) -> None:
    """For the models that are no `Module`, such as Optimum's."""
    if calls := sys.modules.get("layerscope.torch._calls"):
        calls.requests.watch_generate(module.GenerationMixin)


def instrument_pipelines(_: Any) -> None:
    if calls := sys.modules.get("layerscope.torch._calls"):
        calls.requests.watch_pipelines()


def _instrument_uvicorn(module: Any) -> None:
    from layerscope.asgi import _add_to_uvicorn

    _add_to_uvicorn(module.Config)


def _instrument_starlette(module: Any) -> None:
    from layerscope.asgi import _add_to_starlette

    _add_to_starlette(module.Starlette)


_INSTRUMENTERS = {
    "torch": _instrument_torch,
    "onnxruntime": _instrument_onnxruntime,
    "transformers.generation.utils": instrument_generation,
    "transformers.generation.streamers": instrument_pipelines,
    "transformers.pipelines.base": instrument_pipelines,
    "uvicorn.config": _instrument_uvicorn,
    "starlette.applications": _instrument_starlette,
}


class ImportWatcher:
    """The first finder to be asked. It has a runtime instrumented as soon as its module has run."""

    def __init__(self, instrumenters: dict[str, Any]) -> None:
        self._waiting = dict(instrumenters)
        self._finding: set[str] = set()

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name not in self._waiting or name in self._finding:
            return None
        self._finding.add(name)
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self._finding.discard(name)
        if spec is None or spec.loader is None:
            return None
        execute = spec.loader.exec_module

        def execute_and_instrument(module: Any) -> None:
            execute(module)
            if instrument := self._waiting.pop(module.__name__, None):
                try:
                    instrument(module)
                except Exception as error:
                    print(f"layerscope: cannot instrument {name}: {error!r}", file=sys.stderr)

        spec.loader.exec_module = execute_and_instrument
        return spec


class _ClientLender:
    """The last finder to be asked. It lends the client and nothing else of the collector's environment."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        folders = os.environ.get("LAYERSCOPE_AUTO_PATH", "").split(os.pathsep)
        return importlib.machinery.PathFinder.find_spec(name, folders) if name in _LENT else None


def _start() -> None:
    if sys.version_info[:2] < (3, 11):  # noqa: UP036
        print(f"layerscope: --auto needs Python 3.11 or later, which {sys.executable} is not", file=sys.stderr)
    else:
        sys.meta_path[:] = [ImportWatcher(_INSTRUMENTERS), *sys.meta_path, _ClientLender()]
    sys.path[:] = [folder for folder in sys.path if folder != _HERE]
    # This module hides the environment's own.
    hidden = importlib.machinery.PathFinder.find_spec(__name__)
    if hidden and hidden.loader:
        sys.modules[__name__] = module = importlib.util.module_from_spec(hidden)
        hidden.loader.exec_module(module)


if __name__ == "sitecustomize":
    _start()
