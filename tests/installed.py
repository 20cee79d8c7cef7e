"""Installs the project as a user would, and tries it outside the checkout: `make test-wheel`.

Without an argument it builds a wheel. With one, such as git+file:///some/clone, it installs that.
"""

import contextlib
import shutil
import subprocess
import sys
import tempfile
import venv
from pathlib import Path

from playwright.sync_api import expect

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


def succeed(*command):
    subprocess.run(command, check=True, timeout=600)


def build_wheel(scratch):
    """From a copy, since an earlier build's leftovers would hide a missing file."""
    left_out = shutil.ignore_patterns(".*", "build", "*.egg-info", "__pycache__")
    source = shutil.copytree(Path(__file__).parents[1], scratch / "source", ignore=left_out)
    succeed(sys.executable, "-m", "pip", "wheel", "--quiet", "--no-deps", source)
    shutil.rmtree(source)
    return next(scratch.glob("*.whl"))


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
        package = sys.argv[1] if sys.argv[1:] else build_wheel(scratch)
        succeed(sys.executable, "-m", "uv", "pip", "install", "--quiet", "--python", programs / "python", package)
        try_commands(programs / "prefill-pool", scratch)
        mypy = [sys.executable, "-m", "mypy", "--python-executable", programs / "python", "-c", TYPED_PROGRAM]
        assert "float | None" in subprocess.check_output(mypy, text=True)
    print("run, ask, serve on Ray, submit, both pages and the types work when installed")


if __name__ == "__main__":
    main()
