"""`layerscope.profile()`: records a block to a file, and has the `layerscope` command answer for it.

The command runs as a process of its own, so that its libraries stay out of the application's.
"""

import contextlib
import html
import importlib
import importlib.util
import json
import os
import shutil
import subprocess
import sys
import tempfile
import threading
import weakref
from pathlib import Path
from typing import Any

from layerscope._auto.sitecustomize import ImportWatcher, instrument_generation, instrument_pipelines
from layerscope._client import Client, connect

_MAIN = "from layerscope_server.cli.main import main; main()"
_FRAME = (
    '<iframe title="layerscope" sandbox="allow-scripts" style="width: 100%; height: 820px; border: 0" srcdoc="{}">'
    "</iframe>"
)
_recording = threading.Lock()


class Run:
    """What `profile` gives. Once its block has ended, print it, or leave it as the value of a notebook's cell."""

    def __init__(self, path: str | os.PathLike[str] | None, operators: bool | None = None) -> None:
        self._is_temporary, self._operators = path is None, operators
        if path is None:
            folder = tempfile.mkdtemp(prefix="layerscope-")
            weakref.finalize(self, _remove, folder, os.getpid())
            path = Path(folder, "profile.bin")
        self.path = Path(path).absolute()
        """The capture file, which every `layerscope` command reads."""
        self._undo: contextlib.ExitStack | None = None
        self._has_ended = False

    def __enter__(self) -> "Run":
        if not _recording.acquire(blocking=False):
            raise RuntimeError("another layerscope.profile() is recording: end its block first")
        with contextlib.ExitStack() as undo:
            undo.callback(_recording.release)
            client = connect(self.path, on_full="block")
            undo.callback(client.close, float("inf"))
            _instrument(client, undo, self._operators)
            self._undo, self._has_ended = undo.pop_all(), False
        return self

    def __exit__(self, *_: object) -> None:
        if self._undo:
            self._undo.close()
        self._undo, self._has_ended = None, True

    def report(self, *flags: str) -> dict[str, Any]:
        """The JSON of `layerscope report`, with any of its flags, as in `run.report("--warmup", "1")`."""
        found: dict[str, Any] = json.loads(self._ask("json", *flags))
        return found

    def table(self, *flags: str) -> str:
        """The same as text."""
        text = self._ask("table", *flags).rstrip("\n")
        # A command would be of no use for a file that goes with this object.
        return text.partition("\n\nNext: ")[0] if self._is_temporary else text

    def __str__(self) -> str:
        return self.table()

    def __repr__(self) -> str:
        return f"<layerscope.Run {str(self.path)!r}>"

    def _repr_html_(self) -> str | None:
        return _FRAME.format(html.escape(self._ask("html"))) if self._has_ended else None

    def _ask(self, format_: str, *flags: object) -> str:
        if not self._has_ended:
            raise RuntimeError("there is no report until the `with` block has ended")
        if not self.path.exists():
            raise RuntimeError(f"there is no {self.path}; LAYERSCOPE_DISABLE switches recording off")
        command = [*_command(), "report", str(self.path), *map(str, flags), "--format", format_]
        environment = os.environ | {"PYTHONIOENCODING": "utf-8"}
        done = subprocess.run(command, capture_output=True, encoding="utf-8", env=environment, check=False)
        if done.returncode:
            raise RuntimeError(f"layerscope report failed: {done.stderr.strip()}")
        return done.stdout


def profile(path: str | os.PathLike[str] | None = None, *, operators: bool | None = None) -> Run:
    """Record the PyTorch models and ONNX Runtime sessions that run in a `with` block. It needs no collector.

    The recording is kept at `path`, or else in a temporary file for as long as the `Run` lives. `operators` is as
    for `layerscope.torch.instrument`.
    """
    return Run(path, operators)


def _instrument(client: Client, undo: contextlib.ExitStack, operators: bool | None) -> None:
    """Each runtime now if it has been imported, and otherwise as soon as it is."""

    def torch(_: object) -> None:
        automatic = importlib.import_module("layerscope.torch._automatic").Automatic
        undo_late.callback(automatic(lambda: client, operators).stop)

    def onnxruntime(_: object) -> None:
        undo_late.callback(importlib.import_module("layerscope.onnxruntime._automatic").Automatic(client).stop)

    undo_late, waiting = undo.enter_context(contextlib.ExitStack()), {}
    for name, instrument in {
        "torch": torch,
        "onnxruntime": onnxruntime,
        "transformers.generation.utils": instrument_generation,
        "transformers.pipelines.base": instrument_pipelines,
    }.items():
        if sys.modules.get(name):
            instrument(sys.modules[name])
        else:
            waiting[name] = instrument
    watcher: Any = ImportWatcher(waiting)
    sys.meta_path.insert(0, watcher)
    undo.callback(sys.meta_path.remove, watcher)


def _command() -> list[str]:
    """That of this environment, or else one on the PATH: the application's may have only the client."""
    if all(map(importlib.util.find_spec, ("layerscope_server", "duckdb"))) and sys.executable:
        return [sys.executable, "-P", "-c", _MAIN]
    own = Path(sys.executable).parent
    others = os.pathsep.join(folder for folder in os.get_exec_path() if Path(folder) != own)
    if found := shutil.which("layerscope", path=others):
        return [found]
    raise RuntimeError("a report needs the `layerscope` command: pip install 'layerscope[server]'")


def _remove(folder: str, pid: int) -> None:
    if os.getpid() == pid:  # A forked worker's exit must not take it.
        shutil.rmtree(folder, ignore_errors=True)
