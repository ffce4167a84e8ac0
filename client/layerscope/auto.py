"""The environment in which a program instruments itself, for `record --auto`. Not for applications."""

import contextlib
import importlib.util
import mmap
import os
import shutil
from pathlib import Path

SDK = Path(__file__).with_name("_sdk")
"""Where `setup.py` puts the C library, with its header and sources."""
_PRELOAD = SDK / "lib" / "liblayerscope_llama_cpp.so"
_ELF_START = 4096
"""Enough for an executable's header, and the name of its loader."""


def auto_environment(command: str | None = None) -> dict[str, str]:
    """The program may run in another virtual environment, so it is also told where the client is."""
    specs = map(importlib.util.find_spec, ("layerscope", "layerscope_protocol", "construct"))
    folders = [str(Path(spec.origin).parents[1]) for spec in specs if spec and spec.origin]
    environment = {
        "PYTHONPATH": _joined(str(Path(__file__).with_name("_auto")), os.environ.get("PYTHONPATH")),
        "LAYERSCOPE_AUTO_PATH": os.pathsep.join(folders),
    }
    if not _why_not_preloaded(command):
        environment["LD_PRELOAD"] = _joined(os.environ.get("LD_PRELOAD"), _preload_path())
        # The library says this too, but a sanitized program's own defaults would hide that.
        environment["ASAN_OPTIONS"] = _joined("verify_asan_link_order=0", os.environ.get("ASAN_OPTIONS"))
    return environment


def why_not_profiled(command: str) -> str | None:
    """If the command is a build of llama.cpp that the preloaded library cannot reach, the reason."""
    with (
        contextlib.suppress(OSError, ValueError),
        open(shutil.which(command) or command, "rb") as file,
        mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as program,
    ):
        if program[:4] != b"\x7fELF":
            return None
        if program.find(b"libllama.so") >= 0:
            return _why_not_preloaded(command)
        # A key of the model's file, which is in any build of the library, even a stripped one.
        if program.find(b"tokenizer.ggml.model") >= 0:
            return "it is linked statically. Build it with -DBUILD_SHARED_LIBS=ON"
    return None


def _why_not_preloaded(command: str | None) -> str | None:
    ours, theirs = _start_of(_PRELOAD), _start_of(command and shutil.which(command))
    if not ours:
        return "layerscope was installed without its C library, which needs Linux and a compiler"
    # The word size, the byte order and the processor.
    if theirs.startswith(b"\x7fELF") and (theirs[4:6], theirs[18:20]) != (ours[4:6], ours[18:20]):
        return "it is for another kind of processor than layerscope's library"
    if b"/ld-musl-" in theirs and b"/ld-musl-" not in _start_of("/proc/self/exe"):
        return "it uses musl, and layerscope's library does not"
    return None


def _start_of(path: str | Path | None) -> bytes:
    try:
        with open(path or "", "rb") as file:
            return file.read(_ELF_START)
    except OSError:
        return b""


def _preload_path() -> str:
    """The loader splits its list at spaces and colons, so such a path goes by a descriptor that stays open."""
    if set(" :$").isdisjoint(str(_PRELOAD)):
        return str(_PRELOAD)
    return f"/proc/{os.getpid()}/fd/{os.open(_PRELOAD, os.O_RDONLY)}"


def _joined(*parts: str | None) -> str:
    return ":".join(filter(None, parts))
