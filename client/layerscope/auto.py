"""The environment in which a Python program instruments itself, for `record --auto`. Not for applications."""

import importlib.util
import os
from pathlib import Path


def auto_environment() -> dict[str, str]:
    """The program may run in another virtual environment, so it is also told where the client is."""
    specs = map(importlib.util.find_spec, ("layerscope", "layerscope_protocol", "construct"))
    folders = [str(Path(spec.origin).parents[1]) for spec in specs if spec and spec.origin]
    first = str(Path(__file__).with_name("_auto"))
    return {
        "PYTHONPATH": os.pathsep.join(filter(None, [first, os.environ.get("PYTHONPATH")])),
        "LAYERSCOPE_AUTO_PATH": os.pathsep.join(folders),
    }
