"""Compiles kernels/ once for each instruction set. All else about the package is in pyproject.toml."""

import platform
import sys
from pathlib import Path

from setuptools import Extension, setup

HAS_KERNELS = sys.platform == "linux" and platform.machine() == "x86_64"
# The kernels must keep NaN and the order of their sums, so there is no -ffast-math.
COMMON = [
    "-O3",
    "-g0",
    "-fno-wrapv",
    "-fno-math-errno",
    "-fvisibility=hidden",
    "-pthread",
    "-Wall",
    "-Wextra",
    "-mavx2",
    "-mfma",
]
BUILDS = {
    "avx2": [],
    "avx_vnni": ["-mavxvnni"],
    "avx512_vnni": ["-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl", "-mavx512vnni", "-mprefer-vector-width=512"],
}


def extension(name: str) -> Extension:
    """It is loaded with ctypes, and so needs no header of Python's. Without it, OpenVINO's kernels are used."""
    sources, headers = ([str(path) for path in sorted(Path("kernels").glob(ending))] for ending in ("*.c", "*.h"))
    flags = {"extra_compile_args": COMMON + BUILDS[name], "extra_link_args": ["-pthread"], "libraries": ["m"]}
    return Extension(
        f"prefill_pool.kernels._{name}", sources, depends=headers, optional=True, py_limited_api=True, **flags
    )


if __name__ == "__main__":
    setup(ext_modules=[*map(extension, BUILDS)] * HAS_KERNELS, options={"bdist_wheel": {"py_limited_api": "cp311"}})
