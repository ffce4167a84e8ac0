"""An ONNX model in a recorded session of ONNX Runtime."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import onnxruntime

import layerscope
from layerscope.onnxruntime import InferenceSession
from layerscope_server.errors import InputError
from layerscope_server.runtimes import Setup
from layerscope_server.runtimes.model import Input, Model, failing_as

_MOST_GROWTH = 1_000_000_000  # bytes of profile events: here there is no application to spare
_FATAL_ONLY = 4  # It would log each error that it also raises.


class _Session(Model):
    def __init__(self, path: Path, session: InferenceSession) -> None:
        super().__init__(path)
        self._session = session

    def inputs(self) -> list[Input]:
        return _inputs(self._session)

    def infer(self, feed: dict[str, Any]) -> None:
        self._session.run(None, feed)

    def end_node_times(self) -> None:
        self._session.end_profiling()


@contextlib.contextmanager
def recorded(setup: Setup, capture: Path, profiled: int, *, takes_turns: bool, connections: bool) -> Iterator[Model]:
    """Its first `profiled` runs get node times."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = setup.threads or 0, _FATAL_ONLY
    wanted = [_provider(name) for name in setup.providers or ["cpu"]]
    if takes_turns:  # Its idle threads would spin through the other's turn.
        options.add_session_config_entry("session.force_spinning_stop", "1")
    client = layerscope.connect(capture, on_full="block")
    try:
        if not capture.exists():
            raise InputError("nothing can be recorded while LAYERSCOPE_DISABLE is set")
        with failing_as(f"cannot load {setup.path}"):
            session = InferenceSession(
                setup.path,
                options,
                wanted,
                profile_runs=profiled,
                profile_bytes=_MOST_GROWTH,
                connections=None if connections else False,
                client=client,
            )
        yield _Session(setup.path, session)
    finally:
        client.close(timeout=float("inf"))


def inputs_of(path: Path) -> list[Input]:
    """For another runtime, which does not keep the names of their dimensions."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, _FATAL_ONLY
    return _inputs(onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"]))


def _inputs(session: Any) -> list[Input]:
    return [Input(each.name, each.shape, each.type) for each in session.get_inputs()]


def _provider(name: str) -> str:
    available: list[str] = onnxruntime.get_available_providers()
    for each in available:
        if name.lower() in (each.lower(), each.lower().removesuffix("executionprovider")):
            return each
    hint = ". For OpenVINO itself, give --runtime openvino" * (name.lower() == "openvino")
    raise InputError(f"this ONNX Runtime has no provider {name!r}; it has {', '.join(available)}{hint}")
