"""`python -m tests.sanitized [PYTEST OPTIONS]` runs both kernels' tests under ASan and UBSan.

It builds the kernels into copies of their packages, so the ones in the tree stay as they are.
"""

import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

ROOT = Path(__file__).parents[1]
FLAGS = "-O1 -g -Wall -Wextra -Werror -fsanitize=address,undefined -fno-sanitize-recover=all -fPIC -shared"
KERNELS = {"client": "layerscope._span_kernel", "server": "layerscope_server.timeline._ingest_kernel"}
SOURCES = {"client": ["binding", "core"], "server": ["kernel"]}


def build(folder, part, compiler=("gcc",)):
    """Copy a part's package into `folder`, with a sanitized kernel. Gives the kernel's path."""
    module = KERNELS[part].split(".")
    shutil.copytree(ROOT / part / module[0], Path(folder, module[0]), ignore=shutil.ignore_patterns("*.so"))
    kernel = Path(folder, *module[:-1], module[-1] + sysconfig.get_config_var("EXT_SUFFIX"))
    sources = [path for folder in SOURCES[part] for path in sorted(ROOT.glob(f"{part}/{folder}/*.c"))]
    include = sysconfig.get_path("include")
    subprocess.run([*compiler, *FLAGS.split(), "-I", include, *sources, "-o", kernel], check=True)
    return kernel


def main():
    # DuckDB throws C++ exceptions, which ASan can follow only if their library is loaded with it.
    libraries = [
        subprocess.check_output(["gcc", f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so")
    ]
    with tempfile.TemporaryDirectory() as folder:
        environment = os.environ | {
            "LD_PRELOAD": " ".join(libraries),
            # CPython keeps memory at exit, and its own allocator would hide small objects from ASan.
            "ASAN_OPTIONS": "detect_leaks=0",
            "PYTHONMALLOC": "malloc",
            "PYTHONPATH": folder,
        }
        for part, module in KERNELS.items():
            kernel = build(folder, part)
            where = [sys.executable, "-c", f"import {module} as kernel; print(kernel.__file__)"]
            loaded = subprocess.check_output(where, env=environment, text=True).strip()
            if loaded != str(kernel):
                sys.exit(f"{loaded} is loaded in place of the sanitized kernel")
        # Only output of Python's is captured: a sanitizer's report ends the process before pytest can show it.
        # A greenlet's switch copies the stack, which AddressSanitizer takes for a fault.
        chosen = "(compiled or equal or test_kernel) and not gevent"
        tests = ["tests/client", "tests/server", "--capture=sys", "-k", chosen]
        return subprocess.run(
            [sys.executable, "-m", "pytest", *tests, *sys.argv[1:]], env=environment, cwd=ROOT
        ).returncode


if __name__ == "__main__":
    sys.exit(main())
