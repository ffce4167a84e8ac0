"""The runtimes in which `layerscope run` loads a model. Each is imported only when it is asked for."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from layerscope_server.runtimes.model import Model

ONNX_RUNTIME, OPENVINO = RUNTIMES = "onnxruntime", "openvino"


@dataclass(frozen=True, slots=True, kw_only=True)
class Setup:
    """A model, and how to load it."""

    path: Path
    runtime: str | None = None
    providers: Sequence[str] = ()
    threads: int | None = None

    @property
    def is_for_openvino(self) -> bool:
        return self.runtime == OPENVINO or (not self.runtime and self.path.suffix.lower() == ".xml")


def recorded(
    setup: Setup, capture: Path, warmup: int, with_nodes: int, *, takes_turns: bool = False, connections: bool = True
) -> "contextlib.AbstractContextManager[Model]":
    """Its runs are in `capture` once the block has ended. At least `with_nodes` after the warm-up get node times."""
    if setup.is_for_openvino:
        from layerscope_server.runtimes import openvino

        return openvino.recorded(setup, capture, warmup)
    from layerscope_server.runtimes import onnxruntime

    return onnxruntime.recorded(setup, capture, warmup + with_nodes, takes_turns=takes_turns, connections=connections)
