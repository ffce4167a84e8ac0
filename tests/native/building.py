"""Builds programs against the installed C library, and finds llama.cpp."""

import os
import subprocess
import sys
from pathlib import Path

from tests.program import ROOT, run

HERE = Path(__file__).parent
STRICT = ["-Wall", "-Wextra", "-Wpedantic", "-Werror"]
LLAMA_CPP = Path(os.environ.get("LLAMA_CPP_PREFIX", ROOT / ".cache/llama.cpp"))


def sdk(*options):
    return run("sdk", *options).stdout.split()


def call(*command, status=0, env=None, **options):
    env = os.environ | {key: str(value) for key, value in (env or {}).items()}
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, errors="replace", env=env, **options)
    assert done.returncode == status, done.stdout + done.stderr
    return done


def make_model(path, *options):
    call(sys.executable, HERE / "tiny_gguf.py", path, *options)
    return path
