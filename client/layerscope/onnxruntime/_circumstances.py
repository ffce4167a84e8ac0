"""What a session runs on: ONNX Runtime's version, and its threads."""

import contextlib
import os
import threading
from typing import Any

import onnxruntime

from layerscope import machine
from layerscope._circumstances import tell_threads
from layerscope._network import Network

_ON_THE_CPU = {"CPUExecutionProvider", "AzureExecutionProvider"}


def native_threads() -> set[int] | None:
    """The ids of the threads that Python did not start, where the system lists them."""
    with contextlib.suppress(OSError):
        return set(map(int, os.listdir("/proc/self/task"))) - {each.native_id for each in threading.enumerate()}
    return None


def introduce(network: Network, session: Any, earlier: set[int] | None, profiled_runs: int) -> dict[str, int]:
    """Gives the attributes for each of its runs. `earlier` are the `native_threads` from before it was made."""
    options = session.get_session_options()
    is_parallel = options.execution_mode == onnxruntime.ExecutionMode.ORT_PARALLEL
    threads = options.intra_op_num_threads
    if threads <= 0:
        # It does not say what it chose, and releases differ in whether they heed the affinity. The caller is one.
        now, physical = native_threads(), machine.physical_cores()
        threads = None if now is None or earlier is None or not physical else min(len(now - earlier) + 1, physical)
    network._tell(
        {
            "runtime": "ONNX Runtime",
            "runtime_version": onnxruntime.__version__,
            "interop_threads": options.inter_op_num_threads or None if is_parallel else 1,
            "profiled_runs": profiled_runs or None,
        }
    )
    crowding = tell_threads(network, threads, on_cpu=set(session.get_providers()) <= _ON_THE_CPU)
    for name in crowding:
        network._tell({name: True})
    return crowding
