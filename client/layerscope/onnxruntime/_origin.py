"""What tells a collector that a session is another load of the same model, run in the same way."""

import os
from typing import Any

_END = 1 << 16  # bytes from each end of a model, which may have gigabytes
_OPTIONS = "intra_op_num_threads", "inter_op_num_threads", "graph_optimization_level", "execution_mode"


def origin_of(model: Any, session: Any) -> tuple[object, ...]:
    if isinstance(model, str | os.PathLike):
        with open(model, "rb") as file:
            start, size = file.read(_END), file.seek(0, os.SEEK_END)
            file.seek(max(size - _END, 0))
            content = size, start, file.read(_END)
    else:
        content = len(model), bytes(model[:_END]), bytes(model[-_END:])
    options = session.get_session_options()
    return *content, session.get_providers(), session.get_provider_options(), [getattr(options, n) for n in _OPTIONS]
