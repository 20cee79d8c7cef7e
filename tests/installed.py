"""Installs the project as a user would, and tries it outside the checkout: `make test-wheel`.

It tries a wheel, and an sdist without a compiler. Each argument, such as git+file:///some/clone, is also
installed with a compiler and without one.
"""

import contextlib
import json
import os
import shutil
import subprocess
import sys
import tempfile
import venv
import zipfile
from pathlib import Path

from playwright.sync_api import expect

from setup import BUILDS, HAS_KERNELS
from tests.support.browser import open_page
from tests.support.samples import (
    assert_same,
    chat,
    image,
    read_bodies,
    read_rows,
    read_table,
    write_batch,
    write_pictures,
)
from tests.support.server import KEY, Server
from tests.support.tiny_model import write_tiny_model

TYPED_PROGRAM = """
from prefill_pool.api import Pool
reveal_type(next(Pool().ask("photos", "What?")).probability)
"""
NO_COMPILER = {"CC": "/bin/false"}
NOTICE = "uses OpenVINO's"


def succeed(*command, **variables):
    subprocess.run(command, check=True, timeout=600, env=os.environ | variables)


def build(scratch):
    """Makes an sdist from a copy, since an earlier build's leftovers would hide a missing file, and a wheel from it."""
    left_out = shutil.ignore_patterns(".*", "build", "*.egg-info", "__pycache__", "*.so")
    source = shutil.copytree(Path(__file__).parents[1], scratch / "source", ignore=left_out)
    succeed(sys.executable, "-m", "uv", "build", "--quiet", "--python", sys.executable, "--out-dir", scratch, source)
    shutil.rmtree(source)
    return next(scratch.glob("*.tar.gz")), next(scratch.glob("*.whl"))


def check_wheel(wheel):
    with zipfile.ZipFile(wheel) as archive:
        builds = {Path(name).name: archive.read(name) for name in archive.namelist() if name.endswith(".so")}
    assert builds.keys() == {f"_{name}.abi3.so" for name in BUILDS if HAS_KERNELS}
    assert len(set(builds.values())) == len(builds), "the builds share their object files' names, and got mixed up"
    tag = "cp311-abi3-linux_x86_64" if HAS_KERNELS else "py3-none-any"
    assert wheel.name.endswith(f"-{tag}.whl"), wheel.name


def reinstall(programs, package, **variables):
    """pip would otherwise reuse the wheel that it built with another compiler."""
    pip = [sys.executable, "-m", "pip", "--python", programs / "python"]
    flags = ["--quiet", "--no-deps", "--no-compile", "--no-cache-dir", "--force-reinstall"]
    succeed(*pip, "install", *flags, package, **variables)


def try_kernels(command, scratch, compiled):
    folder = Path(tempfile.mkdtemp(dir=scratch))
    ask = [command, "ask", "photos", "Which?", "--choices", "cat,dog", "--model", "model", "--in-process"]
    files = ["-o", folder / "answers.csv", "--stats", folder / "stats.json", "--cache-dir", folder / "cache"]
    # On a CPU with AMX, `auto` would rightly prefer bf16 to the kernels.
    variables = os.environ | {"ONEDNN_MAX_CPU_ISA": "AVX512_CORE_BF16"}
    run = subprocess.run([*ask, *files], capture_output=True, text=True, timeout=600, env=variables)
    assert run.returncode == 0, run.stderr
    assert [row["file"] for row in read_table(folder / "answers.csv")] == ["a.png", "b.png"]
    [worker] = json.loads((folder / "stats.json").read_text())["workers"]
    assert (worker["precision"] == "int16") == compiled, worker
    assert " ".join(run.stderr.split()).count(NOTICE) == (0 if compiled else 1), run.stderr


def try_commands(command, scratch):
    model = write_tiny_model(scratch / "model")
    write_pictures(scratch / "photos", "a.png", "b.png")
    write_batch(scratch / "in.jsonl", [chat(image("photos/a.png"), "What?")])
    succeed(command, "run", "in.jsonl", "-o", "out.jsonl", "--model", model, "--precision", "f32", "--in-process")
    assert [row["response"]["status_code"] for row in read_rows(scratch / "out.jsonl")] == [200]
    ask = [command, "ask", "photos", "Which?", "--choices", "cat,dog", "-o"]
    succeed(*ask, "answers.html", "--model", model, "--cache-dir", "cache")
    with open_page((scratch / "answers.html").as_uri()) as page:
        expect(page.locator(".file")).to_have_text(["a.png", "b.png"])
    with Server(model, scratch / "state", command, workers=1) as server, open_page(server.url) as page:
        succeed(*ask, "answers.csv", *server.flags)
        succeed(command, "submit", "in.jsonl", "-o", "from-a-ray-job.jsonl", *server.flags)
        page.get_by_label("API key").fill(KEY)
        page.get_by_role("button", name="Show").click()
        expect(page.locator("#batches")).to_contain_text("completed", timeout=30_000)
    assert_same(read_bodies(scratch / "from-a-ray-job.jsonl"), read_bodies(scratch / "out.jsonl"))
    assert [row["file"] for row in read_table(scratch / "answers.csv")] == ["a.png", "b.png"]


def main():
    with tempfile.TemporaryDirectory() as name, contextlib.chdir(scratch := Path(name)):
        venv.create(scratch / "venv", symlinks=True)
        programs = scratch / "venv" / "bin"
        python, command = programs / "python", programs / "prefill-pool"
        sdist, wheel = build(scratch)
        check_wheel(wheel)
        succeed(sys.executable, "-m", "uv", "pip", "install", "--quiet", "--python", python, wheel, **NO_COMPILER)
        try_commands(command, scratch)
        try_kernels(command, scratch, compiled=HAS_KERNELS)
        mypy = [sys.executable, "-m", "mypy", "--python-executable", python, "-c", TYPED_PROGRAM]
        assert "float | None" in subprocess.check_output(mypy, text=True)
        for package in [sdist, *sys.argv[1:]]:
            reinstall(programs, package, **NO_COMPILER)
            try_kernels(command, scratch, compiled=False)
        for package in sys.argv[1:]:
            reinstall(programs, package)
            try_kernels(command, scratch, compiled=HAS_KERNELS)
    print("run, ask with and without the kernels, serve on Ray, submit, both pages and the types work when installed")


if __name__ == "__main__":
    main()
