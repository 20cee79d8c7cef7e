"""The shape of the source itself."""

import ast
import subprocess
import sys
from importlib.util import resolve_name
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PACKAGES = ["configs", "cache", "kernels", "models", "storage", "media", "engine", "workers", "pipeline", "data"]
PACKAGES += ["jobs", "api", "server", "cli"]
SOURCES = [path.relative_to(ROOT) for package in PACKAGES for path in (ROOT / package).rglob("*.py")]


def imports(path):
    """The full dotted name of all that a source file imports."""
    for node in ast.walk(ast.parse((ROOT / path).read_text())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            assert "prefill_pool" not in ast.unparse(node), f"{path} must import its own project relatively"
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = resolve_name("." * node.level + (node.module or ""), ".".join(["prefill_pool", *path.parts[:-1]]))
            yield from (f"{module}.{alias.name}" for alias in node.names)


def test_imports_go_one_way():
    assert {path.parent.name for path in ROOT.glob("*/__init__.py")} == set(PACKAGES)
    for path in SOURCES:
        used = {name.split(".")[1] for name in imports(path) if name.startswith("prefill_pool.")}
        assert used <= set(PACKAGES[: PACKAGES.index(path.parts[0]) + 1]), path


def test_only_the_workers_and_the_servers_jobs_know_ray():
    users = {path for path in SOURCES if any(name.split(".")[0] == "ray" for name in imports(path))}
    assert {str(path) for path in users if path.parts[0] != "workers"} == {"server/ray_jobs.py"}


@pytest.mark.parametrize("arguments", ["--help", "--version", "ask --help", "cache export --help"])
def test_help_loads_no_slow_library(arguments):
    script = "import sys; from prefill_pool.cli.main import app; app(standalone_mode=False); print(*sys.modules)"
    printed = subprocess.check_output([sys.executable, "-c", script, *arguments.split()], text=True).splitlines()
    assert len(printed) > 1 and not {"ray", "openvino", "numpy", "pydantic_settings", "httpx"} & set(
        printed[-1].split()
    )
