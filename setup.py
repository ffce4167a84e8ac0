"""The compiled parts. All are optional: without a compiler, the kernels' Python twins serve."""

import shutil
import sys
from pathlib import Path
from typing import Any

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

SDK = "layerscope._sdk"
SDK_FILES = {
    "include": ["library/layerscope.h"],
    "lib/pkgconfig": ["library/layerscope.pc"],
    "lib/cmake/layerscope": ["library/*.cmake"],
    "src/core": ["core/*.[ch]"],
    "src/library": ["library/*.c", "library/library.h"],
}


def compiled(name: str, *patterns: str, **options: Any) -> Extension:
    """What is made of these C files, with the headers beside them."""
    sources = sorted(path for pattern in patterns for path in Path().glob(pattern))
    headers = sorted({header for source in sources for header in source.parent.glob("*.h")})
    return Extension(name, list(map(str, sources)), depends=list(map(str, headers)), optional=True, **options)


def library(name: str, *patterns: str, flags: list[str]) -> Extension:
    """A shared library with no Python in it. `dlclose` must leave it loaded, as its thread may still run."""
    return compiled(
        f"{SDK}.lib.{name}",
        *(*patterns, "client/library/*.c", "client/core/*.c"),
        extra_compile_args=["-std=gnu11", "-pthread", "-fvisibility=hidden", "-fno-semantic-interposition", *flags],
        define_macros=[("LS_OWN_LIBRARY", None)],
        extra_link_args=["-pthread", "-ldl", f"-Wl,-z,nodelete,-soname,{name}.so"],
    )


class BuildWithSdk(build_ext):
    """Gives the libraries plain names, and puts the files that `layerscope sdk` points to beside them."""

    def get_ext_filename(self, fullname: str) -> str:
        is_library = fullname.rpartition(".")[2].startswith("liblayerscope")
        return f"{fullname.replace('.', '/')}.so" if is_library else super().get_ext_filename(fullname)

    def run(self) -> None:
        sdk = Path("client" if self.inplace else self.build_lib, *SDK.split("."))
        shutil.rmtree(sdk / "src", ignore_errors=True)
        for folder, patterns in SDK_FILES.items():
            (sdk / folder).mkdir(parents=True, exist_ok=True)
            for path in (path for pattern in patterns for path in Path("client").glob(pattern)):
                shutil.copy(path, sdk / folder)
        super().run()


libraries = [
    # Vector copies of a span that has just been written stall the processor.
    library("liblayerscope", flags=["-fno-tree-vectorize", "-fno-plt"]),
    # Its copy of the library is private, so that a program may have its own too.
    library("liblayerscope_llama_cpp", "client/llama_cpp/*.c", flags=["-DLAYERSCOPE_API="]),
]
setup(
    cmdclass={"build_ext": BuildWithSdk},
    ext_modules=[
        compiled("layerscope._span_kernel", "client/binding/*.c", "client/core/*.c"),
        compiled("layerscope_server.timeline._ingest_kernel", "server/kernel/*.c"),
        *(libraries if sys.platform == "linux" else []),
    ],
)
