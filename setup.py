"""The compiled kernels. Both are optional: without a compiler, their Python twins serve."""

from pathlib import Path

from setuptools import Extension, setup


def kernel(name: str, *patterns: str) -> Extension:
    """The module made of these C files, with the headers beside them."""
    sources = sorted(path for pattern in patterns for path in Path().glob(pattern))
    headers = sorted({header for source in sources for header in source.parent.glob("*.h")})
    return Extension(name, list(map(str, sources)), depends=list(map(str, headers)), optional=True)


setup(
    ext_modules=[
        kernel("layerscope._span_kernel", "client/binding/*.c", "client/core/*.c"),
        kernel("layerscope_server.timeline._ingest_kernel", "server/kernel/*.c"),
    ]
)
