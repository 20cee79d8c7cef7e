"""The other tests of this folder again, with AddressSanitizer and UndefinedBehaviorSanitizer watching."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from prefill_pool.kernels.library import usable_builds
from setup import BUILDS, COMMON

ROOT = Path(__file__).parents[2]
# The build for AVX-VNNI reads and writes memory just as that for AVX2 does, and has 8 bits besides.
COVERED = {"avx2"} if "avx_vnni" in usable_builds() else set()
NAMES = [pytest.param(name, marks=[pytest.mark.thorough] * (name in COVERED)) for name in usable_builds()]


@pytest.mark.gcc
@pytest.mark.parametrize("name", NAMES)
def test_no_kernel_leaves_its_memory_or_overflows(name, tmp_path):
    # Unrolled and optimised, the instrumented code would take a minute to compile.
    checks = ["-fsanitize=address,signed-integer-overflow,shift-exponent", "-fno-sanitize-recover=all"]
    checks += ["-O1", "-DUNROLLED="]
    sources, output = sorted((ROOT / "kernels").glob("*.c")), tmp_path / f"_{name}.so"
    subprocess.run(["gcc", *COMMON, *BUILDS[name], *checks, "-shared", "-fPIC", *sources, "-o", output], check=True)
    runtime = subprocess.check_output(["gcc", "-print-file-name=libasan.so"], text=True).strip()
    variables = {"LD_PRELOAD": runtime, "ASAN_OPTIONS": "detect_leaks=0", "TEST_SANITIZED_KERNELS": str(tmp_path)}
    tests = ["-q", "-s", "-p", "no:cacheprovider", "--confcutdir=tests/kernels", "--ignore", __file__, "tests/kernels"]
    command = [sys.executable, "-m", "pytest", *tests]
    done = subprocess.run(command, cwd=ROOT, env=os.environ | variables, capture_output=True, text=True)
    assert done.returncode == 0 and "skipped" not in done.stdout, done.stdout[-3000:] + done.stderr[:3000]
